//! When a rank is killed, all that waits on it fails with an error that names it.

use std::time::{Duration, Instant};

use futures::future::{LocalBoxFuture, join_all};
use futures::{FutureExt, StreamExt};
use rma_async::window::{Fence, Locks, Window};
use rma_async::{Error, ErrorKind, Frozen, Result, World};

use crate::support::kernel::{KILLED, die, kill, stop};
use crate::support::processes::Processes;
use crate::support::service::{Caller, Request};
use crate::support::{MIB, ON_NETWORK, assert_lost, attach_sent, cases, other};

const VICTIM: usize = 1;
const NEVER: u64 = 99;

type Waiter = LocalBoxFuture<'static, Result<()>>;

fn waiter<T, E: Into<Error>>(future: impl Future<Output = Result<T, E>> + 'static) -> Waiter {
    async { future.await.map(drop).map_err(Into::into) }.boxed_local()
}

/// Waits that name no peer, and so need no connection to the victim.
fn waiters_for_anyone(world: &World) -> Result<Vec<Waiter>> {
    let mut stream = world.notifications(NEVER);
    let mut next = waiter(async move { stream.next().await.unwrap() });
    // A stream waits only once it is polled.
    assert!((&mut next).now_or_never().is_none());
    Ok(vec![
        next,
        waiter(world.recv::<u8>(NEVER)),
        waiter(world.recv_into(NEVER, world.buf::<u8>(8)?)),
        waiter(world.notified(NEVER)),
        waiter(world.notified_many(NEVER, 2)),
    ])
}

/// Waits that only the victim's program or progress could end.
fn waiters_for_the_victim(world: &World) -> Result<Vec<Waiter>> {
    let victim = world.peer(VICTIM)?;
    let mut stream = victim.notifications(NEVER);
    Ok(vec![
        waiter(async move { stream.next().await.unwrap() }),
        waiter(victim.recv::<u8>(NEVER)),
        waiter(victim.recv_value::<u8>(NEVER)),
        waiter(victim.recv_into(NEVER, world.buf::<u8>(MIB)?)),
        waiter(victim.notified(NEVER)),
        waiter(victim.notified_many(NEVER, 2)),
        waiter(victim.send(NEVER, world.buf::<u8>(MIB)?)),
        waiter(victim.alloc::<u8>(4 * MIB)),
        waiter(victim.closed()),
        waiter(victim.pipe_writer::<u8>("unread")),
        waiter(Caller::new(victim.clone()).call(&Request::Wait)),
        waiter(world.barrier()),
        waiter(world.split(0, 0)),
    ])
}

async fn assert_all_fail(waiters: Vec<Waiter>) {
    join_all(waiters).await.into_iter().for_each(|result| assert_lost(result, VICTIM));
}

/// Adds to the victim's queue until it refuses more.
async fn fill_queue(world: &World) -> Result<Vec<Waiter>> {
    let (victim, mut waiters) = (world.peer(VICTIM)?, Vec::new());
    // Small messages fill a ring for good, but a socket may yet take one that it has refused. A large one waits for its receive.
    let message = Frozen::from(vec![0u8; if ON_NETWORK { MIB } else { 512 }]);
    loop {
        let mut send = victim.send(NEVER, message.clone());
        match futures::poll!(tokio::task::unconstrained(&mut send)) {
            std::task::Poll::Pending => waiters.push(waiter(send)),
            std::task::Poll::Ready(Ok(_)) => {}
            std::task::Poll::Ready(Err(error)) => {
                assert_eq!(error.error().kind(), ErrorKind::QueueFull, "{error}");
                waiters.push(waiter(victim.ready()));
                return Ok(waiters);
            }
        }
    }
}

