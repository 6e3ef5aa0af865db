//! The sender's side of messages: eager when small and in credit, else an announcement that the
//! receiver answers by reading the buffer.

use rma_core::Rank;
use rma_core::credit::eager_cost;
use rma_core::element::Element;
use rma_core::error::invalid;
use rma_core::error::{Cause, Error, Result, Violation};
use rma_core::matching::{Tag, world};
use rma_core::ops::OpId;
use rma_core::transport::Transport;
use rma_core::wire::{self, status};

use super::link::{Link, Status};
use super::op::{Op, Work};
use super::outbox::Busy;
use super::regions::Role;
use super::{LOOPBACK, NETWORK, State};
use crate::memory::Raw;

/// What a refusal from `peer` means to the program.
pub(super) fn refusal(peer: Rank, code: u64) -> Error {
    match code {
        status::REVOKED => Cause::Revoked { rank: peer }.into(),
        status::CLOSED => Cause::Unreceived { rank: peer }.into(),
        _ => Cause::PeerLimit { rank: peer }.into(),
    }
}

impl Link {
    /// Whether a message that went now would have credit, and would overtake nothing.
    #[inline(always)]
    fn is_clear(&self) -> bool {
        matches!(self.status, Status::Open)
            && !self.is_closing
            && self.shut.is_none()
            && self.outbox.control.is_empty()
            && self.outbox.messages.is_empty()
            && self.outbox.message_credit.has(1)
    }

    #[inline(always)]
    fn may_send_eagerly(&self, len: usize) -> bool {
        len <= self.room.eager && self.outbox.eager_credit.has(eager_cost(len))
    }

    #[inline(always)]
    fn send_eagerly(
        &mut self,
        via: &mut dyn Transport,
        peer: Rank,
        eager: wire::Eager,
        bytes: &[u8],
    ) -> std::result::Result<(), Busy> {
        let wire::Eager { tag: Tag { value: tag, world }, element } = eager;
        if world == self.outbox.world {
            self.outbox.transmit(via, peer, wire::Brief { tag, element }.into(), bytes)?;
        } else {
            self.outbox.transmit(via, peer, eager.into(), bytes)?;
            self.outbox.world = world;
        }
        self.outbox.message_credit.spend(1);
        self.outbox.eager_credit.spend(eager_cost(bytes.len()));
        Ok(())
    }
}

impl State {
    /// Sends a whole message now if nothing stands in its way.
    #[inline]
    pub(crate) fn try_send(
        &mut self,
        peer: Rank,
        tag: Tag,
        element: Element,
        bytes: &[u8],
    ) -> bool {
        let Some(link) = self.links.get_mut(peer) else { return false };
        let is_clear = self.refusal.is_none()
            && self.worlds.has(tag.world)
            && link.is_clear()
            && link.may_send_eagerly(bytes.len());
        let transport = link.transport;
        let eager = wire::Eager { tag, element };
        let sent = is_clear
            && link.send_eagerly(&mut *self.transports[transport], peer, eager, bytes).is_ok();
        if transport == LOOPBACK {
            self.unsettle();
        }
        sent
    }

    pub(crate) fn start_send(
        &mut self,
        peer: Rank,
        tag: Tag,
        element: Element,
        buffer: Result<Raw>,
    ) -> OpId {
        let op = |buffer| Op::new(Work::Send { tag, element, region: None }, Some(peer), buffer);
        let buffer = match buffer {
            Ok(buffer) => buffer,
            Err(error) => return self.fail(op(None), error),
        };
        if let Err(error) = self.check_can_send(peer, tag) {
            return self.fail_send(peer, tag, element, buffer, error);
        }
        let link = self.link(peer);
        if link.transport == NETWORK && link.is_clear() && !link.may_send_eagerly(buffer.len()) {
            self.announce_now(peer, tag, element, buffer)
        } else {
            self.enqueue_message(peer, op(Some(buffer)))
        }
    }

    pub(crate) fn fail_send(
        &mut self,
        peer: Rank,
        tag: Tag,
        element: Element,
        buffer: Raw,
        error: Error,
    ) -> OpId {
        self.fail(
            Op::new(Work::Send { tag, element, region: None }, Some(peer), Some(buffer)),
            error,
        )
    }

