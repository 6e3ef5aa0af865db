//! One call at its client, from the request to the last reply.

use std::mem::{replace, take};
use std::task::{Context, Poll};
use std::time::Instant;

use futures::FutureExt;
use rma_core::contain::contain;
use rma_core::error::{Cause, Error, Result, Violation};
use serde::de::DeserializeOwned;
use tracing::Span;

use super::encoding;
use super::wire::{self, INLINE, MOST_TEXT, NO_TIMEOUT, Request, WINDOW, signal, status};
use crate::engine::base::call_clock;
use crate::memory::Raw;
use crate::progress::Alarm;
use crate::{Operation, Peer};

/// How a call is made.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub(super) deadline: Option<Instant>,
    pub(super) is_stream: bool,
    /// Other calls are in flight. Their tasks may be about to send too, and can then share a system call.
    pub(super) is_pipelined: bool,
}

pub(super) struct Exchange {
    pub(super) peer: Peer,
    /// `None` if there is nothing to cancel.
    number: Option<u64>,
    is_stream: bool,
    is_pipelined: bool,
    is_polled: bool,
    /// The sends of the request that have not ended.
    sends: Vec<Operation<()>>,
    pub(super) answer: Operation<Raw>,
    alarm: Option<Alarm>,
    /// The credit of a stream that has not been returned.
    owed: u32,
    /// The number of the call, unless it was not sent or a draining server has refused it.
    pub(super) taken_as: Option<u64>,
    span: Span,
}

impl Exchange {
    pub(super) fn start(peer: &Peer, request: Result<Vec<u8>>, terms: Terms) -> Self {
        let mut this = Self {
            peer: peer.clone(),
            number: None,
            is_stream: terms.is_stream,
            is_pipelined: terms.is_pipelined,
            is_polled: false,
            sends: Vec::new(),
            answer: Operation::spent(),
            alarm: terms.deadline.map(|due| Alarm::new(&peer.handle.engine, due)),
            owed: 0,
            taken_as: None,
            span: contain(|| {
                tracing::info_span!("call", server = peer.rank(), call = tracing::field::Empty)
            })
            .unwrap_or_else(Span::none),
        };
        match request.and_then(|request| this.send(request, terms)) {
            Ok(call) => {
                this.span.record("call", call);
                (this.number, this.taken_as) = (Some(call), Some(call));
                this.receive(call);
            }
            Err(error) => this.answer = Operation::refused(error),
        }
        this
    }

    /// Gives the number of the call. After an error, nothing has been sent.
    fn send(
        &mut self,
        mut head: Vec<u8>,
        Terms { deadline, is_stream, is_pipelined }: Terms,
    ) -> Result<u64> {
        let (Peer { handle, rank }, tag) = (&self.peer, wire::request_tag(&self.peer));
        let (rank, len, limit) = (*rank, head.len(), handle.settings.call_limit);
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if len > limit {
            return Err(Cause::TooLarge {
                rank,
                what: "request",
                len: len as u64,
                limit: limit as u64,
            }
            .into());
        } else if left.is_some_and(|left| left.is_zero()) {
            return Err(Cause::Expired { rank }.into());
        }
        let timeout = left.and_then(|left| left.as_nanos().try_into().ok());
        let (sent, timeout) = timeout.map_or((0, NO_TIMEOUT), |timeout| (call_clock(), timeout));
        let body = (len > INLINE).then(|| handle.heap.copy_of(&take(&mut head))).transpose()?;
        let (len, limit) = (len as u32, limit as u32);

        // One lock numbers and sends it, and nothing after `number_call` can fail for want of room.
        let mut driver = handle.lock();
        let mut messages = driver.messages();
        let call = messages.number_call(rank, tag)?;
        let request = Request { call, sent, timeout, len, limit, is_stream: is_stream.into() };
        head.extend_from_slice(bytemuck::bytes_of(&request));
        let first = messages.send_small(rank, tag, &head, is_pipelined || body.is_some())?;
        let second = body.map(|body| messages.send_internal(rank, wire::body_tag(call), body));
        if is_stream {
            messages.open_stream(rank, request.reply_tag());
        }
        drop(driver);
        self.sends.extend(
            first.into_iter().chain(second).map(|id| wire::sending(&self.peer, Ok(Some(id)))),
        );
        Ok(call)
    }

    fn receive(&mut self, call: u64) {
        let most = self.peer.handle.settings.call_limit.max(MOST_TEXT) + size_of::<wire::Reply>();
        self.answer = wire::receive(&self.peer, wire::reply_tag(call, self.is_stream), most);
    }

