//! The start and the end of a world that is split off.

use std::sync::Arc;

use rma_core::collective::{Intent, SyncKind};
use rma_core::error::{Cause, Error};
use rma_core::group::Group;
use rma_core::ops::OpId;
use rma_core::{Rank, wire};

use super::runner::Collective;
use super::{CollectiveRequest, Collectives};
use crate::engine::base::{Errors, FlushOf, OperationKind, Reports};

impl Collectives<'_> {
    /// Founds the world that a split of `parent` makes. Its members are not known until the split ends.
    pub(super) fn found_world(&mut self, parent: u64) -> u64 {
        let (id, unknown) =
            (self.own.next_child(parent), Arc::new(Group::whole(self.base.rank, 0)));
        self.own.found(id, unknown.clone(), true);
        self.groups.found(id, unknown);
        id
    }

    /// Tells a new world who its members are, and which of them have gone already.
    pub(crate) fn open_world(&mut self, id: u64, group: &Arc<Group>) {
        self.groups.set_group(id, group.clone());
        self.own.runner(id).context.set_group(group.clone());
        for peer in self
            .base
            .links
            .peers(|_, link| link.peer != self.base.rank && group.contains(link.peer))
        {
            let link = self.base.link(peer);
            let (Err(error), is_death) = (link.check_listening(), !link.is_closing) else {
                continue;
            };
            self.messages().depart_from(id, peer, &error, is_death);
            if is_death {
                self.stop(id, error);
            }
        }
    }

    /// Flushes, meets the other ranks of a split world, and leaves it. A second call only flushes.
    pub(crate) fn start_leaving(&mut self, context: u64) -> OpId {
        if self.base.refusal.is_some() || !self.groups.has(context) {
            return self.base.start_flush(None);
        }
        let id = self.start(CollectiveRequest::Run { context, founds: None }, Errors::Deferred);
        self.base.ops[id].kind = OperationKind::Close;
        self.enter_after_flush(
            context,
            Collective::new(id, Intent::sync(SyncKind::Close), None),
            FlushOf::All,
        );
        self.leave_world(context, Cause::Left { rank: self.base.rank }.into());
        self.base.make_report(id, Reports::Flush)
    }

    /// The program has dropped a split world, or was never given it.
    pub(crate) fn drop_world(&mut self, id: u64, why: Option<Error>) {
        self.leave_world(id, why.unwrap_or_else(|| Cause::Left { rank: self.base.rank }.into()));
        self.leave(id);
    }

    fn leave_world(&mut self, id: u64, error: Error) {
        let Some(subscribers) = self.groups.remove(id) else { return };
        self.messages().stop_receiving(Some(id), &error);
        subscribers.into_iter().for_each(|peer| self.send_leave(id, peer));
        self.stop(id, error);
    }

    pub(crate) fn on_subscribe(&mut self, peer: Rank, world: u64) {
        if !self.groups.add_subscriber(world, peer) {
            self.send_leave(world, peer);
        }
    }

    /// The frame goes after a flush, and so after our notifications, and then takes its turn among the messages.
    fn send_leave(&mut self, world: u64, peer: Rank) {
        let id = self
            .start(CollectiveRequest::Leave { world, peer, is_flushed: false }, Errors::Ignored);
        self.base.abandon(id);
        self.base.link(peer).outbox.leaves += 1;
        let flush = self.base.flush(FlushOf::Peer(peer));
        self.base.adopt(id, flush);
    }

    pub(super) fn advance_leave(&mut self, id: OpId, world: u64, peer: Rank, was_flushed: bool) {
        let link = self.base.link(peer);
        if was_flushed || link.is_lost() {
            link.outbox.leaves = link.outbox.leaves.saturating_sub(1);
            return self.base.complete(id, Ok(()));
        }
        *self.request(id) = CollectiveRequest::Leave { world, peer, is_flushed: true };
        let frame = wire::Leave { world, fault: self.own.why_left(world, self.base.rank) };
        self.messages().send_ordered(id, peer, None, frame.into());
    }
}