    /// Numbers a call to `peer`, if its request can be sent with `tag`. That must start before the lock is released.
    pub(crate) fn number_call(&mut self, peer: Rank, tag: Tag) -> Result<u64> {
        self.check_can_send(peer, tag)?;
        let link = self.link(peer);
        link.calls += 1;
        Ok(link.calls)
    }

    /// Notes that a server takes the calls that `peer` makes in `world`, unless one already does.
    pub(crate) fn begin_serving(&mut self, peer: Rank, world: u64) -> Result<()> {
        let served = &mut self.connect(peer)?.served;
        if served.contains(&world) {
            return Err(invalid(format!(
                "rank {peer} is being served already, and can have one server at a time in each world"
            )));
        }
        served.push(world);
        Ok(())
    }

    pub(crate) fn end_serving(&mut self, peer: Rank, world: u64) {
        self.link(peer).served.retain(|&served| served != world);
    }

    /// Starts a send of the library's own, after `check_can_send`.
    pub(crate) fn send_internal(&mut self, peer: Rank, tag: Tag, bytes: Raw) -> OpId {
        let work = Work::Send { tag, element: Element::of::<u8>(), region: None };
        self.enqueue_message(peer, Op::new(work, Some(peer), Some(bytes)))
    }

    /// The same for a few bytes. It gives no operation if they have gone at once.
    pub(crate) fn send_internal_copy(
        &mut self,
        peer: Rank,
        tag: Tag,
        bytes: &[u8],
    ) -> Result<Option<OpId>> {
        if self.try_send(peer, tag, Element::of::<u8>(), bytes) {
            return Ok(None);
        }
        self.heap.copy_of(bytes).map(|copy| Some(self.send_internal(peer, tag, copy)))
    }

    /// Fails if a send or a delivery cannot start.
    pub(crate) fn check_can_send(&mut self, peer: Rank, tag: Tag) -> Result<()> {
        self.admit(peer)?.check_listening(peer)?;
        self.check_both_in(tag.world, peer)
    }

    pub(super) fn enqueue_message(&mut self, peer: Rank, op: Op) -> OpId {
        let (Work::Send { tag, .. } | Work::Deliver { tag, .. }) = op.work else {
            unreachable!("only these are messages")
        };
        let id = self.enqueue(peer, op);
        self.link(peer).outbox.messages.push(Some(tag), id);
        self.stir(peer);
        id
    }

    /// Starts a send that can be announced now. It goes through the outbox only if the transport is busy.
    fn announce_now(&mut self, peer: Rank, tag: Tag, element: Element, buffer: Raw) -> OpId {
        let id =
            self.enter_op(Some(peer), Some(buffer), || Work::Send { tag, element, region: None });
        self.count_as_queued(peer, id);
        match self.announce(peer, id, wire::Eager { tag, element }, None) {
            Ok(Ok(())) => {}
            Ok(Err(error)) => self.fail_send_of(peer, id, error),
            Err(Busy) => {
                self.link(peer).outbox.messages.push(Some(tag), id);
                self.stir(peer);
            }
        }
        id
    }

    pub(super) fn pump_messages(&mut self, peer: Rank) -> std::result::Result<(), Busy> {
        while let Some((id, is_wanted)) = self.link(peer).outbox.messages.front() {
            if let Work::Leave { world, .. } = self.ops[id].work {
                self.transmit(peer, wire::Leave { world, fault: self.why_left(world) }.into())?;
                self.link(peer).outbox.messages.pop();
                self.link(peer).outbox.farewells -= 1;
                self.complete(id, Ok(()));
                continue;
            }
            let is_private = self.ops[id].parent.is_some();
            let link = self.link(peer);
            if let (Err(error), false) = (link.check_listening(peer), is_private) {
                link.outbox.messages.pop();
                self.fail_message(id, error);
                continue;
            }
            if !link.outbox.message_credit.has(1) && !is_wanted {
                break;
            }
            let outcome = match self.ops[id].work {
                Work::Send { tag, element, region } => {
                    self.transmit_send(peer, id, wire::Eager { tag, element }, region)?
                }
                _ => self.transmit_delivery(peer, id).map(|()| None)?,
            };
            self.link(peer).outbox.messages.pop();
            match outcome {
                Some(Ok(())) => self.complete(id, Ok(())),
                Some(Err(error)) => self.fail_send_of(peer, id, error),
                None => {}
            }
        }
        Ok(())
    }