fn fails_every_waiter(is_queue_full: bool, mode: &str, place: &str) {
    let ranks = Processes::ranks(2).keep_going().env("RMA_QUEUE_LIMIT", 500);
    let ranks = ranks.env("RMA_PROGRESS_MODE", mode).env("RMA_PROGRESS_PLACE", place);
    let outcome = ranks.join(async |world| {
        let peer = other(&world);
        let (fences, locks) =
            (Window::<u8, Fence>::allocate(&world, 1), Window::<u8, Locks>::allocate(&world, 1));
        let (fences, locks) = (fences.await?, locks.await?);
        let (mut reader, mut writer) =
            (peer.pipe_reader::<u8>("pipe", 64)?, peer.pipe_writer::<u8>("pipe").await?);
        if world.rank() == VICTIM {
            let _held = locks.lock_local().await?;
            let regions = [world.expose(world.buf::<u64>(MIB)?)?, world.expose(world.buf(1)?)?];
            for region in &regions {
                peer.send_value(1, region.token()).await?;
            }
            peer.send_value(2, std::process::id()).await?;
            return peer.closed().await;
        }
        let remote = attach_sent::<u64>(&peer, 1).await?;
        let unattached = peer.recv_value::<rma_async::Token<u64>>(1).await?;
        let pid = peer.recv_value(2).await?;
        let (gift, mut batch) = (peer.alloc::<u8>(1).await?, peer.batch());
        batch.put(&gift, 0, &[1])?;
        writer.send([1]).await?;
        stop(pid);
        let mut waiters = waiters_for_anyone(&world)?;
        waiters.extend(waiters_for_the_victim(&world)?);
        waiters.extend([
            waiter(peer.attach(unattached)),
            waiter(locks.lock(VICTIM)),
            waiter(fences.fence()),
            waiter(async move { reader.recv().await }),
            waiter(async move { writer.send([2]).await }),
        ]);
        // On shared memory a delivery needs nothing of its receiver.
        waiters.extend(ON_NETWORK.then(|| waiter(gift.deliver(NEVER))));
        if is_queue_full {
            waiters.extend(fill_queue(&world).await?);
        }
        let killing = async {
            tokio::time::sleep(Duration::from_millis(20)).await;
            kill(pid);
            Instant::now()
        };
        let ((), killed) = futures::join!(assert_all_fail(waiters), killing);
        assert!(killed.elapsed() < Duration::from_secs(1), "it took {:?}", killed.elapsed());

        assert_all_fail(waiters_for_the_victim(&world)?).await;
        assert_lost(remote.put_value(0, 1).await, VICTIM);
        assert_lost(remote.fetch_add(0, 1).await, VICTIM);
        assert_lost(remote.get(0, world.buf(MIB)?).await, VICTIM);
        assert_lost(world.close().await, VICTIM);
        Ok(())
    });
    outcome.ends(KILLED, 1);
}

cases! { fails_every_waiter:
    a_death_while_idle_fails_every_waiter(false, "adaptive", "thread");
    a_death_with_a_full_queue_fails_every_waiter(true, "adaptive", "thread");
    a_death_is_seen_while_polling(true, "poll", "thread");
    a_death_is_seen_on_interrupts(true, "interrupt", "thread");
    a_death_is_seen_on_the_runtime(true, "adaptive", "runtime");
    a_death_is_seen_with_no_progress_task(true, "adaptive", "manual");
}

#[test]
fn a_death_reaches_ranks_that_never_talked_to_the_victim() {
    let outcome = Processes::ranks(6).keep_going().join(async |world| {
        // Word that everybody waits passes from rank 2 upwards, round to 0, and so to the victim.
        let (rank, size) = (world.rank(), world.size());
        let waiters = waiters_for_anyone(&world)?;
        if rank != VICTIM + 1 {
            world.peer((rank + size - 1) % size)?.recv_value::<u8>(1).await?;
        }
        if rank == VICTIM {
            die();
        }
        let sent = world.peer((rank + 1) % size)?.send_value(1, 0u8);
        assert_all_fail(waiters).await;
        sent.await?;
        assert_all_fail(waiters_for_the_victim(&world)?).await;
        assert_lost(world.close().await, VICTIM);
        Ok(())
    });
    outcome.ends(KILLED, 5);
}

#[test]
fn a_loop_of_puts_that_never_waits_still_sees_a_death() {
    let outcome = Processes::ranks(2).keep_going().join(async |world| {
        let peer = other(&world);
        if world.rank() == VICTIM {
            peer.recv_value::<u8>(1).await?;
            die();
        }
        let theirs = peer.alloc::<u64>(1).await?;
        peer.send_value(1, 0u8).await?;
        while theirs.put_value(0, 1).await.is_ok() {}
        assert_lost(theirs.put_value(0, 1).await, VICTIM);
        Ok(())
    });
    outcome.ends(KILLED, 1);
}
