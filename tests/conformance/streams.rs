//! Streams of replies.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};
use rma_async::OperationKind;

use crate::calls::with_server;
use crate::service::{Ending, Reply, Request};
use crate::support::*;

promises! {
    a_stream_is_whole_and_in_order([1, 2]);
    a_failure_ends_a_stream_with_an_error_after_its_replies([2], |b| b.call_limit(100_000));
    an_unread_stream_holds_up_its_service_and_no_other_call([2], |b| b.peer_quota(0));
    streams_that_expire_unread_stay_within_the_quota([2], |b| b.peer_quota(0).call_limit(MIB / 4));
    a_dropped_stream_is_cancelled_and_leaves_nothing([2]);
    a_loss_is_an_error_of_the_stream([2]);
}

async fn a_stream_is_whole_and_in_order(worlds: Vec<World>) -> Result<()> {
    with_server(&worlds, async |client, _| {
        for (count, len) in [(0, 0), (700, 1), (20, 20_000), (4, ANNOUNCED)] {
            let replies: Vec<Reply> =
                client.stream(&Request::Count(count, len, Ending::Clean)).try_collect().await?;
            assert!(
                replies.into_iter().map(|it| it.bytes).eq((0..count).map(|it| vec![it as u8; len]))
            );
        }
        assert_eq!(client.peer().calls().made(), 4);
        Ok(())
    })
    .await?;
    close(worlds).await
}

async fn a_failure_ends_a_stream_with_an_error_after_its_replies(worlds: Vec<World>) -> Result<()> {
    with_server(&worlds, async |client, _| {
        for (ending, kind, words) in [
            (Ending::Error, ErrorKind::PeerFailed, "the disk has failed"),
            (Ending::Panic, ErrorKind::Panicked, "panicked"),
            (Ending::Overlong(100_000), ErrorKind::TooLarge, "RMA_CALL_LIMIT"),
        ] {
            let mut items: Vec<_> = client.stream(&Request::Count(3, 9, ending)).collect().await;
            assert!(fails(items.pop().unwrap(), kind).to_string().contains(words));
            assert_eq!(
                items.into_iter().map(|it| it.unwrap().bytes[0]).collect::<Vec<_>>(),
                [0, 1, 2]
            );
        }
        let wrong = rma_async::service::Client::<Request, u8>::new(client.peer().clone());
        let mut items: Vec<_> = wrong.stream(&Request::Count(3, 9, Ending::Wait)).collect().await;
        fails(items.remove(0), ErrorKind::Mismatch);
        assert!(items.is_empty());
        Ok(())
    })
    .await?;
    close(worlds).await
}

async fn an_unread_stream_holds_up_its_service_and_no_other_call(worlds: Vec<World>) -> Result<()> {
    with_server(&worlds, async |client, server| {
        let sent = || server.service().sent.load(SeqCst);
        let small = client.stream(&Request::Count(300, 1, Ending::Clean));
        until(&worlds, || sent() == 256).await;
        let large = client.stream(&Request::Count(5, ANNOUNCED, Ending::Clean));
        until(&worlds, || sent() == 257).await;
        for _ in 0..3 {
            client.call(&Request::Make(ANNOUNCED)).await?;
        }
        assert!(sent() <= 258);
        let other = client.stream(&Request::Count(5, ANNOUNCED, Ending::Clean));
        assert_eq!(other.try_collect::<Vec<_>>().await?.len(), 5);
        assert_eq!(small.try_collect::<Vec<_>>().await?.len(), 300);
        assert_eq!(large.try_collect::<Vec<_>>().await?.len(), 5);
        Ok(())
    })
    .await?;
    close(worlds).await
}

async fn streams_that_expire_unread_stay_within_the_quota(worlds: Vec<World>) -> Result<()> {
    with_server(&worlds, async |client, server| {
        let (timed, mut kept) = (client.with_timeout(Duration::from_millis(50)), Vec::new());
        for count in 1..=12 {
            kept.push(timed.stream(&Request::Count(3, ANNOUNCED, Ending::Wait)));
            until(&worlds, || {
                server.clients().first().is_some_and(|it| it.calls().served() == count)
            })
            .await;
            assert!(used(&worlds[1]) <= MIB + 4096);
        }
        drop(kept);
        until(&worlds, || used(&worlds[1]) == 0).await;
        let streams: Vec<_> =
            (0..12).map(|_| client.stream(&Request::Count(3, ANNOUNCED, Ending::Wait))).collect();
        until(&worlds, || server.clients()[0].calls().served() > 12).await;
        server.service().open();
        let ends = join_all(streams.into_iter().map(|it| it.try_collect::<Vec<_>>())).await;
        assert!(
            ends.into_iter()
                .any(|end| end.is_err_and(|it| it.to_string().contains("RMA_PEER_QUOTA")))
        );
        Ok(())
    })
    .await?;
    close(worlds).await
}

async fn a_dropped_stream_is_cancelled_and_leaves_nothing(worlds: Vec<World>) -> Result<()> {
    with_server(&worlds, async |client, server| {
        for (taken, len) in (0..4).flat_map(|taken| [1, 20_000, ANNOUNCED].map(|len| (taken, len)))
        {
            let stream = client.stream(&Request::Count(usize::MAX, len, Ending::Clean));
            assert_eq!(stream.take(taken).try_collect::<Vec<_>>().await?.len(), taken);
        }
        until(&worlds, || server.clients().first().is_some_and(|it| it.calls().served() == 12))
            .await;
        assert_eq!(server.service().running.load(SeqCst), 0);
        let is_idle = |world: &World| {
            used(world) == 0
                && world.endpoint().pending().iter().all(|it| it.kind() == OperationKind::Serve)
        };
        until(&worlds, || worlds.iter().all(is_idle)).await;
        Ok(())
    })
    .await?;
    close(worlds).await
}

async fn a_loss_is_an_error_of_the_stream(worlds: Vec<World>) -> Result<()> {
    let served = with_server(&worlds, async |client, server| {
        let mut stream = client.stream(&Request::Count(1, 1, Ending::Wait));
        stream.next().await.unwrap()?;
        server.clients()[0].disconnect();
        blames(stream.next().await.unwrap(), ErrorKind::PeerLost, 1);
        assert!(stream.next().await.is_none());
        Ok(())
    });
    blames(served.await, ErrorKind::PeerLost, 0);
    Ok(())
}
