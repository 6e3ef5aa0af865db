//! What epochs and locks cost once they are warm, and what a window holds.

use futures::executor::block_on;
use futures::future::try_join_all;
use futures::try_join;
use rma_async::window::{Fence, Locks, Mode, Pscw, Window};
use rma_async::{ProgressPlace, Result, World};

use crate::allocator::{allocations, bytes_held};
use crate::support::kernel::assert_sleeps;
use crate::support::processes::{alone, alone_async, job};
use crate::support::seccomp::first_system_call;
use crate::support::{other, pair};

/// Enough to wrap the rings several times.
const ROUNDS: usize = 10_000;

/// Ranks over shared memory that have no progress task, whose part would be a system call by design.
fn by_hand<M: Mode>() -> ([World; 2], Window<u64, M>, Window<u64, M>) {
    let [zero, one] = pair(World::builder().progress_place(ProgressPlace::Manual));
    let both = async { try_join!(Window::allocate(&zero, 1), Window::allocate(&one, 1)) };
    let (ours, theirs) = block_on(both).unwrap();
    ([zero, one], ours, theirs)
}

/// The first rounds look addresses up, for which both ranks must be driven.
fn costs_nothing(worlds: &[World; 2], mut round: impl AsyncFnMut() -> Result<()> + Send + 'static) {
    for _ in 0..100 {
        let mut warming = std::pin::pin!(round());
        while futures::FutureExt::now_or_never(&mut warming).transpose().unwrap().is_none() {
            worlds.iter().for_each(|world| _ = world.endpoint().progress());
        }
    }
    let mut round = move || block_on(round()).unwrap();
    round();
    let before = allocations();
    (0..ROUNDS).for_each(|_| round());
    assert_eq!(allocations() - before, 0, "allocations");
    assert_eq!(first_system_call(ROUNDS, round), None);
}

#[test]
fn a_fence_epoch_costs_nothing() {
    alone(|| {
        let (worlds, ours, theirs) = by_hand::<Fence>();
        let mut epochs = block_on(async { try_join!(ours.fence(), theirs.fence()) }).ok();
        costs_nothing(&worlds, async move || {
            let (ours, theirs) = epochs.take().unwrap();
            ours.target(1).await?.put_value(0, 1).await?;
            let (ours, theirs) = (ours.next(), theirs.next());
            epochs = Some((ours.await?, theirs.await?));
            Ok(())
        });
    });
}

#[test]
fn an_access_epoch_costs_nothing() {
    alone(|| {
        let (worlds, origin, target) = by_hand::<Pscw>();
        let mut target = Some(target);
        costs_nothing(&worlds, async move || {
            let exposure = target.take().unwrap().post([0]).await?;
            let access = origin.start([1]).await?;
            access.target(1).await?.put_value(0, 1).await?;
            access.complete().await?;
            target = Some(exposure.wait().await?);
            Ok(())
        });
    });
}

/// Its owner is not driven, so it sends no message either.
#[test]
fn an_uncontended_lock_costs_nothing() {
    alone(|| {
        let (worlds, _theirs, ours) = by_hand::<Locks>();
        costs_nothing(&worlds, async move || {
            for lock in [Window::lock, Window::lock_shared] {
                let part = lock(&ours, 0).await?;
                part.put_value(0, 1).await?;
                part.unlock().await?;
            }
            drop((ours.lock_shared(0).await?, ours.lock_shared(0).await?));
            ours.lock_all().await?.unlock().await
        });
    });
}

#[test]
fn ranks_that_wait_for_a_lock_or_a_post_sleep() {
    job(2, async |world| {
        let locks = Window::<u8, Locks>::allocate(&world, 1).await?;
        let pscw = Window::<u8, Pscw>::allocate(&world, 1).await?;
        let held = locks.lock(world.rank()).await?;
        world.barrier().await?;
        let mut waits = (locks.lock(other(&world).rank()), pscw.start([1 - world.rank()]));
        tokio::select! {
            _ = &mut waits.0 => panic!("it is held"),
            _ = &mut waits.1 => panic!("nobody posts"),
            () = assert_sleeps() => world.barrier().await?,
        }
        drop(held);
        waits.0.await?.unlock().await?;
        world.close().await
    });
}

/// The bytes that a rank holds for each window, once it has locked its neighbour's part.
async fn bytes_per_window(ranks: usize) -> Result<isize> {
    const WINDOWS: usize = 32;
    let worlds = World::simulated(ranks, 1)?;
    let rank = async |world: &World| {
        let window = Window::<u8, Locks>::allocate(world, 1).await?;
        window.lock((world.rank() + 1) % ranks).await?.unlock().await.map(|()| window)
    };
    let mut windows = Vec::with_capacity(2 * WINDOWS);
    let mut held = [0; 2];
    for held in &mut held {
        for _ in 0..WINDOWS {
            windows.push(try_join_all(worlds.iter().map(rank)).await?);
        }
        *held = bytes_held();
    }
    Ok((held[1] - held[0]) / (WINDOWS * ranks) as isize)
}

#[test]
fn a_window_holds_no_more_in_a_larger_job() {
    alone_async(async {
        let (small, large) = (bytes_per_window(4).await?, bytes_per_window(64).await?);
        assert!(large < small + 64, "{small} bytes grew to {large}");
        Ok(())
    });
}
