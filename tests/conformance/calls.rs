//! Typed calls between the ranks of a world, on an executor that is not tokio.

use std::sync::atomic::Ordering::SeqCst;

use futures::future::{join, join_all, try_join_all};
use rma_async::service::Server;

use crate::service::{Caller, Request, Tester};
use crate::support::*;

promises! {
    calls_run_at_once_and_tokens_travel_both_ways([1, 2]);
    a_cancelled_call_is_dropped_and_leaves_nothing([2]);
    a_failed_call_fails_alone([2], |b| b.call_limit(100_000));
    more_calls_than_may_run_wait_their_turn([2], |b| b.call_concurrency(256));
    a_drain_answers_what_runs_and_refuses_the_rest([2]);
    a_loss_ends_the_calls_on_both_sides([2]);
    a_call_passes_a_thousand_that_wait([2]);
    the_large_requests_that_are_being_handled_are_bounded([2], |b| b.peer_quota(0).call_limit(20_000));
    both_sides_count_calls_and_their_errors([2]);
    a_drain_answers_the_requests_that_wait_their_turn([2], |b| b.call_concurrency(256));
    a_server_whose_heap_is_full_fails_only_the_large_calls([2], |b| b.heap_limit(MIB));
}

/// Runs `client` against a server at the last rank, and then drains that.
pub async fn with_server(
    worlds: &[World],
    client: impl AsyncFnOnce(Caller, &Server<Tester>) -> Result<()>,
) -> Result<()> {
    let ((to, from), server) = (ends(worlds)?, Server::new(Tester::default()));
    let calling = async {
        let result = client(Caller::new(to), &server).await;
        server.drain();
        result
    };
    let (served, called) = join(server.serve_peer(from), calling).await;
    assert_eq!(server.service().parted.load(SeqCst), 1);
    called.and(served)
}

async fn calls_run_at_once_and_tokens_travel_both_ways(worlds: Vec<World>) -> Result<()> {
    with_server(&worlds, async |client, server| {
        let waiting = client.call(&Request::Wait);
        let lens = [0, 1, 2100, 2110, 2120, 4060, 4072, 20_000, LARGE];
        let echoes =
            try_join_all(lens.map(|len| client.call(&Request::Echo(pattern(len, len))))).await?;
        echoes.iter().zip(lens).for_each(|(echo, len)| assert_pattern(&echo.bytes, len, len));

        let ours = worlds[0].expose(patterned(&worlds[0], 70_000, 3)?.freeze())?;
        let token = client.call(&Request::Copy(ours.token())).await?.token.unwrap();
        assert_pattern(&client.peer().attach(token).await?.get_vec(0, 70_000).await?, 70_000, 3);
        server.service().open();
        waiting.await.map(drop)
    })
    .await?;
    close(worlds).await
}

async fn a_cancelled_call_is_dropped_and_leaves_nothing(worlds: Vec<World>) -> Result<()> {
    with_server(&worlds, async |client, server| {
        let waiting = client.call(&Request::Wait);
        until(&worlds, || server.service().running.load(SeqCst) == 1).await;
        drop(waiting);
        until(&worlds, || server.service().running.load(SeqCst) == 0).await;

        for (polls, len) in (0..30).flat_map(|polls| [(polls, 8), (polls, 20_000)]) {
            let mut call = client.call(&Request::Echo(vec![7; len]));
            for _ in 0..polls {
                step(&worlds).await;
            }
            poll_times(&mut call, polls % 3).await;
        }
        assert_eq!(client.call(&Request::Echo(vec![1])).await?.bytes, [1]);
        until(&worlds, || used(&worlds[0]) + used(&worlds[1]) == 0).await;
        Ok(())
    })
    .await?;
    close(worlds).await
}

async fn a_failed_call_fails_alone(worlds: Vec<World>) -> Result<()> {
    with_server(&worlds, async |client, server| {
        let waiting = client.call(&Request::Wait);
        let panicked = fails(client.call(&Request::Panic).await, ErrorKind::Panicked);
        assert!(!format!("{panicked:?}").contains("as asked") && panicked.rank() == Some(1));
        for (request, what) in
            [(Request::Echo(vec![0; 100_000]), "request"), (Request::Make(100_000), "reply")]
        {
            let text = fails(client.call(&request).await, ErrorKind::TooLarge).to_string();
            assert!(
                [what, "100000", "RMA_CALL_LIMIT"].iter().all(|word| text.contains(word)),
                "{text}"
            );
        }
        let peer = || client.peer().clone();
        let wrong_request = rma_async::service::Client::<u8, ()>::new(peer()).call(&99);
        assert!(fails(wrong_request.await, ErrorKind::Mismatch).to_string().contains("request"));
        let wrong_reply =
            rma_async::service::Client::<Request, u8>::new(peer()).call(&Request::Make(9));
        assert!(fails(wrong_reply.await, ErrorKind::Mismatch).to_string().contains("reply"));
        server.service().open();
        waiting.await.map(drop)
    })
    .await?;
    close(worlds).await
}