    /// Lets go of the call, and cancels it unless it `has_ended` at the server.
    fn finish(&mut self, has_ended: bool) {
        // If a reply has come, this gives it back for the discarding.
        (self.answer, self.alarm) = (Operation::spent(), None);
        self.sends.clear();
        let Some(call) = self.number.take() else { return };
        let tag = wire::reply_tag(call, self.is_stream);
        if self.is_stream {
            self.peer.handle.lock().messages().close_stream(self.peer.rank, tag, has_ended);
        } else if !has_ended {
            wire::discard(&self.peer, tag);
        }
        if !has_ended {
            wire::send_signal(&self.peer, call, signal::CANCEL, 0);
        }
    }

    /// The error of a send that will keep the reply from coming. Others go with a reply that says more.
    fn poll_sends(&mut self, cx: &mut Context<'_>) -> Option<Error> {
        let errors = self.sends.iter_mut().filter_map(|send| match send.poll_unpin(cx) {
            Poll::Ready(Err(error)) => Some(error),
            _ => None,
        });
        errors.filter(|error| error.rank().is_none()).last()
    }

    fn poll_message(&mut self, cx: &mut Context<'_>) -> Poll<Result<Raw>> {
        if let Some(error) = self.poll_sends(cx) {
            return Poll::Ready(Err(error));
        }
        let message = match self.is_pipelined {
            true => self.answer.poll_among_many(cx, !replace(&mut self.is_polled, true)),
            false => self.answer.poll_unpin(cx),
        };
        if message.is_pending()
            && self.alarm.as_mut().is_some_and(|it| it.poll_unpin(cx).is_ready())
        {
            return Poll::Ready(Err(Cause::Expired { rank: self.peer.rank }.into()));
        }
        message
    }

    /// The next reply, or `None` at the clean end of a stream. Any result but an item of a stream is the last.
    pub(super) fn poll_reply<R: DeserializeOwned>(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<R>>> {
        let _entered = self.span.clone().entered();
        let (message, call) = (std::task::ready!(self.poll_message(cx)), self.number);
        let reply = message.and_then(|message| self.read(message.bytes()));
        if let Err(error) = &reply {
            rma_core::log!(debug, %error, "the call has failed");
            self.peer.handle.lock().messages().count_failed_call(self.peer.rank, call.is_some());
            // After a failure on this side a reply may still be queued, or yet come.
            self.finish(false);
        }
        Poll::Ready(reply)
    }

    fn read<R: DeserializeOwned>(&mut self, message: &[u8]) -> Result<Option<R>> {
        const MALFORMED: Violation = Violation("it sent a malformed reply");
        let (rank, call) = (self.peer.rank, self.number.expect("a reply has a call"));
        let (body, wire::Reply { status, len, limit }) =
            wire::split(message).ok_or_else(|| self.peer.expel(MALFORMED))?;
        if status == status::EXPIRED && !self.alarm.as_ref().is_some_and(Alarm::is_due) {
            wire::send_signal(&self.peer, call, signal::EARLY, 0);
        }
        if status == status::ITEM && self.is_stream {
            self.on_item(call, body.len());
        } else {
            self.finish(true);
        }
        self.taken_as.take_if(|_| status == status::DRAINING);
        let text = || String::from_utf8_lossy(body).into_owned();
        Err(match (status, self.is_stream) {
            (status::OK, false) | (status::ITEM, true) => match encoding::decode(body) {
                Ok(reply) => return Ok(Some(reply)),
                Err(why) => Cause::Unreadable { rank, what: "reply", why },
            },
            (status::END, true) => return Ok(None),
            (status::PANICKED, _) => Cause::Panicked { rank },
            (status::REQUEST_TOO_LARGE, _) => Cause::TooLarge { rank, what: "request", len, limit },
            (status::REPLY_TOO_LARGE, _) => Cause::TooLarge { rank, what: "reply", len, limit },
            (status::UNREADABLE, _) => Cause::Unreadable { rank, what: "request", why: text() },
            (status::FAILED, _) => Cause::CallFailed { rank, why: text() },
            // We never read the reply to a call that we have cancelled.
            (status::CANCELLED, _) => {
                Cause::CallFailed { rank, why: "it has stopped serving".into() }
            }
            (status::DRAINING, _) => Cause::PeerClosed { rank },
            (status::EXPIRED, _) => Cause::Expired { rank },
            _ => return Err(self.peer.expel(MALFORMED)),
        }
        .into())
    }

    fn on_item(&mut self, call: u64, len: usize) {
        self.receive(call);
        self.owed += wire::cost_of(len);
        if self.owed >= WINDOW / 4 {
            wire::send_signal(&self.peer, call, signal::TAKEN, take(&mut self.owed));
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.finish(false);
    }
}
