//! How connections end, and what one of them may hold.

use std::time::Duration;

use futures::try_join;
use rma_async::service::Server;
use rma_async::{Endpoint, ErrorKind, Peer, ProgressPlace, Result};

use crate::data::drop_in_a_panic;
use crate::support::processes::alone_on_tokio;
use crate::support::service::{Caller, Request, Tester};
use crate::support::{MIB, assert_fails, assert_lost};

/// The client's handle to the server, and the server's to the client.
async fn join(client: &Endpoint, server: &Endpoint) -> Result<(Peer, Peer)> {
    let listener = server.listen("127.0.0.1:0")?;
    try_join!(client.connect(listener.address()), listener.accept())
}

/// It answers only while one of its own futures is polled, and so can play a process that is stopped.
fn stoppable() -> Result<Endpoint> {
    Endpoint::builder().progress_place(ProgressPlace::Manual).endpoint()
}

/// Awaits `future` while `client` makes progress.
async fn running<T>(client: &Endpoint, future: impl Future<Output = T>) -> T {
    let progress = async {
        loop {
            client.progress();
            tokio::task::yield_now().await;
        }
    };
    tokio::select! { output = future => output, never = progress => never }
}

#[test]
fn a_panic_disconnects_the_connection_that_it_drops() {
    alone_on_tokio(async {
        let (client, server) = (Endpoint::new()?, Endpoint::new()?);
        let (to_server, to_client) = join(&client, &server).await?;
        drop_in_a_panic(to_server.clone());
        to_server.send_value(1, 7u8).await?;
        assert_eq!(to_client.recv_value::<u8>(1).await?, 7);
        drop_in_a_panic(to_server);
        assert_lost(to_client.closed().await, to_client.rank());
        client.close().await
    });
}

#[test]
fn the_close_of_an_endpoint_reports_what_its_connections_have_not() {
    alone_on_tokio(async {
        for (is_dropped, is_given_up) in
            [(false, false), (true, false), (false, true), (true, true)]
        {
            let (client, server) = (Endpoint::new()?, Endpoint::new()?);
            let (to_server, _to_client) = join(&client, &server).await?;
            drop(to_server.alloc::<u8>(1).await?.put_value(1, 0));
            if is_given_up {
                to_server.disconnect();
            }
            let _held = (!is_dropped).then_some(to_server);
            let closed = client.close().await.err().map(|error| error.kind());
            assert_eq!(closed, (!is_given_up).then_some(ErrorKind::OutOfBounds));
        }
        Ok(())
    });
}

#[test]
fn a_dropped_connection_to_a_stopped_client_ends_within_the_peer_timeout() {
    alone_on_tokio(async {
        let server = Endpoint::builder().peer_timeout(Duration::from_secs(2)).endpoint()?;
        let client = stoppable()?;
        let (_to_server, to_client) = running(&client, join(&client, &server)).await?;
        drop(to_client.send(1, server.buf::<u8>(MIB)?));
        drop(to_client);
        assert_fails(server.close().await, ErrorKind::PeerLost, "RMA_PEER_TIMEOUT");
        Ok(())
    });
}

#[test]
fn a_client_has_a_share_of_the_heap_which_received_boxes_do_not_use_up() {
    alone_on_tokio(async {
        let server = Endpoint::builder().heap_limit(32 * MIB).endpoint()?;
        let (to_server, to_client) = join(&Endpoint::new()?, &server).await?;
        let mut boxes = Vec::new();
        while let Ok(next) = to_server.try_alloc::<u8>(MIB).await {
            boxes.push(next);
        }
        assert_eq!(boxes.len(), 4);
        assert_fails(
            to_server.alloc::<u8>(5 * MIB).await,
            ErrorKind::OutOfMemory,
            "RMA_PEER_QUOTA",
        );
        for block in boxes {
            block.deliver(1).await?;
        }
        assert_fails(
            to_server.try_alloc::<u8>(MIB).await,
            ErrorKind::OutOfMemory,
            "RMA_PEER_QUOTA",
        );
        let mut stored = Vec::new();
        for _ in 0..12 {
            stored.push(to_client.recv::<u8>(1).await?);
            to_server.alloc::<u8>(MIB).await?.deliver(1).await?;
        }
        Ok(())
    });
}

