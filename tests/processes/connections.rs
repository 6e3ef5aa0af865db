//! Endpoints that listen and connect, all within one process.

use std::sync::atomic::Ordering::SeqCst;

use futures::future::try_join_all;
use futures::{FutureExt, try_join};
use rma_async::service::Server;
use rma_async::{
    Builder, Endpoint, ErrorKind, Listener, Peer, ProgressMode, ProgressPlace, Result, World,
};

use crate::support::kernel::{assert_sleeps, malloc_held};
use crate::support::processes::alone_on_tokio;
use crate::support::service::{Caller, Request, Tester};
use crate::support::{
    MIB, ON_FABRIC, ON_TCP, assert_fails, assert_lost, cases, other, pair, procfs, reserved_port,
    settles_at,
};

const ANY_PORT: &str = "127.0.0.1:0";

/// The client's handle to the server, and the server's to the client.
async fn join(client: &Endpoint, listener: &Listener) -> Result<(Peer, Peer)> {
    try_join!(client.connect(listener.address()), listener.accept())
}

async fn connection() -> Result<(Peer, Peer)> {
    join(&Endpoint::new()?, &Endpoint::new()?.listen(ANY_PORT)?).await
}

/// Every kind of operation, from `peer`'s side, with `back` as the other.
async fn exercise(peer: &Peer, back: &Peer) -> Result<()> {
    let region = back.endpoint().expose(back.endpoint().buf::<u64>(MIB / 8)?)?;
    back.send_value(1, region.grant(back)?).await?;
    let remote = peer.attach(peer.recv_value(1).await?).await?;
    let tile = remote.put_notify(0, peer.endpoint().buf_from(&vec![5u64; MIB / 8])?, 2).await?;
    assert_eq!(back.notified(2).await?.source(), back.rank());
    assert_eq!(remote.fetch_add(7, 1).await?, 5);
    let tile = remote.accumulate(0, tile, rma_async::Reduction::SUM).await?;
    let (sent, message) = futures::join!(peer.send(3, tile), back.recv::<u64>(3));
    assert_eq!(*sent?, *message?);
    let theirs = peer.alloc::<u64>(9).await?;
    theirs.put_value(8, 1).await?;
    theirs.deliver(4).await?;
    assert_eq!(back.recv::<u64>(4).await?[8], 1);
    let (mut reader, mut writer) =
        (back.pipe_reader::<u8>("p", 64)?, peer.pipe_writer::<u8>("p").await?);
    writer.send(b"hello").await?;
    assert_eq!(*reader.recv().await?.unwrap(), *b"hello");
    assert_eq!(region.revoke().await?[6..8], [10, 11]);
    Ok(())
}

fn carries_every_operation_both_ways(settings: fn(Builder) -> Builder) {
    alone_on_tokio(async {
        let [client, server] = [(); 2].map(|()| settings(Endpoint::builder()).endpoint().unwrap());
        let listener = server.listen(ANY_PORT)?;
        // The two sides then differ on their numbers.
        let _earlier = join(&server, &listener).await?;
        let (to_server, to_client) = join(&client, &listener).await?;
        assert_eq!((to_server.rank(), to_client.rank()), (1, 3));
        assert!(to_server.transport_name().unwrap().starts_with(if ON_FABRIC {
            "fabric"
        } else if ON_TCP {
            "tcp"
        } else {
            "shm"
        }));
        exercise(&to_server, &to_client).await?;
        exercise(&to_client, &to_server).await?;
        exercise(&_earlier.0, &_earlier.1).await?;
        try_join!(client.close(), server.close()).map(drop)
    });
}

cases! { carries_every_operation_both_ways:
    a_connection_carries_every_operation(|builder| builder);
    a_connection_works_on_interrupts(|builder| builder.progress_mode(ProgressMode::Interrupt));
    a_connection_works_with_progress_on_the_runtime(|builder| builder.progress_place(ProgressPlace::Runtime));
}

#[test]
fn a_connection_is_made_with_no_progress_task() {
    alone_on_tokio(async {
        let [client, server] =
            [(); 2].map(|()| Endpoint::builder().progress_place(ProgressPlace::Manual).endpoint());
        let (to_server, to_client) = join(&client?, &server?.listen(ANY_PORT)?).await?;
        assert_eq!(try_join!(to_server.send_value(1, 7u8), to_client.recv_value::<u8>(1))?.1, 7);
        try_join!(to_server.close(), to_client.close()).map(drop)
    });
}

