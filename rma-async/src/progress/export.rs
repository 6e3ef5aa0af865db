//! Exports the counts of calls and bytes through the `metrics` crate, from a thread of its own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use rma_core::Rank;
use rma_core::contain::contain;
use rma_fork::PerProcess;

use super::Engine;
use crate::engine::base::{Counts, PeerAddress, Reading};

const INTERVAL: Duration = Duration::from_secs(1);
/// Each counter in all, and for each peer.
const NAMES: [(&str, &str); 6] = [
    ("rma_bytes_sent_total", "rma_peer_bytes_sent_total"),
    ("rma_bytes_received_total", "rma_peer_bytes_received_total"),
    ("rma_calls_made_total", "rma_peer_calls_made_total"),
    ("rma_calls_made_errors_total", "rma_peer_calls_made_errors_total"),
    ("rma_calls_served_total", "rma_peer_calls_served_total"),
    ("rma_calls_served_errors_total", "rma_peer_calls_served_errors_total"),
];

type Values = [u64; NAMES.len()];

fn values(Counts { calls, bytes }: Counts) -> Values {
    [
        bytes.sent(),
        bytes.received(),
        calls.made,
        calls.made_errors,
        calls.served,
        calls.served_errors,
    ]
}

/// Owns the thread, which exports once more and ends when this is dropped.
pub(super) struct Export {
    _alive: PerProcess<Sender<()>>,
}

impl Export {
    pub(super) fn start(engine: &Arc<Engine>) -> Self {
        let ((alive, ended), exported) = (channel(), engine.clone());
        engine.lock().base.forgotten.readings = Some(Vec::new());
        let started = rma_os::thread::spawn("rma-metrics", move || {
            let mut seen = BTreeMap::new();
            while ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                export(&exported, &mut seen);
            }
            export(&exported, &mut seen);
        });
        if let Err(error) = started {
            engine.lock().base.forgotten.readings = None;
            rma_core::alert!("no metrics are exported: cannot start a thread: {error}");
        }
        Self { _alive: PerProcess::new(alive) }
    }
}

/// `seen` has what has been exported of each link.
fn export(engine: &Engine, seen: &mut BTreeMap<Rank, Values>) {
    let mut guard = engine.lock();
    let (ended, live) = (
        guard.base.forgotten.readings.replace(Vec::new()),
        guard.base.read_all_counts().collect::<Vec<_>>(),
    );
    drop(guard);
    ended.iter().flatten().for_each(|last| add(engine, last, seen.remove(&last.peer)));
    live.iter().for_each(|now| add(engine, now, seen.insert(now.peer, values(now.counts))));
}

fn add(engine: &Engine, reading: &Reading, before: Option<Values>) {
    // A recorder never forgets a label, so a connection has that of its host and not one of its own.
    let label = || match reading.address {
        Some(PeerAddress::Socket(address)) => address.ip().to_string(),
        Some(PeerAddress::Process(_)) => "local".into(),
        None if reading.peer < engine.size => format!("rank {}", reading.peer),
        None => "unknown".into(),
    };
    let pairs = values(reading.counts).into_iter().zip(before.unwrap_or_default());
    for ((now, before), (total, of_peer)) in
        pairs.zip(NAMES).filter(|((now, before), _)| now != before)
    {
        contain(|| {
            metrics::counter!(total).increment(now.wrapping_sub(before));
            metrics::counter!(of_peer, "peer" => label()).increment(now.wrapping_sub(before));
        });
    }
}
