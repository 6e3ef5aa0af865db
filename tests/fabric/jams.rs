//! What stuck and lost clients hold in a real provider.

use std::process::{Child, Stdio};

use rma_async::{Address, Endpoint, Peer, Result, Token};

use crate::support::kernel::{kill, stop};
use crate::support::processes::{again, alone_on_tokio};
use crate::support::{attach_sent, procfs, settles_at};

const SERVER: &str = "TEST_SERVER";
const CROWD: usize = 100;
const LEN: usize = 4096;

/// One endpoint makes all the connections, since an endpoint of rxm is large.
async fn connect_a_crowd(endpoint: Endpoint, address: &str) -> Result<()> {
    let (region, mut servers) = (endpoint.expose(endpoint.buf::<u8>(LEN)?)?, Vec::new());
    for _ in 0..CROWD {
        let server = endpoint.connect(&address.parse()?).await?;
        server.send_value::<Token<u8>>(1, region.token()).await?;
        servers.push(server);
    }
    servers[0].closed().await
}

/// It dies with the thread that starts it.
fn start_crowd(address: &Address) -> Child {
    again().env(SERVER, address.to_string()).stderr(Stdio::null()).spawn().unwrap()
}

async fn exchange(ends: &(Peer, Peer)) -> Result<()> {
    for (from, to) in [(&ends.0, &ends.1), (&ends.1, &ends.0)] {
        for len in [8, LEN, 256 * LEN] {
            let sending = from.send(2, from.endpoint().buf::<u8>(len)?);
            assert_eq!(to.recv::<u8>(2).await?.len(), len);
            sending.await?;
        }
    }
    Ok(())
}

#[test]
fn stopped_clients_with_puts_queued_hold_up_no_other_before_or_after_they_are_disconnected() {
    alone_on_tokio(async {
        let server = Endpoint::new()?;
        if let Ok(address) = std::env::var(SERVER) {
            return connect_a_crowd(server, &address).await;
        }
        let listener = server.listen("127.0.0.1:0")?;
        let address = listener.address();
        let healthy = futures::try_join!(Endpoint::new()?.connect(address), listener.accept())?;
        let (mut process, mut clients) = (start_crowd(address), Vec::new());
        for _ in 0..CROWD {
            let client = listener.accept().await?;
            clients.push((attach_sent::<u8>(&client, 1).await?, client));
        }
        stop(process.id());
        let data = server.buf::<u8>(LEN)?.freeze();
        for (remote, _) in &clients {
            (0..64).for_each(|_| drop(remote.put(0, data.clone())));
        }
        exchange(&healthy).await?;
        clients.into_iter().for_each(|(_, client)| client.disconnect());
        exchange(&healthy).await?;
        kill(process.id());
        process.wait().unwrap();
        exchange(&healthy).await
    });
}

#[test]
fn both_ends_probe_the_providers_connection_and_only_the_accepted_one_outlives_an_exec() {
    alone_on_tokio(async {
        let server = Endpoint::new()?;
        let listener = server.listen("127.0.0.1:0")?;
        let _ends =
            futures::try_join!(Endpoint::new()?.connect(listener.address()), listener.accept())?;
        // The two ends of the control connection, and those of the provider's.
        settles_at(4, || procfs::tcp_sockets().iter().filter(|socket| socket.is_probed).count());
        let inherited = procfs::tcp_sockets().into_iter().filter(|socket| socket.outlives_exec);
        assert_eq!(inherited.map(|socket| socket.is_listening).collect::<Vec<_>>(), [false]);
        Ok(())
    });
}
