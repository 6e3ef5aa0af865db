//! Runs a promise on each transport, under a watchdog.

use std::ops::Range;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use futures::executor::block_on;
use futures::future::{AbortHandle, Abortable};
use rma_async::{Builder, ProgressPlace, Result, Simulation, World};

const WATCHDOG: Duration = Duration::from_secs(30);

/// Makes a module of tests for each `promise(world sizes)` or `promise(world sizes, settings)`.
macro_rules! promises {
    ($($promise:ident($sizes:expr $(, $settings:expr)?);)*) => {$(
        mod $promise {
            #[allow(unused_imports, reason = "only some settings name anything")]
            use super::*;

            promises!(@transports $promise, $sizes, rma_async::World::builder()$(.apply($settings))?);
        }
    )*};
    (@transports $($promise:tt)*) => {
        promises!(@test on_shared_memory, shared_memory, 1, $($promise)*);
        promises!(@test on_the_simulator, unmapped, 4, $($promise)*);
        promises!(@test on_the_simulator_with_mapping, mapped, 3, $($promise)*);
        promises!(@test on_the_simulator_with_threads, threaded, 2, $($promise)*);
    };
    (@test $name:ident, $transport:ident, $seeds:expr, $promise:ident, $sizes:expr, $builder:expr) => {
        #[test]
        fn $name() {
            #[allow(unused_imports, reason = "only some promises have settings")]
            use crate::harness::Apply;
            for (ranks, seed) in $sizes.into_iter().flat_map(|n| crate::harness::seeds($seeds).map(move |s| (n, s))) {
                crate::harness::watch(format!("{ranks} ranks, seed {seed}"), async move || {
                    super::$promise(crate::harness::$transport($builder, ranks, seed)?).await
                });
            }
        }
    };
}

/// The first `count` seeds, or those of `CONFORMANCE_SEEDS=FIRST..END`.
pub fn seeds(count: u64) -> Range<u64> {
    let Ok(chosen) = std::env::var("CONFORMANCE_SEEDS") else { return 0..count };
    let range = chosen.split_once("..").and_then(|(a, b)| Some(a.parse().ok()?..b.parse().ok()?));
    range.filter(|range| !range.is_empty()).expect("CONFORMANCE_SEEDS is a range such as 0..1000")
}

pub trait Apply: Sized {
    fn apply(self, settings: fn(Self) -> Self) -> Self {
        settings(self)
    }
}

impl Apply for Builder {}

pub fn shared_memory(builder: Builder, ranks: usize, _seed: u64) -> Result<Vec<World>> {
    builder.local(ranks)
}

pub fn unmapped(builder: Builder, ranks: usize, seed: u64) -> Result<Vec<World>> {
    builder.simulated(ranks, Simulation::new(seed))
}

pub fn mapped(builder: Builder, ranks: usize, seed: u64) -> Result<Vec<World>> {
    builder.simulated(ranks, Simulation::new(seed).mapped(true))
}

pub fn threaded(builder: Builder, ranks: usize, seed: u64) -> Result<Vec<World>> {
    let simulation = Simulation::new(seed).mapped(seed % 2 == 1);
    builder.progress_place(ProgressPlace::Thread).simulated(ranks, simulation)
}

/// Runs `test` to its end. If it fails, panics or hangs, the panic names `case`.
pub fn watch<T: Send + 'static>(
    case: String,
    test: impl AsyncFnOnce() -> Result<T> + Send + 'static,
) -> T {
    let (stop, stopped) = AbortHandle::new_pair();
    let (report, outcome) = channel();
    std::thread::spawn(move || _ = report.send(block_on(Abortable::new(test(), stopped))));
    match outcome.recv_timeout(WATCHDOG) {
        Ok(Ok(Ok(value))) => value,
        Ok(Ok(Err(error))) => panic!("failed with {case}: {error:?}"),
        Ok(Err(_)) | Err(RecvTimeoutError::Disconnected) => panic!("panicked with {case}"),
        Err(RecvTimeoutError::Timeout) => {
            stop.abort();
            panic!("hung with {case}")
        }
    }
}