#[test]
fn a_rank_serves_clients_beside_its_job_and_their_loss_does_not_touch_that() {
    alone_on_tokio(async {
        let [zero, one] = pair(World::builder());
        let (counter, mut anyone) = (zero.expose(zero.buf::<u64>(1)?)?, zero.recv::<u8>(1));
        let listener = zero.endpoint().listen(ANY_PORT)?;
        let (to_server, to_client) = join(&Endpoint::new()?, &listener).await?;
        let (member, _) = join(one.endpoint(), &listener).await?;
        assert_eq!(to_client.rank(), 2);
        for peer in [&to_server, &other(&one)] {
            peer.attach(counter.token()).await?.fetch_add(0, 1).await?;
        }
        to_server.send_value(1, 9u8).await?;
        assert_eq!(to_client.recv_value::<u8>(1).await?, 9);
        to_server.disconnect();
        assert_lost(to_client.closed().await, 2);

        assert!((&mut anyone).now_or_never().is_none());
        other(&one).send_value(1, 3u8).await?;
        assert_eq!((anyone.await?[0], counter.load(0).await?), (3, 2));
        assert_fails(other(&one).close().await, ErrorKind::InvalidInput, "close the world");
        try_join!(zero.barrier(), one.barrier())?;
        try_join!(zero.close(), one.close())?;
        assert_eq!(member.send_value(1, 0u8).await.unwrap_err().kind(), ErrorKind::Closed);
        assert_fails(listener.accept().await, ErrorKind::Closed, "closed");
        Ok(())
    });
}

#[test]
fn closing_drains_what_is_under_way_and_refuses_the_rest() {
    alone_on_tokio(async {
        let (to_server, to_client) = connection().await?;
        let region = to_client.endpoint().expose(to_client.endpoint().buf::<u8>(8 * MIB)?)?;
        let (remote, start) =
            (to_server.attach(region.token()).await?, to_client.endpoint().stats().heap_used());
        let (unmatched, theirs) = (to_server.recv::<u8>(9), to_client.recv::<u8>(9));
        drop(remote.put(0, to_server.endpoint().buf_from(&vec![1; 8 * MIB])?));
        drop((to_server.send_value(1, 5u8), to_server.send_slice(2, &vec![6u8; MIB])));
        let mut closing = to_server.close();
        assert_fails(unmatched.await, ErrorKind::Closed, "has been closed");
        assert_fails(remote.put_value(0, 2).await, ErrorKind::Closed, "has been closed");

        to_client.closed().await?;
        assert_fails(theirs.await, ErrorKind::Closed, "has closed");
        assert_fails(to_client.send_value(1, 0u8).await, ErrorKind::Closed, "has closed");
        assert!((&mut closing).now_or_never().is_none(), "a large message is unread");
        assert_eq!(*to_client.recv::<u8>(2).await?, *vec![6; MIB]);
        closing.await?;
        assert_eq!(to_client.recv_value::<u8>(1).await?, 5);
        try_join!(to_client.close(), to_server.close())?;
        assert_eq!(to_client.endpoint().stats().heap_used(), start);
        assert_eq!(*region.revoke().await?, *vec![1; 8 * MIB]);
        Ok(())
    });
}

#[test]
fn a_client_that_has_come_and_gone_is_still_accepted_with_its_message() {
    alone_on_tokio(async {
        let listener = Endpoint::new()?.listen(ANY_PORT)?;
        // A cancelled accept gives its client back.
        let cancelled = listener.accept();
        for value in 0..3u8 {
            let server = Endpoint::new()?.connect(listener.address()).await?;
            server.send_value(1, value).await?;
            server.close().await?;
        }
        drop(cancelled);
        for value in 0..3u8 {
            let client = listener.accept().await?;
            assert_eq!(client.recv_value::<u8>(1).await?, value);
            client.closed().await?;
            assert_eq!(client.transport_name(), None);
        }
        Ok(())
    });
}

