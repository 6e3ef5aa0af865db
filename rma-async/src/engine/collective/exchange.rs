//! Moves the data of a collective. Data that is too long for a header is lent, and the partner reads it as it
//! would a message. Loans need no credit and no matching, and go on while either rank is closing.

use std::mem::take;

use rma_core::Rank;
use rma_core::collective::{Area, INLINE, Local, Span, Take};
use rma_core::contain::contain;
use rma_core::error::{Cause, ErrorKind, Result, invalid, is_quarantine};
use rma_core::ops::OpId;
use rma_core::wire::{self, CollectiveHeader, Loan, status};

use super::{Buffers, CollectiveState, Collectives};
use crate::engine::base::{Busy, Kick, LinkId, OperationKind, Part};

/// Bytes that a send or a receive has, until that part ends.
pub(super) struct Away {
    pub(super) part: OpId,
    kind: OperationKind,
    pub(super) partner: Rank,
    span: Span,
    pub(super) is_in_heap: bool,
    pub(super) fate: Fate,
}

/// What becomes of the bytes when their part ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Returned,
    /// The program has [recalled](super::recall) them, and waits until they are out of use.
    Awaited,
    Forgotten,
}

impl Away {
    pub(super) fn len_of_data(&self) -> usize {
        if self.span.area == Area::Data { self.span.len() } else { 0 }
    }
}

/// A local step that runs with no lock held.
pub(crate) struct Merging {
    context: u64,
    local: Local,
    buffers: Buffers,
    result: Result<()>,
}

impl Merging {
    pub(crate) fn run(&mut self) {
        let ran = contain(|| self.buffers.run(self.local));
        self.result =
            ran.ok_or_else(|| invalid("the function of a `CustomReduction` has panicked"));
    }
}

impl CollectiveState {
    #[inline]
    pub(crate) fn has_mergings(&self) -> bool {
        !self.mergings.is_empty()
    }

    /// Takes a local step of at most `most` bytes. [`Collectives::on_merged`] follows.
    pub(crate) fn take_merging(&mut self, most: usize) -> Option<Box<Merging>> {
        self.mergings.pop_front_if(|merging| merging.local.from.len() <= most)
    }
}

impl Collectives<'_> {
    /// Sends the header that is due on an open link, if one still is.
    pub(super) fn write(&mut self, context: u64, link: LinkId) -> Result<(), Busy> {
        let (partner, room) = (self.base.links[link].peer, self.base.links[link].room);
        let Some(runner) = self.own.runners.get_mut(context) else { return Ok(()) };
        let Some((header, give)) = runner.context.header(partner) else { return Ok(()) };
        let is_sent = give.len() <= room.tried.max(INLINE)
            && self.base.links.transmit(link, header.into(), &runner.buffers.bytes(give)).is_ok();
        if !is_sent && give.len() <= room.eager.max(INLINE) {
            return Err(Busy);
        } else if !is_sent {
            let bytes = runner.buffers.lend(give);
            let is_in_heap = bytes.is_in_heap();
            let (part, loan) = self.messages().lend(partner, bytes);
            self.add_part(context, part, give, is_in_heap);
            match loan {
                // It goes behind the page table that its descriptor may need.
                Ok(loan) => {
                    let header = CollectiveHeader { is_lent: 1, ..header };
                    self.base.post_with(partner, header.into(), loan.encode(), None)
                }
                Err(error) => {
                    self.own.runner(context).context.fail(error);
                    return self.write(context, link);
                }
            }
        }
        self.own.runner(context).context.on_sent(partner);
        Ok(())
    }

    /// Does with the `payload` of a header what the context has said.
    #[inline]
    pub(super) fn take(&mut self, context: u64, partner: Rank, take: Take, payload: &[u8]) {
        match take {
            Take::Nothing => {}
            Take::Merge(span, merge) => {
                self.own.runner(context).buffers.merge(span, payload, merge)
            }
            Take::Read(span) => {
                self.read(context, partner, span, Loan::decode(payload).expect("it is checked"))
            }
            Take::Decline(op) => self.decline(partner, op),
        }
    }

    fn read(&mut self, context: u64, partner: Rank, span: Span, loan: Loan) {
        let Self { base, regions, rma, groups, messages, own } = self;
        let mut messages = super::Messages { base, regions, rma, groups, own: messages };
        let buffers = &mut own.runner(context).buffers;
        if !buffers.room(span).is_some_and(|room| messages.try_read_loan(partner, &loan, room)) {
            let bytes = buffers.lend(span);
            let is_in_heap = bytes.is_in_heap();
            let part = messages.read_loan(partner, loan, bytes);
            self.add_part(context, part, span, is_in_heap);
        }
    }

    /// The lender learns of any fault from our header, or from the news of an obstacle.
    pub(super) fn decline(&mut self, partner: Rank, op: u64) {
        self.base.post(partner, wire::Finished { op, status: status::OK });
    }

    fn add_part(&mut self, context: u64, part: OpId, span: Span, is_in_heap: bool) {
        let (kind, partner) = (self.base.ops[part].kind, self.base.peer_of(part));
        let runner = self.own.runner(context);
        runner.away.push(Away { part, kind, partner, span, is_in_heap, fate: Fate::Returned });
        runner.context.add_part();
        self.base.adopt(runner.current.expect("the collective is under way"), part);
    }

    pub(super) fn on_exchange_part(&mut self, context: u64, part: &mut Part) {
        let runner = self.own.runner(context);
        let is_it = |away: &Away| (away.kind, Some(away.partner)) == (part.op.kind, part.op.peer);
        let at = runner.away.iter().position(is_it).expect("the collective waits for its parts");
        let Away { partner, span, fate, .. } = runner.away.swap_remove(at);
        runner.context.on_part_ended(part.result.clone().map_err(|error| match error.kind() {
            ErrorKind::Cancelled => Cause::Cancelled { rank: partner }.into(),
            _ => error,
        }));
        if let Some(error) = part.result.as_ref().err().filter(|error| is_quarantine(error)) {
            runner.quarantine = Some(error.clone());
        }
        match fate {
            Fate::Returned => runner.buffers.give_back(span, part.op.buffer.take()),
            Fate::Awaited => self.on_recalled(context, part.op.buffer.take()),
            Fate::Forgotten => {}
        }
        self.advance(context);
    }

    pub(super) fn run_local(&mut self, context: u64) {
        let runner = self.own.runner(context);
        let local = runner.context.local();
        if local.from.len() < self.base.settings.offload_threshold
            && !runner.buffers.runs_program_code(&local)
        {
            runner.buffers.run(local);
            return runner.context.on_part_ended(Ok(()));
        }
        let buffers = take(&mut runner.buffers);
        runner.is_merging = true;
        self.own.mergings.push_back(Box::new(Merging { context, local, buffers, result: Ok(()) }));
        // Whoever polls takes this next, and that is mostly the thread that is here.
        self.base.kick(Kick::IfAsleep);
    }

    pub(crate) fn on_merged(&mut self, Merging { context, mut buffers, result, .. }: Merging) {
        let runner = self.own.runner(context);
        runner.is_merging = false;
        runner.context.on_part_ended(result);
        if runner.recall.is_some() {
            let memory = buffers.finish(self.base);
            self.on_recalled(context, memory);
        } else {
            runner.buffers = buffers;
        }
        self.advance(context);
    }
}
