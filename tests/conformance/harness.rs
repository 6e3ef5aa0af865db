//! Runs a promise on each transport, under a watchdog.

use std::sync::Once;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use futures::executor::block_on;
use futures::future::{AbortHandle, Abortable, LocalBoxFuture};
use rma_async::{Builder, Encryption, ProgressPlace, Result, Simulation, Transport, World};
use tokio::sync::Semaphore;

pub use crate::data::seeds;
use crate::hosts::worlds_on_hosts;

/// The ranks of the tests that run at once. Each may take 50 descriptors, and the tests that forget things leave 400 of the 1,024.
const MOST_RANKS: usize = 10;
static RANKS: Semaphore = Semaphore::const_new(MOST_RANKS);

/// Thirty seconds, or `CONFORMANCE_SECONDS` on a machine as slow as an emulated one.
fn watchdog() -> Duration {
    let seconds = std::env::var("CONFORMANCE_SECONDS").map_or(Ok(30), |text| text.parse());
    Duration::from_secs(seconds.expect("CONFORMANCE_SECONDS is a whole number"))
}

/// Makes a module of tests for each `promise(world sizes)` or `promise(world sizes, settings)`. After
/// `without mixed:` they leave out the worlds that mix two transports, which have no launcher.
macro_rules! promises {
    ($($promise:ident $arguments:tt;)*) => {
        promises! { @modules {
            on_tcp_and_shared_memory(tcp_between_hosts, 1)
            on_libfabric_and_shared_memory(mixed, 1)
        } $($promise $arguments)* }
    };
    (without mixed: $($promise:ident $arguments:tt;)*) => {
        promises! { @modules {} $($promise $arguments)* }
    };
    (@modules $mixed:tt $($promise:ident($sizes:expr $(, $settings:expr)?))*) => {$(
        mod $promise {
            #[allow(unused_imports, reason = "only some settings name anything")]
            use super::*;

            const PROMISE: crate::harness::Promise = crate::harness::Promise {
                sizes: || $sizes.into_iter().collect(),
                has_one_size: false,
                settings: &[$($settings)?],
                check: |worlds| Box::pin(super::$promise(worlds)),
            };

            promises! { @tests $mixed }
            promises! { @tests {
                on_shared_memory(shared_memory, 1)
                on_the_simulator(unmapped, 4)
                on_the_simulator_with_mapping(mapped, 3)
                on_the_simulator_with_frames_only(frames_only, 2)
                on_the_simulator_with_threads(threaded, 2)
                on_tcp_alone(tcp, 1)
                on_tcp_with_encryption(encrypted_tcp, 1, one_size)
                on_tcp_with_two_rails(two_rails, 1, one_size)
                on_libfabric_alone(libfabric, 1)
                on_libfabric_with_basic_registration(basic_registration, 1, one_size)
                on_the_stand_in_for_efa(efa, 1, one_size)
                on_the_stand_in_for_cxi(cxi, 1, one_size)
                on_the_stand_in_for_verbs_with_two_rails(verbs, 1, one_size)
                on_the_stand_in_with_small_limits(tiny, 1, one_size)
            }}
        }
    )*};
    (@tests { $($name:ident($transport:ident, $seeds:expr $(, $narrow:ident)?))* }) => {$(
        #[test]
        fn $name() {
            PROMISE$(.$narrow())?.keep_on(crate::harness::$transport, $seeds);
        }
    )*};
}

/// Its parts are plain functions, so that it is compiled once for all transports.
pub struct Promise {
    pub sizes: fn() -> Vec<usize>,
    pub has_one_size: bool,
    pub settings: &'static [fn(Builder) -> Builder],
    pub check: fn(Vec<World>) -> LocalBoxFuture<'static, Result<()>>,
}

impl Promise {
    /// For a variant that differs from another only in how two ranks talk. It gets the size that is nearest to three.
    pub fn one_size(self) -> Self {
        Self { has_one_size: true, ..self }
    }

    pub fn keep_on(&self, transport: fn(Builder, usize, u64) -> Result<Vec<World>>, count: u64) {
        let mut sizes = (self.sizes)();
        if self.has_one_size {
            sizes = sizes.into_iter().min_by_key(|ranks| ranks.abs_diff(3)).into_iter().collect();
        }
        for (ranks, seed) in sizes.into_iter().flat_map(|n| seeds(count).map(move |seed| (n, seed)))
        {
            let (builder, check) = (
                self.settings.iter().fold(World::builder(), |builder, set| set(builder)),
                self.check,
            );
            let _room = block_on(RANKS.acquire_many(ranks.min(MOST_RANKS) as u32));
            watch(format!("{ranks} ranks, seed {seed}"), async move || {
                check(transport(builder, ranks, seed)?).await
            });
        }
    }
}