#[test]
fn dropping_a_peer_or_a_listener_closes_what_it_stands_for() {
    alone_on_tokio(async {
        let (client, listener) = (Endpoint::new()?, Endpoint::new()?.listen(ANY_PORT)?);
        let (to_server, to_client) = join(&client, &listener).await?;
        let (kept, theirs) = (join(&client, &listener).await?, to_server.alloc::<u8>(8).await?);
        drop(to_server);
        theirs.put_value(0, 1).await?;
        drop(theirs);
        to_client.closed().await?;

        let (unaccepted, address) =
            (client.connect(listener.address()).await?, listener.address().clone());
        drop(listener);
        // It may have been open on this side only.
        _ = unaccepted.closed().await;
        assert_fails(client.connect(&address).await, ErrorKind::Refused, "nothing listens");
        exercise(&kept.0, &kept.1).await
    });
}

#[test]
fn a_server_that_restarts_at_its_address_honours_no_old_token() {
    alone_on_tokio(async {
        let (client, mut address, mut old) = (Endpoint::new()?, reserved_port(), None);
        for _ in 0..2 {
            let server = Endpoint::new()?;
            let (listener, region) =
                (server.listen(&address)?, server.expose(server.buf::<u8>(8)?)?);
            address = listener.address().to_string();
            assert_fails(server.listen(&address), ErrorKind::InvalidInput, "in use");
            let (to_server, _to_client) = join(&client, &listener).await?;
            if let Some(token) = old.replace(region.token()) {
                assert_fails(to_server.attach(token).await, ErrorKind::Revoked, "stale handle");
            }
            to_server.attach(region.token()).await?;
            server.close().await?;
        }
        Ok(())
    });
}

#[test]
fn past_the_limit_a_client_is_refused_until_another_leaves() {
    alone_on_tokio(async {
        let (client, listener) = (
            Endpoint::new()?,
            Endpoint::builder().connection_limit(2).endpoint()?.listen(ANY_PORT)?,
        );
        let (first, _second) = (join(&client, &listener).await?, join(&client, &listener).await?);
        assert_fails(
            client.connect(listener.address()).await,
            ErrorKind::Limit,
            "RMA_CONNECTION_LIMIT",
        );
        try_join!(first.0.close(), first.1.close())?;
        join(&client, &listener).await.map(drop)
    });
}

#[test]
fn a_server_answers_256_clients_at_once_and_then_drains() {
    alone_on_tokio(async {
        let (listener, server) =
            (Endpoint::new()?.listen(ANY_PORT)?, Server::new(Tester::default()));
        let (address, client) = (listener.address().clone(), Endpoint::new()?);
        let serving = tokio::spawn(server.serve(listener));
        let peers = try_join_all((0..256).map(|_| client.connect(&address))).await?;
        let callers: Vec<_> = peers.into_iter().map(Caller::new).collect();
        let calls = try_join_all(callers.iter().map(|caller| caller.call(&Request::Wait)));
        while server.service().running.load(SeqCst) < 256 {
            tokio::task::yield_now().await;
        }
        assert_fails(callers[0].call(&Request::Panic).await, ErrorKind::Panicked, "its log");
        server.drain();
        server.service().open();
        assert_eq!(calls.await?.len(), 256);
        serving.await.unwrap()?;
        try_join_all(callers.iter().map(|caller| caller.peer().closed())).await?;
        assert_eq!(server.service().parted.load(SeqCst), 256);
        Ok(())
    });
}

#[test]
fn the_smaller_limit_on_calls_holds_whichever_side_has_it() {
    alone_on_tokio(async {
        for limits in [[5000, 50_000], [50_000, 5000]] {
            let [client, server] =
                limits.map(|limit| Endpoint::builder().call_limit(limit).endpoint().unwrap());
            let (to_server, to_client) = join(&client, &server.listen(ANY_PORT)?).await?;
            let (caller, serving) =
                (Caller::new(to_server), Server::new(Tester::default()).serve_peer(to_client));
            let serving = tokio::spawn(serving);
            for request in [Request::Echo(vec![0; 20_000]), Request::Make(20_000)] {
                assert_fails(caller.call(&request).await, ErrorKind::TooLarge, "is 5000");
            }
            assert_eq!(caller.call(&Request::Make(4900)).await?.bytes.len(), 4900);
            caller.peer().close().await?;
            serving.await.unwrap()?;
        }
        Ok(())
    });
}

