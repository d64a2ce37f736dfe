//! The seam to MPI: a share of the rows, a sum across ranks, and rank 0's word to the others.
//!
//! With one rank, which is all that the plain build has, each of these does nothing.

use std::sync::OnceLock;

use candle_core::Tensor;
use serde::{Serialize, de::DeserializeOwned};

use crate::error::{Error, Result};

/// This rank, how many there are, and this one's number on its own host.
static PLACE: OnceLock<(usize, usize, usize)> = OnceLock::new();

pub fn rank() -> usize {
    PLACE.get().map_or(0, |place| place.0)
}

pub fn count() -> usize {
    PLACE.get().map_or(1, |place| place.1)
}

/// The ranks that a launcher says it has started. `sbatch` alone sets `SLURM_NTASKS`, so only `srun`'s count is read.
fn launched() -> usize {
    let counts = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"].into_iter();
    counts.filter_map(|name| std::env::var(name).ok()?.parse().ok()).next().unwrap_or(1)
}

/// Joins the other ranks, if a launcher started any.
pub fn join() -> Result<()> {
    if launched() > 1 {
        let place = link::open()?;
        PLACE.get_or_init(|| place);
        crate::model::device::prefer_gpu(place.2);
        // A scheduler signals every rank. The first saves, and needs the others until it dismisses them.
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGHUP].into_iter().filter(|_| rank() > 0) {
            // SAFETY: ignoring a signal installs no code.
            unsafe { libc::signal(signal, libc::SIG_IGN) };
        }
    }
    Ok(())
}

/// Ends this rank's part. After a failure that ends every rank, since the others would wait for ever.
pub fn leave(failure: Option<u8>) {
    if count() > 1 {
        link::close(failure);
    }
}

/// This rank's part of some rows. It may be empty.
pub fn share(rows: &[usize]) -> &[usize] {
    &rows[rows.len() * rank() / count()..rows.len() * (rank() + 1) / count()]
}

/// The most rows that a rank takes at once, when all of them together take `batch_size`.
pub fn part_of(batch_size: usize) -> usize {
    batch_size.div_ceil(count())
}

/// The sum of every rank's flat f32 tensor.
pub fn sum(own: Tensor) -> Result<Tensor> {
    if count() == 1 { Ok(own) } else { Ok(Tensor::new(link::sum(&own.to_vec1()?), own.device())?) }
}

/// Two sums in one exchange.
pub fn sum_both(a: Tensor, b: Tensor) -> Result<(Tensor, Tensor)> {
    if count() == 1 {
        return Ok((a, b));
    }
    let both = sum(Tensor::cat(&[&a, &b], 0)?)?;
    Ok((both.narrow(0, 0, a.elem_count())?, both.narrow(0, a.elem_count(), b.elem_count())?))
}

/// On rank 0: tells the others, which [`listen`].
pub fn announce(order: &impl Serialize) -> Result<()> {
    if count() > 1 {
        link::broadcast(&mut serde_json::to_vec(order).map_err(Error::failure)?);
    }
    Ok(())
}

pub fn listen<T: DeserializeOwned>() -> Result<T> {
    let mut bytes = Vec::new();
    link::broadcast(&mut bytes);
    serde_json::from_slice(&bytes).map_err(|error| Error::failure(format!("the ranks run different versions: {error}")))
}

#[cfg(feature = "mpi")]
mod link {
    use std::cell::RefCell;

    use mpi::{Threading, collective::SystemOperation, environment::Universe, topology::SimpleCommunicator, traits::*};

    use crate::error::{Error, Result};

    thread_local!(static UNIVERSE: RefCell<Option<Universe>> = const { RefCell::new(None) });

    pub fn open() -> Result<(usize, usize, usize)> {
        // Only the main thread, which is the one that trains, calls MPI.
        let (universe, _) = mpi::initialize_with_threading(Threading::Funneled)
            .ok_or_else(|| Error::failure("MPI has been started twice"))?;
        let world = universe.world();
        let place = (world.rank() as usize, world.size() as usize, world.split_shared(world.rank()).rank() as usize);
        UNIVERSE.set(Some(universe));
        if place.1 == 1 {
            return Err(Error::failure(
                "several tasks were launched, but MPI does not connect them: try `srun --mpi=pmix`",
            ));
        }
        Ok(place)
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
        world.process_at_rank(0).broadcast_into(&mut bytes[..]);
    }
}

#[cfg(not(feature = "mpi"))]
mod link {
    pub fn open() -> crate::Result<(usize, usize, usize)> {
        let error = crate::error::input_error!(
            "this build has no MPI, so {} ranks would each train a copy of their own",
            super::launched()
        );
        Err(error.note("Install with `cargo install --features mpi`, or launch one task."))
    }

    pub fn close(_: Option<u8>) {}

    pub fn sum(own: &[f32]) -> Vec<f32> {
        own.into()
    }

    pub fn broadcast(_: &mut Vec<u8>) {}
}
