//! A job that is stuck says why.

use std::time::Duration;

use futures::FutureExt;
use rma_async::{Endpoint, OperationKind as Kind};

use crate::support::kernel::{resume, stop};
use crate::support::processes::{Processes, job};
use crate::support::{MIB, ON_FABRIC, ON_NETWORK, assert_lost, attach_sent, other, settles_at};

const LIMIT: Duration = Duration::from_millis(100);
/// Long enough for a warning, however busy the machine is.
const STALL: Duration = Duration::from_millis(1500);

#[test]
fn a_stall_is_logged_once_with_what_is_pending() {
    let outcome = Processes::ranks(2).env("RMA_STALL_WARN", " 100 MS").join(async |world| {
        world.barrier().await?;
        if world.rank() == 0 {
            other(&world).recv_into(7, world.buf::<u64>(3)?).await?;
        } else {
            std::thread::sleep(STALL);
            other(&world).send_value(7, 0u64).await?;
        }
        world.close().await
    });
    outcome.succeeds();
    outcome.says("rank 0: nothing has moved for ");
    outcome.says(" s old: waits for a matching message");
    assert_eq!(outcome.output().matches("rank 0:   receive, rank 1, tag 7, 24 bytes, ").count(), 1);
}

#[test]
fn a_server_with_no_client_is_not_stuck_and_its_watch_ends_with_it() {
    let outcome = Processes::one().run(|| {
        let threads = || crate::support::procfs::Holdings::now().threads;
        let (before, server) =
            (threads(), Endpoint::builder().stall_warn(LIMIT).endpoint().unwrap());
        let accept =
            server.listen("127.0.0.1:0").map(|listener| (listener.accept(), listener)).unwrap();
        settles_at(true, || server.pending()[0].age() > 4 * LIMIT);
        assert!(server.stats().wake_ups() < 20);
        drop((accept, server));
        settles_at(before, threads);
    });
    outcome.succeeds();
    assert!(!outcome.output().contains("nothing has moved"));
}

#[test]
fn what_waits_on_a_stopped_peer_names_it_and_what_it_could_reach_is_retired() {
    job(2, async |world| {
        let (peer, region) = (other(&world), world.expose(world.buf::<u64>(MIB)?)?);
        peer.send_value(1, region.token()).await?;
        let remote = attach_sent::<u64>(&peer, 1).await?;
        if world.rank() == 1 {
            let _leased = peer.alloc::<u8>(1).await?;
            peer.send_value(2, std::process::id()).await?;
            assert_lost(peer.closed().await, 0);
            return Ok(());
        }
        let (pid, endpoint) = (peer.recv_value(2).await?, world.endpoint());
        stop(pid);
        let mut expected = vec![(Kind::Alloc, 64), (Kind::Send, 8 * MIB)];
        let waits = (peer.alloc::<u8>(64), peer.send(3, world.buf::<u64>(MIB)?));
        // Within a host the rest needs nothing of the peer.
        if ON_NETWORK {
            drop((
                remote.put_value(0, 1),
                remote.get_vec(0, 2),
                remote.swap(0, 1),
                peer.flush(),
                region.revoke(),
            ));
            expected.extend([(Kind::Put, 8), (Kind::Get, 16), (Kind::Atomic, 8), (Kind::Flush, 0)]);
            expected.extend(ON_FABRIC.then_some((Kind::Revoke, 8 * MIB)));
        }
        let pending = endpoint.pending();
        assert!(
            pending.len() == expected.len() && pending.iter().all(|it| it.rank() == Some(1)),
            "{pending:#?}"
        );
        for wanted in expected {
            assert!(
                pending.iter().any(|it| (it.kind(), it.bytes()) == wanted),
                "{wanted:?}: {pending:#?}"
            );
        }
        peer.disconnect();
        assert_lost(waits.0.now_or_never().unwrap(), 1);
        resume(pid);
        // A mapped peer is seen to be outside its lease.
        settles_at(ON_FABRIC, || endpoint.stats().heap_retired() >= MIB as u64);
        assert!(endpoint.stats().wake_ups() > 0);
        Ok(())
    });
}
