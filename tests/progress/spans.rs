//! With a subscriber on, the library says what it does.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::Mutex;

use rma_async::World;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::support::processes::alone;
use crate::support::{assert_lost, other, pair};
use crate::tour::tour_both;

/// The names of the spans, and the messages of the events.
static SEEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// One that is spiteful panics at whatever operations and their traffic tell it.
struct Recorder {
    is_spiteful: bool,
}

impl Recorder {
    fn be_told(&self, name: &str) {
        if self.is_spiteful && name != "progress" {
            std::panic::resume_unwind(Box::new(()));
        }
    }
}

impl Subscriber for Recorder {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        self.be_told(span.metadata().name());
        SEEN.lock().unwrap().insert(format!("span {}", span.metadata().name()));
        Id::from_u64(1)
    }

    fn event(&self, event: &Event<'_>) {
        self.be_told(event.metadata().name());
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if field.name() == "message" {
                SEEN.lock().unwrap().insert(format!("{} {value:?}", event.metadata().level()));
            }
        });
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn a_subscriber_gets_spans_and_events_and_warnings_only_of_faults() {
    alone(|| {
        tracing::subscriber::set_global_default(Recorder { is_spiteful: false }).unwrap();
        futures::executor::block_on(tour_both(pair(World::builder())));
        let seen = SEEN.lock().unwrap().clone();
        for expected in ["span progress", "span operation", "DEBUG connected", "TRACE frame"] {
            assert!(seen.contains(expected), "{expected} is not in {seen:?}");
        }
        assert!(!seen.iter().any(|line| line.starts_with("WARN")), "{seen:?}");

        let [zero, one] = pair(World::builder());
        one.abort();
        assert_lost(futures::executor::block_on(other(&zero).closed()), 1);
        assert!(SEEN.lock().unwrap().contains("WARN peer lost"));
    });
}

#[test]
fn a_subscriber_that_panics_interrupts_nothing() {
    alone(|| {
        tracing::subscriber::set_global_default(Recorder { is_spiteful: true }).unwrap();
        futures::executor::block_on(tour_both(pair(World::builder())));
        assert!(SEEN.lock().unwrap().iter().eq(["span progress"]));
    });
}
