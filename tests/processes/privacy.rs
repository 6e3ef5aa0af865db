//! Neither end of a connection can see anything of the other's but what was sent or exposed to it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use futures::TryStreamExt;
use rma_async::service::Server;
use rma_async::{Endpoint, Layout, Peer, Reduction, Result, Token};

use crate::support::MIB;
use crate::support::processes::{again, alone_on_tokio};
use crate::support::service::{Caller, Ending, Request, Tester};

const SERVER: &str = "TEST_SERVER";
const SIZES: [usize; 3] = [64, 20_480, 3 * MIB];
/// Each party fills all that it has with its own byte, and looks for runs of another's.
const OTHER_CLIENT: u8 = 0xa7;
const CLIENT: u8 = 0xb3;
const CLIENT_ONLY: u8 = 0xc5;
const RUN: usize = 32;

/// The mappings of this process, and the shared files that it has open, which hold a run of `byte`.
fn places_with(byte: u8) -> Vec<String> {
    let (memory, maps) = (
        File::open("/proc/self/mem").unwrap(),
        std::fs::read_to_string("/proc/self/maps").unwrap(),
    );
    let has_run = |file: &File, start: u64, end: u64| {
        let (mut piece, zeros) = (vec![0; MIB], vec![0; MIB]);
        (start..end).step_by(MIB).any(|at| {
            let len = file.read_at(&mut piece[..MIB.min((end - at) as usize)], at).unwrap_or(0);
            // The shortest data has an aligned run of this length. Comparing slices is fast even without optimisation.
            piece[..len] != zeros[..len]
                && piece[..len]
                    .chunks(RUN)
                    .any(|it| it[0] == byte && it.len() == RUN && it[1..] == it[..RUN - 1])
        })
    };
    let mapped = maps.lines().filter(|line| {
        let (range, rights) = line.split_once(' ').unwrap();
        let [start, end] = <[_; 2]>::from(range.split_once('-').unwrap())
            .map(|it| u64::from_str_radix(it, 16).unwrap());
        (rights.starts_with("rw") || &rights[3..4] == "s") && has_run(&memory, start, end)
    });
    let files = std::fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(|fd| {
        let name = std::fs::read_link(fd.path())
            .ok()?
            .to_str()
            .filter(|it| it.contains("memfd:"))?
            .to_owned();
        let file = File::open(fd.path()).ok()?;
        has_run(&file, 0, file.metadata().ok()?.len()).then_some(name)
    });
    mapped.map(String::from).chain(files).collect()
}

/// Every kind of operation, with `byte` in all that is written. [`answer`] is the other side.
async fn operate(peer: &Peer, byte: u8) -> Result<()> {
    let (endpoint, client) = (peer.endpoint(), Caller::new(peer.clone()));
    for len in SIZES {
        let data = || endpoint.buf_from(&vec![byte; len]);
        let remote = peer.attach(peer.recv_value::<Token<u8>>(1).await?).await?;
        remote.put_notify(0, data()?, 2).await?;
        remote.get_vec(0, len).await?;
        remote
            .select(&Layout::strided(32, &[(len / 64, 64)])?)
            .put(0, endpoint.buf_from(&vec![byte; len / 2])?)
            .await?;
        let words = peer.alloc::<u64>(len / 8).await?;
        words.get_vec(0, len / 8).await?;
        words
            .accumulate(
                0,
                endpoint.buf_from(&vec![u64::from_ne_bytes([byte; 8]); len / 8])?,
                Reduction::SUM,
            )
            .await?;
        words.fetch_add(0, 0).await?;
        words.deliver(3).await?;
        peer.send(4, data()?).await?;
        peer.recv::<u8>(5).await?;
        let (mut reader, mut writer) =
            (peer.pipe_reader::<u8>("back", MIB)?, peer.pipe_writer::<u8>("forth").await?);
        writer.send(&*data()?).await?;
        reader.recv().await?;
        writer.close().await?;

        let exposed = endpoint.expose(data()?)?;
        let copy = client.call(&Request::Copy(exposed.token())).await?.token.unwrap();
        peer.attach(copy).await?.get_vec(0, len).await?;
        client.call(&Request::Echo(vec![byte; len.min(20_000)])).await?;
        client
            .stream(&Request::Count(3, len.min(20_000), Ending::Clean))
            .try_collect::<Vec<_>>()
            .await?;
    }
    Ok(())
}

/// Gives what it has kept.
async fn answer(client: &Peer) -> Result<impl Sized + use<>> {
    let (endpoint, mut kept) = (client.endpoint(), Vec::new());
    tokio::spawn(Server::new(Tester::default()).serve_peer(client.clone()));
    for len in SIZES {
        let region = endpoint.expose(endpoint.buf::<u8>(len)?)?;
        client.send_value(1, region.token()).await?;
        client.notified(2).await?;
        let boxed = client.recv::<u64>(3).await?;
        let message = client.recv::<u8>(4).await?.into_buffer();
        drop(client.send(5, message).await?);
        let (mut reader, mut writer) =
            (client.pipe_reader::<u8>("forth", MIB)?, client.pipe_writer::<u8>("back").await?);
        writer.send(&*reader.recv().await?.unwrap()).await?;
        assert!(reader.recv().await?.is_none());
        kept.push((region, boxed, writer));
    }
    Ok(kept)
}

#[test]
fn no_mapping_of_a_client_has_the_bytes_of_another_and_none_of_the_server_has_what_a_client_kept() {
    alone_on_tokio(async {
        let endpoint = Endpoint::new()?;
        if let Ok(address) = std::env::var(SERVER) {
            let _private = endpoint.buf_from(&vec![CLIENT_ONLY; MIB])?;
            let server = endpoint.connect(&address.parse()?).await?;
            operate(&server, CLIENT).await?;
            assert_eq!(places_with(OTHER_CLIENT), [""; 0]);
            assert!(places_with(CLIENT_ONLY).iter().any(|place| place.contains("rma-heap")));
            server.send_value(6, 0u8).await?;
            return server.closed().await;
        }
        let listener = endpoint.listen("127.0.0.1:0")?;
        let (other, served) =
            futures::try_join!(Endpoint::new()?.connect(listener.address()), listener.accept())?;
        let ((), _kept) = futures::try_join!(operate(&other, OTHER_CLIENT), answer(&served))?;

        #[expect(clippy::zombie_processes, reason = "after an error this process exits")]
        let mut child = again().env(SERVER, listener.address().to_string()).spawn().unwrap();
        let client = listener.accept().await?;
        let _kept = answer(&client).await?;
        client.recv_value::<u8>(6).await?;
        assert_eq!(places_with(CLIENT_ONLY), [""; 0]);
        assert!(!places_with(CLIENT).is_empty());
        // The child would count as a second process that has finished.
        child.kill().and_then(|()| child.wait()).unwrap();
        Ok(())
    });
}
