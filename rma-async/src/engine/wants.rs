//! The receiver's side of [asking for tags](rma_core::wants).
//!
//! A sender that has run out of credit is *watched*: each new receive is noted for it, so that the
//! next time only those have to be looked at.

use std::collections::{BTreeMap, BTreeSet};

use rma_core::Rank;
use rma_core::matching::{Pattern, Tag};
use rma_core::wants::MOST_WANTS;
use rma_core::wire;

use super::State;

/// Lists are tidied when they are this much longer than they can have a use for.
const SLACK: usize = 1024;

#[derive(Default)]
pub(super) struct Crowded {
    /// For each watched sender, the tags that may be awaited and have not been asked for.
    senders: BTreeMap<Rank, Vec<Tag>>,
    is_due: bool,
}

/// What one sender has been asked for since it was last told to forget.
#[derive(Default)]
pub(super) struct Asked {
    /// Those that it has not sent since.
    open: BTreeSet<Tag>,
    count: usize,
}

impl Asked {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }
}

impl Crowded {
    pub(super) fn forget(&mut self, peer: Rank) {
        self.senders.remove(&peer);
    }
}

impl State {
    /// A message has come from a sender that is out of credit, or that has been asked for a tag.
    #[cold]
    pub(super) fn on_crowded_arrival(&mut self, sender: Rank, tag: Tag) {
        let link = self.link(sender);
        let (was_asked, is_spent) = (link.asked.open.remove(&tag), link.messages.is_spent());
        match self.crowded.senders.get_mut(&sender) {
            Some(unasked) => unasked.extend(was_asked.then_some(tag)),
            None if is_spent => _ = self.crowded.senders.insert(sender, self.awaited_from(sender)),
            None => return,
        }
        self.crowded.is_due = true;
        self.unsettle();
    }

    fn awaited_from(&self, sender: Rank) -> Vec<Tag> {
        let patterns = self.inbox.posted.iter().map(|(pattern, _)| pattern);
        patterns.filter(|pattern| pattern.accepts(sender)).map(|pattern| pattern.tag).collect()
    }

    #[inline(always)]
    pub(super) fn on_awaited(&mut self, pattern: Pattern) {
        if !self.crowded.senders.is_empty() {
            self.note_awaited(pattern);
        }
    }

    #[cold]
    fn note_awaited(&mut self, pattern: Pattern) {
        let senders = self.crowded.senders.iter_mut().filter(|(peer, _)| pattern.accepts(**peer));
        senders.for_each(|(_, unasked)| unasked.push(pattern.tag));
        self.crowded.is_due = true;
        self.unsettle();
    }

    #[inline(always)]
    pub(super) fn ask_for_awaited(&mut self) {
        if std::mem::take(&mut self.crowded.is_due) {
            self.ask_crowded();
        }
    }

    #[cold]
    fn ask_crowded(&mut self) {
        let mut senders = std::mem::take(&mut self.crowded.senders);
        senders.retain(|&sender, unasked| {
            if self.link(sender).messages.is_spent() {
                self.ask(sender, unasked);
            }
            !self.link(sender).is_lost() && unasked.len() <= self.inbox.posted.count() + SLACK
        });
        self.crowded.senders = senders;
    }

    fn ask(&mut self, sender: Rank, unasked: &mut Vec<Tag>) {
        if self.link(sender).asked.count > 2 * self.inbox.posted.count() + SLACK {
            self.link(sender).asked = Asked::default();
            self.post(sender, wire::Unwant { reserved: 0 });
            *unasked = self.awaited_from(sender);
        }
        while self.link(sender).asked.count < MOST_WANTS
            && let Some(tag) = unasked.pop()
        {
            let is_awaited = self.inbox.posted.find(tag, sender).is_some();
            let link = self.link(sender);
            if is_awaited && link.asked.open.insert(tag) {
                link.asked.count += 1;
                link.messages.allow_overdraft();
                self.post(sender, wire::Want { tag });
            }
        }
    }
}
