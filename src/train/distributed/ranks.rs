//! Data parallelism over MPI: each rank's share of the rows, sums, and broadcasts from rank 0.
//!
//! "Rank" here means an MPI process, not LoRA's rank. This is the only file that calls MPI. With a single rank, which
//! is all that a build without the `mpi` feature supports, every collective returns its input. With several, any of
//! them may be cancelled by the job's `termination`.

use std::sync::OnceLock;

use serde::{Serialize, de::DeserializeOwned};

use super::{
    launcher::{STOP_SIGNALS, launched_ranks},
    mpi_thread,
};
use crate::error::{Error, Result};

/// This process's place among the ranks.
struct Topology {
    rank: usize,
    /// The number of ranks.
    count: usize,
    /// Its rank among those on its host.
    local_rank: usize,
}

/// It is set only if there are several ranks.
static TOPOLOGY: OnceLock<Topology> = OnceLock::new();

/// This process's MPI rank.
pub fn rank() -> usize {
    TOPOLOGY.get().map_or(0, |topology| topology.rank)
}

/// The number of ranks, which PyTorch calls the world size.
pub fn count() -> usize {
    TOPOLOGY.get().map_or(1, |topology| topology.count)
}

/// Initialises MPI, if a launcher started more than one rank.
pub fn join() -> Result<()> {
    if launched_ranks() <= 1 {
        return Ok(());
    }

    let opened = mpi_thread::run(backend::open)??;
    let topology = TOPOLOGY.get_or_init(|| opened);
    crate::model::device::prefer_gpu(topology.local_rank);

    // A job scheduler signals every rank. Rank 0 then saves a checkpoint, and the end of any other rank would have it
    // killed, so they ignore the signal.
    if topology.rank > 0 {
        for signal in STOP_SIGNALS {
            ignore_signal(signal);
        }
        ignore_signal(libc::SIGHUP);
    }
    Ok(())
}

fn ignore_signal(signal: i32) {
    // SAFETY: ignoring a signal installs no code.
    unsafe { libc::signal(signal, libc::SIG_IGN) };
}

/// Shuts MPI down. With the exit status of a `failure` it aborts every rank, since the others would wait for ever.
pub fn leave(failure: Option<u8>) {
    /// The status that a shell gives a process which SIGTERM has ended.
    const TERMINATED: u8 = 128 + libc::SIGTERM as u8;

    if count() == 1 {
        return;
    }
    // MPI's thread may be waiting in a collective for ever, so an abort does not go through it.
    if let Some(status) = failure {
        backend::abort(status);
    } else if mpi_thread::run(backend::close).is_err() {
        // The job is being terminated, and the other ranks have not been told to end.
        backend::abort(TERMINATED);
    }
}

/// This rank's contiguous share of `rows`. It may be empty.
pub fn share(rows: &[usize]) -> &[usize] {
    let start = rows.len() * rank() / count();
    let end = rows.len() * (rank() + 1) / count();
    &rows[start..end]
}

/// The most rows that one rank takes at once, when all ranks together take `batch_size`.
pub fn per_rank_batch_size(batch_size: usize) -> usize {
    batch_size.div_ceil(count())
}

/// The elementwise sum over all ranks.
pub fn sum(local: Vec<f32>) -> Result<Vec<f32>> {
    if count() == 1 { Ok(local) } else { mpi_thread::run(move || backend::sum(&local)) }
}

/// The elementwise sum over all ranks of `length` values, which pass as f32 if there are several ranks.
///
/// A rank that has failed or been stopped must take part too, since the others wait for it. Then all fail, each with
/// its own error or else with that of the first rank that has one.
pub fn sum_or_fail(local: Result<Vec<f64>>, length: usize) -> Result<Vec<f64>> {
    if count() == 1 {
        return local;
    }

    // A rank that has failed sends zeros. One more value at the end counts those ranks.
    let mut sent = Vec::with_capacity(length + 1);
    if let Ok(values) = &local {
        sent.extend(values.iter().map(|&value| value as f32));
    }
    sent.resize(length, 0.0);
    sent.push(if local.is_err() { 1.0 } else { 0.0 });
    let sums = sum(sent)?;

    let failures = sums[length];
    if failures == 0.0 {
        return Ok(sums[..length].iter().copied().map(f64::from).collect());
    }

    // Only when it has taken part in this too may a rank return its own error.
    let first_failure = first_failure(local.as_ref().err())?;
    local?;
    Err(first_failure)
}

/// This rank's result, or an error on every rank if any has one.
///
/// Whatever can fail on one rank alone passes through this or [`sum_or_fail`] before the next collective. The others would
/// otherwise wait there for ever, and rank 0 could not save the run.
pub fn agree<T>(local: Result<T>) -> Result<T> {
    let no_values = local.as_ref().map(|_| Vec::new()).map_err(Error::clone);
    sum_or_fail(no_values, 0)?;
    local
}

