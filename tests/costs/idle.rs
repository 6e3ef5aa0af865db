//! A rank with nothing to do sleeps.

use std::time::Duration;

use rma_async::{Condition, Result, Signal, World};

use crate::support::kernel::{KILLED, assert_sleeps, die};
use crate::support::processes::Processes;
use crate::support::{MIB, assert_lost, cases, other};

async fn traffic(world: &World) -> Result<()> {
    let peer = other(world);
    let theirs = peer.alloc::<u8>(MIB).await?;
    let tile = theirs.put_notify(0, world.buf(MIB)?, 1).await?;
    peer.notified(1).await?;
    let (sent, received) = futures::join!(peer.send(2, tile), peer.recv::<u8>(2));
    assert_eq!(sent?.len(), received?.len());
    world.barrier().await
}

fn sleeps_after_traffic(mode: &str, place: &str) {
    let ranks = Processes::ranks(2).env("RMA_PROGRESS_MODE", mode).env("RMA_PROGRESS_PLACE", place);
    let outcome = ranks.join(async |world| {
        traffic(&world).await?;
        tokio::select! {
            _ = world.notified(3) => panic!("nobody notifies"),
            () = assert_sleeps() => world.barrier().await?,
        }
        world.close().await
    });
    outcome.succeeds();
}

cases! { sleeps_after_traffic:
    a_waiting_rank_sleeps_after_traffic("adaptive", "thread");
    a_waiting_rank_sleeps_in_interrupt_mode("interrupt", "thread");
    a_waiting_rank_sleeps_with_progress_on_the_runtime("adaptive", "runtime");
}

#[test]
fn a_rank_that_waits_on_a_word_sleeps_until_the_signal() {
    let outcome = Processes::ranks(2).join(async |world| {
        let (peer, ours) = (other(&world), world.expose(world.buf::<u64>(1)?)?);
        peer.send_value(1, ours.token()).await?;
        let theirs = peer.attach(peer.recv_value(1).await?).await?;
        let mut wait = peer.wait_until(&ours, 0, Condition::Equal(1));
        // The timer that looks for plain puts soon backs off.
        assert!(tokio::time::timeout(Duration::from_millis(300), &mut wait).await.is_err());
        tokio::select! {
            _ = &mut wait => panic!("nobody has signalled"),
            () = assert_sleeps() => world.barrier().await?,
        }
        Signal::store(&theirs, 0, 1u64).send()?;
        wait.await?;
        world.close().await
    });
    outcome.succeeds();
}

fn sleeps_after_a_peer_has_left(leave: fn(World), status: i32, finished: usize) {
    let outcome = Processes::ranks(2).keep_going().join(async |world| {
        traffic(&world).await?;
        if world.rank() == 1 {
            other(&world).recv_value::<u8>(3).await?;
            leave(world);
        } else {
            other(&world).send_value(3, 0u8).await?;
            assert_lost(other(&world).closed().await, 1);
            assert_sleeps().await;
        }
        Ok(())
    });
    outcome.ends(status, finished);
}

cases! { sleeps_after_a_peer_has_left:
    a_rank_sleeps_after_its_peer_drops_its_world(drop, 0, 2);
    a_rank_sleeps_after_its_peer_dies(|_world| die(), KILLED, 1);
}