#[test]
fn connections_that_have_ended_leave_nothing_and_the_server_sleeps() {
    alone_on_tokio(async {
        let (client, server) = (Endpoint::new()?, Endpoint::new()?);
        let (listener, counter) = (server.listen(ANY_PORT)?, server.buf::<u64>(1)?);
        let (start, counter) = (counter.as_ptr(), server.expose(counter)?);
        let churn = async |count: usize| -> Result<()> {
            for round in 0..count {
                let (to_server, to_client) = join(&client, &listener).await?;
                to_server.attach(counter.token()).await?.fetch_add(0, 1).await?;
                drop((to_server.alloc::<u8>(8).await?, to_client.pipe_reader::<u8>("p", 64)?));
                drop((to_server.send_value(1, 0u8), to_client.send_slice(1, &[0u8; 20_000])));
                match round % 2 {
                    0 => drop((to_server, to_client)),
                    _ => _ = futures::join!(to_client.close(), to_server.close()),
                }
            }
            Ok(())
        };
        let holdings = || {
            (
                procfs::Holdings::now(),
                server.stats().heap_used(),
                server.resources().registrations(),
            )
        };
        churn(100).await?;
        assert_sleeps().await;
        let (before, memory) = (holdings(), malloc_held());
        churn(500).await?;
        settles_at(before, holdings);
        // Their last counts are kept until the next export of metrics.
        settles_at(0, || malloc_held().saturating_sub(memory + 50_000));
        // None of them can still reach it, so it is no copy.
        let counter = counter.revoke().await?;
        assert_eq!((counter.as_ptr(), counter[0]), (start, 600));
        Ok(())
    });
}

#[test]
fn an_idle_lease_goes_back_with_no_call() {
    alone_on_tokio(async {
        let (to_server, to_client) = connection().await?;
        let theirs = to_server.alloc::<u8>(8).await?;
        assert_eq!(to_client.alloc_stats().lent(), 4096);
        drop(theirs);
        settles_at((0, 0), || {
            (to_client.endpoint().stats().heap_used(), to_server.alloc_stats().leases())
        });
        Ok(())
    });
}

#[test]
fn a_server_sleeps_while_a_client_waits_for_room_and_for_a_pipe() {
    alone_on_tokio(async {
        let server = Endpoint::builder().heap_limit(2 * MIB).peer_quota(MIB).endpoint()?;
        let (to_server, to_client) = join(&Endpoint::new()?, &server.listen(ANY_PORT)?).await?;
        let (mut reader, held) = (to_client.pipe_reader::<u8>("p", 64)?, server.buf::<u8>(MIB)?);
        let (_full, mut writer) =
            (to_server.pipe_reader::<u8>("q", 64)?, to_client.pipe_writer::<u8>("q").await?);
        writer.send([1]).await?;
        let mut waiting = to_server.alloc::<u8>(MIB);
        tokio::select! {
            _ = reader.recv() => panic!("nobody writes"),
            _ = writer.send([2]) => panic!("nobody reads"),
            _ = &mut waiting => panic!("there is no room"),
            () = assert_sleeps() => drop(held),
        }
        waiting.await.map(drop)
    });
}

#[test]
fn listeners_with_one_port_and_one_secret_are_told_apart_by_their_hosts() {
    alone_on_tokio(async {
        let first = Endpoint::new()?.listen(ANY_PORT)?;
        let elsewhere = first.address().to_string().replace("127.0.0.1", "127.0.0.2");
        let client = Endpoint::new()?;
        assert_fails(
            client.connect(&elsewhere.parse()?).await,
            ErrorKind::Refused,
            "nothing listens",
        );
        let second = Endpoint::new()?.listen(&elsewhere)?;
        join(&client, &second).await?;
        join(&client, &first).await.map(drop)
    });
}

#[test]
fn a_dropped_send_to_a_client_that_is_lost_fails_the_close() {
    alone_on_tokio(async {
        let (to_server, to_client) = connection().await?;
        let server = to_client.endpoint();
        drop(to_client.send(0, server.buf::<u8>(MIB)?));
        to_server.disconnect();
        assert_lost(to_client.closed().await, to_client.rank());
        assert_lost(server.close().await, to_client.rank());
        Ok(())
    });
}

