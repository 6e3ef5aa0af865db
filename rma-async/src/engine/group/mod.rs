//! Membership: the worlds that this rank is in, and which of their members have gone.
//!
//! A world is known by the number of its collective context, which every tag carries. A rank that waits
//! for a member of a split world subscribes to it once, and gets a `Leave` frame after its last message.

mod watch;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use rma_core::error::{Cause, Error, Result};
use rma_core::group::Group;
use rma_core::matching::{Pattern, world};
use rma_core::{Rank, wire};

use watch::Watch;

use crate::engine::base::Base;

pub(crate) struct GroupState {
    /// The number of the whole job's world.
    job: u64,
    worlds: BTreeMap<u64, Members>,
    watch: Watch,
}

struct Members {
    group: Arc<Group>,
    /// The other members that will send no more, with their reasons, and the latest of those reasons.
    gone: BTreeMap<Rank, Error>,
    latest: Option<Error>,
    /// Deaths that no wait for any source has reported yet.
    unreported: VecDeque<Error>,
    /// The members that we have subscribed to, and those that have subscribed to us.
    subscriptions: BTreeSet<Rank>,
    subscribers: BTreeSet<Rank>,
}

pub(crate) struct Groups<'a> {
    pub(crate) base: &'a mut Base,
    pub(crate) own: &'a mut GroupState,
}

impl Members {
    /// The reason why no other member will ever send again, once that is so.
    fn last_word(&self) -> Option<&Error> {
        self.latest.as_ref().filter(|_| self.gone.len() + 1 == self.group.size as usize)
    }

    fn check_present(&self, peer: Rank) -> Result<()> {
        self.gone.get(&peer).cloned().map_or(Ok(()), Err)
    }
}

impl GroupState {
    pub(crate) fn new(job: u64, group: Arc<Group>, hears_of_deaths: bool) -> Self {
        let mut new = Self { job, worlds: BTreeMap::new(), watch: Watch::new(hears_of_deaths) };
        new.found(job, group);
        new
    }

    pub(crate) fn found(&mut self, id: u64, group: Arc<Group>) {
        let (gone, latest, unreported, subscriptions, subscribers) = Default::default();
        self.worlds
            .insert(id, Members { group, gone, latest, unreported, subscriptions, subscribers });
    }

    /// Tells a world that a split has founded who its members are.
    pub(crate) fn set_group(&mut self, id: u64, group: Arc<Group>) {
        self.worlds.get_mut(&id).expect("the world has been founded").group = group;
    }

    /// Leaves a world, and gives the ranks that must be told. `None` if this rank has left it already.
    pub(crate) fn remove(&mut self, id: u64) -> Option<BTreeSet<Rank>> {
        self.worlds.remove(&id).map(|world| world.subscribers)
    }

    #[inline(always)]
    pub(crate) fn has(&self, id: u64) -> bool {
        id == self.job || world::is_fixed(id) || self.worlds.contains_key(&id)
    }

    pub(crate) fn worlds_with(&self, rank: Rank) -> Vec<u64> {
        self.worlds
            .iter()
            .filter(|(_, world)| world.group.contains(rank))
            .map(|(&id, _)| id)
            .collect()
    }

    /// Records a subscriber. Returns false if this rank has left the world already.
    pub(crate) fn add_subscriber(&mut self, id: u64, peer: Rank) -> bool {
        self.worlds.get_mut(&id).map(|world| world.subscribers.insert(peer)).is_some()
    }

    pub(crate) fn is_subscribed(&self, id: u64, peer: Rank) -> bool {
        self.worlds.get(&id).is_some_and(|world| world.subscriptions.contains(&peer))
    }

    /// Records that `peer` will send no more in a world. Returns whether all the others have now gone,
    /// or `None` if this is no news.
    pub(crate) fn depart(&mut self, id: u64, peer: Rank, error: &Error) -> Option<bool> {
        let world = self.worlds.get_mut(&id).filter(|world| !world.gone.contains_key(&peer))?;
        world.gone.insert(peer, error.clone());
        world.latest = Some(error.clone());
        Some(world.last_word().is_some())
    }

