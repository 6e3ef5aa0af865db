//! Streams of replies.

use std::sync::atomic::Ordering::SeqCst;

use futures::{StreamExt, TryStreamExt};
use rma_async::OperationKind;

use crate::calls::with_server;
use crate::service::{Ending, Reply, Request};
use crate::support::*;

promises! {
    a_stream_is_whole_and_in_order([1, 2]);
    a_failure_ends_a_stream_with_an_error_after_its_replies([2], |b| b.call_limit(100_000));
    an_unread_stream_holds_up_its_service_and_no_other_call([2], |b| b.peer_quota(0));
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
        assert_eq!(small.try_collect::<Vec<_>>().await?.len(), 300);
        assert_eq!(large.try_collect::<Vec<_>>().await?.len(), 5);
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
