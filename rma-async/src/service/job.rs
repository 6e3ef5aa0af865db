//! One call at its server.

use std::any::Any;
use std::future::{pending, poll_fn};
use std::mem::replace;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::{AbortRegistration, Abortable, select};
use rma_core::contain::contain;
use rma_core::error::{Error, ErrorKind, Result};
use tokio::sync::Semaphore;
use tracing::Span;

use super::answer::Answer;
use super::deadline::Deadline;
use super::handler::Replies;
use super::session::Session;
use super::share::Claim;
use super::sink::Outlet;
use super::wire::{self, INLINE, Request, status};
use crate::memory::Raw;
use crate::progress::Alarm;
use crate::{Operation, Peer};

tokio::task_local! {
    /// The client and the deadline of the call whose handler is being polled.
    pub(super) static CURRENT: (Peer, Option<Deadline>);
}

fn text_of(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref().copied()).unwrap_or("it gave no message")
}

/// Makes one poll of a handler, which can then ask for its client and its deadline. An error is the status to answer with.
fn as_handler<T>(
    client: &Peer,
    deadline: &Option<Deadline>,
    poll: impl FnOnce() -> Poll<Result<T, u64>>,
) -> Poll<Result<T, u64>> {
    let current = (client.clone(), deadline.clone());
    let polled = catch_unwind(AssertUnwindSafe(|| CURRENT.sync_scope(current, poll)));
    polled.unwrap_or_else(|panic| {
        // The message may hold anything that the server knows.
        let (client, message) = (client.rank(), text_of(&*panic));
        rma_core::log!(error, client, message, "a call has panicked");
        Poll::Ready(Err(status::PANICKED))
    })
}

/// A request that has been read, and counts as running until this is dropped. If it is dropped before it is
/// answered, the client is told so.
pub(super) struct Job {
    session: Arc<Session>,
    admission: Admission,
    has_body: bool,
    is_answered: bool,
    has_failed: bool,
}

/// What the session has made of a request.
pub(super) struct Admission {
    pub(super) request: Request,
    /// The message, until it is decoded.
    pub(super) head: Option<Raw>,
    pub(super) deadline: Option<Deadline>,
    /// Absent if the server is draining, and once the job runs.
    pub(super) registration: Option<AbortRegistration>,
    /// Present for a stream.
    pub(super) credit: Option<Arc<Semaphore>>,
}

impl Job {
    pub(super) fn new(session: Arc<Session>, admission: Admission) -> Self {
        Self { session, admission, has_body: false, is_answered: false, has_failed: false }
    }

    fn send(&mut self, answer: Answer, is_followed: bool) -> Operation<()> {
        let (client, request) = (&self.session.client, self.admission.request);
        let is_first = !replace(&mut self.is_answered, true);
        let is_failure = answer.is_failure() && !replace(&mut self.has_failed, true);
        if is_first && !self.has_body && request.len as usize > INLINE {
            wire::discard(client, wire::body_tag(request.call));
        }
        answer.send(client, request.reply_tag(), is_followed, None, |driver| {
            let calls = &mut driver.base.link(client.rank).counts.calls;
            calls.served += u64::from(is_first);
            calls.served_errors += u64::from(is_failure);
        })
    }

