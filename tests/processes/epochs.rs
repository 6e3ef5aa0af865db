//! A window's epochs and locks between real processes, one of which is killed.

use futures::future::join_all;
use rma_async::window::{Fence, Locks, Pscw, Window};
use rma_async::{Error, ErrorKind};

use crate::support::assert_lost;
use crate::support::kernel::{KILLED, die};
use crate::support::processes::Processes;

const VICTIM: usize = 5;

#[test]
fn a_death_fails_the_epochs_locks_and_collectives_of_every_survivor() {
    let outcome = Processes::ranks(7).keep_going().join(async |world| {
        let fences = Window::<u8, Fence>::allocate(&world, 1).await?;
        let pscw = Window::<u8, Pscw>::allocate(&world, 1).await?;
        let locks = Window::<u8, Locks>::allocate(&world, 1).await?;
        let twin = world.split(0, 0).await?;
        if world.rank() == VICTIM {
            // The second time it takes the lock by itself, where it has a mapping.
            locks.lock(1).await?.unlock().await?;
            let _held = locks.lock(1).await?;
            world.barrier().await?;
            join_all((1..world.size()).map(|_| world.recv::<u8>(1))).await;
            die();
        }
        world.barrier().await?;
        let (lock, start) = (locks.lock_shared(1), pscw.start([VICTIM]));
        let (wait, fence) = (pscw.post([VICTIM]).await?.wait(), fences.fence());
        let alltoall = twin.alltoall(twin.buf::<u8>(7)?);
        drop(world.peer(VICTIM)?.send_value(1, 0u8));
        assert_lost(fence.await, VICTIM);
        assert_lost(start.await, VICTIM);
        assert_lost(wait.await, VICTIM);
        assert_lost(alltoall.await, VICTIM);
        let error: Error = lock.await.unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Poisoned, Some(VICTIM)), "{error}");
        // After a death a close waits only for ranks that have made contact, and all need the lock's owner.
        if world.rank() == 1 {
            for rank in (0..world.size()).filter(|rank| ![1, VICTIM].contains(rank)) {
                world.peer(rank)?.recv_value::<u8>(2).await?;
            }
        } else {
            world.peer(1)?.send_value(2, 0u8).await?;
        }
        assert_lost(world.close().await, VICTIM);
        Ok(())
    });
    outcome.ends(KILLED, 6);
}
