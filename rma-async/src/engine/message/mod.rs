//! Tagged messages, and the waits for notifications and for words.
//!
//! A small message travels in its frame while the sender has credit. Any other goes by rendezvous: the
//! sender exports the buffer and announces it, and the receiver reads it and answers `Finished`.

mod calls;
mod departures;
mod express;
mod fill;
mod inbox;
mod loans;
mod notified;
mod reading;
mod receive;
mod rematch;
mod retract;
mod send;
mod wants;
mod words;

use std::collections::{BTreeMap, BTreeSet};

use rma_core::Rank;
use rma_core::credit::{self, Ledger};
use rma_core::error::{Error, Result};
use rma_core::matching::{SERVING, STREAMING, Tag, world};
use rma_core::ops::OpId;
use rma_core::wire::{self, Frame};
use slab::Slab;

use inbox::Inbox;
use notified::{Notices, Notified};
pub(crate) use receive::Accepts;
use receive::Receive;
use send::{Outgoing, Sending};
use wants::{Asked, Crowded};
use words::Words;
pub(crate) use words::{Seen, WordWait};

use crate::engine::base::{Base, Handler, LinkId, Op, OperationKind, Pending, PerLink, Service};
use crate::engine::group::{GroupState, Groups};
use crate::engine::region::{RegionState, Regions};
use crate::engine::rma::{Rma, RmaState};

#[derive(Default)]
pub(crate) struct MessageState {
    requests: Slab<MessageRequest>,
    inbox: Inbox,
    notices: Notices,
    words: Words,
    /// For each kind of [`Traffic`], the senders that have run out of credit.
    crowded: [Crowded; 2],
    peers: PerLink<MessagePeer>,
}

#[derive(Default)]
struct MessagePeer {
    outgoing: Outgoing,
    /// The peer's use of the credit that we give it.
    messages: Ledger<{ credit::MESSAGES }>,
    eager: Ledger<{ credit::EAGER_BYTES }>,
    notices: Ledger<{ credit::NOTICES }>,
    asked: [Asked; 2],
    /// The world of the peer's last eager message, which a `Brief` frame leaves out.
    world: u64,
    /// How many of the peer's messages are in the inbox.
    inbox_len: usize,
    /// The keys of the messages that it has announced and that we have not answered, by its operations.
    announced: BTreeMap<u64, usize>,
    /// The numbers of the pipes from the peer that have a reader.
    pipes: BTreeSet<u32>,
    /// The tags of the streams of replies from the peer that have a reader.
    streams: BTreeSet<u64>,
    /// The worlds in which we serve the peer's calls.
    served: Vec<u64>,
}

enum MessageRequest {
    Send(Sending),
    /// Another service's frame, which takes its turn among the messages, and whether it stands for a message.
    Ordered(bool, Box<Frame>),
    Receive(Receive),
    Notified(Notified),
    Word(WordWait),
}

/// The result of a receive or of a wait for notifications. `len` is in bytes.
pub(crate) struct Arrival {
    pub(crate) source: Rank,
    pub(crate) tag: u64,
    pub(crate) len: usize,
}

pub(crate) struct Messages<'a> {
    pub(crate) base: &'a mut Base,
    pub(crate) regions: &'a mut RegionState,
    pub(crate) rma: &'a mut RmaState,
    pub(crate) groups: &'a mut GroupState,
    pub(crate) own: &'a mut MessageState,
}

impl MessageState {
    /// Whether the inbox holds a message of a peer.
    pub(crate) fn is_using(&self, link: LinkId) -> bool {
        self.peers[link].inbox_len > 0
    }

    pub(crate) fn forget(&mut self, link: LinkId, peer: Rank) {
        self.peers.take(link);
        self.crowded.iter_mut().for_each(|crowded| crowded.forget(peer));
    }

    /// Says whether the messages of a pipe are wanted.
    pub(crate) fn set_pipe_open(&mut self, link: LinkId, number: u32, is_open: bool) {
        let pipes = &mut self.peers[link].pipes;
        _ = if is_open { pipes.insert(number) } else { pipes.remove(&number) };
    }
}

