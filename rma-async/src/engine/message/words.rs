//! The waits for a word of this rank's memory to meet a condition.
//!
//! A wait names the peer that it counts on, as a receive does, and fails in the same cases. Its word is read after each
//! packet, and whenever anybody polls. While this rank sleeps, a peer that applies an atomic through a mapping
//! [pokes](rma_core::control) it. A plain put may raise no event at all, so a timer reads the word too.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rma_core::amo::Amo;
use rma_core::control::region_bit;
use rma_core::error::{Cause, Result};
use rma_core::matching::Pattern;
use rma_core::ops::OpId;

use super::{MessageRequest, MessageState, Messages};
use crate::engine::base::{BlockUse, Kick, OperationKind};
use crate::engine::region::Attachment;
use crate::memory::Stop;

/// The timer waits as long as the newest wait has lasted, within these bounds.
const SOONEST: Duration = Duration::from_millis(1);
const LATEST: Duration = Duration::from_secs(1);

pub(crate) struct WordWait {
    pub(crate) pattern: Pattern,
    pub(crate) attachment: Arc<Attachment>,
    /// Keeps the box that has the word allocated.
    pub(crate) block: Option<BlockUse>,
    pub(crate) offset: usize,
    /// A load, whose operand is what the word is compared with.
    pub(crate) load: Amo,
    /// Takes the bits of the word and of that operand.
    pub(crate) test: fn(u64, u64) -> bool,
}

/// The result of a wait: the bits that met its condition.
pub(crate) struct Seen(pub(crate) u64);

#[derive(Default)]
pub(super) struct Words {
    pub(super) waits: Vec<(Pattern, OpId)>,
    /// When this rank first slept since the newest wait began.
    asleep_since: Option<Instant>,
    /// Our control segment may have marks.
    is_watching: bool,
}

impl MessageState {
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        let since = self.words.asleep_since.filter(|_| !self.words.waits.is_empty())?;
        Some(Instant::now() + since.elapsed().clamp(SOONEST, LATEST))
    }
}

impl Messages<'_> {
    #[inline]
    pub(crate) fn start_word_wait(&mut self, wait: WordWait) -> OpId {
        let pattern = wait.pattern;
        let op = self.op(MessageRequest::Word(wait), OperationKind::WaitUntil, pattern.source());
        let id = self.base.ops.insert(op);
        self.own.words.waits.push((pattern, id));
        self.own.words.asleep_since = None;
        match self.read_word(id) {
            Some(result) => self.end_word_wait(id, result),
            None => match self.groups().check_can_wait(pattern) {
                Ok(()) => self.base.kick(Kick::IfAsleep),
                Err(error) => self.fail_word_wait(id, error),
            },
        }
        id
    }

    /// The result of the wait `id`, if it is over.
    #[inline(always)]
    fn read_word(&mut self, id: OpId) -> Option<Result<u64>> {
        let MessageRequest::Word(wait) = &self.own.requests[self.base.key(id)] else { return None };
        let WordWait { ref attachment, offset, load, test, .. } = *wait;
        if let Err(error) = attachment.check_open() {
            return Some(Err(error));
        }
        let Some(view) = self.regions.view(attachment.region.id, self.base.rank, self.base) else {
            return Some(Err(Cause::Revoked { rank: self.base.rank }.into()));
        };
        let meets = |bits: &u64| test(*bits, load.operand);
        view.peek(offset, load.number).filter(meets)?;
        match view.apply(offset, load) {
            Err(Stop::Blocked(_, stripe)) if view.is_poisoned(stripe) => {
                Some(Err(Cause::StripePoisoned { rank: self.base.rank }.into()))
            }
            Err(_) => {
                // The holder of the stripe may be lost.
                self.regions().evict_lost();
                None
            }
            Ok(bits) => Some(bits).filter(meets).map(Ok),
        }
    }

    /// Frees the wait `id` and gives its result, if it has succeeded and its future is polling.
    #[inline(always)]
    pub(crate) fn try_take_word(&mut self, id: OpId) -> Option<Seen> {
        let bits = self.read_word(id)?.ok()?;
        self.unlist_word_wait(id);
        self.own.requests.remove(self.base.key(id));
        self.base.ops.vacate(id);
        Some(Seen(bits))
    }

    #[inline(always)]
    fn unlist_word_wait(&mut self, id: OpId) {
        let Words { waits, is_watching, .. } = &mut self.own.words;
        waits.iter().rposition(|wait| wait.1 == id).map(|at| waits.swap_remove(at));
        if waits.is_empty() && std::mem::take(is_watching) {
            self.base.control.watch(0);
        }
        if let MessageRequest::Word(wait) = self.request(id)
            && let Some(block) = wait.block.take()
        {
            self.base.let_go(block);
        }
    }

    pub(super) fn end_word_wait(&mut self, id: OpId, result: Result<u64>) {
        self.unlist_word_wait(id);
        if let (MessageRequest::Word(wait), Ok(bits)) = (self.request(id), &result) {
            wait.load.expected = *bits;
        }
        self.base.complete(id, result.map(drop));
    }

    /// The peer has gone, but may have updated the word first. Then its death is left for another wait to report.
    pub(super) fn fail_word_wait(&mut self, id: OpId, error: rma_core::error::Error) {
        let (result, error) = (self.read_word(id).filter(Result::is_ok), Err(error));
        if let (MessageRequest::Word(WordWait { pattern, .. }), Some(_)) =
            (&*self.request(id), &result)
        {
            let pattern = *pattern;
            self.give_back_death(pattern, &error);
        }
        self.end_word_wait(id, result.unwrap_or(error.map(|()| 0)));
    }

    pub(crate) fn take_seen(&mut self, id: OpId) -> Option<Seen> {
        if let MessageRequest::Word(wait) = self.request(id) {
            Some(Seen(wait.load.expected))
        } else {
            None
        }
    }

    #[inline(always)]
    pub(crate) fn recheck_words(&mut self) {
        for at in (0..self.own.words.waits.len()).rev() {
            let (_, id) = self.own.words.waits[at];
            if let Some(result) = self.read_word(id) {
                self.end_word_wait(id, result);
            }
        }
    }

    /// Asks the peers that map our memory to poke us. The caller then reads the words once more.
    pub(crate) fn watch_words(&mut self) {
        let bit = |&(_, id): &(_, OpId)| match &self.own.requests[self.base.key(id)] {
            MessageRequest::Word(wait) => region_bit(wait.attachment.region.id.index),
            _ => 0,
        };
        let bits = self.own.words.waits.iter().map(bit).fold(0, |all, bit| all | bit);
        if bits != 0 {
            self.own.words.is_watching = true;
            self.own.words.asleep_since.get_or_insert_with(Instant::now);
            self.base.control.watch(bits);
        }
    }
}
