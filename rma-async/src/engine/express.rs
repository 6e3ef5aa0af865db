//! The way that a small message or a notification takes to the future that is spinning for it.
//!
//! This sets the latency. The general way looks everything up after the frame has come; here that is
//! done while there is nothing else to do, down to the very bytes that the frame must start with.
//! Any other frame, and any case that is not the simplest, goes the general way.

use rma_core::Rank;
use rma_core::credit::eager_cost;
use rma_core::element::Element;
use rma_core::ops::OpId;
use rma_core::transport::{Event, Landing, Transport};
use rma_core::wire::{self, Frame, MAX_HEAD};

use super::link::Status;
use super::op::Work;
use super::wants::Traffic;
use super::{NETWORK, State};
use crate::memory::Raw;

const BRIEF_HEAD: usize = wire::HEADER + size_of::<wire::Brief>();
const NOTIFY_HEAD: usize = wire::HEADER + size_of::<wire::Notify>();
/// A receive with so much room lets the transport copy into it.
const LANDS_FROM: usize = 512;

pub(crate) struct Arrival {
    pub(crate) buffer: Option<Raw>,
    pub(crate) source: Rank,
    pub(crate) tag: u64,
    pub(crate) len: usize,
}

impl State {
    /// Looks up to `looks` times, or until it should `give_way`, for the frame that completes `id`.
    /// If that comes, `id` is claimed. If another event does, it is handled.
    #[inline(always)]
    pub(crate) fn express(
        &mut self,
        id: OpId,
        looks: &mut usize,
        give_way: impl Fn() -> bool,
    ) -> Option<Arrival> {
        let op = self.ops.unparked(id).filter(|op| !op.is_traced())?;
        let (posted, (pattern, ticket), element) = match &op.work {
            Work::Receive(receive) => {
                (&mut self.inbox.posted, receive.place_if_simple()?, Some(receive.element))
            }
            Work::Notified(notified) => {
                (&mut self.notices.posted, notified.place_if_simple()?, None)
            }

            _ => return None,
        };
        let (tag, source) = (pattern.tag, pattern.source().unwrap_or(self.last_sender));
        // Nobody who was there first may be passed over.
        posted.find(tag, source).filter(|&first| first == id)?;
        let room = match (element, &mut op.buffer) {
            (Some(_), buffer) => buffer.as_mut()?.bytes_mut(),
            (None, _) => &mut [],
        };
        let link = self.links.get_mut(source).filter(|link| link.transport == NETWORK)?;
        let most = room.len().min(wire::MAX_EAGER).min(link.eager.unspent() as usize);
        let is_simple = match element {
            Some(_) => {
                link.messages.can_pass(1)
                    && link.asked[Traffic::Messages as usize].is_empty()
                    && link.world == tag.world
            }
            None => link.notices.can_pass(1) && link.asked[Traffic::Notices as usize].is_empty(),
        };
        (is_simple && matches!(link.status, Status::Open)).then_some(())?;
        let (sequence, mut head) = (link.order.next_if_none_early()?, [0; MAX_HEAD]);
        let frame = element.map_or(Frame::from(wire::Notify { tag }), |element| {
            wire::Brief { tag: tag.value, element }.into()
        });
        frame.encode(sequence, &mut head);
        let (transport, bytes) = (self.transports.get_mut(NETWORK)?, &mut *self.frame);

        let (room, brief) = (&mut room[..most], &head[..BRIEF_HEAD]);
        let mut landing = Landing { peer: source, head: brief, room, is_used: false };
        let poll = || match most >= LANDS_FROM {
            true => transport.poll_into(bytes, &mut landing),
            false => transport.poll(bytes),
        };
        let taken = await_frame(looks, give_way, poll).and_then(
            #[inline(always)]
            |(peer, len)| {
                let frame = &mut bytes[..len];
                let taken = match element {
                    _ if peer != source => None,
                    Some(element) => take_message(&head, element, frame, landing).inspect(|&len| {
                        link.messages.pass(1);
                        link.eager.pass(eager_cost(len));
                    }),
                    None => after::<NOTIFY_HEAD>(&head, frame).filter(|rest| rest.is_empty()).map(
                        |_| {
                            link.notices.pass(1);
                            0
                        },
                    ),
                };
                taken.ok_or_else(|| Some(Event::Frame { peer, len }))
            },
        );
        let len = match taken {
            Ok(len) => len,
            Err(other) => {
                self.handle_stray(other);
                return None;
            }
        };
        link.order.advance();
        let is_credit_due = link.eager.is_due();
        posted.remove(pattern, ticket);
        let buffer = op.buffer.take();
        self.ops.vacate(id);
        self.leave_turns(id);
        if is_credit_due {
            self.return_credit(source, |_| {});
        }
        Some(Arrival { buffer, source, tag: tag.value, len })
    }

    /// Handles what a [`spin`] has found instead, if anything.
    #[inline(always)]
    pub(super) fn handle_stray(&mut self, event: Option<Event>) {
        if let Some(event) = event {
            self.handle(event);
        }
    }
}

/// The sender and the length of the next event, if that is a frame; or else the event, if one comes.
#[inline(always)]
fn await_frame(
    looks: &mut usize,
    give_way: impl Fn() -> bool,
    mut poll: impl FnMut() -> Option<Event>,
) -> Result<(Rank, usize), Option<Event>> {
    loop {
        *looks = looks.checked_sub(1).ok_or(None)?;
        let event = poll();
        // Neither a frame nor the lack of one owns anything, which the compiler would call out to find.
        if let Some(Event::Frame { peer, len }) = event {
            std::mem::forget(event);
            return Ok((peer, len));
        } else if event.is_some() || give_way() {
            return Err(event);
        }
        std::mem::forget(event);
        std::hint::spin_loop();
    }
}

/// Gives what `take` makes of the next event, if that is a frame; or else the event, if one comes.
#[inline(always)]
pub(super) fn spin<R>(
    transport: &mut dyn Transport,
    frame: &mut [u8],
    looks: &mut usize,
    give_way: impl Fn() -> bool,
    take: impl FnOnce(Rank, &[u8]) -> Option<R>,
) -> Result<R, Option<Event>> {
    let (peer, len) = await_frame(looks, give_way, || transport.poll(frame))?;
    take(peer, &frame[..len]).ok_or_else(|| Some(Event::Frame { peer, len }))
}

/// The length of the message in `frame`, which is then in the room of `landing`. Any other frame is left whole.
#[inline(always)]
fn take_message(
    head: &[u8; MAX_HEAD],
    element: Element,
    frame: &mut [u8],
    Landing { room, is_used, .. }: Landing<'_>,
) -> Option<usize> {
    let len = after::<BRIEF_HEAD>(head, frame)?.len();
    let (payload, is_right) = (&mut frame[BRIEF_HEAD..], len <= room.len() && element.divides(len));
    match (is_right, is_used) {
        (true, false) => copy_small(payload, room),
        (false, true) => payload.copy_from_slice(&room[..len]),
        _ => {}
    }
    is_right.then_some(len)
}

/// What follows the first `LEN` bytes of `frame`, if they are those of `head`. They are compared a word
/// at a time, as a ring has just stored them, and the rotation keeps the compiler from widening that.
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

/// Copies to the start of `room`, one word without a call.
#[inline(always)]
fn copy_small(payload: &[u8], room: &mut [u8]) {
    match (room.first_chunk_mut::<8>(), payload.try_into()) {
        (Some(word), Ok(payload)) => *word = payload,
        _ => room[..payload.len()].copy_from_slice(payload),
    }
}