    /// Ends once the reply has gone. If the call `is_followed` by another that starts at once, the reply may wait for that.
    pub(super) async fn run(mut self, mut is_followed: bool) {
        let session = self.session.clone();
        let (client, request) = (&session.client, &self.admission.request);
        let span =
            contain(|| tracing::info_span!("serve", client = client.rank(), call = request.call));
        let span = span.unwrap_or_else(Span::none);
        let ended = match self.admission.registration.take() {
            None => Err(status::DRAINING),
            Some(registration) => {
                let mut cancelled = Abortable::new(pending::<()>(), registration);
                // The check may bring the deadline forward, so it precedes the alarm. `handle` acts on the outcome.
                if let Some(deadline) = &mut self.admission.deadline
                    && !deadline.is_certainly_ahead()
                {
                    is_followed = false;
                    select(&mut cancelled, pin!(deadline.check())).await;
                }
                let deadline = self.admission.deadline.clone();
                let mut alarm =
                    deadline.as_ref().map(|it| Alarm::new(&client.handle.engine, it.at));
                let mut handling = pin!(Some(self.answer(&session)));
                let mut poll = |cx: &mut Context<'_>| {
                    let polled = match cancelled.is_aborted() {
                        true => Poll::Pending,
                        false => {
                            handling.as_mut().as_pin_mut().map_or(Poll::Pending, |it| it.poll(cx))
                        }
                    };
                    is_followed &= polled.is_ready();
                    let ended = match polled {
                        Poll::Ready(answered) => Ok(answered),
                        _ if cancelled.poll_unpin(cx).is_ready() => Err(status::CANCELLED),
                        _ if alarm.as_mut().is_some_and(|it| it.poll_unpin(cx).is_ready()) => {
                            Err(status::EXPIRED)
                        }
                        _ => return Poll::Pending,
                    };
                    // Dropping the service's future may panic too.
                    handling.set(None);
                    Poll::Ready(ended)
                };
                poll_fn(|cx| as_handler(client, &deadline, || span.in_scope(|| poll(cx)))).await
            }
        };
        let (answer, _claim) = ended.unwrap_or_else(|status| (Answer::bare(status), None));
        let mut send = self.send(answer, is_followed);
        // A failure that names the client is its own to see. One of ours would leave it waiting.
        let is_ours =
            |error: &Error| error.rank().is_none() || error.kind() == ErrorKind::QueueFull;
        if let Some(error) =
            poll_fn(|cx| send.poll_unconstrained(cx.waker())).await.err().filter(is_ours)
        {
            _ = client.ready().await;
            let excuse = self.send(Answer::failure(error), false).await;
            if excuse.is_err_and(|error| error.kind() != ErrorKind::Closed)
                && client.is_connection()
            {
                client.disconnect();
            }
        }
    }

    /// The answer, and its room in the client's share if it is large.
    async fn answer<'a>(&mut self, session: &'a Session) -> (Answer, Option<Claim<'a>>) {
        let answer = self.handle(session).await.unwrap_or_else(Answer::failure);
        match session.share.hold_answer(&answer).await {
            Ok(claim) => (answer, claim),
            Err(error) => (Answer::failure(error), None),
        }
    }

    async fn handle(&mut self, session: &Session) -> Result<Answer> {
        let Session { client, share, streamed, handler, .. } = session;
        let Admission { request, head, deadline, credit, .. } = &mut self.admission;
        let (len, ours) = (request.len as usize, client.handle.settings.call_limit);
        if len > ours {
            return Ok(Answer::too_large(status::REQUEST_TOO_LARGE, len, ours));
        }
        let limit = ours.min(request.limit as usize);
        let replies = credit.take().map_or(Replies::One(limit), |credit| {
            Replies::Stream(Outlet {
                client: client.clone(),
                unread: streamed.clone(),
                tag: request.reply_tag(),
                limit,
                credit,
            })
        });
        let _handled = if len > INLINE { Some(share.hold_handled(len).await) } else { None };
        let handling = if len > INLINE {
            share.admit().await;
            let _claim = share.hold(len).await;
            let body = wire::receive(client, wire::body_tag(request.call), len).await?;
            self.has_body = true;
            handler.start(client.clone(), body.bytes(), replies)
        } else {
            let head = head.take().expect("a request is decoded once");
            handler.start(client.clone(), &head.bytes()[..len], replies)
        };
        share.admit().await;
        if let Some(deadline) = deadline
            && let Err(refusal) = deadline.check().await
        {
            return Ok(refusal);
        }
        Ok(match handling {
            Err(why) => Answer::with_text(status::UNREADABLE, why),
            Ok(handling) => handling.await,
        })
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if !self.is_answered {
            // Its task is being dropped with its runtime or its session, which a connection does not outlast.
            if self.session.client.is_connection() {
                self.session.client.disconnect();
            }
            drop(self.send(Answer::bare(status::CANCELLED), false));
        }
        self.session.on_ended(self.admission.request.call);
    }
}
