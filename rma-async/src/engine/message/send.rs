//! The sender's side of messages.

use rma_core::Rank;
use rma_core::credit::{self, Wallet, eager_cost};
use rma_core::element::Element;
use rma_core::error::{Checked, Error, Result, Violation};
use rma_core::matching::{Tag, world};
use rma_core::ops::OpId;
use rma_core::wants::Backlog;
use rma_core::wire::{self, Descriptor, Frame};

use super::{MessageRequest, MessageState, Messages};
use crate::engine::base::TRANSPORT;
use crate::engine::base::{
    Base, Busy, Errors, Link, LinkId, Op, OperationKind, Pending, Service, result_of,
};
use crate::engine::region::{Regions, Role};
use crate::memory::Raw;

#[derive(Default)]
pub(super) struct Outgoing {
    pub(super) backlog: Backlog<OpId>,
    message_credit: Wallet<{ credit::MESSAGES }>,
    eager_credit: Wallet<{ credit::EAGER_BYTES }>,
    /// The world of our last eager message.
    world: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Sending {
    pub(super) tag: Tag,
    element: Element,
    /// The region that holds the buffer, once it has been exported.
    pub(super) region: Option<usize>,
}

impl Outgoing {
    #[inline(always)]
    fn may_send_eagerly(&self, link: &Link, len: usize) -> bool {
        len <= link.room.tried && self.eager_credit.has(eager_cost(len))
    }

    /// Has `transmit` send a whole message, and spends its credit. Returns true if it has gone.
    #[inline(always)]
    fn send_eagerly(
        &mut self,
        tag: Tag,
        element: Element,
        len: usize,
        mut transmit: impl FnMut(Frame) -> bool,
    ) -> bool {
        let is_sent = match tag.world == self.world {
            true => transmit(wire::Brief { tag: tag.value, element }.into()),
            false => transmit(wire::Eager { tag, element }.into()),
        };
        if is_sent {
            self.world = tag.world;
            self.message_credit.spend(1);
            self.eager_credit.spend(eager_cost(len));
        }
        is_sent
    }
}

impl MessageState {
    /// Whether messages wait to go to a peer.
    #[inline]
    pub(crate) fn has_backlog(&self, link: LinkId) -> bool {
        !self.peers[link].outgoing.backlog.is_empty()
    }

    /// What a message in the backlog is waiting for.
    pub(crate) fn why_queued(&self, link: LinkId) -> &'static str {
        match self.peers[link].outgoing.message_credit.has(1) {
            true => TRANSPORT,
            false => "credit: the peer has yet to receive earlier messages",
        }
    }
}

