//! A server and clients that are processes of their own, which stop and die.

use std::process::{Child, Command, Stdio};
use std::time::Duration;

use futures::future::join_all;
use rma_async::{Address, Endpoint, ErrorKind, Listener, Peer, Result, Token};

use crate::support::kernel::{assert_sleeps, kill, resume, stop};
use crate::support::processes::{again, alone_on_tokio};
use crate::support::procfs::{self, Holdings};
use crate::support::{MIB, ON_FABRIC, assert_fails, assert_lost, reserved_port, settles_at};

const SERVER: &str = "TEST_SERVER";
const TOKEN: u64 = 1;
const UNDER_WAY: u64 = 2;
const UNREAD: u64 = 3;

/// Runs `client` if this process is one, and otherwise `server`.
fn roles(
    client: impl AsyncFnOnce(Peer) -> Result<()>,
    server: impl AsyncFnOnce(Endpoint, Listener) -> Result<()>,
) {
    alone_on_tokio(async {
        let endpoint = Endpoint::new()?;
        match std::env::var(SERVER) {
            Ok(address) => client(endpoint.connect(&address.parse()?).await?).await,
            Err(_) => server(endpoint.clone(), endpoint.listen("127.0.0.1:0")?).await,
        }
    });
}

/// It dies with the thread that starts it.
fn start_client(address: &Address) -> Child {
    again().env(SERVER, address.to_string()).stderr(Stdio::null()).spawn().unwrap()
}

async fn transfer_until_killed(server: Peer) -> Result<()> {
    let shared = server.attach(server.recv_value::<Token<u8>>(TOKEN).await?).await?;
    let (theirs, tile) =
        (server.alloc::<u8>(MIB).await?, server.endpoint().buf::<u8>(MIB)?.freeze());
    let (mut pipe, _unread) =
        (server.pipe_writer::<u8>("in").await?, server.pipe_reader::<u8>("out", 64)?);
    pipe.send([1]).await?;
    drop((server.send(UNREAD, tile.clone()), server.send_value(UNDER_WAY, std::process::id())));
    loop {
        futures::try_join!(shared.put(0, tile.clone()), theirs.put(0, tile.clone()))?;
    }
}

/// Kills the next client, and checks that all that waits on it fails.
async fn kill_next(listener: &Listener, token: Token<u8>) -> Result<()> {
    let client = listener.accept().await?;
    client.send_value(TOKEN, token).await?;
    let (mut reader, mut writer) =
        (client.pipe_reader::<u8>("in", 4096)?, client.pipe_writer::<u8>("out").await?);
    let (unread, first) =
        (client.send(UNREAD, client.endpoint().buf::<u8>(MIB)?), reader.recv().await?);
    writer.send([1]).await?;
    kill(client.recv_value(UNDER_WAY).await?);
    let (read, written, sent) = futures::join!(reader.recv(), writer.send([2]), unread);
    assert_lost(read, client.rank());
    assert_lost(written, client.rank());
    assert_lost(sent, client.rank());
    assert_eq!(*first.unwrap(), [1]);
    Ok(())
}

/// Over the fabric, what a dead client could reach is retired, so the heap takes new segments.
fn holdings(server: &Endpoint) -> (Holdings, usize, usize) {
    let mut holdings = Holdings::now();
    if ON_FABRIC {
        holdings.files -= std::mem::take(&mut holdings.shared_mappings);
    } else {
        // The heap may grow by a segment too, with the clients that are there at once.
        let segments =
            procfs::shared_mappings().iter().filter(|line| line.contains("rma-heap")).count();
        (holdings.files, holdings.shared_mappings) =
            (holdings.files - segments, holdings.shared_mappings - segments);
    }
    (holdings, server.stats().heap_used(), server.resources().registrations())
}

#[test]
fn clients_killed_mid_transfer_disturb_no_other_and_leave_nothing() {
    // Each client takes a third of a second to load the system's libfabric, which reads the kernel's symbols.
    let is_slow = ON_FABRIC && std::env::var("RMA_LIBFABRIC").unwrap_or_default().is_empty();
    let (waves, at_once) = (if is_slow { 4 } else { 20 }, 10);
    roles(transfer_until_killed, async |server, listener| {
        let shared = server.expose(server.buf::<u8>(MIB)?)?;
        let (worker, _kept) =
            futures::try_join!(Endpoint::new()?.connect(listener.address()), listener.accept())?;
        let (theirs, mut tile) =
            (worker.alloc::<u64>(MIB / 8).await?, worker.endpoint().buf::<u64>(MIB / 8)?);
        let before = holdings(&server);
        for wave in 0..waves {
            let clients: Vec<_> = (0..at_once).map(|_| start_client(listener.address())).collect();
            let mut killing = std::pin::pin!(join_all(
                clients.iter().map(|_| kill_next(&listener, shared.token()))
            ));
            loop {
                tile.fill(wave);
                tile = theirs.put(0, tile).await?;
                assert_eq!(theirs.get_value(tile.len() - 1).await?, wave);
                if let Ok(results) =
                    tokio::time::timeout(Duration::from_millis(5), &mut killing).await
                {
                    break results.into_iter().collect::<Result<()>>()?;
                }
            }
            clients.into_iter().for_each(|mut client| assert!(!client.wait().unwrap().success()));
        }
        let (files, used, registrations) = before;
        settles_at((files.files, files.threads, used, registrations), || {
            let (files, used, registrations) = holdings(&server);
            (files.files, files.threads, used, registrations)
        });
        assert!(holdings(&server).0.shared_mappings <= files.shared_mappings);
        let resident = procfs::memory("RssShmem");
        assert!(resident < 32 * MIB, "{resident} bytes of shared memory are resident");
        assert_eq!(shared.revoke().await?.len(), MIB);
        assert_sleeps().await;
        Ok(())
    });
}

