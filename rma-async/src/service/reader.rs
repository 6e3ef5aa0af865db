//! The task that receives one client's requests, and handles them for as long as they are quick.
//!
//! Waking another thread costs more than a whole call. So the reader runs the handlers itself, one after another,
//! and first leaves the next receive with the supervisor. It wakes the supervisor if a handler waits or was slow.
//! The supervisor is also woken by a new request or by a timer, if a handler keeps the reader's thread. It then
//! gives each waiting call a task of its own and starts a new reader, and the old reader ends with its call.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures::{FutureExt, poll};
use rma_core::error::Result;

use super::job::Job;
use super::session::{Session, State};
use crate::Operation;
use crate::memory::Raw;
use crate::progress::{Alarm, SpinHistory, has_woken_a_task};

/// The most requests that are read in one go.
const BATCH: usize = 64;
/// The reader yields to other tasks after this many calls.
const CALLS_PER_TURN: usize = 32;
/// A handler that takes this long is worth the waking of another thread for the calls behind it.
const SLOW: Duration = Duration::from_micros(50);
/// How long the calls of a batch wait behind a handler that does not return.
const LONGEST_WAIT: Duration = Duration::from_millis(1);

pub(super) struct Reader {
    session: Arc<Session>,
    /// The receive of the next request, unless that has been left in the session.
    next: Option<Operation<Raw>>,
}

impl Reader {
    pub(super) fn new(session: Arc<Session>, next: Option<Operation<Raw>>) -> Self {
        Self { session, next }
    }

    pub(super) async fn run(mut self) {
        let (mut history, mut calls) = (SpinHistory::default(), 0);
        while let Some(next) = &mut self.next {
            self.session.post(next).unwatch(history.may_spin());
            let idle_since = Instant::now();
            let Some(now) = poll_fn(|cx| self.poll_batch(cx)).await else { return };
            history.record(now - idle_since, self.session.client.handle.settings.spin);
            let Some(handled) = self.run_batch().await else { return };
            calls += handled;
            // No other worker can steal a task that yields, so the receive stays with the supervisor meanwhile.
            if calls >= CALLS_PER_TURN {
                tokio::task::yield_now().await;
                calls = 0;
            }
            self.next = self.session.state().take_next();
        }
    }

    /// Gives the number of calls that this task has handled, unless one of them was not quick.
    async fn run_batch(&self) -> Option<usize> {
        let mut calls = 0;
        while let Some((job, is_followed)) = self.take_job() {
            release_woken_task();
            let (start, mut job) = (is_followed.then(Instant::now), pin!(job.run(is_followed)));
            let is_done = poll!(&mut job).is_ready();
            if !is_done || start.is_some_and(|start| start.elapsed() > SLOW) {
                self.session.state().supervisor.wake_by_ref();
                if !is_done {
                    job.await;
                }
                return None;
            }
            calls += 1;
            if !is_followed {
                break;
            }
        }
        Some(calls)
    }

    /// The next call that waits, and whether there are more.
    fn take_job(&self) -> Option<(Job, bool)> {
        let mut state = self.session.state();
        let job = Job::new(self.session.clone(), state.waiting.pop_front()?);
        let is_followed = !state.waiting.is_empty();
        Some((job, is_followed))
    }

    /// Admits the requests that have come, and gives the time. `None` ends the task, and leaves them to the supervisor.
    fn poll_batch(&mut self, cx: &mut Context<'_>) -> Poll<Option<Instant>> {
        let (session, Some(next)) = (&self.session, &mut self.next) else {
            return Poll::Ready(None);
        };
        let mut state = session.state();
        if state.is_stopping || state.calls.is_full() {
            return Poll::Ready(None);
        }
        state.reader.clone_from(cx.waker());
        drop(state);
        let first = ready!(next.poll_unconstrained(cx.waker()));
        let (mut state, now) = (session.state(), Instant::now());
        if let Err(error) = gather(session, &mut state, first, next) {
            (state.failure, state.is_stopping) = (Some(error), true);
            state.calls.abort_all();
        }
        let mut rescue = (state.waiting.len() > 1)
            .then(|| Alarm::new(&session.client.handle.engine, now + LONGEST_WAIT));
        let mut supervisor = Context::from_waker(&state.supervisor);
        if state.is_stopping
            || rescue.as_mut().is_some_and(|it| it.poll_unpin(&mut supervisor).is_ready())
        {
            return Poll::Ready(None);
        }
        state.rescue = rescue;
        state.leave_next(self.next.take());
        Poll::Ready(Some(now))
    }
}

/// Tokio keeps the task that a worker has woken last in a slot from which no other worker steals, so that task would
/// wait for the next handler. A new task pushes it out of there.
fn release_woken_task() {
    if has_woken_a_task()
        && let Ok(runtime) = tokio::runtime::Handle::try_current()
    {
        runtime.spawn(async {});
    }
}

/// Admits `message`, and the requests that have come behind it. A later one wakes the supervisor.
fn gather(
    session: &Session,
    state: &mut State,
    mut message: Result<Raw>,
    next: &mut Operation<Raw>,
) -> Result<()> {
    let State { calls, waiting, supervisor, is_stopping, .. } = state;
    loop {
        waiting.push_back(calls.admit(message?, !*is_stopping)?);
        if calls.is_full() || waiting.len() >= BATCH {
            session.client.handle.lock().catch_up(None);
            break;
        }
        let Poll::Ready(another) = session.post(next).check_and_watch(supervisor) else { break };
        message = another;
    }
    // A call that has been cancelled already is not started.
    if *is_stopping { Ok(()) } else { calls.read_signals(supervisor) }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if let next @ Some(_) = self.next.take() {
            let mut state = self.session.state();
            state.leave_next(next);
            state.supervisor.wake_by_ref();
        }
    }
}
