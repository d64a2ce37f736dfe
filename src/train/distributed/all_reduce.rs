//! Sums tensors over all ranks: on the cards with NCCL where that works, and otherwise through the host with MPI.
//!
//! MPI starts NCCL. After each stage of that, the ranks tell each other how it went, so that all go on or all fall back.
//! `ranks::agree` does that: every rank calls it with its own result, and it fails on all if any has an error.

use std::{
    cell::{Cell, RefCell},
    mem::ManuallyDrop,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use candle_core::{Device, Tensor};

use super::{ranks, termination};
use crate::{
    error::{Error, Result},
    ops::{
        cuda::{Communicator, Nccl, UniqueId},
        to_host,
    },
};

/// How often a thread that waits for NCCL looks whether it should give up.
const PAUSE: Duration = Duration::from_millis(50);

/// How the ranks of a run sum their tensors.
#[derive(Default)]
pub struct AllReduce {
    /// Unless a sum is given up, it lasts until the process ends, since another rank may still be receiving the last.
    on_cards: RefCell<Option<ManuallyDrop<Communicator>>>,
    /// Why ranks that have cards sum through the host all the same.
    pub warning: Option<String>,
    is_stuck: Cell<bool>,
}

/// How many ranks say yes.
fn count_ranks(says_yes: bool) -> Result<usize> {
    Ok(ranks::sum(vec![f32::from(says_yes)])?[0] as usize)
}

/// Rank 0's id, on every rank.
fn shared_id(nccl: &Nccl) -> Result<UniqueId> {
    let local = if ranks::rank() == 0 { nccl.unique_id().map_err(Error::from) } else { Ok(UniqueId([0; 128])) };
    let mut id = ranks::agree(local)?;

    // This sum is a broadcast, since every rank but 0 adds zeros.
    let bytes_of_rank_0 = ranks::sum(id.0.map(f32::from).to_vec())?;
    for (byte, received) in id.0.iter_mut().zip(bytes_of_rank_0) {
        *byte = received as u8;
    }
    Ok(id)
}

/// Waits for `work` on every rank. NCCL blocks for ever when a peer has given up, so `work` gets a thread of its own,
/// which is left behind as soon as any rank fails.
fn run_on_every_rank<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    const TWO_MINUTES_OF_PAUSES: usize = 2400;

    let (sender, receiver) = mpsc::channel();
    let worker = thread::Builder::new().spawn(move || sender.send(work()).is_ok());
    ranks::agree(worker.map_err(|error| Error::failure(error.to_string())))?;

    // In each round the ranks ask whether any has failed, and then whether all have finished. A rank that has finished
    // stays in the loop, because every rank must take part in both questions.
    let mut local_output = None;
    for _ in 0..TWO_MINUTES_OF_PAUSES {
        let mut ok_so_far = Ok(());
        if local_output.is_none()
            && let Ok(received) = receiver.recv_timeout(PAUSE)
        {
            match received {
                Ok(output) => local_output = Some(output),
                Err(error) => ok_so_far = Err(error),
            }
        }
        ranks::agree(ok_so_far)?;

        let all_have_finished = count_ranks(local_output.is_some())? == ranks::count();
        if all_have_finished && let Some(output) = local_output {
            return Ok(output);
        }
    }
    Err(Error::failure("it does not answer within two minutes"))
}

