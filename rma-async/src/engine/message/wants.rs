//! [Asks for awaited tags](rma_core::wants) of a sender that is out of credit, and answers such requests.
//!
//! Once a sender has run out of credit, each new receive or wait is noted for it, so that the next
//! round of asking has to examine only those.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use rma_core::error::Checked;
use rma_core::matching::{Pattern, Posted, Tag};
use rma_core::ops::OpId;
use rma_core::wants::MOST_WANTS;
use rma_core::{Rank, wire};

use super::{MessagePeer, MessageState, Messages};

/// A list is tidied when it is this much longer than it can have a use for.
const SLACK: usize = 1024;

/// Each kind of traffic has credit of its own, and is asked for apart.
#[derive(Clone, Copy)]
pub(super) enum Traffic {
    Messages,
    Notices,
}

#[derive(Default)]
pub(super) struct Crowded {
    /// For each sender that has run out, the tags that may be awaited and have not been asked for.
    senders: BTreeMap<Rank, Vec<Tag>>,
    is_due: bool,
}

/// What one sender has been asked for since it was last told to forget.
#[derive(Default)]
pub(super) struct Asked {
    /// The tags that it has not sent since.
    pub(super) open: BTreeSet<Tag>,
    count: usize,
}

impl Crowded {
    pub(super) fn forget(&mut self, peer: Rank) {
        self.senders.remove(&peer);
    }
}

impl MessagePeer {
    #[inline]
    fn is_spent(&self, traffic: Traffic) -> bool {
        match traffic {
            Traffic::Messages => self.messages.is_spent(),
            Traffic::Notices => self.notices.is_spent(),
        }
    }
}

impl MessageState {
    #[inline(always)]
    pub(super) fn posted(&mut self, traffic: Traffic) -> &mut Posted<OpId> {
        match traffic {
            Traffic::Messages => &mut self.inbox.posted,
            Traffic::Notices => &mut self.notices.posted,
        }
    }
}

impl Messages<'_> {
    /// A message or a notification has come, and has been charged to its sender's credit.
    #[inline]
    pub(super) fn on_arrival(&mut self, traffic: Traffic, sender: Rank, tag: Tag) {
        let this = self.peer(sender);
        if this.is_spent(traffic) || !this.asked[traffic as usize].open.is_empty() {
            self.on_crowded_arrival(traffic, sender, tag);
        }
    }

    #[cold]
    fn on_crowded_arrival(&mut self, traffic: Traffic, sender: Rank, tag: Tag) {
        let this = self.peer(sender);
        let (was_asked, is_spent) =
            (this.asked[traffic as usize].open.remove(&tag), this.is_spent(traffic));
        match self.own.crowded[traffic as usize].senders.get_mut(&sender) {
            Some(unasked) => unasked.extend(was_asked.then_some(tag)),
            None if is_spent => {
                let awaited = self.awaited_from(traffic, sender);
                self.own.crowded[traffic as usize].senders.insert(sender, awaited);
            }
            None => return,
        }
        (self.own.crowded[traffic as usize].is_due, self.base.needs_drain) = (true, true);
    }

    fn awaited_from(&mut self, traffic: Traffic, sender: Rank) -> Vec<Tag> {
        let posted = self.own.posted(traffic);
        posted
            .naming(Some(sender))
            .chain(posted.naming(None))
            .map(|(pattern, _)| pattern.tag)
            .collect()
    }

    #[inline(always)]
    pub(super) fn on_awaited(&mut self, traffic: Traffic, pattern: Pattern) {
        let Crowded { senders, is_due } = &mut self.own.crowded[traffic as usize];
        if !senders.is_empty() {
            senders
                .iter_mut()
                .filter(|(peer, _)| pattern.accepts(**peer))
                .for_each(|(_, unasked)| unasked.push(pattern.tag));
            (*is_due, self.base.needs_drain) = (true, true);
        }
    }

    #[inline]
    pub(crate) fn ask_for_awaited(&mut self) {
        for traffic in [Traffic::Messages, Traffic::Notices] {
            if take(&mut self.own.crowded[traffic as usize].is_due) {
                self.ask_crowded(traffic);
            }
        }
    }

    #[cold]
    fn ask_crowded(&mut self, traffic: Traffic) {
        let mut senders = take(&mut self.own.crowded[traffic as usize].senders);
        senders.retain(|&sender, unasked| {
            if self.peer(sender).is_spent(traffic) {
                self.ask(traffic, sender, unasked);
            }
            !self.base.link(sender).is_lost()
                && unasked.len() <= self.own.posted(traffic).count() + SLACK
        });
        self.own.crowded[traffic as usize].senders = senders;
    }

    fn ask(&mut self, traffic: Traffic, sender: Rank, unasked: &mut Vec<Tag>) {
        let (index, is_notice) = (traffic as usize, traffic as u64);
        if self.peer(sender).asked[index].count > 2 * self.own.posted(traffic).count() + SLACK {
            self.peer(sender).asked[index] = Asked::default();
            self.base.post(sender, wire::Unwant { is_notice });
            *unasked = self.awaited_from(traffic, sender);
        }
        while self.peer(sender).asked[index].count < MOST_WANTS
            && let Some(tag) = unasked.pop()
        {
            let (is_awaited, this) =
                (self.own.posted(traffic).find(tag, sender).is_some(), self.peer(sender));
            if is_awaited && this.asked[index].open.insert(tag) {
                this.asked[index].count += 1;
                match traffic {
                    Traffic::Messages => this.messages.allow_overdraft(),
                    Traffic::Notices => this.notices.allow_overdraft(),
                }
                self.base.post(sender, wire::Want { tag, is_notice });
            }
        }
    }

    pub(crate) fn on_want(&mut self, peer: Rank, want: wire::Want) -> Checked {
        self.base.mark_dirty(peer);
        match want.is_notice {
            0 => self.peer(peer).outgoing.backlog.on_want(want.tag),
            _ => self.rma.held_notices(self.base.id(peer)).on_want(want.tag),
        }
    }

    pub(crate) fn on_unwant(&mut self, peer: Rank, unwant: wire::Unwant) {
        match unwant.is_notice {
            0 => self.peer(peer).outgoing.backlog.forget_wants(),
            _ => self.rma.held_notices(self.base.id(peer)).forget_wants(),
        }
    }
}
