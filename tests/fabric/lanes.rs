//! Lanes between real processes.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures::executor::block_on;
use futures::future::{join_all, try_join_all};
use rma_async::{Reduction, Remote, Result, World};

use crate::support::kernel::{KILLED, assert_sleeps, die, kill, leave_room_for_files, stop};
use crate::support::processes::Processes;
use crate::support::{MIB, assert_lost, attach_sent, cases, other, procfs, settles_at};

fn with_lanes(policy: &str) -> Processes {
    Processes::ranks(2).keep_going().env("RMA_LANE_POLICY", policy).env("RMA_LANE_LIMIT", 3)
}

/// The region that the other rank has sent, in a lane other than the first.
async fn in_a_new_lane(world: &World) -> Result<Remote<u64>> {
    let remote = attach_sent::<u64>(&other(world), 1).await?;
    let mut lane = world.endpoint().lane()?;
    while world.endpoint().resources().lanes() == 1 {
        lane = world.endpoint().lane()?;
    }
    remote.on(&lane)
}

fn is_driven_and_then_sleeps(policy: &str, mode: &str, place: &str) {
    let ranks = with_lanes(policy).env("RMA_PROGRESS_MODE", mode).env("RMA_PROGRESS_PLACE", place);
    let outcome = ranks.join(async |world| {
        let (peer, region) = (other(&world), world.expose(world.buf::<u64>(MIB)?)?);
        if world.rank() == 1 {
            peer.send_value(1, region.token()).await?;
            while region.get_vec(MIB - 2, 2).await? != [7, 1000] {
                tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            }
            peer.send_value(2, 0u8).await?;
        } else {
            let remote = in_a_new_lane(&world).await?;
            // None of these is polled until the target has seen it all.
            let large = remote.accumulate(0, world.buf_from(&vec![7; MIB - 1])?, Reduction::SUM);
            let small: Vec<_> = (0..1000).map(|_| remote.fetch_add(MIB - 1, 1)).collect();
            peer.recv_value::<u8>(2).await?;
            large.await?;
            assert!(join_all(small).await.iter().all(Result::is_ok));
        }
        assert_sleeps().await;
        world.close().await
    });
    outcome.succeeds();
}

cases! { is_driven_and_then_sleeps:
    the_progress_thread_drives_a_lane_that_nobody_polls("scalable", "adaptive", "thread");
    so_it_does_on_interrupts("scalable", "interrupt", "thread");
    so_does_a_task_on_the_runtime("dedicated", "adaptive", "runtime");
}

#[test]
fn the_death_of_its_target_fails_all_that_is_in_a_lane() {
    let outcome = with_lanes("scalable").join(async |world| {
        let (peer, region) = (other(&world), world.expose(world.buf::<u64>(MIB)?)?);
        if world.rank() == 1 {
            peer.send_value(1, region.token()).await?;
            peer.send_value(2, std::process::id()).await?;
            return peer.closed().await;
        }
        let (remote, pid) = (in_a_new_lane(&world).await?, peer.recv_value(2).await?);
        remote.store(0, 1).await?;
        stop(pid);
        let mut batch = peer.batch();
        (0..1000).try_for_each(|at| batch.put(&remote, at, &[1]))?;
        let (batch, get, add) =
            (batch.finish(), remote.get(0, world.buf(MIB)?), remote.fetch_add(0, 1));
        let sum = remote.accumulate(0, world.buf(MIB)?, Reduction::SUM);
        drop(remote.put_value(0, 1));
        let (flush, collective) = (world.flush(), world.allreduce_value(1u32, Reduction::SUM));
        kill(pid);
        assert_lost(batch.await, 1);
        assert_lost(get.await, 1);
        assert_lost(add.await, 1);
        assert_eq!(sum.await.unwrap_err().into_buffer().unwrap().len(), MIB);
        assert_lost(flush.await, 1);
        assert_lost(collective.await, 1);
        assert_lost(world.close().await, 1);
        Ok(())
    });
    outcome.ends(KILLED, 1);
}

#[test]
fn a_target_outlives_an_origin_that_dies_with_its_lanes_busy() {
    let outcome = with_lanes("dedicated").join(async |world| {
        let (peer, region) = (other(&world), world.expose(world.buf::<u64>(MIB)?)?);
        if world.rank() == 1 {
            let remote = in_a_new_lane(&world).await?;
            remote.store(0, 1).await?;
            drop(remote.put(1, world.buf(MIB - 1)?));
            die();
        }
        let fds = world.endpoint().resources().fds();
        peer.send_value(1, region.token()).await?;
        assert_lost(peer.closed().await, 1);
        settles_at(true, || world.endpoint().resources().fds() <= fds);
        assert_eq!(region.revoke().await?[0], 1);
        Ok(())
    });
    outcome.ends(KILLED, 1);
}

