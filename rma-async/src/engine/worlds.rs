//! The worlds that this rank is in, and leaving one that was split off.
//!
//! A world is known by the number of its collective context, which every tag carries. Whoever waits for a member
//! of a split world asks once to be told when that leaves. The farewell follows all that it has sent.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rma_core::Rank;
use rma_core::collective::{Call, SyncKind};
use rma_core::error::{Cause, Error, Result};
use rma_core::group::Group;
use rma_core::matching::world;
use rma_core::ops::OpId;
use rma_core::wire;

use super::State;
use super::contexts::Collective;
use super::departures::Departures;
use super::flush::FlushOf;
use super::op::{Op, Sequel, Work};

pub(super) struct Worlds {
    pub(super) job: u64,
    table: BTreeMap<u64, World>,
}

pub(super) struct World {
    pub(super) group: Arc<Group>,
    pub(super) departures: Departures,
    /// Those whose farewell we have asked for, and those who have asked for ours.
    pub(super) heeded: BTreeSet<Rank>,
    heeders: BTreeSet<Rank>,
}

impl Worlds {
    pub(super) fn new(job: u64, group: Arc<Group>) -> Self {
        let mut new = Self { job, table: BTreeMap::new() };
        new.found(job, group);
        new
    }

    pub(super) fn found(&mut self, id: u64, group: Arc<Group>) {
        let (departures, heeded, heeders) = Default::default();
        self.table.insert(id, World { group, departures, heeded, heeders });
    }

    #[inline(always)]
    pub(super) fn has(&self, id: u64) -> bool {
        id == self.job || world::is_fixed(id) || self.table.contains_key(&id)
    }

    pub(super) fn get(&mut self, id: u64) -> Option<&mut World> {
        self.table.get_mut(&id)
    }

    pub(super) fn with_member(&self, rank: Rank) -> Vec<u64> {
        self.table
            .iter()
            .filter(|(_, world)| world.group.contains(rank))
            .map(|(&id, _)| id)
            .collect()
    }
}

impl State {
    /// Fails if this rank or `peer` has left a split world.
    pub(super) fn check_both_in(&mut self, id: u64, peer: Rank) -> Result<()> {
        if world::is_fixed(id) { Ok(()) } else { self.world(id)?.departures.check_present(peer) }
    }

    /// Fails once this rank has left it.
    pub(super) fn world(&mut self, id: u64) -> Result<&mut World> {
        self.worlds.get(id).ok_or_else(|| Cause::Left { rank: self.rank }.into())
    }

    /// Tells a world that a split has founded who its members are.
    pub(super) fn open_world(&mut self, id: u64, group: &Arc<Group>) {
        self.worlds.get(id).expect("it has been founded").group = group.clone();
        self.contexts.context(id).set_group(group.clone());
        let gone = self.links.iter().filter(|&(peer, _)| peer != self.rank && group.contains(peer));
        let gone = gone.filter_map(|(peer, link)| Some((peer, link.check_listening(peer).err()?)));
        for (peer, error) in gone.collect::<Vec<_>>() {
            let is_death = !self.link(peer).is_closing;
            self.depart_from(id, peer, &error, is_death);
            if is_death {
                self.stop_context(id, error);
            }
        }
    }

    /// Flushes, meets the other ranks of a split world, and leaves it. A second call only flushes.
    pub(crate) fn start_leaving(&mut self, context: u64) -> OpId {
        if self.refusal.is_some() || !self.worlds.has(context) {
            return self.start_flush(None);
        }
        let work = Work::Collective { context, sequel: Sequel::Flush };
        let (id, flush) = (self.ops.insert(Op::new(work, None, None)), self.flush(FlushOf::All));
        self.number_flush(id);
        self.adopt(id, flush);
        self.enter_context(
            context,
            Collective::new(id, Call::sync(SyncKind::Close), None).after_flush(),
        );
        self.leave_world(context, Cause::Left { rank: self.rank }.into());
        id
    }

    /// The program has let go of a split world, or was never given it.
    pub(super) fn drop_world(&mut self, id: u64, why: Option<Error>) {
        self.leave_world(id, why.unwrap_or_else(|| Cause::Left { rank: self.rank }.into()));
        self.leave_context(id);
    }

    fn leave_world(&mut self, id: u64, error: Error) {
        let Some(world) = self.worlds.table.remove(&id) else { return };
        self.fail_all_waiters(&error, |tag| tag.world == id);
        self.review_messages();
        self.forget_notices(None, Some(id), 0..=u64::MAX);
        world.heeders.into_iter().for_each(|peer| self.bid_farewell(id, peer));
        self.stop_context(id, error);
    }

    /// It goes after a flush, and so after our notifications, and then takes its turn among the messages.
    fn bid_farewell(&mut self, world: u64, peer: Rank) {
        let id = self.ops.insert(Op::new(Work::Leave { world, peer }, None, None));
        self.abandon(id);
        self.link(peer).outbox.farewells += 1;
        let flush = self.flush(FlushOf::Peer(peer));
        self.adopt(id, flush);
    }

    pub(super) fn on_farewell_flushed(&mut self, id: OpId, peer: Rank) {
        if self.link(peer).is_lost() {
            return self.complete(id, Ok(()));
        }
        self.ops[id].peer = Some(peer);
        self.track(peer, id);
        self.link(peer).outbox.messages.push(None, id);
        self.stir(peer);
    }

    /// Fails if `peer`, which is connected, has left a split world, and otherwise has it tell us when it does.
    pub(super) fn heed(&mut self, id: u64, peer: Rank) -> Result<()> {
        let is_other = peer != self.rank;
        let world = self.world(id)?;
        world.departures.check_present(peer)?;
        if is_other && world.heeded.insert(peer) {
            self.post(peer, wire::Subscribe { world: id });
        }
        Ok(())
    }

    pub(super) fn on_heed(&mut self, peer: Rank, id: u64) {
        match self.worlds.get(id) {
            Some(world) => _ = world.heeders.insert(peer),
            None => self.bid_farewell(id, peer),
        }
    }

    pub(super) fn on_farewell(&mut self, peer: Rank, wire::Leave { world, fault }: wire::Leave) {
        if self.worlds.get(world).is_some_and(|world| world.heeded.contains(&peer)) {
            self.depart_from(world, peer, &fault.error(peer), false);
        }
    }
}
