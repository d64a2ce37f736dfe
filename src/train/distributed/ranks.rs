//! Data parallelism over MPI: each rank's share of the rows, sums, and broadcasts from rank 0.
//!
//! "Rank" here means an MPI process, not LoRA's rank. This is the only file that calls MPI. With a single rank, which
//! is all that a build without the `mpi` feature supports, every collective returns its input.

use std::sync::OnceLock;

use serde::{Serialize, de::DeserializeOwned};

use super::launcher::{STOP_SIGNALS, launched_ranks};
use crate::error::{Error, Result};

/// This process's rank, the world size, and its local rank on its host.
static TOPOLOGY: OnceLock<(usize, usize, usize)> = OnceLock::new();

/// This process's MPI rank.
pub fn rank() -> usize {
    TOPOLOGY.get().map_or(0, |topology| topology.0)
}

/// The number of ranks, which PyTorch calls the world size.
pub fn count() -> usize {
    TOPOLOGY.get().map_or(1, |topology| topology.1)
}

/// Initialises MPI, if a launcher started more than one rank.
pub fn join() -> Result<()> {
    if launched_ranks() > 1 {
        let topology = backend::open()?;
        TOPOLOGY.get_or_init(|| topology);
        crate::model::device::prefer_gpu(topology.2);
        // A job scheduler signals every rank. Rank 0 then saves a checkpoint and needs the others until it releases
        // them, so they ignore the signal.
        for signal in STOP_SIGNALS.into_iter().chain([libc::SIGHUP]).filter(|_| rank() > 0) {
            // SAFETY: ignoring a signal installs no code.
            unsafe { libc::signal(signal, libc::SIG_IGN) };
        }
    }
    Ok(())
}

/// Shuts MPI down. With the exit status of a `failure` it aborts every rank, since the others would wait for ever.
pub fn leave(failure: Option<u8>) {
    if count() > 1 {
        backend::close(failure);
    }
}

/// This rank's contiguous share of `rows`. It may be empty.
pub fn share(rows: &[usize]) -> &[usize] {
    &rows[rows.len() * rank() / count()..rows.len() * (rank() + 1) / count()]
}

/// The most rows that one rank takes at once, when all ranks together take `batch_size`.
pub fn per_rank_batch_size(batch_size: usize) -> usize {
    batch_size.div_ceil(count())
}

/// The elementwise sum over all ranks.
pub fn sum(own: &[f32]) -> Vec<f32> {
    if count() == 1 { own.into() } else { backend::sum(own) }
}

/// The elementwise sum over all ranks of `length` values, which pass as f32 if there are several ranks.
///
/// A rank that has failed or been stopped must take part too, since the others wait for it. Then all fail: rank 0 with
/// an error, and any other that had none of its own with a cancellation.
pub fn sum_or_fail(own: Result<Vec<f64>>, length: usize) -> Result<Vec<f64>> {
    if count() == 1 {
        return own;
    }
    let mut sent: Vec<f32> = own.iter().flatten().map(|&value| value as f32).collect();
    sent.resize(length, 0.0);
    sent.push(own.is_err().into());
    let mut sums: Vec<f64> = backend::sum(&sent).into_iter().map(f64::from).collect();
    own?;
    match sums.pop() {
        Some(0.0) => Ok(sums),
        _ if rank() == 0 => Err(Error::failure("another MPI process has failed")),
        _ => Err(Error::cancelled()),
    }
}