#[test]
fn the_last_messages_of_a_rank_arrive_though_a_lane_is_first_to_see_it_leave() {
    const MESSAGES: u64 = 300;
    let ranks = with_lanes("scalable").env("RMA_PROGRESS_PLACE", "manual");
    let outcome = ranks.join(async |world| {
        let (peer, region) = (other(&world), world.expose(world.buf::<u64>(1)?)?);
        if world.rank() == 1 {
            peer.send_value(1, region.token()).await?;
            peer.recv_value::<u8>(2).await?;
            for number in 0..MESSAGES {
                peer.send_value(3, number).await?;
            }
            return Ok(());
        }
        let remote = in_a_new_lane(&world).await?;
        remote.store(0, 1).await?;
        peer.send_value(2, 0u8).await?;
        // With no progress task, these drive their own lane alone.
        while remote.fetch_add(0, 1).await.is_ok() {}
        for number in 0..MESSAGES {
            assert_eq!(peer.recv_value::<u64>(3).await?, number);
        }
        assert_lost(peer.closed().await, 1);
        Ok(())
    });
    outcome.succeeds();
}

#[test]
fn a_thread_whose_lane_cannot_dial_goes_on_in_the_first() {
    let outcome = with_lanes("dedicated").join(async |world| {
        let (peer, region) = (other(&world), world.expose(world.buf::<u64>(1)?)?);
        peer.send_value(1, region.token()).await?;
        let counter = attach_sent::<u64>(&peer, 1).await?;
        if world.rank() == 0 {
            // All are opened now, and the next thread is given one that has dialled nobody.
            (0..4).try_for_each(|_| world.endpoint().lane().map(drop))?;
            let _no_files = leave_room_for_files(0);
            for count in 0..100 {
                counter.put_value(0, count).await?;
                assert_eq!(counter.get_value(0).await?, count);
            }
        }
        world.barrier().await?;
        world.close().await
    });
    outcome.succeeds();
}

fn six_threads_come_to_have(policy: &str, limit: usize, lanes: usize, domains: usize) {
    let outcome = with_lanes(policy).env("RMA_LANE_LIMIT", limit).join(async |world| {
        let region = world.expose(world.buf::<u64>(6)?)?;
        let slots = world.peer(1)?.attach(world.broadcast_value(1, region.token()).await?).await?;
        let resources = || world.endpoint().resources();
        let (before, is_over, mut last) = (resources(), AtomicBool::new(false), [0; 6]);
        if world.rank() == 0 {
            let files = procfs::open_files("self").len();
            let put = |slot| {
                let rounds = (1..).take_while(|&round| round < 20 || !is_over.load(SeqCst));
                let round = |&round: &u64| {
                    block_on(try_join_all((0..8).map(|_| slots.put_value(slot, round)))).unwrap();
                };
                rounds.inspect(round).max().unwrap()
            };
            last = std::thread::scope(|scope| {
                let threads = [0, 1, 2, 3, 4, 5].map(|slot| scope.spawn(move || put(slot)));
                settles_at(lanes, || resources().lanes());
                is_over.store(true, SeqCst);
                threads.map(|thread| thread.join().unwrap())
            });
            let now = resources();
            assert_eq!((now.lanes(), now.endpoints(), now.queues()), (lanes, lanes, lanes));
            let is_native_tcp = world.endpoint().transport_name().ends_with("tcp");
            assert_eq!(now.domains(), if is_native_tcp { lanes } else { domains });
            assert!(now.fds() - before.fds() <= procfs::open_files("self").len() - files);
        }
        assert_eq!(world.broadcast_value(0, last).await?[..], slots.get_vec(0, 6).await?);
        world.barrier().await?;
        world.close().await
    });
    outcome.succeeds();
}

cases! { six_threads_come_to_have:
    threads_that_share_open_no_lane("shared", 3, 1, 1);
    threads_that_collide_get_lanes_in_one_domain_up_to_the_limit("scalable", 3, 3, 1);
    dedicated_threads_get_a_domain_each("dedicated", 128, 6, 6);
}
