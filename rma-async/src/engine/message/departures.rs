//! Fails the receives and the waits that nothing can satisfy any more.

use rma_core::error::{Error, ErrorKind, Result};
use rma_core::matching::{Pattern, Tag, world};
use rma_core::ops::OpId;
use rma_core::{Rank, wire};

use super::send::Outgoing;
use super::{MessageRequest, Messages};

impl Messages<'_> {
    /// A wait was dropped with `result` in it. If that is a death, the next wait for any source must report it.
    pub(super) fn give_back_death(&mut self, pattern: Pattern, result: &Result<()>) {
        if let (Err(error), None) = (result, pattern.source())
            && error.kind() == ErrorKind::PeerLost
        {
            self.groups.keep_death(pattern.tag.world, error, true);
        }
    }

    /// The receives and waits that name `source`, or with `None` those that accept any.
    fn waiters(&self, source: Option<Rank>) -> impl Iterator<Item = (Pattern, OpId)> {
        let words = self.own.words.waits.iter().copied().filter(move |it| it.0.source() == source);
        self.own
            .inbox
            .posted
            .naming(source)
            .chain(self.own.notices.posted.naming(source))
            .chain(words)
    }

    /// Fails the waiters for `source` whose tag `is_hit`. Returns true if there were any.
    pub(crate) fn fail_waiters(
        &mut self,
        source: Option<Rank>,
        error: &Error,
        is_hit: impl Fn(Tag) -> bool,
    ) -> bool {
        self.rematch();
        let waiters = self.waiters(source).filter(|(pattern, _)| is_hit(pattern.tag)).collect();
        self.fail_each(waiters, error)
    }

    /// The receives that are parts of other operations are spared.
    fn fail_each(&mut self, mut waiters: Vec<(Pattern, OpId)>, error: &Error) -> bool {
        waiters.retain(|&(_, id)| self.base.ops[id].parent.is_none());
        for &(_, id) in &waiters {
            // What one wait gives back may complete the next.
            match self.base.ops.is_unfinished(id).then(|| self.request(id)) {
                Some(MessageRequest::Receive(_)) => self.fail_receive(id, error.clone()),
                Some(MessageRequest::Word(_)) => self.fail_word_wait(id, error.clone()),
                Some(_) => self.end_notified(id, Err(error.clone())),
                None => {}
            }
        }
        !waiters.is_empty()
    }

    /// This rank receives no more in `world`, or with `None` in any world.
    pub(crate) fn stop_receiving(&mut self, world: Option<u64>, error: &Error) {
        self.rematch();
        let posted = self.own.inbox.posted.iter().chain(self.own.notices.posted.iter());
        let waiters = (posted.chain(self.own.words.waits.iter().copied()))
            .filter(|(pattern, _)| world.is_none_or(|world| pattern.tag.world == world))
            .collect();
        self.fail_each(waiters, error);
        self.review_messages(None);
        self.forget_notices(None, world, 0..=u64::MAX);
    }

    /// This rank receives no more from the connection `peer`.
    pub(crate) fn stop_receiving_from(&mut self, peer: Rank, error: &Error) {
        self.fail_waiters(Some(peer), error, |_| true);
        self.review_messages(Some(peer));
        self.forget_notices(Some(peer), None, 0..=u64::MAX);
    }

    /// `peer` will send no more messages or notifications, in any world.
    pub(crate) fn on_silence(&mut self, peer: Rank, error: &Error, is_death: bool) {
        for world in self.groups.worlds_with(peer) {
            self.depart_from(world, peer, error, is_death);
        }
        self.fail_waiters(Some(peer), error, |tag| world::is_fixed(tag.world));
    }

    pub(crate) fn depart_from(&mut self, id: u64, peer: Rank, error: &Error, is_death: bool) {
        let is_in_world = |tag: Tag| tag.world == id;
        self.fail_waiters(Some(peer), error, is_in_world);
        let Some(is_last) =
            (peer != self.base.rank).then(|| self.groups.depart(id, peer, error)).flatten()
        else {
            return;
        };
        let is_reported = (is_death || is_last) && self.fail_waiters(None, error, is_in_world);
        if is_death && !is_reported {
            self.groups.keep_death(id, error, false);
        }
        if self.waiters(None).any(|(pattern, _)| is_in_world(pattern.tag))
            && let Err(error) = self.groups().seek_sender(id)
        {
            self.fail_waiters(None, &error, is_in_world);
        }
    }

    pub(crate) fn on_leave(&mut self, peer: Rank, wire::Leave { world, fault }: wire::Leave) {
        if self.groups.is_subscribed(world, peer) {
            self.depart_from(world, peer, &fault.error(peer), false);
        }
    }

    /// Fails every receive that waits for a lost peer. The driver then fails the sends.
    pub(crate) fn on_lost(&mut self, peer: Rank, error: &Error) {
        self.peer(peer).outgoing = Outgoing::default();
        self.fail_unsealed(peer, error);
        if !self.base.link(peer).is_closing {
            self.on_silence(peer, error, true);
        }
        for (_, id) in self.own.inbox.posted.naming(Some(peer)).collect::<Vec<_>>() {
            self.fail_receive(id, error.clone());
        }
    }
}
