//! Moves the data of one step of a collective. Data that is too long for the headers goes as messages.
//!
//! Each partner posts its receive when it reads the other's header, which comes before the message. So
//! none of these messages is ever unexpected, and they go on while either rank is closing.

use std::mem::take;
use std::ops::Range;

use rma_core::collective::{self, INLINE, Merge, Step};
use rma_core::error::Error;
use rma_core::matching::Tag;

use super::{CollectiveState, Collectives};
use crate::engine::base::{Kick, OperationKind, Part, is_local};
use crate::memory::{Fill, Raw};

/// The memory of a collective. Data that is too long for a header, and cannot land in place, comes into `scratch`.
#[derive(Default)]
pub(crate) struct Buffers {
    pub(crate) data: Option<Raw>,
    pub(crate) scratch: Option<Raw>,
}

pub(super) struct Exchange {
    step: Step,
    /// The data is cut into pieces. Those with these indices are being sent and filled.
    pieces: Vec<Option<Raw>>,
    sent: Option<usize>,
    filled: Option<usize>,
    /// How many sends and receives have not ended.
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
    pub(crate) fn run(&mut self) {
        let merge = |ours: &mut _, theirs: &mut _| self.step.merge.apply(ours, theirs);
        self.data.zip(self.step.take.clone(), self.scratch.bytes_mut(), merge);
    }
}

impl CollectiveState {
    #[inline]
    pub(crate) fn has_folds(&self) -> bool {
        !self.folds.is_empty()
    }

    /// Takes a fold of at most `most` bytes. [`Collectives::on_folded`] follows.
    pub(crate) fn take_fold(&mut self, most: usize) -> Option<Fold> {
        self.folds.pop_front_if(|fold| fold.step.take.len() <= most)
    }

    /// The tag is in no world, so no receive of the program's can take its messages.
    fn private_tag(&self, context: u64) -> Tag {
        Tag { value: context, world: self.last }
    }
}

impl Collectives<'_> {
    pub(super) fn exchange(&mut self, context: u64) {
        let this = self.own.runner(context);
        let (step, mut theirs) = this.context.take_step();
        let mut data =
            this.buffers.data.take().expect("a collective that has not failed has its data");
        let merge = |ours: &mut _, theirs: &mut _| step.merge.apply(ours, theirs);
        data.zip(collective::inline(&step.take), &mut theirs, merge);
        if !step.is_large() {
            this.buffers.data = Some(data);
            return this.context.on_exchanged(Ok(()));
        }
        let [give, take] = [&step.give, &step.take]
            .map(|range| Some(range.clone()).filter(|range| range.len() > INLINE));
        let in_place = take.clone().filter(|_| step.merge == Merge::Replace && give != take);
        let (mut pieces, [sent, filled]) = cut(data, [give, in_place]);
        let mut piece = |index: usize| pieces[index].take();
        let (source, destination) = (sent.and_then(&mut piece), filled.and_then(piece));
        let destination = take.and_then(|_| destination.or_else(|| this.buffers.scratch.take()));
        let parts = usize::from(source.is_some()) + usize::from(destination.is_some());
        let (id, partner, len) =
            (this.current.expect("the collective is under way"), step.partner, step.take.len());
        this.exchange = Some(Exchange { step, pieces, sent, filled, parts, error: None });
        let (tag, mut messages) = (self.own.private_tag(context), self.messages());
        let send = source.map(|source| messages.send_private(partner, tag, Ok(source)));
        let receive =
            destination.map(|destination| messages.receive_private(partner, tag, len, destination));
        send.into_iter().chain(receive).for_each(|part| self.base.adopt(id, part));
    }

    pub(super) fn on_exchange_part(&mut self, context: u64, part: &mut Part) {
        let this = self.own.runner(context);
        let exchange = this.exchange.as_mut().expect("the collective waits for its parts");
        let (id, partner) =
            (this.current.expect("the collective is under way"), exchange.step.partner);
        // After a local failure the partner would wait for ever. An empty message tells it that a send has
        // failed, and otherwise it is disconnected.
        let (is_stranded, mut owes_word) = (part.result.as_ref().is_err_and(is_local), false);
        if part.op.kind == OperationKind::Receive {
            *exchange
                .filled
                .map_or(&mut this.buffers.scratch, |index| &mut exchange.pieces[index]) =
                part.op.buffer.take();
        } else if let Some(index) = exchange.sent.take() {
            exchange.pieces[index] = part.op.buffer.take();
            owes_word = is_stranded;
        }
        exchange.error = exchange.error.take().or(part.result.clone().err());
        exchange.parts -= usize::from(!owes_word);
        let ended = this.exchange.take_if(|exchange| exchange.parts == 0);
        if owes_word {
            // A full heap must not keep a rank from saying that it has failed.
            let (tag, empty) =
                (self.own.private_tag(context), self.base.heap.allocate(0, Fill::Replacement));
            let send = self.messages().send_private(partner, tag, empty);
            self.base.adopt(id, send);
        } else if is_stranded {
            self.base.disconnect(partner);
        }
        if let Some(ended) = ended {
            self.end_exchange(context, ended);
        }
    }

    fn end_exchange(
        &mut self,
        context: u64,
        Exchange { step, pieces, filled, error, .. }: Exchange,
    ) {
        let runner = self.own.runner(context);
        runner.buffers.data = rejoin(pieces);
        if error.is_some() || filled.is_some() || step.take.len() <= INLINE {
            runner.context.on_exchanged(error.map_or(Ok(()), Err));
            return self.advance(context);
        }
        let Buffers { data: Some(data), scratch: Some(scratch) } = take(&mut runner.buffers) else {
            unreachable!("an exchange that succeeds gives both back")
        };
        let mut fold = Fold { context, step, data, scratch };
        if fold.step.take.len() < self.base.settings.offload_threshold {
            fold.run();
            self.on_folded(fold);
        } else {
            self.own.folds.push_back(fold);
            self.base.kick(Kick::Now);
        }
    }

    pub(crate) fn on_folded(&mut self, Fold { context, data, scratch, .. }: Fold) {
        let runner = self.own.runner(context);
        runner.buffers = Buffers { data: Some(data), scratch: Some(scratch) };
        runner.context.on_exchanged(Ok(()));
        self.advance(context);
    }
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
