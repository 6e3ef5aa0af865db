//! The express path of a small message or a notification to the future that is spinning for it.
//!
//! This path sets the latency. The general path looks everything up after the frame has come. Here that
//! is done beforehand, down to the bytes that the frame must start with.

use rma_core::credit::eager_cost;
use rma_core::element::Element;
use rma_core::ops::OpId;
use rma_core::packet::copy_short;
use rma_core::transport::Landing;
use rma_core::wire::{self, Frame, MAX_HEAD};

use super::receive::{Accepts, Receive, Stage};
use super::wants::Traffic;
use super::{Arrival, MessageRequest, Messages};
use crate::engine::base::Spin;
use crate::memory::Raw;

const BRIEF_HEAD: usize = wire::HEADER + size_of::<wire::Brief>();
const NOTIFY_HEAD: usize = wire::HEADER + size_of::<wire::Notify>();
/// A receive with this much room lets the transport copy straight into it.
const LANDS_FROM: usize = 512;

impl Messages<'_> {
    /// Spins for the frame that completes `id`. If it comes, the operation is freed and its result returned.
    #[inline(always)]
    pub(crate) fn express(
        &mut self,
        id: OpId,
        spin: &mut Spin<'_>,
    ) -> Option<(Arrival, Option<Raw>)> {
        self.base.is_express(id).then_some(())?;
        let key = self.base.key(id);
        let (traffic, pattern, ticket, element) = match &self.own.requests[key] {
            &MessageRequest::Receive(Receive {
                pattern,
                element,
                turn,
                stage: Stage::Posted,
                accepts: Accepts::AtMost(_),
                has_lent: false,
                ..
            }) => (Traffic::Messages, pattern, turn, Some(element)),
            MessageRequest::Notified(wait) => {
                (Traffic::Notices, wait.pattern, wait.ticket_if_single()?, None)
            }
            _ => return None,
        };
        let (tag, source) = (pattern.tag, pattern.source().unwrap_or(self.base.last_sender));
        // An older waiter must not be passed over.
        self.own.posted(traffic).find(tag, source).filter(|&first| first == id)?;
        let link = self.base.links.find(source).filter(|&link| self.base.links[link].is_open())?;
        let (sequence, this) =
            (self.base.links[link].order.next_if_none_early()?, &mut self.own.peers[link]);
        let has_credit = match traffic {
            Traffic::Messages => this.messages.can_pass(1) && this.world == tag.world,
            Traffic::Notices => this.notices.can_pass(1),
        };
        (has_credit && this.asked[traffic as usize].open.is_empty()).then_some(())?;
        let mut head = [0; MAX_HEAD];

        match element {
            Some(element) => {
                Frame::from(wire::Brief { tag: tag.value, element }).encode(sequence, &mut head)
            }
            None => Frame::from(wire::Notify { tag }).encode(sequence, &mut head),
        };
        self.base.ops[id].buffer.as_ref().is_none_or(Raw::is_contiguous).then_some(())?;
        let mut buffer = self.base.ops[id].buffer.take();
        let room = buffer.as_mut().map_or(&mut [][..], Raw::bytes_mut);
        let most = room.len().min(wire::MAX_EAGER).min(this.eager.unspent() as usize);
        let mut landing = Landing {
            peer: source,
            head: &head[..BRIEF_HEAD],
            room: &mut room[..most],
            is_used: false,
        };
        let taken = self.base.await_frame(
            spin,
            &mut landing,
            most >= LANDS_FROM,
            #[inline(always)]
            |_, peer, frame, landing| match element {
                _ if peer != source => None,
                Some(element) => take_message(&head, element, frame, landing),
                None => after::<NOTIFY_HEAD>(&head, frame)?.is_empty().then_some(0),
            },
        );
        let Some(len) = taken else {
            self.base.ops[id].buffer = buffer;
            return None;
        };
        match traffic {
            Traffic::Messages => this.messages.pass(1),
            Traffic::Notices => this.notices.pass(1),
        }
        this.eager.pass(eager_cost(len));
        let is_credit_due = this.eager.is_due();
        self.base.links[link].order.advance();
        self.own.posted(traffic).remove(pattern, ticket);
        self.own.requests.remove(key);
        self.base.ops.vacate(id);
        if is_credit_due {
            self.return_credit(source, |_| {});
        }
        Some((Arrival { source, tag: tag.value, len }, buffer))
    }
}

/// Puts the message in `frame` into the room of `landing`, and gives its length. Any other frame is left whole.
#[inline(always)]
fn take_message(
    head: &[u8; MAX_HEAD],
    element: Element,
    frame: &mut [u8],
    landing: &mut Landing<'_>,
) -> Option<usize> {
    let len = after::<BRIEF_HEAD>(head, frame)?.len();
    let (payload, is_right) =
        (&mut frame[BRIEF_HEAD..], len <= landing.room.len() && element.divides(len));
    match (is_right, landing.is_used) {
        (true, false) => copy_short(&mut landing.room[..len], payload),
        (false, true) => payload.copy_from_slice(&landing.room[..len]),
        _ => {}
    }
    is_right.then_some(len)
}

/// What follows the first `LEN` bytes of `frame`, if they are those of `head`. A ring has just stored
/// them a word at a time, so a wider load would stall. The rotation keeps the compiler from widening.
#[inline(always)]
fn after<'a, const LEN: usize>(head: &[u8; MAX_HEAD], frame: &'a [u8]) -> Option<&'a [u8]> {
    const { assert!(LEN.is_multiple_of(8)) };
    let (start, rest) = frame.split_first_chunk::<LEN>()?;
    let pairs = start.as_chunks().0.iter().zip(head.as_chunks().0);
    let difference = pairs.fold(0u64, |bits, (ours, theirs)| {
        bits.rotate_left(1) | (u64::from_ne_bytes(*ours) ^ u64::from_ne_bytes(*theirs))
    });
    (difference == 0).then_some(rest)
}