    /// Keeps a death for the next wait for any source. One that `is_returned` comes from a dropped wait.
    pub(crate) fn keep_death(&mut self, id: u64, error: &Error, is_returned: bool) {
        if let Some(Members { unreported, .. }) = self.worlds.get_mut(&id)
            && (!is_returned || unreported.iter().all(|other| other.rank() != error.rank()))
        {
            unreported.insert(if is_returned { 0 } else { unreported.len() }, error.clone());
        }
    }
}

impl Groups<'_> {
    /// Fails once this rank has left the world.
    fn world(&mut self, id: u64) -> Result<&mut Members> {
        self.own.worlds.get_mut(&id).ok_or_else(|| Cause::Left { rank: self.base.rank }.into())
    }

    /// Fails if this rank or `peer` has left a world.
    pub(crate) fn check_both_in(&mut self, id: u64, peer: Rank) -> Result<()> {
        if world::is_fixed(id) { Ok(()) } else { self.world(id)?.check_present(peer) }
    }

    /// Whether a wait for any source has nothing left to learn.
    pub(crate) fn has_reported_all(&self, id: u64) -> bool {
        let is_over = |world: &Members| world.last_word().is_some() && world.unreported.is_empty();
        self.base.is_down() || self.own.worlds.get(&id).is_none_or(is_over)
    }

    /// Fails if it is futile to wait for `pattern`, or if there is a death to report first.
    #[inline(always)]
    pub(crate) fn check_can_wait(&mut self, pattern: Pattern) -> Result<()> {
        self.base.check_running()?;
        let id = pattern.tag.world;
        let Some(peer) = pattern.source() else { return self.check_any_can_send(id) };
        let link = self.base.connect(peer)?;
        link.check_listening()?;
        link.check_usable()?;
        if id == self.own.job || world::is_fixed(id) { Ok(()) } else { self.subscribe(id, peer) }
    }

    fn check_any_can_send(&mut self, id: u64) -> Result<()> {
        self.keep_watch()?;
        let world = self.world(id)?;
        let news = world.unreported.pop_front().or_else(|| world.last_word().cloned());
        news.map_or_else(|| self.seek_sender(id), Err)
    }

    /// Makes sure that some live member will tell us when it goes, so that a wait for any source cannot
    /// hang. In the job any link does that, and our partners make one as they close.
    pub(crate) fn seek_sender(&mut self, id: u64) -> Result<()> {
        let (rank, is_job) = (self.base.rank, id == self.own.job);
        let Some(Members { group, gone, subscriptions, .. }) = self.own.worlds.get(&id) else {
            return Ok(());
        };
        let is_there =
            |peer: Rank| peer != rank && group.contains(peer) && !gone.contains_key(&peer);
        let is_covered = match is_job {
            true => gone.is_empty() || self.base.links.iter().any(|link| is_there(link.peer)),
            false => subscriptions.iter().any(|&peer| is_there(peer)),
        };
        // Each rank starts with its neighbour, so that no rank is dialled by all.
        let mut others =
            (1..group.size).map(|step| group.member((group.place + step) % group.size));
        let Some(next) = (!is_covered).then(|| others.find(|&peer| is_there(peer))).flatten()
        else {
            return Ok(());
        };
        self.base.connect(next)?;
        if is_job { Ok(()) } else { self.subscribe(id, next) }
    }

    /// Fails if a connected `peer` has left a split world, and otherwise asks it to tell us when it does.
    fn subscribe(&mut self, id: u64, peer: Rank) -> Result<()> {
        let is_other = peer != self.base.rank;
        let world = self.world(id)?;
        world.check_present(peer)?;
        if is_other && world.subscriptions.insert(peer) {
            self.base.post(peer, wire::Subscribe { world: id });
        }
        Ok(())
    }
}
