//! What a relay between a client and a server can read and change.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::executor::block_on;
use rma_async::{Encryption, Endpoint, ErrorKind, Peer, ProgressPlace, Result, World};

use crate::hosts::join_all;
use crate::support::processes::{alone, alone_async};
use crate::support::{MIB, assert_fails, other};

const WORDS: &[u8] = b"attack at dawn";

/// Stands for a mapped port.
#[derive(Default)]
struct Relay {
    seen: Mutex<Vec<u8>>,
    /// Changes the next bytes that pass.
    tampers: AtomicBool,
}

impl Relay {
    fn forward(self: Arc<Self>, mut from: TcpStream, mut to: TcpStream) {
        std::thread::spawn(move || {
            let mut bytes = [0; 1 << 16];
            while let Ok(len @ 1..) = from.read(&mut bytes) {
                bytes[0] ^= u8::from(self.tampers.swap(false, SeqCst)) << 6;
                self.seen.lock().unwrap().extend(&bytes[..len]);
                _ = to.write_all(&bytes[..len]);
            }
            to.shutdown(Shutdown::Both)
        });
    }

    /// The client's peer and the server's.
    async fn connect(
        self: &Arc<Self>,
        client: Encryption,
        server: Encryption,
    ) -> Result<[Peer; 2]> {
        let endpoint = |encryption| Endpoint::builder().encryption(encryption).endpoint();
        let (listener, mapped) =
            (endpoint(server)?.listen("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = [listener.address().port(), mapped.local_addr().unwrap().port()]
            .map(|port| format!(":{port}/"));
        let address = listener.address().to_string().replace(&ports[0], &ports[1]).parse()?;
        let connecting = endpoint(client)?.connect(&address);
        let near = mapped.accept().unwrap().0;
        let far = TcpStream::connect(("127.0.0.1", listener.address().port())).unwrap();
        self.clone().forward(near.try_clone().unwrap(), far.try_clone().unwrap());
        self.clone().forward(far, near);
        futures::try_join!(connecting, listener.accept()).map(Into::into)
    }
}

#[test]
fn a_connection_is_unreadable_if_either_end_wants_that() {
    use Encryption::{Auto, Off, On};
    alone_async(async {
        for (client, server, is_encrypted) in
            [(Auto, Auto, false), (On, Off, true), (Off, On, true), (Off, Off, false)]
        {
            let relay = Arc::<Relay>::default();
            let [to_server, to_client] = relay.connect(client, server).await?;
            for message in [WORDS.to_vec(), WORDS.repeat(MIB / 8)] {
                let (_, got) =
                    futures::try_join!(to_server.send_slice(1, &message), to_client.recv::<u8>(1))?;
                assert!(*got == message);
            }
            let is_seen =
                relay.seen.lock().unwrap().windows(WORDS.len()).any(|bytes| bytes == WORDS);
            let name = if is_encrypted { "tcp:tls" } else { "tcp" };
            assert_eq!(is_seen, !is_encrypted, "{client} and {server}");
            assert_eq!(
                [&to_server, &to_client].map(|peer| peer.transport_name().unwrap()),
                [name; 2]
            );
        }
        Ok(())
    });
}

#[test]
fn a_changed_byte_costs_the_connection() {
    alone_async(async {
        for (encryption, cause) in
            [(Encryption::On, "encrypted connection"), (Encryption::Off, "broke the protocol")]
        {
            let relay = Arc::<Relay>::default();
            let [to_server, to_client] = relay.connect(encryption, encryption).await?;
            to_client.send_value(1, 0u8).await?;
            to_server.recv_value::<u8>(1).await?;
            relay.tampers.store(true, SeqCst);
            to_server.send_slice(1, WORDS).await?;
            assert_fails(to_client.recv::<u8>(1).await, ErrorKind::PeerLost, cause);
            assert_eq!(to_server.closed().await.unwrap_err().kind(), ErrorKind::PeerLost);
        }
        Ok(())
    });
}

#[test]
fn a_server_that_stalls_in_the_tls_handshake_is_given_up() {
    alone_async(async {
        let builder =
            Endpoint::builder().encryption(Encryption::On).peer_timeout(Duration::from_secs(2));
        let listener = builder
            .clone()
            .progress_place(ProgressPlace::Manual)
            .endpoint()?
            .listen("127.0.0.1:0")?;
        assert_fails(
            builder.endpoint()?.connect(listener.address()).await,
            ErrorKind::PeerLost,
            "TLS handshake",
        );
        Ok(())
    });
}

#[test]
fn one_rank_of_a_pair_can_turn_encryption_on() {
    alone(|| {
        let builders = [Encryption::Auto, Encryption::On].map(|it| World::builder().encryption(it));
        let worlds: Vec<_> = join_all(builders.into()).into_iter().map(Result::unwrap).collect();
        for peer in worlds.iter().map(other) {
            block_on(peer.alloc::<u8>(1)).unwrap();
            assert_eq!(peer.transport_name().unwrap(), "tcp:tls");
        }
    });
}