    /// The send `id` cannot be announced.
    #[cold]
    fn fail_send_of(&mut self, peer: Rank, id: OpId, error: Error) {
        if let Work::Send { tag: tag @ Tag { world: world::PIPES, .. }, .. } = self.ops[id].work {
            self.on_spill_failed(peer, tag, error.clone());
        }
        self.fail_message(id, error)
    }

    /// Returns the outcome of the send, or `None` if it now waits for the receiver.
    fn transmit_send(
        &mut self,
        peer: Rank,
        id: OpId,
        eager: wire::Eager,
        region: Option<usize>,
    ) -> std::result::Result<Option<Result<()>>, Busy> {
        let link = self.links.get_mut(peer).expect("the peer has a link");
        if let Some(buffer) = &self.ops[id].buffer
            && link.may_send_eagerly(buffer.len())
        {
            link.send_eagerly(&mut *self.transports[link.transport], peer, eager, buffer.bytes())?;
            return Ok(Some(Ok(())));
        }
        Ok(self.announce(peer, id, eager, region)?.err().map(Err))
    }

    /// It has a `region` if an earlier try has exposed it and then found the transport busy.
    fn announce(
        &mut self,
        peer: Rank,
        id: OpId,
        eager: wire::Eager,
        region: Option<usize>,
    ) -> std::result::Result<Result<()>, Busy> {
        let region = region.map_or_else(|| self.expose_message(id, eager.element), Ok);
        let source = match region.and_then(|region| self.admit_holder(region, peer)) {
            Ok(source) => source,
            Err(error) => return Ok(Err(error)),
        };
        let link = self.links.get_mut(peer).expect("the peer has a link");

        let announce = wire::Announce { tag: eager.tag, op: id.to_wire(), source };
        link.outbox.transmit(&mut *self.transports[link.transport], peer, announce.into(), &[])?;
        link.outbox.message_credit.spend(1);

        self.credit_waits += u64::from(source.len <= link.room.eager as u64);
        self.mark_announced(source.id.index as usize);
        Ok(Ok(()))
    }

    fn expose_message(&mut self, id: OpId, element: Element) -> Result<usize> {
        self.regions.reserve()?;
        let op = &mut self.ops[id];
        let buffer = op.buffer.take().expect("a send holds its buffer until it is exposed");
        let index = self.regions.insert(buffer, element, Role::Message { is_announced: false });
        if let Work::Send { region, .. } = &mut op.work {
            *region = Some(index);
        }
        Ok(index)
    }

    /// Fails a send or a delivery that is in no outbox.
    pub(super) fn fail_message(&mut self, id: OpId, error: Error) {
        match &mut self.ops[id].work {
            Work::Send { region: region @ Some(_), .. } => {
                let index = region.take().expect("it was just matched");
                self.end_region(index, Some(id), Err(error));
            }
            &mut Work::Deliver { block: Some(block), .. } => {
                self.release_block(block);
                self.complete(id, Err(error));
            }
            _ => self.complete(id, Err(error)),
        }
    }

    pub(super) fn on_finished(
        &mut self,
        peer: Rank,
        finished: wire::Finished,
    ) -> std::result::Result<(), Violation> {
        const UNASKED: Violation = Violation("it finished a message that was not sent to it");
        let id = self.answered_by(peer, finished.op).ok_or(UNASKED)?;
        let Work::Send { region, .. } = &mut self.ops[id].work else { return Err(UNASKED) };
        let index = region.take_if(|&mut index| self.regions.is_announced(index)).ok_or(UNASKED)?;
        let result = if finished.status == status::OK {
            Ok(())
        } else {
            Err(refusal(peer, finished.status))
        };
        self.ops[id].buffer = Some(self.take_back_message(index));
        self.complete(id, result);
        Ok(())
    }
}
