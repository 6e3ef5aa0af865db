//! A network that fails loses the peer in time and says what to do. A stopped peer is not lost.

use std::time::{Duration, Instant};

use rma_async::{Address, Endpoint, ErrorKind, Result, World};
use signal_hook::consts::SIGSTOP;
use signal_hook::low_level::raise;
use tokio::time::timeout;

use super::network::{Network, across_hosts, dead_end};
use crate::support::kernel::resume;
use crate::support::processes::Processes;
use crate::support::{assert_fails, cases, other, procfs, settles_at};
use crate::traffic::{LEN, assert_all_lost, assert_lost_saying, exchange_regions};

const TIMEOUT: Duration = Duration::from_secs(2);
/// Allows for a busy machine, and is still too soon for the default timeout to have struck.
const IN_TIME: Duration = Duration::from_secs(6);

pub fn two_ranks() -> Processes {
    Processes::ranks(2).env("RMA_PEER_TIMEOUT", format!("{TIMEOUT:?}"))
}

/// Signals this very thread. A signal to the process goes to its main thread, and until that has run, this one runs on.
pub fn stop_self() {
    raise(SIGSTOP).unwrap();
}

/// Waits until rank 1 has stopped itself, and gives its process.
pub fn stopped_peer() -> u32 {
    let pid = Network::current().process_of(1);
    settles_at(true, || procfs::is_stopped(pid));
    pid
}

/// A barrier that needs no network. A rank that left early would be reported by the launcher, and
/// the other would not have to notice anything by itself.
pub fn meet(world: &World) {
    if world.rank() == 1 { stop_self() } else { resume(stopped_peer()) }
}

#[track_caller]
pub fn assert_in_time(start: Instant) {
    assert!(start.elapsed() < IN_TIME, "the loss took {:?}", start.elapsed());
}

fn a_partition_loses_the_peer(is_busy: bool) {
    let outcome = across_hosts(two_ranks(), drop, async |world| {
        let (_region, remote) = exchange_regions(&world).await?;
        meet(&world);
        let (start, rank) = (Instant::now(), world.rank());
        // On a thread, so that transfers go on up to the moment of the cut.
        let cutting = std::thread::spawn(move || {
            if rank == 0 {
                std::thread::sleep(Duration::from_millis(200));
                Network::current().filter("drop");
            }
        });
        assert_all_lost(&world, &remote, is_busy, "RMA_PEER_TIMEOUT").await?;
        assert_in_time(start);
        cutting.join().unwrap();
        meet(&world);
        let peer = other(&world);
        assert_lost_saying(world.close().await, &peer, "");
        Ok(())
    });
    outcome.succeeds();
}

cases! { a_partition_loses_the_peer:
    a_partition_while_idle_fails_every_waiter(false);
    a_partition_amid_transfers_fails_every_waiter(true);
}

#[test]
fn a_partition_ends_a_connection_within_the_default_time() {
    let outcome = across_hosts(Processes::ranks(2), drop, async |world| {
        let (rank, endpoint) = (world.rank(), Endpoint::new()?);
        let listener = endpoint.listen(&format!("198.51.100.{}:0", rank + 1))?;
        other(&world).send_slice(1, listener.address().to_string().as_bytes()).await?;
        let address: Address =
            std::str::from_utf8(&other(&world).recv::<u8>(1).await?).unwrap().parse()?;
        let peer = if rank == 0 { listener.accept() } else { endpoint.connect(&address) }.await?;
        let (mut reader, mut writer) =
            (peer.pipe_reader::<u8>("pipe", 64)?, peer.pipe_writer::<u8>("pipe").await?);
        writer.send([1]).await?;
        let _held = reader.recv().await?;
        meet(&world);
        if rank == 0 {
            Network::current().filter("drop");
        }
        let start = Instant::now();
        let (read, written, closed) =
            futures::join!(reader.recv(), writer.send([2]), peer.closed());
        assert!(
            start.elapsed() < Duration::from_secs(10) + IN_TIME - TIMEOUT,
            "{:?}",
            start.elapsed()
        );
        for result in [read.map(drop), written, closed] {
            assert_lost_saying(result, &peer, "RMA_PEER_TIMEOUT");
        }
        let unanswered =
            Endpoint::builder().peer_timeout(TIMEOUT).endpoint()?.connect(&address).await;
        assert_fails(unanswered.clone(), ErrorKind::Refused, address.host());
        assert_fails(unanswered, ErrorKind::Refused, "RMA_PEER_TIMEOUT");
        meet(&world);
        Ok(())
    });
    outcome.succeeds();
}

