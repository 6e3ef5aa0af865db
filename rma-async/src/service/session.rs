//! The server's side of one client's calls.
//!
//! The future that serves the client is its *supervisor*. It acts on signals, on a drain and on the client's end,
//! and sees to it that there is a [reader](super::reader) of requests.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::mem::take;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use futures::future::{BoxFuture, FusedFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use rma_core::element::Element;
use rma_core::error::{Error, ErrorKind, Result};

use super::call_table::CallTable;
use super::handler::Handler;
use super::job::{Admission, Job};
use super::reader::Reader;
use super::server::Draining;
use super::share::Share;
use super::wire::{self, INLINE, Request};
use crate::memory::{Account, Raw};
use crate::progress::Alarm;
use crate::{Operation, Peer};

/// What the supervisor, the readers and the jobs of one client share.
pub(super) struct Session {
    pub(super) handler: Arc<dyn Handler>,
    pub(super) client: Peer,
    pub(super) share: Share,
    /// The items of the client's streams that are in our heap.
    pub(super) streamed: Account,
    state: Mutex<State>,
}

pub(super) struct State {
    pub(super) calls: CallTable,
    /// The calls that have been admitted and have no task yet, and the timer that limits their wait.
    pub(super) waiting: VecDeque<Admission>,
    pub(super) rescue: Option<Alarm>,
    /// The receive of the next request, which is spent if none is posted. `None` while a reader has it.
    next: Option<Operation<Raw>>,
    pub(super) supervisor: Waker,
    pub(super) reader: Waker,
    /// No more calls start, because of a drain or the end.
    pub(super) is_stopping: bool,
    /// Why the session ends, as a reader has found.
    pub(super) failure: Option<Error>,
    /// Outside tokio, the tasks that the supervisor has yet to take on. `None` once that has gone.
    spawned: Option<Vec<BoxFuture<'static, ()>>>,
}

impl State {
    /// Takes the receive from a reader. It is cancelled if the supervisor has gone, so that it takes nothing from the next server.
    pub(super) fn leave_next(&mut self, next: Option<Operation<Raw>>) {
        self.next = next.filter(|_| self.spawned.is_some());
    }

    /// Gives the receive to a reader that has no call left, unless another reader has it or has calls waiting.
    pub(super) fn take_next(&mut self) -> Option<Operation<Raw>> {
        let next = self.next.take_if(|_| self.waiting.is_empty())?;
        self.rescue = None;
        Some(next)
    }

    fn stop(&mut self) {
        if !std::mem::replace(&mut self.is_stopping, true) {
            self.reader.wake_by_ref();
        }
    }
}

impl Session {
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Posts the receive of the next request, unless `next` is one.
    pub(super) fn post<'a>(&self, next: &'a mut Operation<Raw>) -> &'a mut Operation<Raw> {
        if next.is_terminated() {
            *next = wire::receive(
                &self.client,
                wire::request_tag(&self.client),
                INLINE + size_of::<Request>(),
            );
        }
        next
    }

    /// Runs `task` on tokio if there is a runtime, and otherwise within the supervisor. The state must not be locked.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            return drop(runtime.spawn(task));
        }
        let mut state = self.state();
        if let Some(spawned) = &mut state.spawned {
            spawned.push(task.boxed());
            state.supervisor.wake_by_ref();
        }
    }

    pub(super) fn on_ended(&self, call: u64) {
        let mut state = self.state();
        let needs_reader = state.calls.is_full() && state.next.is_some();
        state.calls.remove(call);
        if needs_reader || (state.is_stopping && state.calls.is_empty()) {
            state.supervisor.wake_by_ref();
        }
    }
}

pub(super) struct Supervisor {
    session: Arc<Session>,
    tasks: FuturesUnordered<BoxFuture<'static, ()>>,
    /// `None` until it has begun to serve, and false if another server has the client.
    has_client: Option<bool>,
}

impl Supervisor {
    pub(super) fn new(handler: Arc<dyn Handler>, client: Peer) -> Self {
        let state = State {
            calls: CallTable::new(client.clone()),
            waiting: VecDeque::new(),
            rescue: None,
            next: Some(Operation::spent()),
            supervisor: Waker::noop().clone(),
            reader: Waker::noop().clone(),
            is_stopping: false,
            failure: None,
            spawned: Some(Vec::new()),
        };
        let (share, streamed) = (Share::new(client.clone()), Account::default());
        let session = Session { handler, client, share, streamed, state: state.into() };
        Self { session: session.into(), tasks: FuturesUnordered::new(), has_client: None }
    }