/// The error of the first rank that has one. Every rank must call it, with its own if it has one.
fn first_failure(own_error: Option<&Error>) -> Result<Error> {
    let own_json = own_error.and_then(|error| serde_json::to_vec(error).ok()).unwrap_or_default();
    // Each rank fills in the length of its own error, so that the sum has those of all ranks.
    let mut lengths = vec![0.0; count()];
    lengths[rank()] = own_json.len() as f32;
    let lengths = sum(lengths)?;
    let failed_rank = lengths.iter().position(|&length| length > 0.0).unwrap_or(0);

    // This sum is a broadcast, since the other ranks add zeros.
    let mut bytes = Vec::new();
    if rank() == failed_rank {
        bytes.extend(own_json.into_iter().map(f32::from));
    }
    bytes.resize(lengths[failed_rank] as usize, 0.0);
    let json: Vec<u8> = sum(bytes)?.into_iter().map(|byte| byte as u8).collect();

    let error = serde_json::from_slice(&json).unwrap_or_else(|_| Error::failure("it has failed"));
    Ok(error.within(format_args!("MPI rank {failed_rank}")))
}

/// Gives every rank all of `list_count` lists, each of which at most one rank has filled. The values must be exact in
/// f32. As in [`sum_or_fail`], a rank that has failed must take part too.
pub fn gather<T: Copy>(
    local: Result<Vec<Vec<T>>>,
    list_count: usize,
    encode: fn(T) -> f64,
    decode: fn(f64) -> T,
) -> Result<Vec<Vec<T>>> {
    if count() == 1 {
        return local;
    }

    // A list is empty on all ranks but one, so the sum of its lengths is its length.
    let local_lengths = match &local {
        Ok(lists) => Ok(lists.iter().map(|list| list.len() as f64).collect()),
        Err(error) => Err(error.clone()),
    };
    let lengths = sum_or_fail(local_lengths, list_count)?;

    // Each rank sends the lists end to end, with zeros for those that another rank has filled.
    let mut joined = Vec::new();
    for (list, &length) in local?.into_iter().zip(&lengths) {
        let end = joined.len() + length as usize;
        joined.extend(list.into_iter().map(encode));
        joined.resize(end, 0.0);
    }
    let joined_length = joined.len();
    let mut values = sum_or_fail(Ok(joined), joined_length)?.into_iter().map(decode);

    let mut lists = Vec::with_capacity(list_count);
    for length in lengths {
        lists.push(values.by_ref().take(length as usize).collect());
    }
    Ok(lists)
}

/// On rank 0, sends a message to all other ranks, which must call [`receive`].
pub fn broadcast(message: &impl Serialize) -> Result<()> {
    if count() > 1 {
        broadcast_bytes(serde_json::to_vec(message).map_err(Error::failure)?)?;
    }
    Ok(())
}

/// On rank 0, sends bytes to all other ranks, which must call [`receive_bytes`].
pub fn broadcast_bytes(mut bytes: Vec<u8>) -> Result<()> {
    mpi_thread::run(move || backend::broadcast(&mut bytes))
}

pub fn receive_bytes() -> Result<Vec<u8>> {
    mpi_thread::run(|| {
        let mut bytes = Vec::new();
        backend::broadcast(&mut bytes);
        bytes
    })
}

/// On any rank but 0, waits for the next [`broadcast`].
pub fn receive<T: DeserializeOwned>() -> Result<T> {
    serde_json::from_slice(&receive_bytes()?)
        .map_err(|error| Error::failure(format!("the MPI processes run different versions of loradeck: {error}")))
}

#[cfg(feature = "mpi")]
mod backend {
    use std::cell::RefCell;

    use mpi::{Threading, collective::SystemOperation, environment::Universe, topology::SimpleCommunicator, traits::*};

    use super::Topology;
    use crate::error::{Error, Result};

    thread_local!(static UNIVERSE: RefCell<Option<Universe>> = const { RefCell::new(None) });

    pub fn open() -> Result<Topology> {
        // Only this thread calls MPI, except to abort.
        let Some((universe, _)) = mpi::initialize_with_threading(Threading::Funneled) else {
            return Err(Error::failure("MPI has been started twice"));
        };
        let world = universe.world();
        let topology = Topology {
            rank: world.rank() as usize,
            count: world.size() as usize,
            local_rank: world.split_shared(world.rank()).rank() as usize,
        };
        UNIVERSE.set(Some(universe));

        if topology.count == 1 {
            return Err(Error::failure(
                "several tasks were launched, but MPI does not connect them: try `srun --mpi=pmix`",
            ));
        }
        Ok(topology)
    }

    pub fn close() {
        // Dropping the universe finalises MPI.
        drop(UNIVERSE.take());
    }

    pub fn abort(status: u8) {
        SimpleCommunicator::world().abort(status.into());
    }

    pub fn sum(local: &[f32]) -> Vec<f32> {
        let mut total = vec![0.0; local.len()];
        SimpleCommunicator::world().all_reduce_into(local, &mut total[..], SystemOperation::sum());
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
    use super::{Topology, launched_ranks};
    use crate::error::{Result, input_error};

    pub fn open() -> Result<Topology> {
        let error = input_error!(
            "this build has no MPI, so the {} launched processes would each train a copy of their own",
            launched_ranks()
        );
        Err(error.note("Install with `cargo install --features mpi`, or launch one task."))
    }

    pub fn close() {}

    pub fn abort(_: u8) {}

    pub fn sum(local: &[f32]) -> Vec<f32> {
        local.into()
    }

    pub fn broadcast(_: &mut Vec<u8>) {}
}