/// Has rank 1 stop for longer than a loss could take, with a message and `work` waiting on it.
async fn outlast_a_stop(world: World, work: impl Future<Output = Result<()>>) -> Result<()> {
    let peer = other(&world);
    if world.rank() == 1 {
        stop_self();
        assert!(peer.recv::<u8>(7).await?.iter().all(|&byte| byte == 7));
    } else {
        let pid = stopped_peer();
        let message = peer.send_slice(7, &vec![7u8; LEN]);
        let mut both = std::pin::pin!(async { futures::try_join!(message, work) });
        let early = timeout(TIMEOUT * 5 / 2, &mut both).await;
        resume(pid);
        assert!(early.is_err(), "it ended while the peer was stopped: {early:?}");
        both.await?;
    }
    world.close().await
}

#[test]
fn a_stopped_peer_is_not_lost() {
    let outcome = across_hosts(two_ranks(), drop, async |world| {
        let (_region, remote) = exchange_regions(&world).await?;
        // More than the sockets hold, so that the peer's window closes.
        let work = async {
            remote.put_slice(0, &vec![1; LEN]).await?;
            assert!(remote.get_vec(0, LEN).await? == vec![1; LEN]);
            Ok(())
        };
        outlast_a_stop(world, work).await
    });
    outcome.succeeds();
}

#[test]
fn a_peer_stopped_before_first_contact_is_not_lost() {
    let outcome = across_hosts(two_ranks(), drop, async |world| {
        assert_eq!(other(&world).transport_name(), None);
        outlast_a_stop(world, async { Ok(()) }).await
    });
    outcome.succeeds();
}

/// Has host 1 prefer the interface that leads nowhere.
fn mislead(network: Network) {
    network.shell(1, "ip route replace default dev deadend");
    network.filter(&format!("ip daddr {} drop", dead_end(1)));
}

#[test]
fn an_address_that_cannot_be_reached_is_named_with_the_remedy() {
    let outcome = across_hosts(two_ranks(), mislead, async |world| {
        if world.rank() == 0 {
            let (start, peer) = (Instant::now(), other(&world));
            let result = peer.alloc::<u8>(1).await.map(drop);
            assert_in_time(start);
            assert_lost_saying(result.clone(), &peer, &dead_end(1));
            assert_lost_saying(result, &peer, "RMA_INTERFACE");
        }
        meet(&world);
        Ok(())
    });
    outcome.succeeds();
}

#[test]
fn naming_the_interface_overrides_the_default_route() {
    let outcome = across_hosts(two_ranks().env("RMA_INTERFACE", "wire"), mislead, async |world| {
        let _regions = exchange_regions(&world).await?;
        world.close().await
    });
    outcome.succeeds();
}

fn a_firewall_before_the_provider_is_reported(verdict: &str) {
    // The control connection has an ephemeral port, which is far above these.
    let ranks = two_ranks().env("FI_TCP_PORT_LOW_RANGE", 7000).env("FI_TCP_PORT_HIGH_RANGE", 7099);
    let block = |network: Network| network.filter(&format!("tcp dport 7000-7099 {verdict}"));
    let outcome = across_hosts(ranks, block, async |world| {
        let (start, peer) = (Instant::now(), other(&world));
        let error = world.barrier().await.expect_err("no message can arrive");
        assert_in_time(start);
        // Whichever rank notices first hangs up on the other, which may know no more than that.
        eprintln!("{error}");
        assert_lost_saying(Err(error), &peer, "");
        meet(&world);
        Ok(())
    });
    outcome.succeeds();
    outcome.says("RMA_INTERFACE");
}

mod provider {
    use super::*;

    cases! { a_firewall_before_the_provider_is_reported:
        a_provider_port_that_is_silent_is_an_error_with_the_remedy("drop");
        a_provider_port_that_refuses_is_an_error_with_the_remedy("reject with tcp reset");
    }
}
