//! Which transport a pair uses, and at which address a listener or a rank is found.

use std::net::TcpListener;

use futures::executor::block_on;
use rma_async::{Builder, Encryption, Endpoint, ErrorKind, Transport, World};

use crate::hosts::{join_all, worlds_on_hosts};
use crate::support::processes::{alone, alone_async};
use crate::support::{assert_fails, other, procfs};

fn auto() -> Builder {
    World::builder().transport(Transport::Auto).encryption(Encryption::Auto).interface("lo")
}

fn is_libfabric_loaded() -> bool {
    std::fs::read_to_string("/proc/self/maps").unwrap().contains("libfabric")
}

#[test]
fn a_job_shares_memory_within_a_host_and_uses_tcp_between_hosts_without_libfabric() {
    alone(|| {
        let worlds = worlds_on_hosts(auto(), 4, |rank| rank / 2).unwrap();
        assert_eq!(worlds[0].endpoint().transport_name(), "shm+tcp");
        for (rank, expected) in [(1, "shm"), (2, "tcp")] {
            let peer = worlds[0].peer(rank).unwrap();
            block_on(peer.alloc::<u8>(1)).unwrap();
            assert_eq!(peer.transport_name().unwrap(), expected);
        }
        let sockets = procfs::tcp_sockets();
        let listening = sockets.iter().filter(|socket| socket.is_listening).count();
        assert_eq!(
            (listening, sockets.len() - listening),
            (4, 2),
            "only the pair in use has a connection"
        );
        assert!(!is_libfabric_loaded());
    });
}

#[test]
fn each_pair_of_settings_connects_or_says_why_not() {
    use Transport::{Auto, Fabric, Shm, Tcp};
    alone_async(async {
        for (client, host, server, expected) in [
            (Auto, "b", Auto, Ok("tcp")),
            (Tcp, "a", Auto, Ok("tcp")),
            (Auto, "a", Tcp, Ok("tcp")),
            (Shm, "a", Tcp, Err("asks for tcp there")),
            (Tcp, "a", Shm, Err("shm there")),
            (Fabric, "a", Tcp, Err("asks for the fabric here")),
        ] {
            let listener =
                auto().transport(server).host_id("a").endpoint()?.listen("127.0.0.1:0")?;
            let outcome = auto()
                .transport(client)
                .host_id(host)
                .endpoint()?
                .connect(listener.address())
                .await;
            match expected {
                Ok(transport) => assert_eq!(outcome?.transport_name().unwrap(), transport),
                Err(cause) => assert_fails(outcome, ErrorKind::Refused, cause),
            }
        }
        assert!(!is_libfabric_loaded());
        Ok(())
    });
}

#[test]
fn ranks_that_disagree_on_the_network_are_told_so() {
    alone(|| {
        for world in join_all(vec![auto().transport(Transport::Tcp), auto()]) {
            assert!(world.unwrap_err().to_string().contains("RMA_TRANSPORT is tcp on only one"));
        }
        for world in join_all(vec![auto().host_id("a"), auto().host_id("b").provider("tcp")]) {
            assert_fails(world, ErrorKind::InvalidInput, "RMA_PROVIDER");
        }
    });
}

#[test]
fn a_listener_advertises_what_it_is_told_or_else_the_named_interface() {
    alone_async(async {
        let listen = |builder: Builder| builder.endpoint()?.listen("0.0.0.0:0");
        let mapped = listen(Endpoint::builder().interface("lo").advertise(" Gate.example:443 "))?;
        assert_eq!((mapped.address().host(), mapped.address().port()), ("gate.example", 443));
        for (builder, host) in [(auto().advertise("localhost"), "localhost"), (auto(), "127.0.0.1")]
        {
            let listener = listen(builder)?;
            assert_eq!(listener.address().host(), host);
            Endpoint::new()?.connect(listener.address()).await?;
        }
        let unknown = listen(Endpoint::builder().interface("eth99"));
        assert_fails(unknown, ErrorKind::InvalidInput, "RMA_INTERFACE is eth99");
        assert_fails(listen(auto().advertise("a b")), ErrorKind::InvalidInput, "RMA_ADVERTISE");
        Ok(())
    });
}

#[test]
fn the_ranks_of_a_job_take_free_ports_of_their_range() {
    alone(|| {
        // These lie below the ephemeral ports, which the other tests use.
        let hold =
            |first: u16| (first..first + 3).map(|port| TcpListener::bind(("127.0.0.1", port)).ok());
        let free =
            (20_000..30_000).step_by(3).find(|&first| hold(first).all(|held| held.is_some()));
        let (first, ranged) = (free.unwrap(), |ports| World::builder().ports(ports));
        let _taken = hold(first).next();
        let worlds = ranged(first..=first + 2).local(2).unwrap();
        block_on(other(&worlds[0]).alloc::<u8>(1)).unwrap();
        assert!(hold(first).all(|held| held.is_none()));
        assert_fails(ranged(first..=first + 2).local(1), ErrorKind::Limit, "RMA_PORTS");
        drop(worlds);
        ranged(first..=first + 2).local(2).expect("an earlier job's ports are free at once");
    });
}
