//! Whoever does not have a listener's address is refused with the cause, and the others are served.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use rma_async::{Address, Encryption, Endpoint, ErrorKind, Listener, Result, Transport, World};
use rma_core::PROTOCOL_VERSION;

use crate::support::kernel::leave_room_for_files;
use crate::support::processes::alone_on_tokio;
use crate::support::{ON_FABRIC, assert_fails};

const ANY_PORT: &str = "127.0.0.1:0";
const SHORT: Duration = Duration::from_secs(2);

fn at_port(port: u16) -> Address {
    format!("rma://127.0.0.1:{port}/{:032x}", 7).parse().unwrap()
}

fn knock(listener: &Listener) -> TcpStream {
    TcpStream::connect(("127.0.0.1", listener.address().port())).unwrap()
}

/// All that the listener says before it hangs up.
fn answer(mut stream: TcpStream) -> String {
    let mut said = Vec::new();
    _ = stream.read_to_end(&mut said);
    String::from_utf8_lossy(&said).into()
}

async fn assert_serves(listener: &Listener) -> Result<()> {
    let server = Endpoint::new()?.connect(listener.address()).await?;
    server.send_value(1, 7u8).await?;
    assert_eq!(listener.accept().await?.recv_value::<u8>(1).await?, 7, "nobody else has got in");
    Ok(())
}

#[test]
fn a_wrong_secret_another_version_random_bytes_and_silence_are_each_refused() {
    alone_on_tokio(async {
        let listener = Endpoint::builder().peer_timeout(SHORT).endpoint()?.listen(ANY_PORT)?;
        let silent = knock(&listener);
        let refused = Endpoint::new()?.connect(&at_port(listener.address().port())).await;
        assert_fails(refused, ErrorKind::Refused, "secret is wrong");
        let well_framed =
            [&b"rma-conn"[..], &PROTOCOL_VERSION.to_le_bytes(), &[2, 0, 0, 0], &[0xff; 600]]
                .concat();
        for (bytes, cause) in [
            (&b"GET / HTTP/1.1\r\n"[..], "malformed"),
            (b"rma-conn\x63\0\0\0", "versions differ (99"),
            (&well_framed, "secret is wrong"),
        ] {
            let mut stream = knock(&listener);
            stream.write_all(bytes).unwrap();
            assert!(answer(stream).contains(cause), "{cause}");
        }
        assert_serves(&listener).await?;
        assert!(answer(silent).contains("took more than 2s"));
        Ok(())
    });
}

#[test]
fn a_crowd_of_silent_callers_does_not_keep_a_client_out() {
    alone_on_tokio(async {
        let listener = Endpoint::new()?.listen(ANY_PORT)?;
        let _crowd: Vec<_> = (0..300).map(|_| knock(&listener)).collect();
        assert_serves(&listener).await
    });
}

#[test]
fn what_is_no_listener_is_refused_by_the_client() {
    alone_on_tokio(async {
        let client = Endpoint::builder().peer_timeout(SHORT).endpoint()?;
        let impostor = TcpListener::bind(ANY_PORT).unwrap();
        let address = at_port(impostor.local_addr().unwrap().port());
        for (bytes, cause) in [
            (&b"SSH-2.0"[..], "malformed"),
            (b"rma-conn\x01\0\0\0", "versions differ"),
            (b"", "RMA_PEER_TIMEOUT"),
        ] {
            let (connecting, mut stream) = (client.connect(&address), impostor.accept().unwrap().0);
            stream.write_all(bytes).unwrap();
            assert_fails(connecting.await, ErrorKind::Refused, cause);
        }
        drop(impostor);
        let error = client.connect(&address).await.unwrap_err().to_string();
        assert_eq!(
            error,
            format!("cannot connect to 127.0.0.1:{}: nothing listens there", address.port())
        );
        Ok(())
    });
}

#[test]
fn the_secret_is_in_the_address_and_in_nothing_that_is_debugged() {
    alone_on_tokio(async {
        let listener = Endpoint::new()?.listen(" LOCALHOST:0 ")?;
        let (address, text) = (listener.address(), listener.address().to_string());
        assert!(!format!("{listener:?} {address:#?}").contains(text.rsplit('/').next().unwrap()));
        assert_eq!(serde_json::from_value::<Address>(text.into()).unwrap(), *address);
        assert_serves(&listener).await
    });
}