    pub(super) async fn run(mut self, mut draining: Draining) -> Result<()> {
        let client = self.session.client.clone();
        client.handle.export_metrics();
        let begun =
            client.handle.lock().messages().begin_serving(client.rank, client.handle.context);
        self.has_client = Some(begun.is_ok());
        begun?;
        let result = poll_fn(|cx| self.poll_serving(cx, &mut draining)).await;
        if let Err(error) = &result {
            rma_core::log!(debug, client = client.rank(), %error, "stopped serving");
            // It would wait for replies for ever.
            if !matches!(error.kind(), ErrorKind::Closed | ErrorKind::PeerLost)
                && client.is_connection()
            {
                client.disconnect();
            }
        }
        self.abort();
        if result.is_ok() && client.is_connection() {
            let latest = self.session.state().calls.latest.to_le_bytes();
            drop(client.send_copy(wire::LAST_CALL, Element::of::<u8>(), &latest, None));
        }
        poll_fn(
            |cx| {
                if self.poll_tasks(cx).calls.is_empty() { Poll::Ready(()) } else { Poll::Pending }
            },
        )
        .await;
        _ = AssertUnwindSafe(async { self.session.handler.parted(client.clone()).await })
            .catch_unwind()
            .await;
        match result {
            Err(error) if error.kind() != ErrorKind::Closed => Err(error),
            _ if client.is_connection() => client.close().await,
            _ => Ok(()),
        }
    }

    /// Polls the tasks that run within this future, and gives the state, whose next change wakes `cx`.
    fn poll_tasks(&mut self, cx: &mut Context<'_>) -> MutexGuard<'_, State> {
        let mut state = self.session.state();
        state.supervisor.clone_from(cx.waker());
        let waiting = take(&mut state.waiting);
        drop(state);
        for admission in waiting {
            self.session.spawn(Job::new(self.session.clone(), admission).run(false));
        }
        self.tasks.extend(self.session.state().spawned.iter_mut().flat_map(take));
        while self.tasks.poll_next_unpin(cx) == Poll::Ready(Some(())) {}
        self.session.state()
    }

    /// Succeeds when a drain has ended.
    fn poll_serving(&mut self, cx: &mut Context<'_>, draining: &mut Draining) -> Poll<Result<()>> {
        if !draining.is_terminated() && draining.poll_unpin(cx).is_ready() {
            self.session.state().stop();
        }
        let session = self.session.clone();
        let mut state = self.poll_tasks(cx);
        state.failure.take().map_or(Ok(()), Err)?;
        state.calls.read_signals(cx.waker())?;
        let State { calls, waiting, next, is_stopping, .. } = &mut *state;
        match next.as_mut().filter(|_| !calls.is_full()) {
            None => {}
            Some(_) if !*is_stopping => {
                let reader = Reader::new(session.clone(), next.take());
                drop(state);
                session.spawn(reader.run());
            }
            // Closing answers the requests of a connection that have come. A rank is not closed, so it needs each refusal.
            Some(_) if calls.is_empty() && session.client.is_connection() => {
                return Poll::Ready(Ok(()));
            }
            Some(next) => match session.post(next).watch(cx.waker()) {
                Poll::Ready(message) => {
                    waiting.push_back(calls.admit(message?, false)?);
                    cx.waker().wake_by_ref();
                }
                Poll::Pending if calls.is_empty() => return Poll::Ready(Ok(())),
                Poll::Pending => {}
            },
        }
        Poll::Pending
    }

    /// Cancels the calls that are running, and reads no more.
    fn abort(&self) {
        let mut state = self.session.state();
        state.stop();
        state.calls.abort_all();
        state.next = None;
    }
}

impl Drop for Supervisor {
    /// Unless its connection has ended, it was cancelled, and nobody would be left to give up a client that is stuck.
    fn drop(&mut self) {
        let client = &self.session.client;
        if self.has_client == Some(true) {
            client.handle.lock().messages().end_serving(client.rank, client.handle.context);
        }
        if client.is_connection() && self.has_client != Some(false) {
            client.disconnect();
        }
        // These hold the session, and lock its state as they are dropped.
        let mut state = self.session.state();
        state.stop();
        let (tasks, waiting) = (state.spawned.take(), take(&mut state.waiting));
        drop(state);
        self.abort();
        drop(tasks);
        waiting.into_iter().for_each(|admission| drop(Job::new(self.session.clone(), admission)));
    }
}
