//! Several interfaces at once. Loopback stands for each of them.

use rma_async::{Endpoint, ErrorKind, Peer, Result, World};

use crate::support::processes::alone_async;
use crate::support::{MIB, assert_fails, other, pair, procfs, settles_at};

/// Both ends of each, since both are in this process.
fn connections() -> usize {
    procfs::tcp_sockets().iter().filter(|socket| !socket.is_listening).count() / 2
}

async fn round_trip(peer: &Peer) -> Result<()> {
    let data: Vec<u8> = (0..12 * MIB).map(|index| (index % 251) as u8).collect();
    let remote = peer.alloc::<u8>(data.len()).await?;
    remote.put(0, peer.endpoint().buf_from(&data)?).await?;
    assert!(*remote.get(0, peer.endpoint().buf(data.len())?).await? == data);
    Ok(())
}

#[test]
fn ranks_have_a_connection_on_each_rail_until_they_close() {
    alone_async(async {
        let [origin, target] = pair(World::builder().interface("lo, lo,127.0.0.1"));
        round_trip(&other(&origin)).await?;
        settles_at(3, connections);
        round_trip(&other(&target)).await?;
        assert_eq!(other(&origin).interfaces(), ["lo"; 3]);
        futures::try_join!(origin.close(), target.close())?;
        settles_at(0, connections);
        Ok(())
    });
}

#[test]
fn a_client_and_a_server_use_the_rails_that_both_have() {
    alone_async(async {
        for (client, server, shared) in
            [("lo,lo", "lo,lo,lo", 2), ("lo,lo", "lo", 1), ("lo", "lo,lo", 1)]
        {
            let listener =
                Endpoint::builder().interface(server).endpoint()?.listen("127.0.0.1:0")?;
            let server = Endpoint::builder()
                .interface(client)
                .endpoint()?
                .connect(listener.address())
                .await?;
            let client = listener.accept().await?;
            round_trip(&server).await?;
            settles_at(shared, connections);
            round_trip(&client).await?;
            client.disconnect();
            assert!(server.closed().await.is_err());
            settles_at(0, connections);
        }
        Ok(())
    });
}

#[test]
fn a_bad_list_of_interfaces_is_refused_with_the_cause() {
    alone_async(async {
        let open = |list: &str| World::builder().host_id("here").interface(list).local(2);
        assert_fails(open("lo,eth99"), ErrorKind::InvalidInput, "eth99");
        assert_fails(open("lo,eth99"), ErrorKind::InvalidInput, "host here");
        assert_fails(open(&["lo"; 9].join(",")), ErrorKind::InvalidInput, "1 to 8");
        assert_fails(open(","), ErrorKind::InvalidInput, "1 to 8");
        Ok(())
    });
}