impl Messages<'_> {
    fn regions(&mut self) -> Regions<'_> {
        Regions { base: self.base, own: self.regions }
    }

    fn rma(&mut self) -> Rma<'_> {
        Rma { base: self.base, regions: self.regions, own: self.rma }
    }

    #[inline(always)]
    fn groups(&mut self) -> Groups<'_> {
        Groups { base: self.base, own: self.groups }
    }

    #[inline]
    fn peer(&mut self, peer: Rank) -> &mut MessagePeer {
        &mut self.own.peers[self.base.id(peer)]
    }

    #[inline]
    fn request(&mut self, id: OpId) -> &mut MessageRequest {
        &mut self.own.requests[self.base.key(id)]
    }

    #[inline(always)]
    fn op(&mut self, request: MessageRequest, kind: OperationKind, peer: Option<Rank>) -> Op {
        Op::new(Service::Message, self.own.requests.insert(request), kind, peer)
    }

    /// Whether the program can still ask for what comes from `source` with `tag`.
    fn is_wanted(&self, tag: Tag, source: Rank) -> bool {
        let is_heard = |link| {
            self.base.links[link].connection.as_ref().is_none_or(|it| !it.is_hung_up)
                && (tag.world != world::PIPES || self.own.peers[link].pipes.contains(&pipe_of(tag)))
                && (tag.world != world::CALLS
                    || tag.value & STREAMING == 0
                    || self.own.peers[link].streams.contains(&tag.value))
        };
        self.base.refusal.is_none()
            && tag.world != world::LOANS
            && self.groups.has(tag.world)
            && (!world::is_fixed(tag.world) || self.base.links.find(source).is_some_and(is_heard))
    }

    /// Releases credit of `peer`, and sends it back once enough is free.
    #[inline]
    fn return_credit(&mut self, peer: Rank, release: impl FnOnce(&mut MessagePeer)) {
        let this = self.peer(peer);
        release(this);
        if this.messages.is_due() || this.eager.is_due() || this.notices.is_due() {
            let (messages, eager, notices) =
                (this.messages.take_owed(), this.eager.take_owed(), this.notices.take_owed());
            self.base.post(peer, wire::Credit { messages, eager, notices, reserved: 0 });
        }
    }

    pub(crate) fn take_arrival(&mut self, id: OpId) -> Option<Arrival> {
        match self.request(id) {
            MessageRequest::Receive(receive) => receive.arrival(),
            MessageRequest::Notified(notified) => Some(notified.arrival()),
            _ => None,
        }
    }
}

/// The number of the pipe that a message in the world of pipes belongs to.
pub(crate) fn pipe_of(tag: Tag) -> u32 {
    (tag.value >> 32) as u32
}

impl Handler for Messages<'_> {
    fn cancel(&mut self, id: OpId) {
        match self.request(id) {
            MessageRequest::Receive(receive) if !receive.discards() => self.cancel_receive(id),
            MessageRequest::Notified(_) => self.end_notified(id, Ok(())),
            MessageRequest::Word(_) => self.end_word_wait(id, Ok(0)),
            _ => {}
        }
    }

    fn abort(&mut self, id: OpId) {
        self.abort_request(id);
    }

    fn recall(&mut self, id: OpId) -> Option<OpId> {
        (!self.recall_request(id)).then_some(id)
    }

    fn fail(&mut self, id: OpId, error: Error) {
        self.fail_send(id, error);
    }

    #[inline]
    fn release(&mut self, key: usize) {
        if let MessageRequest::Receive(receive) = self.own.requests.remove(key) {
            self.own.inbox.on_claimed(&receive);
        }
    }

    fn discard(&mut self, op: &mut Op, result: &Result<()>) {
        match self.own.requests.remove(op.key()) {
            MessageRequest::Receive(receive) => {
                self.own.inbox.on_claimed(&receive);
                if op.parent.is_none() {
                    self.give_back_message(&receive, result, &mut op.buffer);
                }
            }
            MessageRequest::Notified(notified) => {
                self.give_back_death(notified.pattern, result);
                self.give_back_notices(notified);
            }
            MessageRequest::Word(wait) => self.give_back_death(wait.pattern, result),
            MessageRequest::Send(_) | MessageRequest::Ordered(..) => {}
        }
    }

    fn inspect(&mut self, id: OpId, pending: &mut Pending) -> Option<&'static str> {
        let (tag, wait) = match &self.own.requests[self.base.key(id)] {
            MessageRequest::Send(sending) => (sending.tag, self.inspect_send(sending, pending)),
            MessageRequest::Receive(receive) if !receive.discards() => {
                (receive.pattern.tag, self.own.inbox.inspect(receive, pending))
            }
            MessageRequest::Notified(notified) => (notified.pattern.tag, "a notification"),
            MessageRequest::Word(_) => return Some("its word to meet the condition"),
            _ => return None,
        };
        // The library's own messages are shown as what they are for.
        match tag.world {
            world::CALLS if pending.kind == OperationKind::Receive && tag.value >= SERVING => {
                pending.kind = OperationKind::Serve;
                return Some("the client's next call");
            }
            world::CALLS => pending.kind = OperationKind::Call,
            world::PIPES => pending.kind = OperationKind::Pipe,
            _ => pending.tag = Some(tag.value),
        }
        Some(wait)
    }
}
