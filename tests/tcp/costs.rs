//! What an idle client costs its server.

use futures::future::try_join;
use rma_async::Endpoint;

use crate::support::kernel::assert_sleeps;
use crate::support::processes::alone_on_tokio;
use crate::support::procfs::{self, Holdings};

#[test]
fn both_ends_of_an_idle_connection_take_a_socket_each_and_under_100_kib_together() {
    const CLIENTS: usize = 400;
    alone_on_tokio(async {
        let (client, listener) = (Endpoint::new()?, Endpoint::new()?.listen("127.0.0.1:0")?);
        let connect = async || {
            let (to_server, to_client) =
                try_join(client.connect(listener.address()), listener.accept()).await?;
            try_join(to_server.send_slice(1, &[1u8; 150_000]), to_client.recv::<u8>(1)).await?;
            try_join(to_client.send_slice(1, &[1u8; 300_000]), to_server.recv::<u8>(1)).await?;
            Ok::<_, rma_async::Error>((to_server, to_client))
        };
        let mut kept = vec![connect().await?];
        let (files, resident) = (Holdings::now().files, procfs::memory("VmRSS"));
        for _ in 0..CLIENTS {
            kept.push(connect().await?);
        }
        assert_eq!(Holdings::now().files - files, 2 * CLIENTS);
        let each = procfs::memory("VmRSS").saturating_sub(resident) / CLIENTS;
        assert!(each < 100 << 10, "{each} bytes");
        assert_sleeps().await;
        Ok(())
    });
}