#[test]
fn a_server_that_is_cancelled_disconnects_its_clients() {
    alone_on_tokio(async {
        let (to_server, to_client) = connection().await?;
        drop(Server::new(Tester::default()).serve_peer(to_client));
        assert_lost(to_server.closed().await, to_server.rank());
        Ok(())
    });
}

#[test]
fn the_ring_of_a_reader_that_is_dropped_does_not_wait_for_a_writer() {
    alone_on_tokio(async {
        let (to_server, to_client) = connection().await?;
        (0..100).try_for_each(|_| to_server.pipe_reader::<u8>("p", MIB).map(drop))?;
        let _last =
            (to_server.pipe_reader::<u8>("last", 1)?, to_client.pipe_writer::<u8>("last").await?);
        let rings = procfs::shared_mappings().into_iter().filter(|line| line.contains("rma-pipe"));
        assert!(rings.count() <= 3);
        let broken = to_client.pipe_writer::<u8>("p").await?.send([1]).await;
        assert_fails(broken, ErrorKind::BrokenPipe, "pipe");
        Ok(())
    });
}

#[test]
fn every_future_resolves_when_threads_close_both_ends_at_once() {
    use futures::executor::block_on;
    alone_on_tokio(async {
        let (client, listener) = (Endpoint::new()?, Endpoint::new()?.listen(ANY_PORT)?);
        for _ in 0..20 {
            let ends: [Peer; 2] = join(&client, &listener).await?.into();
            let work = |peer: &Peer| -> Result<()> {
                loop {
                    let theirs = block_on(peer.alloc::<u8>(MIB / 2))?;
                    drop((peer.recv::<u8>(1), peer.send_value(1, 0u8)));
                    block_on(theirs.put_notify(0, peer.endpoint().buf(MIB / 2)?, 1))?;
                }
            };
            let close = |peer: &Peer| block_on(peer.notified_many(1, 3).then(|_| peer.close()));
            std::thread::scope(|scope| {
                let threads = ends
                    .each_ref()
                    .map(|end| (scope.spawn(|| work(end)), scope.spawn(|| close(end))));
                for (worker, closer) in threads {
                    assert_fails(worker.join().unwrap(), ErrorKind::Closed, "");
                    closer
                        .join()
                        .unwrap()
                        .err()
                        .inspect(|error| assert_eq!(error.kind(), ErrorKind::Closed));
                }
            });
        }
        Ok(())
    });
}

#[test]
fn a_server_whose_runtime_is_dropped_fails_the_calls_that_were_running() {
    alone_on_tokio(async {
        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().unwrap();
        let (server, listener) =
            (Server::new(Tester::default()), Endpoint::new()?.listen(ANY_PORT)?);
        let connecting = Endpoint::new()?.connect(listener.address());
        runtime.spawn(server.serve(listener));
        let caller = Caller::new(connecting.await?);
        let call = caller.call(&Request::Wait);
        settles_at(1, || server.service().running.load(SeqCst));
        std::thread::spawn(|| drop(runtime)).join().unwrap();
        assert_lost(call.await, caller.peer().rank());
        Ok(())
    });
}

#[test]
fn small_messages_on_shared_memory_do_not_starve_a_transfer() {
    /// One call of `progress` handles fewer than half of them.
    const MESSAGES: usize = 200;
    if ON_FABRIC || ON_TCP {
        return;
    }
    alone_on_tokio(async {
        let manual = || Endpoint::builder().progress_place(ProgressPlace::Manual).endpoint();
        let (client, server) = (manual()?, manual()?);
        let (peer, back) = join(&client, &server.listen(ANY_PORT)?).await?;
        let region = server.expose(server.buf::<u8>(48 << 10)?)?;
        let remote = tokio::select! {
            biased;
            remote = peer.attach(region.token()) => remote?,
            _ = back.closed() => unreachable!("this wait only makes progress for the server"),
        };
        try_join_all((0..MESSAGES).map(|_| peer.send_value(1, 0u8))).await?;
        let mut put = remote.put(0, client.buf(remote.len())?);
        let mut turns = 0;
        while (&mut put).now_or_never().is_none() {
            server.progress();
            turns += 1;
        }
        assert_eq!(turns, 1);
        Ok(())
    });
}
