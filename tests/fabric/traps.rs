//! Ways in which libfabric would let a program down, if it were left to itself.

use std::process::{Command, Stdio};
use std::time::Duration;

use futures::future::join_all;
use rma_async::window::{Pscw, Window};
use rma_async::{ErrorKind, Remote, Result, World};
use tokio::time::timeout;

use crate::support::kernel::{KILLED, assert_sleeps, die, kill, resume, stop};
use crate::support::processes::{Processes, job};
use crate::support::{MIB, assert_fails, assert_lost, attach_sent, cases, other, procfs};

const MOMENT: Duration = Duration::from_millis(100);
const TARGET: usize = 1;

/// The target exposes `len` words and waits for the other rank to close or leave.
async fn serve(world: World, len: usize) -> Result<()> {
    let (peer, region) = (other(&world), world.expose(world.buf::<u64>(len)?)?);
    peer.send_value(1, region.token()).await?;
    peer.send_value(2, std::process::id()).await?;
    if peer.closed().await.is_ok() { world.close().await } else { Ok(()) }
}

async fn reach(world: &World) -> Result<(Remote<u64>, u32)> {
    Ok((attach_sent(&other(world), 1).await?, other(world).recv_value(2).await?))
}

#[test]
fn a_put_to_a_stopped_peer_waits_asleep_until_it_is_visible() {
    let outcome = Processes::ranks(2).env("RMA_PEER_TIMEOUT", "2s").join(async |world| {
        if world.rank() == TARGET {
            return serve(world, 8 * MIB).await;
        }
        let (remote, pid) = reach(&world).await?;
        stop(pid);
        let mut small = [remote.put(0, world.buf(1)?), remote.put_notify(0, world.buf(1)?, 1)];
        let large = remote.put(0, world.buf(8 * MIB)?);
        for _ in 0..2 {
            assert_sleeps().await;
        }
        for put in &mut small {
            assert!(timeout(MOMENT, put).await.is_err());
        }
        resume(pid);
        futures::future::try_join_all(small.into_iter().chain([large])).await?;
        world.close().await
    });
    outcome.succeeds();
}

#[test]
fn transfers_and_atomics_in_flight_fail_when_the_target_is_killed() {
    let outcome = Processes::ranks(2).keep_going().join(async |world| {
        if world.rank() == TARGET {
            return serve(world, MIB).await;
        }
        let (remote, pid) = reach(&world).await?;
        stop(pid);
        let atomics: Vec<_> = (0..2_000).map(|_| remote.fetch_add(0, 1)).collect();
        let mut transfers = Vec::new();
        for len in [1, MIB, 1, MIB, MIB, MIB] {
            transfers.extend([remote.get(0, world.buf(len)?), remote.put(0, world.buf(len)?)]);
        }
        kill(pid);
        join_all(atomics).await.into_iter().for_each(|result| assert_lost(result, TARGET));
        join_all(transfers).await.into_iter().for_each(|result| assert_lost(result, TARGET));
        assert_sleeps().await;
        Ok(())
    });
    outcome.ends(KILLED, 1);
}

fn ends_with_a_read_half_received(kills: bool) {
    const LEN: usize = 16 * MIB;
    let outcome = Processes::ranks(2).keep_going().join(async |world| {
        if world.rank() == TARGET {
            return serve(world, LEN).await;
        }
        let (remote, pid) = reach(&world).await?;
        // A piece is larger than what the kernel buffers at first, so a stop nearly always splits one.
        let get = loop {
            let mut get = remote.get(0, world.buf(LEN)?);
            tokio::time::sleep(Duration::from_millis(3)).await;
            stop(pid);
            if timeout(MOMENT, &mut get).await.is_err() {
                break get;
            }
            resume(pid);
        };
        if kills {
            kill(pid);
            assert_lost(get.await, TARGET);
            world.abort();
        } else {
            world.abort();
            assert_lost(get.await, 0);
            resume(pid);
        }
        Ok(())
    });
    if kills { outcome.ends(KILLED, 1) } else { outcome.succeeds() }
}

cases! { ends_with_a_read_half_received:
    going_down_with_a_read_half_received_does_not_crash(false);
    a_death_with_a_read_half_received_does_not_crash(true);
}

#[test]
fn a_bad_range_or_a_revoked_key_never_reaches_the_provider_and_harms_nothing_behind_it() {
    job(2, async |world| {
        let peer = other(&world);
        let [kept, revoked] =
            [(); 2].map(|()| world.expose(world.buf::<u8>(MIB).unwrap()).unwrap());
        peer.send_value(1, kept.token()).await?;
        peer.send_value(1, revoked.token()).await?;
        let (good, stale) =
            (attach_sent::<u8>(&peer, 1).await?, attach_sent::<u8>(&peer, 1).await?);
        world.barrier().await?;
        revoked.revoke().await?;
        world.barrier().await?;
        let data = vec![7; MIB];
        let (beyond, late, behind) =
            (good.put_slice(1, &data), stale.put_slice(0, &data), good.put_slice(0, &data));
        assert_fails(beyond.await, ErrorKind::OutOfBounds, "do not fit");
        assert_fails(late.await, ErrorKind::Revoked, "stale handle");
        behind.await?;
        assert!(good.get_vec(0, MIB).await? == data);
        world.close().await
    });
}

