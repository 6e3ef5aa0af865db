//! Lets an awaited message past a flood that has used up its sender's credit.
//!
//! The receiver names the tags that it waits for, and for each the sender may overdraw by one
//! message. Messages with one tag still keep their order, since it is the oldest that goes.

use std::collections::BTreeSet;

use rma_core::Rank;
use rma_core::matching::Tag;
use rma_core::ops::OpId;
use rma_core::wire;

use super::State;
use super::op::Work;

/// Senders that may be out of credit.
#[derive(Default)]
pub(super) struct Crowded {
    senders: BTreeSet<Rank>,
    /// There may be something new to ask them for.
    is_due: bool,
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
        self.link(sender).asked_tags.remove(&tag);
        self.crowded.senders.insert(sender);
        self.review_wants();
    }

    #[inline(always)]
    pub(super) fn review_wants(&mut self) {
        if !self.crowded.senders.is_empty() {
            self.crowded.is_due = true;
            self.unsettle();
        }
    }

    #[inline(always)]
    pub(super) fn ask_for_awaited(&mut self) {
        if std::mem::take(&mut self.crowded.is_due) {
            self.ask_crowded();
        }
    }

    #[cold]
    fn ask_crowded(&mut self) {
        let is_stuck = |sender: &Rank| {
            let link = self.links.get(*sender).expect("the sender has a link");
            link.messages.is_spent() && !link.is_lost()
        };
        self.crowded.senders.retain(is_stuck);
        let awaited: Vec<_> = self.inbox.posted.iter().map(|(pattern, _)| pattern).collect();
        for sender in self.crowded.senders.clone() {
            for pattern in awaited.iter().filter(|p| p.source().is_none_or(|s| s == sender)) {
                let link = self.link(sender);
                if link.asked_tags.insert(pattern.tag) {
                    link.messages.allow_overdraft();
                    self.post(sender, wire::Want { tag: pattern.tag });
                }
            }
        }
    }

    pub(super) fn on_want(&mut self, peer: Rank, tag: Tag) {
        let outbox = &mut self.links.get_mut(peer).expect("the peer has a link").outbox;
        let mut waiting = outbox.messages.iter().enumerate().skip(outbox.wanted_messages);
        let oldest =
            waiting.find(|&(_, &id)| tag_of(&self.ops[id].work) == Some(tag)).map(|(at, _)| at);
        outbox.wanted_tags.insert(tag);
        if let Some(id) = oldest.and_then(|at| outbox.messages.remove(at)) {
            self.queue_message(peer, id);
        }
    }

    /// Queues a send or a delivery: ahead of those that need credit, if its tag is wanted.
    pub(super) fn queue_message(&mut self, peer: Rank, id: OpId) {
        let tag = tag_of(&self.ops[id].work);
        let outbox = &mut self.link(peer).outbox;
        if tag.is_some_and(|tag| outbox.wanted_tags.remove(&tag)) {
            outbox.messages.insert(outbox.wanted_messages, id);
            outbox.wanted_messages += 1;
        } else {
            outbox.messages.push_back(id);
        }
        self.stir(peer);
    }
}

fn tag_of(work: &Work) -> Option<Tag> {
    match *work {
        Work::Send { tag, .. } | Work::Deliver { tag, .. } => Some(tag),
        _ => None,
    }
}