#[test]
fn the_unread_replies_of_a_stopped_client_stay_within_its_quota() {
    alone_on_tokio(async {
        let (client, server) = (stoppable()?, Endpoint::builder().peer_quota(MIB).endpoint()?);
        let (to_server, to_client) = running(&client, join(&client, &server)).await?;
        tokio::spawn(Server::new(Tester::default()).serve_peer(to_client));
        let caller = Caller::new(to_server);
        running(&client, caller.call(&Request::Make(1))).await?;
        let calls: Vec<_> = (0..40).map(|_| caller.call(&Request::Make(MIB / 4))).collect();
        while server.stats().heap_used() < MIB / 2 {
            tokio::task::yield_now().await;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
        assert!(server.stats().heap_used() < MIB + MIB / 4);
        for call in calls {
            assert_eq!(call.await?.bytes.len(), MIB / 4);
        }
        Ok(())
    });
}

/// With a walk through all operations for each connection, this would outlast the test's patience.
#[test]
fn connections_with_many_receives_end_in_time_proportional_to_those() {
    alone_on_tokio(async {
        let (crowd, server) = (Endpoint::new()?, Endpoint::new()?);
        let (listener, mut held, mut receives) =
            (server.listen("127.0.0.1:0")?, Vec::new(), Vec::new());
        let (_stays, to_stayer) =
            try_join!(Endpoint::new()?.connect(listener.address()), listener.accept())?;
        let _bystanders: Vec<_> = (0..1_000_000).map(|tag| to_stayer.recv::<u8>(tag)).collect();
        for _ in 0..if crate::support::ON_NETWORK { 100 } else { 600 } {
            let (to_server, to_client) =
                try_join!(crowd.connect(listener.address()), listener.accept())?;
            receives.extend((0..16).map(|tag| to_client.recv::<u8>(tag)));
            held.push(to_server);
        }
        crowd.close().await?;
        for receive in receives {
            assert_fails(receive.await, ErrorKind::Closed, "has closed");
        }
        Ok(())
    });
}

#[test]
fn abandoned_notifications_do_not_hold_up_a_close() {
    alone_on_tokio(async {
        let (client, server) = (Endpoint::new()?, Endpoint::new()?);
        let (to_server, to_client) = join(&client, &server).await?;
        let (block, nothing) = (to_server.alloc::<u8>(1).await?, client.buf::<u8>(0)?.freeze());
        for tag in 0..(1 << 16) + 100 {
            to_server.ready().await?;
            drop(block.put_notify(0, nothing.clone(), tag));
        }
        try_join!(to_server.close(), to_client.closed()).map(drop)
    });
}

#[test]
fn an_aggregator_keeps_a_connection_open_and_reports_its_errors() {
    alone_on_tokio(async {
        let (world, server) = (rma_async::World::init().await?, Endpoint::new()?);
        let (to_server, to_client) = join(world.endpoint(), &server).await?;
        let (kept, revoked) =
            (server.expose(server.buf::<u8>(1)?)?, server.expose(server.buf::<u8>(1)?)?);
        let far_kept = to_server.attach(kept.grant(&to_client)?).await?;
        let far_revoked = to_server.attach(revoked.grant(&to_client)?).await?;
        let mut updates = world.aggregator(8)?;
        updates.put(&far_revoked, 0, &[7]).await?;
        revoked.revoke().await?;
        assert_fails(updates.flush().await, ErrorKind::Revoked, "revoked");

        updates.put(&far_kept, 0, &[7]).await?;
        drop((to_server, far_kept, far_revoked));
        updates.flush().await?;
        to_client.closed().await?;
        assert_eq!(kept.get_vec(0, 1).await?, [7]);
        Ok(())
    });
}
