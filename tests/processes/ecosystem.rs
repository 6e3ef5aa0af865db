//! Calls with `tower`, `tracing` and `metrics`.

use std::collections::BTreeMap;
use std::future::{Ready, ready};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};
use rma_async::service::{BoxError, Channel, Client, Server, caller, deadline};
use rma_async::{Address, Endpoint, ErrorKind, Result};
use tokio::sync::Notify;
use tower::{ServiceBuilder, ServiceExt, service_fn};
use tracing_subscriber::layer::SubscriberExt;

use crate::support::processes::alone_on_tokio;
use crate::support::{assert_fails, settles_at};

/// Halves even numbers, fails on odd ones, and never answers zero.
async fn halve(number: u64) -> Result<u64, BoxError> {
    assert!(caller().unwrap().address().is_some());
    match number {
        0 => std::future::pending().await,
        _ if number.is_multiple_of(2) => Ok(number / 2),
        _ => Err(format!("{number} is odd").into()),
    }
}

fn serve<S: Send + Sync + 'static>(server: Server<S>) -> Result<Address> {
    let listener = Endpoint::new()?.listen("127.0.0.1:0")?;
    let address = listener.address().clone();
    tokio::spawn(server.serve(listener));
    Ok(address)
}

#[test]
fn a_tower_service_is_served_with_its_layers_and_its_errors_fail_their_calls() {
    alone_on_tokio(async {
        let layers = ServiceBuilder::new().concurrency_limit(1).timeout(Duration::from_millis(20));
        let address = serve(Server::from_tower(layers.service_fn(halve)))?;
        let client = Client::<u64, u64>::new(Endpoint::new()?.connect(&address).await?);
        let (never, odd, even) = futures::join!(client.call(&0), client.call(&7), client.call(&8));
        assert_fails(never, ErrorKind::PeerFailed, "timed out");
        assert_fails(odd, ErrorKind::PeerFailed, "7 is odd");
        assert_eq!((even?, client.stream(&6).try_collect().await?), (4, vec![3]));
        Ok(())
    });
}

#[test]
fn a_call_that_expires_until_its_tower_service_is_ready_is_not_started() {
    /// Becomes ready only after the deadline, and answers with the number of calls that it has started.
    #[derive(Clone, Default)]
    struct Slow(Arc<AtomicU64>, Arc<Notify>);

    impl tower::Service<()> for Slow {
        type Response = u64;
        type Error = BoxError;
        type Future = Ready<Result<u64, BoxError>>;

        fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
            if let Some(deadline) = deadline() {
                std::thread::sleep(deadline - Instant::now());
                self.1.notify_one();
            }
            Poll::Ready(Ok(()))
        }

        fn call(&mut self, (): ()) -> Self::Future {
            ready(Ok(self.0.fetch_add(1, SeqCst) + 1))
        }
    }

    alone_on_tokio(async {
        let service = Slow::default();
        let address = serve(Server::from_tower(service.clone()))?;
        let client = Client::<(), u64>::new(Endpoint::new()?.connect(&address).await?);
        let late = client.with_timeout(Duration::from_secs(1)).call(&());
        service.1.notified().await;
        assert_eq!(client.call(&()).await?, 1);
        assert_fails(late.await, ErrorKind::TimedOut, "deadline");
        Ok(())
    });
}

#[test]
fn clients_and_channels_take_tower_layers() {
    alone_on_tokio(async {
        let (address, endpoint) = (serve(Server::from_tower(service_fn(halve)))?, Endpoint::new()?);
        let client = Client::<u64, u64>::new(endpoint.connect(&address).await?);
        let timed =
            ServiceBuilder::new().timeout(Duration::from_millis(20)).service(client.clone());
        assert!(timed.oneshot(0).await.unwrap_err().is::<tower::timeout::error::Elapsed>());
        assert_eq!(client.map_request(|number: u64| 4 * number).oneshot(5).await?, 10);
        assert_eq!(Channel::<u64, u64>::new(&endpoint, address).oneshot(6).await?, 3);
        Ok(())
    });
}

#[test]
fn a_handler_runs_in_the_span_of_its_call() {
    alone_on_tokio(async {
        let _default = tracing::subscriber::set_default(
            tracing_subscriber::registry().with(tracing_subscriber::filter::LevelFilter::INFO),
        );
        let names = service_fn(async |()| {
            tokio::task::yield_now().await;
            Ok::<_, BoxError>((
                tracing::Span::current().metadata().unwrap().name(),
                deadline().is_some(),
            ))
        });
        let channel = Channel::<(), (String, bool)>::new(
            &Endpoint::new()?,
            serve(Server::from_tower(names))?,
        );
        assert_eq!(
            channel.with_timeout(Duration::from_secs(600)).call(&()).await?,
            ("serve".into(), true)
        );
        Ok(())
    });
}

/// The counters, by their names and labels.
#[derive(Default)]
struct Recorder(Mutex<BTreeMap<String, Arc<AtomicU64>>>);

impl metrics::Recorder for Recorder {
    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        let name = key
            .labels()
            .fold(key.name().to_owned(), |name, it| format!("{name} {}={}", it.key(), it.value()));
        Counter::from_arc(self.0.lock().unwrap().entry(name).or_default().clone())
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::noop()
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }

    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
}

#[test]
fn the_counts_of_connections_that_last_and_that_have_ended_are_exported() {
    alone_on_tokio(async {
        let recorder = Arc::new(Recorder::default());
        metrics::set_global_recorder(recorder.clone()).map_err(drop).unwrap();
        let (address, endpoint) = (serve(Server::from_tower(service_fn(halve)))?, Endpoint::new()?);
        let mut last = None;
        for number in 1..=5 {
            let client = last.insert(Client::<u64, u64>::new(endpoint.connect(&address).await?));
            assert_eq!(client.call(&number).await.is_ok(), number.is_multiple_of(2));
        }
        let check = move || {
            let value =
                |name: &str| recorder.0.lock().unwrap().get(name).map_or(0, |it| it.load(SeqCst));
            for (name, expected) in
                [("made", 5), ("made_errors", 3), ("served", 5), ("served_errors", 3)]
            {
                settles_at(expected, || value(&format!("rma_calls_{name}_total")));
                settles_at(expected, || value(&format!("rma_peer_calls_{name}_total peer=local")));
            }
            // Both ends are in this process.
            settles_at(true, || {
                value("rma_bytes_sent_total") > 500 && value("rma_bytes_received_total") > 500
            });
        };
        tokio::task::spawn_blocking(check).await.unwrap();
        Ok(())
    });
}
