//! [Asking for tags](rma_core::wants) of a sender that is out of credit, and answering that.
//!
//! A sender that has run out of credit is *watched*: each new receive or wait is noted for it, so that the
//! next time only those have to be looked at.

use std::collections::{BTreeMap, BTreeSet};

use rma_core::Rank;
use rma_core::error::Violation;
use rma_core::matching::{Pattern, Posted, Tag};
use rma_core::ops::OpId;
use rma_core::wants::MOST_WANTS;
use rma_core::wire;

use super::State;
use super::link::Link;

/// Lists are tidied when they are this much longer than they can have a use for.
const SLACK: usize = 1024;

/// Each of these has credit of its own, and is asked for apart.
#[derive(Clone, Copy)]
pub(super) enum Traffic {
    Messages,
    Notices,
}

impl Link {
    #[inline(always)]
    fn is_spent(&self, traffic: Traffic) -> bool {
        match traffic {
            Traffic::Messages => self.messages.is_spent(),
            Traffic::Notices => self.notices.is_spent(),
        }
    }
}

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
    fn posted(&self, traffic: Traffic) -> &Posted<OpId> {
        match traffic {
            Traffic::Messages => &self.inbox.posted,
            Traffic::Notices => &self.notices.posted,
        }
    }

    /// A message or a notification has come, and has been charged to its sender's credit.
    #[inline(always)]
    pub(super) fn on_arrival(&mut self, traffic: Traffic, sender: Rank, tag: Tag) {
        let link = self.link(sender);
        if link.is_spent(traffic) || !link.asked[traffic as usize].is_empty() {
            self.on_crowded_arrival(traffic, sender, tag);
        }
    }

    #[cold]
    fn on_crowded_arrival(&mut self, traffic: Traffic, sender: Rank, tag: Tag) {
        let link = self.link(sender);
        let (was_asked, is_spent) =
            (link.asked[traffic as usize].open.remove(&tag), link.is_spent(traffic));
        match self.crowded[traffic as usize].senders.get_mut(&sender) {
            Some(unasked) => unasked.extend(was_asked.then_some(tag)),
            None if is_spent => {
                let awaited = self.awaited_from(traffic, sender);
                self.crowded[traffic as usize].senders.insert(sender, awaited);
            }
            None => return,
        }
        self.crowded[traffic as usize].is_due = true;
        self.unsettle();
    }

    fn awaited_from(&self, traffic: Traffic, sender: Rank) -> Vec<Tag> {
        let posted = self.posted(traffic);
        posted
            .naming(Some(sender))
            .chain(posted.naming(None))
            .map(|(pattern, _)| pattern.tag)
            .collect()
    }

    #[inline(always)]
    pub(super) fn on_awaited(&mut self, traffic: Traffic, pattern: Pattern) {
        if !self.crowded[traffic as usize].senders.is_empty() {
            self.note_awaited(traffic, pattern);
        }
    }

    #[cold]
    fn note_awaited(&mut self, traffic: Traffic, pattern: Pattern) {
        let crowded = &mut self.crowded[traffic as usize];
        let senders = crowded.senders.iter_mut().filter(|(peer, _)| pattern.accepts(**peer));
        senders.for_each(|(_, unasked)| unasked.push(pattern.tag));
        crowded.is_due = true;
        self.unsettle();
    }

    #[inline(always)]
    pub(super) fn ask_for_awaited(&mut self) {
        for traffic in [Traffic::Messages, Traffic::Notices] {
            if std::mem::take(&mut self.crowded[traffic as usize].is_due) {
                self.ask_crowded(traffic);
            }
        }
    }

    #[cold]
    fn ask_crowded(&mut self, traffic: Traffic) {
        let mut senders = std::mem::take(&mut self.crowded[traffic as usize].senders);
        senders.retain(|&sender, unasked| {
            if self.link(sender).is_spent(traffic) {
                self.ask(traffic, sender, unasked);
            }
            !self.link(sender).is_lost() && unasked.len() <= self.posted(traffic).count() + SLACK
        });
        self.crowded[traffic as usize].senders = senders;
    }

    fn ask(&mut self, traffic: Traffic, sender: Rank, unasked: &mut Vec<Tag>) {
        let (index, is_notice) = (traffic as usize, traffic as u64);
        if self.link(sender).asked[index].count > 2 * self.posted(traffic).count() + SLACK {
            self.link(sender).asked[index] = Asked::default();
            self.post(sender, wire::Unwant { is_notice });
            *unasked = self.awaited_from(traffic, sender);
        }
        while self.link(sender).asked[index].count < MOST_WANTS
            && let Some(tag) = unasked.pop()
        {
            let is_awaited = self.posted(traffic).find(tag, sender).is_some();
            let link = self.link(sender);
            if is_awaited && link.asked[index].open.insert(tag) {
                link.asked[index].count += 1;
                match traffic {
                    Traffic::Messages => link.messages.allow_overdraft(),
                    Traffic::Notices => link.notices.allow_overdraft(),
                }
                self.post(sender, wire::Want { tag, is_notice });
            }
        }
    }

    pub(super) fn on_want(&mut self, peer: Rank, want: wire::Want) -> Result<(), Violation> {
        self.stir(peer);
        let outbox = &mut self.link(peer).outbox;
        match want.is_notice {
            0 => outbox.messages.on_want(want.tag),
            _ => outbox.held_notices.on_want(want.tag),
        }
    }

    pub(super) fn on_unwant(&mut self, peer: Rank, unwant: wire::Unwant) {
        let outbox = &mut self.link(peer).outbox;
        match unwant.is_notice {
            0 => outbox.messages.forget_wants(),
            _ => outbox.held_notices.forget_wants(),
        }
    }
}