impl Messages<'_> {
    /// Sends a whole message now if nothing stands in its way. Returns true if it did.
    #[inline(always)]
    pub(crate) fn try_send(
        &mut self,
        peer: Rank,
        tag: Tag,
        element: Element,
        bytes: &[u8],
    ) -> bool {
        self.try_send_as(peer, tag, element, bytes, false)
    }

    /// As `try_send`. A message that `may_wait` can stay in the transport until that is next polled.
    #[inline(always)]
    pub(super) fn try_send_as(
        &mut self,
        peer: Rank,
        tag: Tag,
        element: Element,
        bytes: &[u8],
        may_wait: bool,
    ) -> bool {
        let Some(id) = self.base.links.find(peer) else { return false };
        let (link, outgoing) = (&self.base.links[id], &mut self.own.peers[id].outgoing);
        self.base.refusal.is_none()
            && self.groups.has(tag.world)
            && !link.is_closing
            && link.shut.is_none()
            && outgoing.backlog.is_empty()
            && outgoing.message_credit.has(1)
            && outgoing.may_send_eagerly(link, bytes.len())
            && outgoing.send_eagerly(
                tag,
                element,
                bytes.len(),
                #[inline(always)]
                |frame| self.base.send_as(id, frame, bytes, may_wait),
            )
    }

    /// Fails if a message to `peer` cannot start.
    pub(crate) fn check_can_send(&mut self, peer: Rank, tag: Tag) -> Result<()> {
        self.base.admit(peer)?.check_listening()?;
        self.groups().check_both_in(tag.world, peer)
    }

    /// If the call has `failed` already, the operation only keeps the error and gives back the buffer.
    pub(crate) fn start_send(
        &mut self,
        peer: Rank,
        tag: Tag,
        element: Element,
        buffer: Option<Raw>,
        failed: Option<Error>,
    ) -> OpId {
        let admitted = failed.map_or_else(|| self.check_can_send(peer, tag), Err);
        self.add_send(peer, Sending { tag, element, region: None }, buffer, admitted)
    }

    /// Starts a send of the library's own, after `check_can_send`.
    pub(crate) fn send_internal(&mut self, peer: Rank, tag: Tag, bytes: Raw) -> OpId {
        let sending = Sending { tag, element: Element::of::<u8>(), region: None };
        self.add_send(peer, sending, Some(bytes), Ok(()))
    }

    /// Enters a send that its caller announces, and that needs no room in the queue.
    pub(super) fn add_unqueued_send(&mut self, peer: Rank, tag: Tag, bytes: Raw) -> OpId {
        let sending = Sending { tag, element: Element::of::<u8>(), region: None };
        let op = self.op(MessageRequest::Send(sending), OperationKind::Send, Some(peer));
        self.base.enqueue(Op { buffer: Some(bytes), ..op })
    }

    fn add_send(
        &mut self,
        peer: Rank,
        sending: Sending,
        buffer: Option<Raw>,
        admitted: Result<()>,
    ) -> OpId {
        let errors =
            if world::is_internal(sending.tag.world) { Errors::Ignored } else { Errors::Deferred };
        let op = Op {
            buffer,
            errors,
            ..self.op(MessageRequest::Send(sending), OperationKind::Send, Some(peer))
        };
        if let Err(error) = admitted {
            return self.base.fail(op, error);
        }
        let id = self.base.enqueue(op);
        self.queue(peer, Some(sending.tag), id);
        id
    }

    /// Sends `frame` in its turn among the messages to a live `peer`, as a part of `parent`. With a `tag`
    /// the frame stands for a message, and so needs credit and a peer that still receives.
    pub(crate) fn send_ordered(
        &mut self,
        parent: OpId,
        peer: Rank,
        tag: Option<Tag>,
        frame: Frame,
    ) {
        let op = self.op(
            MessageRequest::Ordered(tag.is_some(), frame.into()),
            OperationKind::Send,
            Some(peer),
        );
        let id = self.base.ops.insert(op);
        self.base.track(id);
        self.base.adopt(parent, id);
        self.queue(peer, tag, id);
    }

    fn queue(&mut self, peer: Rank, tag: Option<Tag>, id: OpId) {
        self.peer(peer).outgoing.backlog.push(tag, id);
        self.base.mark_dirty(peer);
    }

    #[inline]
    pub(crate) fn transmit(&mut self, link: LinkId) -> Result<(), Busy> {
        while let Some((id, is_wanted)) = self.own.peers[link].outgoing.backlog.front() {
            let is_message = !matches!(self.request(id), MessageRequest::Ordered(false, _));
            let outcome = match self.base.links[link].check_listening() {
                Err(error) if is_message => Some(Err(error)),
                _ if is_message
                    && !is_wanted
                    && !self.own.peers[link].outgoing.message_credit.has(1) =>
                {
                    break;
                }
                _ => self.transmit_one(link, id)?,
            };
            self.own.peers[link].outgoing.backlog.pop();
            match outcome {
                Some(Ok(())) => self.base.complete(id, Ok(())),
                Some(Err(error)) => self.fail_send(id, error),
                None => {}
            }
        }
        Ok(())
    }

    /// Returns the result of the operation, or `None` if it now waits for the receiver.
    fn transmit_one(&mut self, link: LinkId, id: OpId) -> Result<Option<Result<()>>, Busy> {
        let (Base { links, ops, .. }, outgoing) =
            (&mut *self.base, &mut self.own.peers[link].outgoing);
        match (&self.own.requests[ops[id].key()], &ops[id].buffer) {
            (MessageRequest::Ordered(is_message, frame), _) => {
                links.transmit(link, **frame, &[])?;
                outgoing.message_credit.spend((*is_message).into());
            }
            (&MessageRequest::Send(Sending { tag, element, .. }), Some(buffer))
                if outgoing.may_send_eagerly(&links[link], buffer.len()) =>
            {
                let bytes = buffer.gather(0..buffer.len());
                let transmit = |frame| links.transmit(link, frame, &bytes).is_ok();
                if !outgoing.send_eagerly(tag, element, bytes.len(), transmit) {
                    let is_certain = bytes.len() <= links[link].room.eager;
                    return if is_certain { Err(Busy) } else { self.announce(link, id) };
                }
            }
            _ => return self.announce(link, id),
        }
        Ok(Some(Ok(())))
    }

    fn announce(&mut self, link: LinkId, id: OpId) -> Result<Option<Result<()>>, Busy> {
        let (tag, source) = match self.export_message(id) {
            Ok(exported) => exported,
            Err(error) => return Ok(Some(Err(error))),
        };
        // A page table goes ahead of its descriptor.
        self.base.transmit_control(link)?;
        self.base.links.transmit(
            link,
            wire::Announce { tag, op: id.to_wire(), source }.into(),
            &[],
        )?;
        self.own.peers[link].outgoing.message_credit.spend(1);
        // A message that would have fitted a frame has waited for eager credit.
        self.base.credit_waits += u64::from(source.len <= self.base.links[link].room.eager as u64);
        self.regions.mark_announced(source.id.index as usize);
        Ok(None)
    }

    /// Lets the receiver read the buffer of a send. An earlier try may have exported it and found the transport busy.
    pub(super) fn export_message(&mut self, id: OpId) -> Result<(Tag, Descriptor)> {
        let MessageRequest::Send(sending) = &mut self.own.requests[self.base.key(id)] else {
            unreachable!("only a send is announced")
        };
        let mut regions = Regions { base: self.base, own: self.regions };
        let index = match sending.region {
            Some(index) => index,
            None => {
                regions.own.reserve()?;
                let buffer = regions.base.ops[id]
                    .buffer
                    .take()
                    .expect("a send holds its buffer until it is exported");
                *sending.region.insert(regions.export(
                    buffer,
                    sending.element,
                    Role::Message { is_announced: false },
                ))
            }
        };
        Ok((sending.tag, regions.admit_holder(index, regions.base.peer_of(id))?))
    }

    /// Fails an operation that is not in the backlog. An exported buffer is taken back first.
    pub(super) fn fail_send(&mut self, id: OpId, error: Error) {
        match *self.request(id) {
            MessageRequest::Send(Sending { region: Some(index), .. }) => {
                self.regions().end_region(index, Some(id), Err(error))
            }
            _ => self.base.complete(id, Err(error)),
        }
    }

    pub(crate) fn on_finished(&mut self, peer: Rank, finished: wire::Finished) -> Checked {
        const UNASKED: Violation = Violation("it finished a message that was not sent to it");
        let id = self.base.answered_by(peer, Service::Message, finished.op).ok_or(UNASKED)?;
        let MessageRequest::Send(Sending { region: Some(index), .. }) = *self.request(id) else {
            return Err(UNASKED);
        };
        self.regions.is_announced(index).then_some(()).ok_or(UNASKED)?;
        self.base.ops[id].buffer = Some(self.regions().take_back_message(index));
        self.base.complete(id, result_of(peer, finished.status));
        Ok(())
    }

    pub(crate) fn on_credit(&mut self, peer: Rank, credit: wire::Credit) -> Checked {
        self.base.mark_dirty(peer);
        let outgoing = &mut self.peer(peer).outgoing;
        outgoing.message_credit.refund(credit.messages)?;
        outgoing.eager_credit.refund(credit.eager)?;
        self.rma.notice_credit(self.base.id(peer)).refund(credit.notices)
    }

    pub(super) fn inspect_send(&self, sending: &Sending, pending: &mut Pending) -> &'static str {
        sending.region.inspect(|&index| pending.size = self.regions.len_of(index));
        match (sending.region, pending.peer) {
            (Some(index), _) if self.regions.is_announced(index) => "the peer to receive it",
            (_, peer) => peer.map_or(TRANSPORT, |peer| self.own.why_queued(self.base.id(peer))),
        }
    }
}