async fn more_calls_than_may_run_wait_their_turn(worlds: Vec<World>) -> Result<()> {
    with_server(&worlds, async |client, server| {
        let running = || server.service().running.load(SeqCst);
        let mut calls: Vec<_> = (0..300).map(|_| client.call(&Request::Wait)).collect();
        until(&worlds, || running() == 256).await;
        let mut last = client.call(&Request::Make(0));
        assert_pending(&mut last).await;
        assert_eq!(running(), 256);
        // Cancellations get through, of calls that run and of calls that have yet to.
        calls.drain(200..).rev().for_each(drop);
        last.await?;
        until(&worlds, || running() == 200).await;
        server.service().open();
        try_join_all(calls).await.map(drop)
    })
    .await?;
    close(worlds).await
}

async fn a_drain_answers_what_runs_and_refuses_the_rest(worlds: Vec<World>) -> Result<()> {
    with_server(&worlds, async |client, server| {
        let waiting = client.call(&Request::Wait);
        until(&worlds, || server.service().running.load(SeqCst) == 1).await;
        server.drain();
        for refused in
            join_all([8, 20_000].map(|len| client.call(&Request::Echo(vec![0; len])))).await
        {
            fails(refused, ErrorKind::Closed);
        }
        server.service().open();
        waiting.await.map(drop)
    })
    .await?;
    close(worlds).await
}

async fn a_loss_ends_the_calls_on_both_sides(worlds: Vec<World>) -> Result<()> {
    let served = with_server(&worlds, async |client, server| {
        let waiting = client.call(&Request::Wait);
        until(&worlds, || server.service().running.load(SeqCst) == 1).await;
        client.peer().disconnect();
        blames(waiting.await, ErrorKind::PeerLost, 1);
        blames(client.call(&Request::Make(1)).await, ErrorKind::PeerLost, 1);
        until(&worlds, || server.service().running.load(SeqCst) == 0).await;
        Ok(())
    });
    blames(served.await, ErrorKind::PeerLost, 0);
    Ok(())
}

async fn a_drain_answers_the_requests_that_wait_their_turn(worlds: Vec<World>) -> Result<()> {
    with_server(&worlds, async |client, server| {
        let calls: Vec<_> = (0..300).map(|_| client.call(&Request::Wait)).collect();
        // It follows them, so they have all come.
        drop(client.peer().send_value(0, 0u8));
        worlds[1].recv::<u8>(0).await?;
        until(&worlds, || server.service().running.load(SeqCst) == 256).await;
        server.drain();
        server.service().open();
        for refused in join_all(calls).await.split_off(256) {
            fails(refused, ErrorKind::Closed);
        }
        Ok(())
    })
    .await?;
    close(worlds).await
}

async fn a_server_whose_heap_is_full_fails_only_the_large_calls(worlds: Vec<World>) -> Result<()> {
    let _all = worlds[1].buf::<u8>(MIB)?;
    with_server(&worlds, async |client, _| {
        drop(client.call(&Request::Wait));
        for large in [Request::Echo(vec![0; ANNOUNCED]), Request::Make(ANNOUNCED)] {
            assert!(client.call(&large).await.unwrap_err().to_string().contains("RMA_HEAP_LIMIT"));
        }
        assert_eq!(client.call(&Request::Echo(vec![1])).await?.bytes, [1]);
        Ok(())
    })
    .await?;
    close(worlds).await
}

async fn a_call_passes_a_thousand_that_wait(worlds: Vec<World>) -> Result<()> {
    with_server(&worlds, async |client, server| {
        let calls: Vec<_> = (0..1000).map(|_| client.call(&Request::Wait)).collect();
        client.call(&Request::Make(0)).await?;
        until(&worlds, || server.service().running.load(SeqCst) == calls.len()).await;
        Ok(())
    })
    .await?;
    close(worlds).await
}

async fn both_sides_count_calls_and_their_errors(worlds: Vec<World>) -> Result<()> {
    with_server(&worlds, async |client, server| {
        try_join_all([1, 20_000, 2].map(|len| client.call(&Request::Make(len)))).await?;
        client.call(&Request::Panic).await.unwrap_err();
        // This one never leaves the client.
        rma_async::service::Client::<_, ()>::new(client.peer().clone())
            .call(&Some(None::<u8>))
            .await
            .unwrap_err();
        let (ours, theirs) = (client.peer().calls(), server.clients()[0].calls());
        assert_eq!((ours.made(), ours.made_errors(), ours.served()), (5, 2, 0));
        assert_eq!((theirs.served(), theirs.served_errors(), theirs.made()), (4, 1, 0));
        assert_eq!([ours, theirs], [0, 1].map(|rank| worlds[rank].endpoint().stats().calls()));
        assert_eq!((client.peer().bytes(), client.peer().address()), (None, None));
        Ok(())
    })
    .await?;
    close(worlds).await
}

async fn the_large_requests_that_are_being_handled_are_bounded(worlds: Vec<World>) -> Result<()> {
    with_server(&worlds, async |client, server| {
        let calls: Vec<_> =
            (0..10).map(|_| client.call(&Request::WaitWith(vec![0; 19_000]))).collect();
        until(&worlds, || server.service().running.load(SeqCst) == 4).await;
        client.call(&Request::Make(10_000)).await?;
        assert_eq!(server.service().running.load(SeqCst), 4);
        server.service().open();
        try_join_all(calls).await.map(drop)
    })
    .await?;
    close(worlds).await
}