/// Joins the ranks' group, and compares its sum with MPI's. The sum of small whole numbers is the same in any order.
fn start_nccl(device: &Device) -> Result<Communicator> {
    const TEST_LENGTH: usize = 1 << 18;
    /// The test values stay below this prime, so that their sums are exact in f32.
    const MODULUS: usize = 1021;

    let nccl = ranks::agree(Nccl::load().map_err(Error::from))?;
    let id = shared_id(&nccl)?;

    let rank = ranks::rank();
    let rank_count = ranks::count();
    let summand: Vec<f32> = (0..TEST_LENGTH).map(|index| ((index + 1) * (rank + 1) % MODULUS) as f32).collect();
    let mpi_sum = ranks::sum(summand.clone())?;
    let buffer = ranks::agree(Tensor::new(summand, device).map_err(Error::from))?;

    // A tensor's clone shares its storage, and NCCL sums in place, so the thread's result appears in `buffer`.
    let same_buffer = buffer.clone();
    let communicator = run_on_every_rank(move || {
        let communicator = nccl.join(id, rank, rank_count, same_buffer.device())?;
        // The first sum makes the connections, and so can block or fail as joining can.
        communicator.all_reduce(&same_buffer)?;
        Ok(communicator)
    })?;

    let nccl_sum = ranks::agree(to_host(&buffer).map_err(Error::from))?;
    if count_ranks(nccl_sum != mpi_sum)? > 0 {
        return Err(Error::failure("its sum differs from MPI's"));
    }
    Ok(communicator)
}

/// Waits for the sum that has been queued on `device`. With a peer gone that never ends, and holds up the copy of a
/// checkpoint too. So if the job is terminated meanwhile, another thread aborts the communicator, which ends the sum.
fn wait_for_sum(device: &Device, communicator: &mut Option<ManuallyDrop<Communicator>>) -> Result<()> {
    // Nothing is sent. The thread ends when the sender is dropped.
    let (sender, receiver) = mpsc::channel::<()>();
    let synchronized = thread::scope(|scope| {
        scope.spawn(move || {
            while receiver.recv_timeout(PAUSE) == Err(RecvTimeoutError::Timeout) {
                if termination::has_begun() {
                    // Dropping a communicator aborts it.
                    drop(communicator.take().map(ManuallyDrop::into_inner));
                }
            }
        });

        let synchronized = device.synchronize();
        drop(sender);
        synchronized
    });

    // An aborted sum ends as any other does, but has no result.
    termination::cancel_if_begun()?;
    Ok(synchronized?)
}

impl AllReduce {
    /// Every rank must call it, with the device that it trains on.
    pub fn connect(device: &Device) -> Result<Self> {
        if ranks::count() == 1 || count_ranks(device.is_cuda())? < ranks::count() {
            return Ok(Self::default());
        }

        match start_nccl(device) {
            Ok(communicator) => Ok(Self { on_cards: Some(ManuallyDrop::new(communicator)).into(), ..Self::default() }),
            Err(error) => {
                let reason = error.headline();
                let warning =
                    format!("NCCL cannot be used ({reason}), so gradients pass through the host, which is slower");
                Ok(Self { warning: Some(warning), ..Self::default() })
            }
        }
    }

    /// Whether NCCL has failed on this rank in the middle of a sum. The others cannot be told, and wait until the job
    /// is terminated.
    pub fn is_stuck(&self) -> bool {
        self.is_stuck.get()
    }

    /// The elementwise sum over all ranks of a flat f32 tensor, `[n]`, which it may overwrite.
    pub fn sum(&self, local: Tensor) -> Result<Tensor> {
        if ranks::count() == 1 {
            return Ok(local);
        }
        let mut on_cards = self.on_cards.borrow_mut();
        if let Some(communicator) = on_cards.as_ref() {
            // A card reports a fault only when it is waited for, and NCCL would wait for that card for ever.
            ranks::agree(local.device().synchronize().map_err(Error::from))?;
            // The flag stays set if either of the next two calls fails.
            self.is_stuck.set(true);
            communicator.all_reduce(&local)?;
            wait_for_sum(local.device(), &mut on_cards)?;
            self.is_stuck.set(false);
            return Ok(local);
        }

        let on_host: Vec<f32> = ranks::agree(local.to_vec1().map_err(Error::from))?;
        let sums = Tensor::new(ranks::sum(on_host)?, local.device());
        ranks::agree(sums.map_err(Error::from))
    }
}
