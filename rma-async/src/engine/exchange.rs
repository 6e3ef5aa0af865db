//! Moves the data of one meeting in a collective. What is too long for the headers goes as messages.
//!
//! Each partner posts its receive as it reads the other's header, which comes ahead of the message.
//! So none of these is ever unexpected, and they go on while either rank is closing.

use std::ops::Range;

use rma_core::Rank;
use rma_core::collective::{INLINE, Merge, Step, inline};
use rma_core::element::Element;
use rma_core::error::{Cause, Error, ErrorKind, Result};
use rma_core::matching::Tag;
use rma_core::ops::OpId;

use super::State;
use super::op::{Found, Op, Work};
use crate::memory::{Fill, Raw};

/// The memory of a collective. Data that is too large to go inline, and cannot land in place, comes into `scratch`.
#[derive(Default)]
pub(crate) struct Buffers {
    pub(crate) data: Option<Raw>,
    pub(crate) scratch: Option<Raw>,
}

pub(super) struct Exchange {
    step: Step,
    /// The data is in pieces, of which those with these indices are being sent and filled.
    pieces: Vec<Option<Raw>>,
    sent: Option<usize>,
    filled: Option<usize>,
    /// Sends and receives that have not ended.
    parts: usize,
    error: Option<Error>,
}

/// Merges the scratch into the data, which needs no lock.
pub(crate) struct Fold {
    context: u64,
    step: Step,
    data: Raw,
    scratch: Raw,
}

impl Fold {
    pub(super) fn len(&self) -> usize {
        self.step.take.len()
    }

    pub(super) fn run(&mut self) {
        let Step { take, merge, .. } = self.step.clone();
        merge.apply(&mut self.data.bytes_mut()[take], self.scratch.bytes_mut());
    }
}

impl State {
    pub(super) fn exchange(&mut self, context: u64) {
        let this = self.contexts.host(context);
        let (step, mut theirs) = this.context.take_step();
        let mut data = this.buffers.data.take().expect("one that has not failed has its data");
        step.merge.apply(&mut data.bytes_mut()[inline(&step.take)], &mut theirs);
        if !step.is_large() {
            this.buffers.data = Some(data);
            return self.contexts.context(context).on_exchanged(Ok(()));
        }
        let [give, take] = [&step.give, &step.take]
            .map(|range| Some(range.clone()).filter(|range| range.len() > INLINE));
        let in_place = take.clone().filter(|_| step.merge == Merge::Replace && give != take);
        let (mut pieces, [sent, filled]) = cut(data, [give, in_place]);
        let mut piece = |index: usize| pieces[index].take();
        let (source, destination) = (sent.and_then(&mut piece), filled.and_then(piece));
        let destination = take.and_then(|_| destination.or_else(|| this.buffers.scratch.take()));
        let parts = usize::from(source.is_some()) + usize::from(destination.is_some());
        let (id, partner) = (this.current.expect("it is under way"), step.partner);
        this.exchange = Some(Exchange { step, pieces, sent, filled, parts, error: None });
        if let Some(source) = source {
            self.send_part(id, context, partner, Ok(source));
        }
        if let Some(destination) = destination {
            let part = self.start_private_receive(partner, self.private_tag(context), destination);
            self.adopt(id, part);
        }
    }

    /// It is in no world, so no receive of the program's can take it.
    fn private_tag(&self, context: u64) -> Tag {
        Tag { value: context, world: self.contexts.last }
    }

    fn send_part(&mut self, id: OpId, context: u64, partner: Rank, buffer: Result<Raw>) {
        let (tag, element) = (self.private_tag(context), Element::of::<u8>());
        let mut op = Op::new(Work::Send { tag, element, region: None }, Some(partner), None);
        let admitted = buffer.and_then(|buffer| {
            op.buffer = Some(buffer);
            self.link(partner).check_alive()
        });
        let part = match admitted {
            Ok(()) => self.enqueue_message(partner, op),
            Err(error) => self.fail(op, error),
        };
        self.adopt(id, part);
    }

