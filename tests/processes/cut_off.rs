//! A peer is stopped in the middle of an access to mapped memory, is disconnected, and resumes.

use std::time::Duration;

use rma_async::{Buf, Endpoint, ErrorKind, Reduction, Region, Remote, Result, World};
use tokio::time::timeout;

use crate::support::kernel::{resume, stop};
use crate::support::processes::{alone_on_tokio, job};
use crate::support::{assert_lost, attach_sent, cases};

/// One stripe.
const LEN: usize = 8192;
const WRITERS: usize = 6;

/// Rank 0 stops and disconnects each writer, and then calls `meanwhile`, which resumes it. Each writer does `write` with
/// rising numbers until that fails. The last that succeeded must be in what `meanwhile` has revoked.
fn cut_off(
    write: impl AsyncFn(&Remote<u64>, u64) -> Result<()>,
    meanwhile: impl AsyncFn(Region<Buf<u64>>, u32) -> Result<Buf<u64>>,
) {
    // The last rank passes on what a writer can no longer tell rank 0.
    job(2 + WRITERS as u32, async |world: World| {
        let (owner, relay) = (world.peer(0)?, world.peer(WRITERS + 1)?);
        if world.rank() == 0 {
            for writer in (1..=WRITERS).map(|rank| world.peer(rank).unwrap()) {
                let region = world.expose(world.buf::<u64>(LEN)?)?;
                writer.send_value(1, region.token()).await?;
                let pid = writer.recv_value(2).await?;
                std::thread::sleep(Duration::from_millis(5));
                stop(pid);
                writer.disconnect();
                let kept = meanwhile(region, pid).await?;
                let acknowledged: u64 = relay.recv_value(3).await?;
                assert!(
                    kept.iter().all(|&element| element >= acknowledged),
                    "write {acknowledged} is lost"
                );
            }
        } else if world.rank() <= WRITERS {
            let (remote, mut number) = (attach_sent::<u64>(&owner, 1).await?, 1);
            owner.send_value(2, std::process::id()).await?;
            let failure = loop {
                match write(&remote, number).await {
                    Ok(()) => number += 1,
                    failure => break failure,
                }
            };
            assert_lost(failure, 0);
            relay.send_value(3, number - 1).await?;
            relay.recv_value::<u8>(4).await?;
        } else {
            for writer in (1..=WRITERS).map(|rank| world.peer(rank).unwrap()) {
                owner.send_value(3, writer.recv_value::<u64>(3).await?).await?;
                writer.send_value(4, 0u8).await?;
            }
            // Rank 0 ends without closing, once it has all that.
            assert_lost(owner.closed().await, 0);
        }
        Ok(())
    });
}

fn a_write_that_succeeds_is_in_what_revoke_returns(way: usize) {
    let write = async |remote: &Remote<u64>, number| match way {
        0 => remote.put_slice(0, &[number; LEN]).await,
        _ => remote.accumulate_slice(0, &[1; LEN], Reduction::SUM).await,
    };
    cut_off(write, async |region, pid| region.revoke().await.inspect(|_| resume(pid)));
}

cases! { a_write_that_succeeds_is_in_what_revoke_returns:
    a_put_that_succeeds_is_in_what_revoke_returns(0);
    an_accumulate_that_succeeds_is_in_what_revoke_returns(1);
}

#[test]
fn a_late_accumulate_never_undoes_an_update_that_succeeded() {
    const OURS: u64 = 1 << 40;
    let write =
        async |remote: &Remote<u64>, _| remote.accumulate_slice(0, &[1; LEN], Reduction::SUM).await;
    cut_off(write, async |region, pid| {
        let add = || region.accumulate_slice(0, &[OURS; LEN], Reduction::SUM);
        let first = timeout(Duration::from_secs(20), add()).await.expect("it does not wait");
        resume(pid);
        if let Err(error) = first {
            assert_eq!(error.kind(), ErrorKind::Poisoned, "{error}");
            // The stripe is free again once the writer has left it. A long accumulate that fails
            // just then may be applied in part, so it cannot serve to find out.
            while region.fetch_add(0, 0).await.is_err() {}
            add().await?;
        }
        std::thread::sleep(Duration::from_millis(20));
        let kept = region.revoke().await?;
        assert_eq!(kept.iter().map(|element| element / OURS).find(|&times| times != 1), None);
        Ok(kept)
    });
}

#[test]
fn an_update_that_races_with_a_revoke_succeeds_exactly_if_it_is_applied() {
    alone_on_tokio(async {
        let (server, client) = (Endpoint::new()?, Endpoint::new()?);
        let listener = server.listen("127.0.0.1:0")?;
        let (to_server, _to_client) =
            futures::try_join!(client.connect(listener.address()), listener.accept())?;
        for round in 0..100 {
            let region = server.expose(server.buf::<u64>(1)?)?;
            let (remote, client) = (to_server.attach(region.token()).await?, client.clone());
            let add = async move || match round % 2 {
                0 => remote.fetch_add(0, 1).await.is_ok(),
                _ => remote
                    .get_accumulate(0, client.buf_from(&[1]).unwrap(), Reduction::SUM)
                    .await
                    .is_ok(),
            };
            let adder = std::thread::spawn(move || {
                (0..).take_while(|_| futures::executor::block_on(add())).count()
            });
            while region.load(0).await? == 0 {}
            assert_eq!(region.revoke().await?[0], adder.join().unwrap() as u64);
        }
        Ok(())
    });
}
