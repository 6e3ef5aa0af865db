//! The deadlines of calls.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use futures::StreamExt;

use crate::calls::with_server;
use crate::service::{Caller, Ending, Request};
use crate::support::*;

promises! {
    a_handler_reads_the_deadline_of_its_own_call([2]);
    a_deadline_fails_the_call_and_drops_its_handler([2]);
    a_call_that_expires_while_it_waits_its_turn_is_not_started([2], |b| b.call_concurrency(1));
    a_first_call_that_expires_before_it_is_read_is_not_started([1, 2]);
    a_call_expires_with_no_server([2]);
}

const SHORT: Duration = Duration::from_millis(20);
const HOUR: Duration = Duration::from_secs(3600);

async fn a_handler_reads_the_deadline_of_its_own_call(worlds: Vec<World>) -> Result<()> {
    with_server(&worlds, async |client, _| {
        let (timed, later) = (client.with_timeout(HOUR), Instant::now() + 2 * HOUR);
        for (client, hours) in [
            (client.clone(), None),
            (client.with_timeout(Duration::MAX), None),
            (client.with_deadline(later), Some(2.0)),
            (timed.with_deadline(later), Some(1.0)),
            (timed, Some(1.0)),
        ] {
            let left = client.call(&Request::TimeLeft).await?.time_left;
            assert_eq!(left.map(|left| (10.0 * left.div_duration_f64(HOUR)).round() / 10.0), hours);
        }
        assert_eq!(rma_async::service::deadline(), None);
        Ok(())
    })
    .await?;
    close(worlds).await
}

async fn a_deadline_fails_the_call_and_drops_its_handler(worlds: Vec<World>) -> Result<()> {
    with_server(&worlds, async |client, server| {
        let served = || server.clients().first().map_or(0, |client| client.calls().served_errors());
        // Nothing polls these, so only the server's own timer can end their handlers.
        let timed = client.with_timeout(SHORT);
        let (call, stream) =
            (timed.call(&Request::Wait), timed.stream(&Request::Count(0, 0, Ending::Wait)));
        until(&worlds, || served() == 2).await;
        assert_eq!(server.service().running.load(SeqCst), 0);
        blames(call.await, ErrorKind::TimedOut, 1);
        blames(stream.collect::<Vec<_>>().await.remove(0), ErrorKind::TimedOut, 1);

        let started = server.service().started.load(SeqCst);
        blames(
            client.with_timeout(Duration::ZERO).call(&Request::Make(0)).await,
            ErrorKind::TimedOut,
            1,
        );
        client.call(&Request::Make(0)).await?;
        assert_eq!(server.service().started.load(SeqCst), started + 1);
        Ok(())
    })
    .await?;
    close(worlds).await
}

async fn a_call_that_expires_while_it_waits_its_turn_is_not_started(
    worlds: Vec<World>,
) -> Result<()> {
    with_server(&worlds, async |client, server| {
        let first = client.call(&Request::Wait);
        let late = client.with_timeout(SHORT).call(&Request::Make(0));
        until(&worlds, || server.service().running.load(SeqCst) == 1).await;
        let end = Instant::now() + SHORT;
        until(&worlds, || Instant::now() > end).await;
        server.service().open();
        first.await?;
        client.call(&Request::Make(0)).await?;
        assert_eq!(server.service().started.load(SeqCst), 2);
        blames(late.await, ErrorKind::TimedOut, 1);
        Ok(())
    })
    .await?;
    close(worlds).await
}

async fn a_first_call_that_expires_before_it_is_read_is_not_started(
    worlds: Vec<World>,
) -> Result<()> {
    // It is not polled, so no cancellation follows it.
    let late = Caller::new(ends(&worlds)?.0).with_timeout(10 * SHORT).call(&Request::Make(0));
    let end = Instant::now() + 10 * SHORT;
    until(&worlds, || Instant::now() > end).await;
    with_server(&worlds, async |client, _| {
        assert_eq!(client.with_timeout(HOUR).call(&Request::Make(0)).await?.started, 1);
        blames(late.await, ErrorKind::TimedOut, worlds.len() - 1);
        Ok(())
    })
    .await?;
    close(worlds).await
}

async fn a_call_expires_with_no_server(worlds: Vec<World>) -> Result<()> {
    let client = Caller::new(worlds[0].peer(1)?).with_timeout(SHORT);
    blames(client.call(&Request::Wait).await, ErrorKind::TimedOut, 1);
    close(worlds).await
}