    pub(super) fn on_exchange_part(&mut self, context: u64, mut part: Op, mut result: Result<()>) {
        let this = self.contexts.host(context);
        let exchange = this.exchange.as_mut().expect("it waits for its parts");
        let (id, partner) = (this.current.expect("it is under way"), exchange.step.partner);
        // The partner would wait for ever for its message, or for the receiver of its own.
        let mut strands_partner = result.as_ref().is_err_and(is_local);
        let mut owes_stand_in = false;
        if let Work::Receive(receive) = &part.work {
            let place = exchange.filled.map(|index| &mut exchange.pieces[index]);
            *place.unwrap_or(&mut this.buffers.scratch) = part.buffer.take();
            if matches!(receive.found(), Found::Arrival { len, .. } if len != exchange.step.take.len())
            {
                result = Err(Cause::PeerLimit { rank: partner }.into());
            }
        } else if let Some(index) = exchange.sent.take() {
            exchange.pieces[index] = part.buffer.take();
            owes_stand_in = std::mem::take(&mut strands_partner);
        }
        exchange.error = exchange.error.take().or(result.err());
        exchange.parts -= usize::from(!owes_stand_in);
        let ended = this.exchange.take_if(|exchange| exchange.parts == 0);
        self.free(part.buffer);
        if owes_stand_in {
            // A full heap must not keep a rank from saying that it has failed.
            self.send_part(id, context, partner, self.heap.allocate(0, Fill::Replacement));
        }
        if strands_partner {
            self.disconnect(partner);
        }
        if let Some(ended) = ended {
            self.end_exchange(context, ended);
        }
    }

    fn end_exchange(&mut self, context: u64, exchange: Exchange) {
        let Exchange { step, pieces, filled, error, .. } = exchange;
        let buffers = &mut self.contexts.host(context).buffers;
        buffers.data = rejoin(pieces);
        if error.is_some() || filled.is_some() || step.take.len() <= INLINE {
            self.contexts.context(context).on_exchanged(error.map_or(Ok(()), Err));
            return self.advance_context(context);
        }
        let Buffers { data: Some(data), scratch: Some(scratch) } = std::mem::take(buffers) else {
            unreachable!("an exchange that succeeds gives both back")
        };
        let mut fold = Fold { context, step, data, scratch };
        if fold.len() < self.settings.offload_threshold {
            fold.run();
            self.on_folded(fold);
        } else {
            self.need_fold(fold);
        }
    }

    pub(super) fn on_folded(&mut self, Fold { context, data, scratch, .. }: Fold) {
        self.contexts.host(context).buffers = Buffers { data: Some(data), scratch: Some(scratch) };
        self.contexts.context(context).on_exchanged(Ok(()));
        self.advance_context(context);
    }
}

/// Whether it comes from this rank's want of memory or registrations, which the partner cannot know of.
fn is_local(error: &Error) -> bool {
    error.rank().is_none() && error.kind() != ErrorKind::Closed
}

/// Cuts `data` so that each of the `ranges`, which share no byte, is a piece, and gives their indices.
fn cut(mut data: Raw, ranges: [Option<Range<usize>>; 2]) -> (Vec<Option<Raw>>, [Option<usize>; 2]) {
    let ends = ranges.iter().flatten().flat_map(|range| [range.start, range.end]);
    let mut starts: Vec<usize> = ends.chain([0]).filter(|&at| at < data.len()).collect();
    starts.sort_unstable();
    starts.dedup();
    let mut pieces: Vec<_> = starts[1..].iter().rev().map(|&at| Some(data.split_off(at))).collect();
    pieces.push(Some(data));
    pieces.reverse();
    (pieces, ranges.map(|range| starts.binary_search(&range?.start).ok()))
}

/// `None` if a piece has been lost with a peer.
fn rejoin(pieces: Vec<Option<Raw>>) -> Option<Raw> {
    pieces.into_iter().reduce(|head, tail| {
        let mut head = head?;
        head.join(tail?).ok().map(|()| head)
    })?
}