pub fn shared_memory(builder: Builder, ranks: usize, _seed: u64) -> Result<Vec<World>> {
    builder.local(ranks)
}

pub fn unmapped(builder: Builder, ranks: usize, seed: u64) -> Result<Vec<World>> {
    builder.simulated(ranks, Simulation::new(seed))
}

pub fn mapped(builder: Builder, ranks: usize, seed: u64) -> Result<Vec<World>> {
    builder.simulated(ranks, Simulation::new(seed).mapped(true))
}

pub fn frames_only(builder: Builder, ranks: usize, seed: u64) -> Result<Vec<World>> {
    builder.simulated(ranks, Simulation::new(seed).frames_only(true))
}

pub fn threaded(builder: Builder, ranks: usize, seed: u64) -> Result<Vec<World>> {
    let simulation = Simulation::new(seed).mapped(seed % 2 == 1);
    builder.progress_place(ProgressPlace::Thread).simulated(ranks, simulation)
}

pub fn tcp(builder: Builder, ranks: usize, _seed: u64) -> Result<Vec<World>> {
    builder.transport(Transport::Tcp).local(ranks)
}

pub fn encrypted_tcp(builder: Builder, ranks: usize, seed: u64) -> Result<Vec<World>> {
    tcp(builder.encryption(Encryption::On), ranks, seed)
}

pub fn two_rails(builder: Builder, ranks: usize, seed: u64) -> Result<Vec<World>> {
    tcp(builder.interface("lo,lo"), ranks, seed)
}

/// Two ranks to a host, but ranks 0 and 1, which most promises use, on different ones.
fn on_hosts(builder: Builder, ranks: usize) -> Result<Vec<World>> {
    worlds_on_hosts(builder.interface("lo"), ranks, |rank| rank.div_ceil(2))
}

pub fn tcp_between_hosts(builder: Builder, ranks: usize, _seed: u64) -> Result<Vec<World>> {
    on_hosts(builder, ranks)
}

/// Over tcp on loopback, unless `RMA_PROVIDER` names another. `RMA_LIBFABRIC` picks the library.
pub fn libfabric(builder: Builder, ranks: usize, _seed: u64) -> Result<Vec<World>> {
    let provider = std::env::var("RMA_PROVIDER").unwrap_or("tcp".into());
    let builder = builder.transport(Transport::Fabric).provider(provider);
    // The first domain of verbs patches libc, so no other test may be running at that moment.
    static FIRST: Once = Once::new();
    FIRST.call_once(|| drop(builder.clone().progress_place(ProgressPlace::Manual).local(1)));
    builder.local(ranks)
}

pub fn mixed(builder: Builder, ranks: usize, _seed: u64) -> Result<Vec<World>> {
    on_hosts(builder.provider("tcp"), ranks)
}

fn stand_in(builder: Builder, ranks: usize, provider: &str) -> Result<Vec<World>> {
    let builder = builder.transport(Transport::Fabric).libfabric(rma_fabric_stand_in::path());
    builder.provider(provider).local(ranks)
}

/// The stand-in passes this on to the library in `STAND_IN_BEHIND`, asking for virtual addresses and its own keys.
pub fn basic_registration(builder: Builder, ranks: usize, _seed: u64) -> Result<Vec<World>> {
    stand_in(builder, ranks, "tcp")
}

pub fn efa(builder: Builder, ranks: usize, _seed: u64) -> Result<Vec<World>> {
    stand_in(builder, ranks, "efa")
}

pub fn cxi(builder: Builder, ranks: usize, _seed: u64) -> Result<Vec<World>> {
    stand_in(builder, ranks, "cxi")
}

pub fn verbs(builder: Builder, ranks: usize, _seed: u64) -> Result<Vec<World>> {
    stand_in(builder.interface("mlx5_0,mlx5_1"), ranks, "verbs")
}

pub fn tiny(builder: Builder, ranks: usize, _seed: u64) -> Result<Vec<World>> {
    stand_in(builder, ranks, "tiny")
}

/// Runs `test` to its end. If it fails, panics or hangs, the panic names `case`.
pub fn watch<T: Send + 'static>(
    case: String,
    test: impl AsyncFnOnce() -> Result<T> + Send + 'static,
) -> T {
    let (stop, stopped) = AbortHandle::new_pair();
    let (report, outcome) = channel();
    std::thread::spawn(move || _ = report.send(block_on(Abortable::new(test(), stopped))));
    match outcome.recv_timeout(watchdog()) {
        Ok(Ok(Ok(value))) => value,
        Ok(Ok(Err(error))) => panic!("failed with {case}: {error:?}"),
        Ok(Err(_)) | Err(RecvTimeoutError::Disconnected) => panic!("panicked with {case}"),
        Err(RecvTimeoutError::Timeout) => {
            stop.abort();
            panic!("hung with {case}")
        }
    }
}
