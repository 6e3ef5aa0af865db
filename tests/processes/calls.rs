//! Calls over connections: a server that stops or restarts, handlers that keep their thread, and what is counted.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use rma_async::service::{Channel, Server};
use rma_async::{Address, Endpoint, ErrorKind, PeerAddress, ProgressPlace, Result};
use tokio::time::sleep;

use crate::support::kernel::{assert_sleeps, resume, stop};
use crate::support::processes::{again, alone, alone_on_tokio};
use crate::support::service::{Caller, Reply, Request, Tester};
use crate::support::{MIB, ON_NETWORK, PATIENCE, assert_fails, reserved_port, settles_at};

const ANY_PORT: &str = "127.0.0.1:0";
const PLACE: &str = "TEST_LISTEN_AT";
const SHORT: Duration = Duration::from_millis(20);

/// Runs `client`, unless this process has been started as a server.
fn with_servers(client: impl Future<Output = Result<()>>) {
    alone_on_tokio(async {
        let Ok(place) = std::env::var(PLACE) else { return client.await };
        let listener = Endpoint::new()?.listen(&place)?;
        eprintln!("{}", listener.address());
        Server::new(Tester::default()).serve(listener).await
    });
}

/// The server dies with the thread that starts it.
fn start_server(place: &str) -> (Child, Address) {
    let mut child = again().env(PLACE, place).stderr(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(child.stderr.as_mut().unwrap()).lines().next().unwrap();
    (child, line.unwrap().parse().unwrap())
}

fn end(mut server: Child) {
    server.kill().and_then(|()| server.wait()).unwrap();
}

async fn serve(endpoint: &Endpoint, place: &str) -> Result<(Server<Tester>, Address)> {
    let (server, listener) = (Server::new(Tester::default()), endpoint.listen(place)?);
    let address = listener.address().clone();
    tokio::spawn(server.serve(listener));
    Ok((server, address))
}

async fn started(client: &Caller) -> Result<usize> {
    Ok(client.call(&Request::Make(0)).await?.started)
}

#[test]
fn calls_that_have_expired_while_the_server_was_stopped_are_not_started() {
    with_servers(async {
        let (server, address) = start_server(ANY_PORT);
        let client = Caller::new(Endpoint::new()?.connect(&address).await?);
        // In the first round, these are the first requests that the server sees.
        for round in 1..=2 {
            stop(server.id());
            // They are not polled, so no cancellation follows them.
            let calls: Vec<_> =
                (0..100).map(|_| client.with_timeout(10 * SHORT).call(&Request::Make(0))).collect();
            sleep(10 * SHORT).await;
            resume(server.id());
            assert_eq!(client.with_timeout(PATIENCE).call(&Request::Make(0)).await?.started, round);
            for late in join_all(calls).await {
                assert_fails(late, ErrorKind::TimedOut, "deadline");
            }
        }
        end(server);
        Ok(())
    });
}

#[test]
fn only_the_first_call_with_a_deadline_waits_for_the_clock_of_its_client() {
    alone_on_tokio(async {
        let (server, address) = serve(&Endpoint::new()?, ANY_PORT).await?;
        // It answers only while one of its calls is polled.
        let endpoint = Endpoint::builder().progress_place(ProgressPlace::Manual).endpoint()?;
        let client = Caller::new(endpoint.connect(&address).await?);
        started(&client).await?;
        let timed = client.with_timeout(PATIENCE);
        for (client, expected) in [(&client, 2), (&timed, 2), (&timed, 4)] {
            let call = client.call(&Request::Make(0));
            sleep(SHORT).await;
            while server.service().started.load(SeqCst) < expected {
                sleep(SHORT).await;
            }
            assert_eq!(server.service().started.load(SeqCst), expected);
            call.await?;
        }
        Ok(())
    });
}

#[test]
fn a_handshake_outlasts_the_calls_of_a_channel_that_expire_during_it() {
    with_servers(async {
        let (server, address) = start_server(ANY_PORT);
        let endpoint = Endpoint::new()?;
        let channel = Channel::<Request, Reply>::new(&endpoint, address);
        stop(server.id());
        for _ in 0..3 {
            let late = channel.with_timeout(5 * SHORT).call(&Request::Wait).await;
            assert_fails(late, ErrorKind::TimedOut, "cannot connect");
        }
        resume(server.id());
        // Each attempt takes the next rank number, and the endpoint's own is zero.
        let client = channel.client().await?;
        assert_eq!((client.peer().rank(), started(&client).await?), (1, 1));
        end(server);
        Ok(())
    });
}

#[test]
fn a_channel_finds_a_server_that_restarts_and_repeats_no_call_that_may_have_run() {
    with_servers(async {
        let (mut server, address) = start_server(&reserved_port());
        let channel = Channel::<Request, Reply>::new(&Endpoint::new()?, address.clone());
        for _ in 0..3 {
            let running = tokio::spawn(channel.call(&Request::Wait));
            let mut asked = 1;
            while channel.call(&Request::Make(0)).await?.started == asked {
                asked += 1;
            }
            end(server);
            assert_fails(running.await.unwrap(), ErrorKind::PeerLost, "lost");
            let late = channel.with_timeout(10 * SHORT).call(&Request::Wait).await;
            assert_fails(late, ErrorKind::TimedOut, "cannot connect");

            let waiting = tokio::spawn(channel.call(&Request::Make(7)));
            sleep(SHORT).await;
            server = start_server(&address.to_string()).0;
            let reply = waiting.await.unwrap()?;
            assert_eq!((reply.bytes.len(), reply.started), (7, 1));
            end(server);
            channel.with_timeout(SHORT).call(&Request::Wait).await.unwrap_err();
            server = start_server(&address.to_string()).0;
        }
        end(server);
        Ok(())
    });
}

#[test]
fn a_channel_takes_the_calls_that_a_drain_refuses_to_the_next_server() {
    alone_on_tokio(async {
        let (old, address) = serve(&Endpoint::new()?, ANY_PORT).await?;
        let channel = Channel::<Request, Reply>::new(&Endpoint::new()?, address.clone());
        let running = channel.client().await?.call(&Request::Wait);
        channel.call(&Request::Make(0)).await?;
        old.drain();
        sleep(SHORT).await;
        let (refused, endpoint) = (tokio::spawn(channel.call(&Request::Make(0))), Endpoint::new()?);
        while serve(&endpoint, &address.to_string()).await.is_err() {
            sleep(SHORT).await;
        }
        assert_eq!(refused.await.unwrap()?.started, 1);
        old.service().open();
        running.await.map(drop)
    });
}

#[test]
fn a_channel_loses_no_call_to_servers_that_drain_one_after_another() {
    alone_on_tokio(async {
        let (endpoint, first) = (Endpoint::new()?, Endpoint::new()?.listen(ANY_PORT)?);
        let channel = Channel::<Request, Reply>::new(&Endpoint::new()?, first.address().clone());
        let (place, mut calls) = (first.address().to_string(), Vec::new());
        drop(first);
        let mut started = 0;
        for round in 0..20 {
            let server = Server::new(Tester::default());
            let serving = tokio::spawn(server.serve(endpoint.listen(&place)?));
            channel.call(&Request::Make(0)).await?;
            if round < 19 {
                server.drain();
                for _ in 0..round {
                    calls.push(tokio::spawn(channel.call(&Request::Make(0))));
                    tokio::task::yield_now().await;
                }
            } else {
                join_all(calls.drain(..))
                    .await
                    .into_iter()
                    .try_for_each(|it| it.unwrap().map(drop))?;
                server.drain();
            }
            serving.await.unwrap()?;
            started += server.service().started.load(SeqCst);
        }
        assert_eq!(started, 20 + (0..19).sum::<usize>());
        Ok(())
    });
}

#[test]
fn a_channel_with_no_deadline_gives_up_after_the_peer_timeout_and_says_why() {
    alone_on_tokio(async {
        let (_server, address) = serve(&Endpoint::new()?, ANY_PORT).await?;
        let wrong =
            format!("{}/{}", address.to_string().rsplit_once('/').unwrap().0, "1".repeat(32));
        let endpoint = Endpoint::builder().peer_timeout(Duration::from_secs(3)).endpoint()?;
        let channel = Channel::<Request, Reply>::new(&endpoint, wrong.parse()?);
        assert_fails(channel.call(&Request::Wait).await, ErrorKind::Refused, "the secret is wrong");
        endpoint.close().await?;
        assert_fails(channel.call(&Request::Wait).await, ErrorKind::Closed, "closed");
        Ok(())
    });
}

#[test]
fn a_handler_that_keeps_its_thread_holds_up_no_other_call() {
    let work = async {
        for round in 0..20 {
            let (server, address) = serve(&Endpoint::new()?, ANY_PORT).await?;
            let endpoint = Endpoint::new()?;
            let clients = try_join_all([(); 2].map(|()| endpoint.connect(&address))).await?;
            let clients: Vec<_> = clients.into_iter().map(Caller::new).collect();
            let quick = |count| {
                try_join_all((0..count).map(|at: usize| clients[at % 2].call(&Request::Make(0))))
            };
            quick(2).await?;
            let blocked = [(); 2].map(|()| clients[0].call(&Request::Block));
            if round % 2 == 0 {
                settles_at(2, || server.service().running.load(SeqCst));
            }
            quick(100).await?;
            settles_at(2, || server.service().running.load(SeqCst));
            server.service().open();
            try_join_all(blocked).await?;
            server.drain();
        }
        Result::<()>::Ok(())
    };
    let runtime =
        || tokio::runtime::Builder::new_multi_thread().worker_threads(4).enable_all().build();
    alone(|| runtime().unwrap().block_on(work).unwrap());
}

#[test]
fn a_server_knows_who_is_connected_and_what_each_has_moved() {
    alone_on_tokio(async {
        let endpoint = Endpoint::new()?;
        let (server, address) = serve(&endpoint, ANY_PORT).await?;
        let region = endpoint.expose(endpoint.buf::<u8>(MIB)?)?;
        let mut clients = Vec::new();
        for (gets, puts) in [(8, 1), (2, 4)] {
            let client = Caller::new(Endpoint::new()?.connect(&address).await?);
            let remote = client.peer().attach(region.token()).await?;
            for _ in 0..gets {
                remote.get_vec(0, MIB).await?;
            }
            try_join_all(
                (0..puts * 256).map(|page| remote.put_slice(page % 256 * 4096, &[1; 4096])),
            )
            .await?;
            client.call(&Request::Make(0)).await?;
            clients.push(client);
        }
        let mib = |bytes: u64| (bytes as f64 / MIB as f64 * 2.0).round() / 2.0;
        let both = |bytes: rma_async::ByteCounts| (mib(bytes.sent()), mib(bytes.received()));
        let served = server.clients();
        assert_eq!(
            served.iter().map(|it| both(it.bytes().unwrap())).collect::<Vec<_>>(),
            [(8.0, 1.0), (2.0, 4.0)]
        );
        assert_eq!(both(clients[0].peer().bytes().unwrap()), (1.0, 8.0));
        match served[0].address().unwrap() {
            PeerAddress::Socket(socket) => assert!(ON_NETWORK && socket.ip().is_loopback()),
            address => {
                assert_eq!((address, ON_NETWORK), (PeerAddress::Process(std::process::id()), false))
            }
        }
        drop(served);
        try_join_all(clients.iter().map(|client| client.peer().close())).await?;
        while !server.clients().is_empty() {
            sleep(SHORT).await;
        }
        let stats = endpoint.stats();
        assert_eq!((both(stats.connection_bytes()), mib(stats.bytes())), ((10.0, 5.0), 15.0));
        assert_eq!(stats.calls().served(), 2);
        Ok(())
    });
}

#[test]
fn a_server_and_a_client_sleep_while_a_call_with_a_deadline_runs() {
    alone_on_tokio(async {
        let (server, address) = serve(&Endpoint::new()?, ANY_PORT).await?;
        let client = Caller::new(Endpoint::new()?.connect(&address).await?);
        let call = tokio::spawn(client.with_timeout(Duration::from_secs(600)).call(&Request::Wait));
        client.call(&Request::Make(0)).await?;
        assert_sleeps().await;
        server.service().open();
        call.await.unwrap().map(drop)
    });
}