#[test]
fn messages_sent_just_before_the_process_exits_arrive() {
    const COUNT: u64 = 200;
    job(2, async |world| {
        let peer = other(&world);
        for index in 0..COUNT {
            match world.rank() {
                0 => peer.send_slice(1, &[index; 512]).await?,
                _ => assert_eq!(*peer.recv::<u64>(1).await?, [index; 512]),
            }
        }
        Ok(())
    });
}

#[test]
fn a_death_is_seen_though_a_child_holds_the_providers_sockets() {
    let outcome = Processes::ranks(2).keep_going().join(async |world| {
        let peer = other(&world);
        if world.rank() == TARGET {
            let region = world.expose(world.buf::<u64>(1)?)?;
            peer.send_value(1, region.token()).await?;
            peer.recv_value::<u8>(3).await?;
            let child = Command::new("sleep")
                .arg("100")
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn();
            peer.send_value(2, child.unwrap().id()).await?;
            peer.recv_value::<u8>(3).await?;
            die();
        }
        let remote = attach_sent::<u64>(&peer, 1).await?;
        peer.send_value(3, 0u8).await?;
        let child = peer.recv_value(2).await?;
        peer.send_value(3, 0u8).await?;
        while remote.get_value(0).await.is_ok() {}
        assert_lost(peer.closed().await, TARGET);
        assert!(!procfs::has_ended(child));
        Ok(())
    });
    outcome.ends(KILLED, 1);
}

/// Rank 0 takes the first and the last of `2 * turns + 1`. Rank 1 then makes no progress until that has resolved.
async fn take_turns(
    world: &World,
    turns: u64,
    mut take_turn: impl AsyncFnMut(u64, bool, &Remote<u64>, &Remote<u64>) -> Result<()>,
) -> Result<()> {
    let (peer, ours) = (other(world), world.expose(world.buf::<u64>(2)?)?);
    peer.send_value(1, ours.token()).await?;
    let theirs = attach_sent::<u64>(&peer, 1).await?;
    for turn in 0..2 * turns + 1 {
        take_turn(turn, turn % 2 == world.rank() as u64, &ours, &theirs).await?;
    }
    if world.rank() == 0 {
        theirs.store(1, 1).await?;
    }
    // Reading one's own region makes no progress.
    while world.rank() == 1 && ours.load(1).await? == 0 {
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

#[test]
fn the_last_message_of_an_exchange_resolves_though_its_receiver_goes_off_to_compute() {
    job(2, async |world| {
        let (peer, mut ball) = (other(&world), Some(world.buf::<u64>(13_000)?));
        take_turns(&world, 600, async |turn, is_ours, _, _| {
            let mut held = ball.take().unwrap();
            if is_ours {
                held[12_999] = turn;
                held = peer.send(2, held).await?;
            } else {
                held = peer.recv_into(2, held).await?.into_buffer();
            }
            assert_eq!(ball.insert(held)[12_999], turn);
            Ok(())
        })
        .await?;
        world.close().await
    });
}

#[test]
fn the_last_post_of_an_exchange_arrives_though_its_rank_goes_off_to_compute() {
    const TURNS: u64 = 2_000;
    job(2, async |world| {
        let mut window = Some(Window::<u64, Pscw>::allocate(&world, 1).await?);
        let (peer, mut last) = (other(&world).rank(), None);
        take_turns(&world, TURNS, async |turn, is_ours, _, _| {
            let exposure = window.take().unwrap().post([peer]).await?;
            if is_ours || turn < 2 * TURNS {
                let access = exposure.start([peer]).await?;
                drop(access.target(peer).await?.put_value(0, turn));
                access.complete().await?;
            }
            match turn < 2 * TURNS {
                true => assert_eq!(window.insert(exposure.wait().await?)[0], turn),
                false => last = Some(exposure),
            }
            Ok(())
        })
        .await?;
        if world.rank() == 1 {
            assert_eq!(*last.take().unwrap().wait().await?, [2 * TURNS]);
        }
        world.close().await
    });
}

#[test]
fn a_rank_that_aborts_straight_after_a_post_can_still_be_driven() {
    job(2, async |world| {
        let window = Window::<u64, Pscw>::allocate(&world, 1).await?;
        let (peer, endpoint) = (other(&world), world.endpoint().clone());
        if world.rank() == 0 {
            _ = peer.closed().await;
            return Ok(());
        }
        let exposure = window.post([0]).await?;
        world.abort();
        assert!(!endpoint.progress() && exposure.wait().await.is_err());
        Ok(())
    });
}

#[test]
fn the_last_put_of_an_exchange_resolves_though_its_target_goes_off_to_compute() {
    job(2, async |world| {
        take_turns(&world, 5_000, async |turn, is_ours, ours, theirs| {
            if is_ours {
                theirs.put_notify(0, world.buf_from(&[turn])?, 2).await?;
            } else {
                other(&world).notified(2).await?;
                assert_eq!(ours.get_value(0).await?, turn);
            }
            Ok(())
        })
        .await?;
        world.close().await
    });
}