#[test]
fn a_stuck_client_that_is_disconnected_and_forgotten_changes_nothing_when_it_resumes() {
    let client = async |server: Peer| {
        let shared = server.attach(server.recv_value::<Token<u8>>(TOKEN).await?).await?;
        let tile = server.endpoint().buf_from(&vec![1u8; 4 * MIB])?.freeze();
        shared.put(0, tile.clone()).await?;
        drop(server.send_value(UNDER_WAY, 0u8));
        while shared.put(0, tile.clone()).await.is_ok() {}
        Ok(())
    };
    roles(client, async |server, listener| {
        let (shared, mut process) =
            (server.expose(server.buf::<u8>(4 * MIB)?)?, start_client(listener.address()));
        let client = listener.accept().await?;
        client.send_value(TOKEN, shared.token()).await?;
        client.recv_value::<u8>(UNDER_WAY).await?;
        stop(process.id());
        let closing = tokio::time::timeout(Duration::from_millis(100), client.close());
        assert!(closing.await.is_err(), "a stopped client is slow, not dead");
        let mut revoke = shared.revoke();
        let early = tokio::time::timeout(Duration::from_millis(100), &mut revoke).await;
        client.disconnect();
        drop(client);
        // Within a host it may have been stopped between two puts.
        let back = if let Ok(early) = early { early } else { revoke.await };
        let (mut back, fresh) = (back?, server.buf::<u8>(4 * MIB)?);
        assert!(back.iter().all(|&byte| byte == 1));
        back.fill(2);
        resume(process.id());
        assert!(process.wait().unwrap().success());
        assert!(back.iter().all(|&byte| byte == 2) && fresh.iter().all(|&byte| byte == 0));
        Ok(())
    });
}

#[test]
fn what_a_client_sends_just_before_it_exits_arrives() {
    let client = async |server: Peer| {
        let mut pipe = server.pipe_writer::<u64>("in").await?;
        for value in 0..5000 {
            pipe.send([value; 9]).await?;
        }
        pipe.close().await?;
        drop(server.send_value(1, 7u8));
        server.close().await
    };
    roles(client, async |_, listener| {
        let (mut process, client) = (start_client(listener.address()), listener.accept().await?);
        let mut pipe = client.pipe_reader::<u64>("in", 100_000)?;
        assert!(process.wait().unwrap().success());
        for value in 0..5000 {
            assert_eq!(*pipe.recv().await?.unwrap(), [value; 9]);
        }
        assert!(pipe.recv().await?.is_none());
        assert_eq!(client.recv_value::<u8>(1).await?, 7);
        client.closed().await
    });
}

#[test]
fn a_server_that_is_killed_and_restarted_at_its_address_honours_no_old_handle() {
    // The process that the test starts is the server here, and is told where to listen.
    let server = async |tester: Peer| {
        let (endpoint, at) = (Endpoint::new()?, tester.recv::<u8>(TOKEN).await?);
        let listener = endpoint.listen(std::str::from_utf8(&at).unwrap())?;
        let region = endpoint.expose(endpoint.buf_from(&[7u8; 64])?)?;
        tester.send_slice(TOKEN, listener.address().to_string().as_bytes()).await?;
        tester.send_value(TOKEN, region.token()).await?;
        tester.closed().await
    };
    roles(server, async |client, listener| {
        let mut at = reserved_port().into_bytes();
        let mut old = None::<(Token<u8>, rma_async::Remote<u8>)>;
        for _ in 0..2 {
            let (mut process, control) =
                (start_client(listener.address()), listener.accept().await?);
            control.send_slice(TOKEN, &at).await?;
            at = control.recv::<u8>(TOKEN).await?.to_vec();
            let server = client.connect(&std::str::from_utf8(&at).unwrap().parse()?).await?;
            let token = control.recv_value(TOKEN).await?;
            let remote = server.attach(token).await?;
            if let Some((token, remote)) = old.replace((token, remote.clone())) {
                assert_fails(server.attach(token).await, ErrorKind::Revoked, "token");
                assert_lost(remote.put_slice(0, &[1; 64]).await, remote.rank());
            }
            assert_eq!(remote.get_vec(0, 64).await?, [7; 64]);
            kill(process.id());
            assert!(!process.wait().unwrap().success());
            assert_lost(server.closed().await, server.rank());
        }
        Ok(())
    });
}

#[test]
fn a_client_that_leaves_a_child_behind_is_seen_to_die() {
    let client = async |server: Peer| {
        server.alloc::<u8>(1).await?;
        let child = Command::new("sleep").arg("100").stdout(Stdio::null()).spawn();
        server.send_value(UNDER_WAY, child.unwrap().id()).await?;
        server.closed().await
    };
    let inherited = procfs::open_files("self");
    roles(client, async |_, listener| {
        let (mut process, client) = (start_client(listener.address()), listener.accept().await?);
        let child = client.recv_value(UNDER_WAY).await?;
        kill(process.id());
        let (closed, mut files) = (client.closed().await, procfs::open_files(child));
        kill(child);
        assert_lost(closed, client.rank());
        files.retain(|file| !inherited.contains(file));
        // The provider's own sockets are not closed on exec.
        let is_ours = |file: &String| file.contains("memfd") || !ON_FABRIC && file.contains(':');
        assert!(!files.iter().any(is_ours) && !process.wait().unwrap().success(), "{files:?}");
        Ok(())
    });
}