/// Gives every rank all of `count` lists, each of which at most one rank has filled. The values must be exact in f32.
pub fn gather<T: Copy>(
    own: Result<Vec<Vec<T>>>,
    count: usize,
    encode: fn(T) -> f64,
    decode: fn(f64) -> T,
) -> Result<Vec<Vec<T>>> {
    if self::count() == 1 {
        return own;
    }
    let own_lengths = own.as_ref().map(|lists| lists.iter().map(|list| list.len() as f64).collect());
    let lengths = sum_or_fail(own_lengths.map_err(Clone::clone), count)?;
    let padded = |(list, &length): (Vec<T>, &f64)| {
        list.into_iter().map(encode).chain(std::iter::repeat(0.0)).take(length as usize)
    };
    let joined: Vec<_> = own?.into_iter().zip(&lengths).flat_map(padded).collect();
    let length = joined.len();
    let mut all = sum_or_fail(Ok(joined), length)?.into_iter().map(decode);
    Ok(lengths.iter().map(|&length| all.by_ref().take(length as usize).collect()).collect())
}

/// On rank 0, sends a message to all other ranks, which must call [`receive`].
pub fn broadcast(message: &impl Serialize) -> Result<()> {
    if count() > 1 {
        broadcast_bytes(serde_json::to_vec(message).map_err(Error::failure)?);
    }
    Ok(())
}

/// On rank 0, sends bytes to all other ranks, which must call [`receive_bytes`].
pub fn broadcast_bytes(mut bytes: Vec<u8>) {
    backend::broadcast(&mut bytes);
}

pub fn receive_bytes() -> Vec<u8> {
    let mut bytes = Vec::new();
    backend::broadcast(&mut bytes);
    bytes
}

/// On any rank but 0, waits for the next [`broadcast`].
pub fn receive<T: DeserializeOwned>() -> Result<T> {
    serde_json::from_slice(&receive_bytes())
        .map_err(|error| Error::failure(format!("the MPI processes run different versions of loradeck: {error}")))
}

#[cfg(feature = "mpi")]
mod backend {
    use std::cell::RefCell;

    use mpi::{Threading, collective::SystemOperation, environment::Universe, topology::SimpleCommunicator, traits::*};

    use crate::error::{Error, Result};

    thread_local!(static UNIVERSE: RefCell<Option<Universe>> = const { RefCell::new(None) });

    pub fn open() -> Result<(usize, usize, usize)> {
        // Only the main thread, which is the one that trains, calls MPI.
        let (universe, _) = mpi::initialize_with_threading(Threading::Funneled)
            .ok_or_else(|| Error::failure("MPI has been started twice"))?;
        let world = universe.world();
        let topology = (world.rank() as usize, world.size() as usize, world.split_shared(world.rank()).rank() as usize);
        UNIVERSE.set(Some(universe));
        if topology.1 == 1 {
            return Err(Error::failure(
                "several tasks were launched, but MPI does not connect them: try `srun --mpi=pmix`",
            ));
        }
        Ok(topology)
    }

    pub fn close(failure: Option<u8>) {
        match failure {
            Some(status) => SimpleCommunicator::world().abort(status.into()),
            None => drop(UNIVERSE.take()),
        }
    }

    pub fn sum(own: &[f32]) -> Vec<f32> {
        let mut total = vec![0.0; own.len()];
        SimpleCommunicator::world().all_reduce_into(own, &mut total[..], SystemOperation::sum());
        total
    }

    pub fn broadcast(bytes: &mut Vec<u8>) {
        let world = SimpleCommunicator::world();
        let mut length = bytes.len() as u64;
        world.process_at_rank(0).broadcast_into(&mut length);
        bytes.resize(length as usize, 0);
        // MPI counts the elements of a message in 31 bits.
        for chunk in bytes.chunks_mut(1 << 30) {
            world.process_at_rank(0).broadcast_into(chunk);
        }
    }
}

#[cfg(not(feature = "mpi"))]
mod backend {
    pub fn open() -> crate::Result<(usize, usize, usize)> {
        let error = crate::error::input_error!(
            "this build has no MPI, so the {} launched processes would each train a copy of their own",
            super::launched_ranks()
        );
        Err(error.note("Install with `cargo install --features mpi`, or launch one task."))
    }

    pub fn close(_: Option<u8>) {}

    pub fn sum(own: &[f32]) -> Vec<f32> {
        own.into()
    }

    pub fn broadcast(_: &mut Vec<u8>) {}
}
