//! Logs the pending operations when none has made progress for `RMA_STALL_WARN`.
//!
//! The check has a thread of its own, so that it still reports when the progress task itself is stuck.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rma_core::error::{Result, system};
use rma_fork::PerProcess;

use super::Engine;
use crate::engine::base::{OperationKind, Pending};

const MOST_LINES: usize = 50;
const CHECKS_PER_LIMIT: u32 = 4;

/// Owns the thread that checks for stalls, which ends when this is dropped.
pub(super) struct StallWatch {
    _alive: PerProcess<Sender<()>>,
}

impl StallWatch {
    pub(super) fn start(first: &Arc<Engine>, limit: Duration) -> Result<Self> {
        let ((alive, ended), first) = (channel(), Arc::downgrade(first));
        let started = rma_os::thread::spawn("rma-stall", move || watch(&first, limit, &ended));
        started.map_err(|error| system("start a thread", error))?;
        Ok(Self { _alive: PerProcess::new(alive) })
    }
}

fn watch(first: &Weak<Engine>, limit: Duration, ended: &Receiver<()>) {
    let (mut seen, mut since, mut has_warned) = (0, Instant::now(), false);
    while ended.recv_timeout(limit / CHECKS_PER_LIMIT) == Err(RecvTimeoutError::Timeout)
        && let Some(first) = first.upgrade()
    {
        let lanes = first.all_lanes().map(|lane| lane.lock().base.motion());
        let motion = lanes.fold(first.counters.totals().0, u64::wrapping_add);
        if std::mem::replace(&mut seen, motion) != motion {
            (since, has_warned) = (Instant::now(), false);
        } else if !has_warned && since.elapsed() >= limit {
            let list = first.pending();
            has_warned = list.iter().any(|pending| pending.age >= limit && !is_idle(pending));
            if has_warned {
                rma_core::alert!("{}", report(&first, since.elapsed(), list));
            }
        }
    }
}

/// A server with nothing to do is not stuck.
fn is_idle(pending: &Pending) -> bool {
    matches!(pending.kind, OperationKind::Accept | OperationKind::Serve | OperationKind::Closed)
}

fn report(first: &Engine, time: Duration, mut list: Vec<Pending>) -> String {
    list.sort_by_key(is_idle);
    let (rank, seconds) = (first.rank, time.as_secs_f64());
    let mut lines = vec![format!("rank {rank}: nothing has moved for {seconds:.2} s")];
    lines.extend(list.iter().take(MOST_LINES).map(|pending| format!("rank {rank}:   {pending}")));
    if list.len() > MOST_LINES {
        lines.push(format!("rank {rank}:   and {} more", list.len() - MOST_LINES));
    }
    lines.join("\n")
}