#[test]
fn what_cannot_listen_says_why() {
    alone_on_tokio(async {
        for (at, cause) in [
            ("", "HOST:PORT"),
            ("4000", "HOST:PORT"),
            ("127.0.0.1:99999", "HOST:PORT"),
            ("rma://127.0.0.1:0/1", "32 hexadecimal"),
        ] {
            assert_fails(Endpoint::new()?.listen(at), ErrorKind::InvalidInput, cause);
        }
        let simulated = World::simulated(1, 0)?.remove(0);
        assert_fails(simulated.endpoint().listen(ANY_PORT), ErrorKind::InvalidInput, "simulated");
        assert_fails(
            simulated.endpoint().connect(&at_port(1)).await,
            ErrorKind::InvalidInput,
            "simulated",
        );
        Ok(())
    });
}

#[test]
fn each_pair_of_transport_settings_connects_or_says_why_not() {
    use Transport::{Auto, Fabric, Shm};
    let unencrypted = || Endpoint::builder().encryption(Encryption::Off);
    alone_on_tokio(async {
        let endpoint = |transport, host| {
            unencrypted().transport(transport).provider("tcp").host_id(host).endpoint()
        };
        for (client, host, server, expected) in [
            (Auto, "a", Auto, Ok("shm")),
            (Shm, "a", Auto, Ok("shm")),
            (Fabric, "a", Auto, Ok("fabric")),
            (Auto, "a", Fabric, Ok("fabric")),
            (Auto, "b", Auto, Ok("fabric")),
            (Shm, "a", Fabric, Err("asks for the fabric there")),
            (Fabric, "a", Shm, Err("shm there")),
            (Shm, "b", Auto, Err("RMA_HOST_ID")),
        ] {
            let listener = endpoint(server, "a")?.listen(ANY_PORT)?;
            match (endpoint(client, host)?.connect(listener.address()).await, expected) {
                (outcome, Ok(transport)) => {
                    assert!(outcome?.transport_name().unwrap().starts_with(transport))
                }
                (outcome, Err(cause)) => assert_fails(outcome, ErrorKind::Refused, cause),
            }
        }
        // A server needs libfabric only for a client that does.
        let listener = unencrypted()
            .transport(Auto)
            .libfabric("/nowhere/libfabric.so")
            .endpoint()?
            .listen(ANY_PORT)?;
        assert_fails(
            endpoint(Fabric, "a")?.connect(listener.address()).await,
            ErrorKind::Refused,
            "libfabric cannot be loaded",
        );
        Ok(())
    });
}

#[test]
fn a_shortage_of_files_at_any_step_is_an_error_and_passes() {
    alone_on_tokio(async {
        let (client, listener) = (
            Endpoint::builder().peer_timeout(SHORT).endpoint()?,
            Endpoint::new()?.listen(ANY_PORT)?,
        );
        let _first = futures::try_join!(client.connect(listener.address()), listener.accept())?;
        // Further on, libfabric would be the one to run short, and it only tries again.
        for room in 0..if ON_FABRIC { 2 } else { 8 } {
            let _limit = leave_room_for_files(room);
            match client.connect(listener.address()).await {
                Ok(_) => assert!(room >= 2, "each side needs a socket"),
                Err(error) => assert!(
                    error.to_string().contains("ulimit -n"),
                    "with room for {room}: {error}"
                ),
            }
        }
        client.connect(listener.address()).await.map(drop)
    });
}

#[test]
fn a_stranger_at_the_socket_for_this_host_is_refused_too() {
    use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};
    alone_on_tokio(async {
        let listener =
            Endpoint::builder().transport(Transport::Auto).endpoint()?.listen(ANY_PORT)?;
        let name = crate::support::procfs::unix_listeners()
            .into_iter()
            .find(|name| name.starts_with("rma-service"));
        let name = SocketAddrUnix::new_abstract_name(name.unwrap().as_bytes()).unwrap();
        for (bytes, cause) in
            [(&b"hello"[..], "malformed"), (b"rma-conn\x63\0\0\0", "versions differ")]
        {
            let socket =
                rustix::net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
            rustix::net::connect(&socket, &name).unwrap();
            rustix::net::send(&socket, bytes, SendFlags::NOSIGNAL).unwrap();
            let mut said = [0; 1024];
            for _challenge_and_refusal in 0..2 {
                rustix::net::recv(&socket, &mut said, RecvFlags::empty()).unwrap();
            }
            assert!(String::from_utf8_lossy(&said).contains(cause), "{cause}");
        }
        assert_serves(&listener).await
    });
}
