//! TCP works through the networks that users have, and a path that is broken is an error.

use rma_async::{Address, Builder, Encryption, Endpoint, Peer, Result, World};

use super::faults::{assert_in_time, meet, stop_self, stopped_peer, two_ranks};
use super::network::{Network, across_hosts};
use crate::support::kernel::resume;
use crate::support::{cases, other};
use crate::traffic::{LEN, assert_lost_saying, exchange_regions};

/// Rank 0 listens `at` and rank 1 connects, each with its `builder`. Then each writes to the other.
async fn connect(world: &World, builder: Builder, at: &str) -> Result<Peer> {
    let endpoint = builder.endpoint()?;
    let peer = if world.rank() == 0 {
        let listener = endpoint.listen(at)?;
        other(world).send_slice(1, listener.address().to_string().as_bytes()).await?;
        listener.accept().await?
    } else {
        let address: Address =
            std::str::from_utf8(&other(world).recv::<u8>(1).await?).unwrap().parse()?;
        endpoint.connect(&address).await?
    };
    let gift = peer.alloc::<u8>(LEN).await?;
    gift.put_slice(0, &vec![7; LEN]).await?;
    gift.deliver(2).await?;
    assert!(peer.recv::<u8>(2).await?.iter().all(|&byte| byte == 7));
    Ok(peer)
}

#[test]
fn a_connection_that_leaves_the_host_is_encrypted_unless_both_ends_turn_that_off() {
    use Encryption::{Auto, Off};
    let outcome = across_hosts(two_ranks(), drop, async |world| {
        for (choices, name) in [
            ([Auto, Auto], "tcp:tls"),
            ([Off, Auto], "tcp:tls"),
            ([Auto, Off], "tcp:tls"),
            ([Off, Off], "tcp"),
        ] {
            let peer =
                connect(&world, Endpoint::builder().encryption(choices[world.rank()]), "0.0.0.0:0")
                    .await?;
            assert_eq!(peer.transport_name().unwrap(), name, "{choices:?}");
            world.barrier().await?;
        }
        world.close().await
    });
    outcome.succeeds();
}

#[test]
fn one_mapped_port_serves_a_client_behind_nat_and_a_range_serves_the_job() {
    let prepare = |network: Network| {
        let nat = "nft 'add table ip nat; add chain ip nat pre { type nat hook prerouting priority -100; }; \
                   add chain ip nat post { type nat hook postrouting priority 100; }'; nft add rule ip nat";
        network.shell(
            0,
            &format!("{nat} pre ip daddr 192.0.2.9 tcp dport 443 dnat to 198.51.100.1:7000"),
        );
        network.shell(
            1,
            "ip address add 198.51.100.7/24 dev wire; ip route add 192.0.2.9 via 198.51.100.1",
        );
        network.shell(1, &format!("{nat} post tcp dport 443 snat to 198.51.100.7"));
        for rule in [
            "ct state established accept",
            "ct status dnat accept",
            "tcp dport 7100-7101 accept",
            "drop",
        ] {
            network.filter(rule);
        }
    };
    let outcome = across_hosts(two_ranks().env("RMA_PORTS", "7100-7101"), prepare, async |world| {
        let _peer =
            connect(&world, Endpoint::builder().advertise("192.0.2.9:443"), "0.0.0.0:7000").await?;
        world.close().await
    });
    outcome.succeeds();
}

#[test]
fn a_job_and_a_service_find_each_other_with_only_ipv6() {
    let prepare = |network: Network| {
        for host in 0..2 {
            let address = format!("ip address add 2001:db8::{}/64 dev wire nodad", host + 1);
            network.shell(
                host,
                &format!(
                    "ip -4 address flush dev wire; {address}; ip -6 route add default dev wire"
                ),
            );
        }
        // Neighbour discovery needs the link-local addresses, which take a moment to be checked.
        (0..2).for_each(|host| {
            network.shell(
                host,
                "while ip -6 address show dev wire tentative | grep -q .; do sleep 0.05; done",
            )
        });
    };
    let outcome = across_hosts(two_ranks(), prepare, async |world| {
        let _peer = connect(&world, Endpoint::builder(), "0.0.0.0:0").await?;
        world.close().await
    });
    outcome.succeeds();
}

fn a_path_that_drops_large_packets_is_an_error(is_put: bool) {
    let outcome = across_hosts(two_ranks(), drop, async |world| {
        let (_region, remote) = exchange_regions(&world).await?;
        if world.rank() == 0 {
            Network::current().filter("meta length gt 1000 drop");
        }
        let start = std::time::Instant::now();
        let error = match (world.rank(), is_put) {
            (0, true) => remote.put_slice(0, &vec![1; LEN]).await,
            (0, false) => remote.get_vec(0, LEN).await.map(drop),
            _ => other(&world).closed().await,
        };
        assert_in_time(start);
        eprintln!("{error:?}");
        assert_lost_saying(error, &other(&world), "");
        meet(&world);
        Ok(())
    });
    outcome.succeeds();
    outcome.says("MTU");
}

cases! { a_path_that_drops_large_packets_is_an_error:
    a_put_into_a_black_hole_fails(true);
    a_get_from_a_black_hole_fails(false);
}

/// The kernel's probes of a full window grow ever rarer, so they cannot be what notices.
#[test]
fn a_stopped_peer_with_a_full_window_is_lost_when_its_host_is_cut_off() {
    let outcome = across_hosts(two_ranks(), drop, async |world| {
        let (_region, remote) = exchange_regions(&world).await?;
        if world.rank() == 1 {
            stop_self();
            return Ok(());
        }
        let (pid, mut put) = (stopped_peer(), remote.put(0, world.buf(LEN)?));
        assert!(tokio::time::timeout(std::time::Duration::from_secs(7), &mut put).await.is_err());
        Network::current().filter("drop");
        let (start, failed) = (std::time::Instant::now(), put.await.unwrap_err());
        assert_in_time(start);
        assert_lost_saying(Err(failed.error().clone()), &other(&world), "RMA_PEER_TIMEOUT");
        assert!(failed.into_buffer().is_some());
        resume(pid);
        Ok(())
    });
    outcome.succeeds();
}

#[test]
fn a_transfer_that_outlasts_the_timeout_on_a_slow_link_goes_on_after_its_peer_is_dropped() {
    let slow = |network: Network| {
        network.shell(0, "tc qdisc add dev wire root tbf rate 16mbit burst 16k latency 50ms")
    };
    let outcome = across_hosts(two_ranks(), slow, async |world| {
        let peer = connect(&world, Endpoint::builder(), "0.0.0.0:0").await?;
        world.barrier().await?;
        let endpoint = peer.endpoint().clone();
        if world.rank() == 0 {
            drop(peer.send(3, endpoint.buf::<u8>(LEN)?));
            drop(peer);
            endpoint.close().await?;
        } else {
            assert_eq!(peer.recv::<u8>(3).await?.len(), LEN);
        }
        world.close().await
    });
    outcome.succeeds();
}
