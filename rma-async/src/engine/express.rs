//! The way that a small message or a notification takes to the future that is spinning for it.
//!
//! This sets the latency. The general way looks everything up after the frame has come; here that is
//! done while there is nothing else to do, down to the very bytes that the frame must start with.
//! Any other frame, and any case that is not the simplest, goes the general way.

use rma_core::credit::eager_cost;
use rma_core::element::Element;
use rma_core::ops::OpId;
use rma_core::transport::{Event, Transport};
use rma_core::wire::{self, Frame, MAX_HEAD};

use super::link::Status;
use super::op::{Found, Outcome, Work};
use super::{NETWORK, State};

const EAGER_HEAD: usize = wire::HEADER + size_of::<wire::Eager>();
const NOTIFY_HEAD: usize = wire::HEADER + size_of::<wire::Notify>();

impl State {
    /// Looks up to `looks` times, or until it should `give_way`, for the frame that completes `id`.
    /// If that comes, `id` is claimed. If another event does, it is handled.
    #[inline(always)]
    pub(crate) fn express(
        &mut self,
        id: OpId,
        looks: &mut usize,
        give_way: impl Fn() -> bool,
    ) -> Option<Outcome> {
        let op = self.ops.unparked(id).filter(|op| !op.is_traced())?;
        let (posted, (pattern, ticket), element) = match &op.work {
            Work::Receive(receive) => {
                (&mut self.inbox.posted, receive.place_if_simple()?, Some(receive.element))
            }
            Work::Notified(notified) => {
                (&mut self.notices.posted, notified.place_if_simple()?, None)
            }
            Work::Window(_) => return self.express_window(id, looks, give_way),
            _ => return None,
        };
        let (tag, source) = (pattern.tag, pattern.source().unwrap_or(self.last_sender));
        // Nobody who was there first may be passed over.
        posted.find(tag, source).filter(|&first| first == id)?;
        let room = match (element, &mut op.buffer) {
            (Some(_), buffer) => buffer.as_mut()?.bytes_mut(),
            (None, _) => &mut [],
        };
        let most = room.len().min(wire::MAX_EAGER);
        let link = self.links.get_mut(source).filter(|link| link.transport == NETWORK)?;
        let is_in_credit = match element {
            Some(_) => {
                link.messages.can_pass(1)
                    && link.eager.can_pass(eager_cost(most))
                    && link.asked.is_empty()
            }
            None => link.notices.can_pass(1),
        };
        (is_in_credit && matches!(link.status, Status::Open)).then_some(())?;
        let (sequence, mut head) = (link.order.next_if_none_early()?, [0; MAX_HEAD]);
        let frame = element.map_or(Frame::from(wire::Notify { tag }), |element| {
            wire::Eager { tag, element }.into()
        });
        frame.encode(sequence, &mut head);
        let (transport, bytes) = (self.transports.get_mut(NETWORK)?, &mut *self.frame);

        let event = spin(&mut **transport, bytes, looks, give_way)?;

        let taken = match (&event, element) {
            (&Event::Frame { peer, len }, Some(element)) if peer == source => {
                payload_after(&head, &bytes[..len], element)
                    .filter(|payload| payload.len() <= most)
                    .map(|payload| {
                        link.messages.pass(1);
                        link.eager.pass(eager_cost(payload.len()));
                        copy_small(payload, room)
                    })
            }
            (&Event::Frame { peer, len: NOTIFY_HEAD }, None)
                if peer == source && bytes[..NOTIFY_HEAD] == head[..NOTIFY_HEAD] =>
            {
                link.notices.pass(1);
                Some(0)
            }
            _ => None,
        };
        let Some(len) = taken else {
            self.handle(event);
            return None;
        };
        // A frame owns nothing.
        std::mem::forget(event);
        link.order.advance();
        posted.remove(pattern, ticket);
        let buffer = op.buffer.take();
        self.ops.vacate(id);
        self.leave_turns(id);
        Some(Outcome {
            result: Ok(()),
            buffer,
            found: Found::Arrival { source, tag: tag.value, len },
        })
    }
}

#[inline(always)]
pub(super) fn spin(
    transport: &mut dyn Transport,
    frame: &mut [u8],
    looks: &mut usize,
    give_way: impl Fn() -> bool,
) -> Option<Event> {
    loop {
        *looks = looks.checked_sub(1)?;
        match transport.poll(frame) {
            None if give_way() => return None,
            None => std::hint::spin_loop(),
            event => return event,
        }
    }
}

#[inline(always)]
fn payload_after<'a>(head: &[u8; MAX_HEAD], frame: &'a [u8], element: Element) -> Option<&'a [u8]> {
    let (start, payload) = frame.split_first_chunk::<EAGER_HEAD>()?;
    (Some(start) == head.first_chunk() && element.divides(payload.len())).then_some(payload)
}

/// Copies to the start of `room`, one word without a call, and returns the length.
#[inline(always)]
fn copy_small(payload: &[u8], room: &mut [u8]) -> usize {
    match (room.first_chunk_mut::<8>(), payload.try_into()) {
        (Some(word), Ok(payload)) => *word = payload,
        _ => room[..payload.len()].copy_from_slice(payload),
    }
    payload.len()
}
