//! What a rank's going means to the receives and notification waits, in each world that it is in.

use std::collections::{BTreeMap, VecDeque};

use rma_core::Rank;
use rma_core::error::{Error, ErrorKind, Result};
use rma_core::matching::{Pattern, Tag, world};
use rma_core::ops::OpId;

use super::State;
use super::op::Work;
use super::worlds::World;

#[derive(Default)]
pub(super) struct Departures {
    /// Other members that will send no more, with their reasons, and the latest of those.
    gone: BTreeMap<Rank, Error>,
    latest: Option<Error>,
    /// Deaths that no wait for any source has been told of.
    unreported: VecDeque<Error>,
}

impl Departures {
    pub(super) fn check_present(&self, peer: Rank) -> Result<()> {
        self.gone.get(&peer).cloned().map_or(Ok(()), Err)
    }
}

impl World {
    /// Why no other member will ever send again, if none will.
    fn last_word(&self) -> Option<&Error> {
        let Departures { gone, latest, .. } = &self.departures;
        latest.as_ref().filter(|_| gone.len() + 1 == self.group.size as usize)
    }
}

impl State {
    /// Whether a wait for any source has nothing left to learn.
    pub(crate) fn has_reported_all(&mut self, world: u64) -> bool {
        let is_over = |world: &mut World| {
            world.last_word().is_some() && world.departures.unreported.is_empty()
        };
        self.is_down() || self.worlds.get(world).is_none_or(is_over)
    }

    /// Fails if it is futile to wait for `pattern`, or if there is a death to report first.
    #[inline(always)]
    pub(super) fn check_can_wait(&mut self, pattern: Pattern) -> Result<()> {
        self.check_running()?;
        let id = pattern.tag.world;
        if let Some(peer) = pattern.source() {
            self.connect(peer)?.check_listening(peer)?;
            self.link(peer).check_usable()?;
            return if id == self.worlds.job || world::is_fixed(id) {
                Ok(())
            } else {
                self.heed(id, peer)
            };
        }
        self.keep_watch()?;
        let world = self.world(id)?;
        let news = world.departures.unreported.pop_front().or_else(|| world.last_word().cloned());
        news.map_or_else(|| self.seek_sender(id), Err)
    }

    /// A wait was dropped with `error` in it. If that is a death, the next for any source must hear of it.
    pub(super) fn give_back_death(&mut self, pattern: Pattern, error: &Error) {
        if let Some(World { departures: Departures { unreported, .. }, .. }) =
            self.worlds.get(pattern.tag.world)
            && pattern.source().is_none()
            && error.kind() == ErrorKind::PeerLost
            && unreported.iter().all(|other| other.rank() != error.rank())
        {
            unreported.push_front(error.clone());
        }
    }

    /// A wait for any source needs one member that will tell us when it goes, and then finds the next.
    /// In the job a link does that, and our partners make one as they close.
    fn seek_sender(&mut self, id: u64) -> Result<()> {
        let (rank, is_job) = (self.rank, id == self.worlds.job);
        let Some(World { group, departures: Departures { gone, .. }, heeded, .. }) =
            self.worlds.get(id)
        else {
            return Ok(());
        };
        let is_there =
            |peer: Rank| peer != rank && group.contains(peer) && !gone.contains_key(&peer);
        let is_covered = match is_job {
            true => gone.is_empty() || self.links.iter().any(|(peer, _)| is_there(peer)),
            false => heeded.iter().any(|&peer| is_there(peer)),
        };
        // Each starts with its neighbour, so that no rank is dialled by all.
        let mut others =
            (1..group.size).map(|step| group.member((group.place + step) % group.size));
        let Some(next) = (!is_covered).then(|| others.find(|&peer| is_there(peer))).flatten()
        else {
            return Ok(());
        };
        self.connect(next)?;
        if is_job { Ok(()) } else { self.heed(id, next) }
    }

    /// The program's receives and notification waits that name `source`, or with `None` accept any.
    fn waiters(&self, source: Option<Rank>) -> impl Iterator<Item = (Pattern, OpId)> {
        self.inbox.posted.naming(source).chain(self.notices.posted.naming(source))
    }

    /// Fails the waiters for `source` whose tag `is_hit`, and tells whether there were any.
    pub(super) fn fail_waiters(
        &mut self,
        source: Option<Rank>,
        error: &Error,
        is_hit: impl Fn(Tag) -> bool,
    ) -> bool {
        self.rematch();
        let waiters = self.waiters(source).filter(|(pattern, _)| is_hit(pattern.tag)).collect();
        self.fail_each(waiters, error)
    }

    /// The same, whichever source they name.
    pub(super) fn fail_all_waiters(&mut self, error: &Error, is_hit: impl Fn(Tag) -> bool) {
        self.rematch();
        let posted = self.inbox.posted.iter().chain(self.notices.posted.iter());
        self.fail_each(posted.filter(|(pattern, _)| is_hit(pattern.tag)).collect(), error);
    }

    fn fail_each(&mut self, mut waiters: Vec<(Pattern, OpId)>, error: &Error) -> bool {
        waiters.retain(|&(_, id)| self.ops[id].parent.is_none());
        for &(_, id) in &waiters {
            // What one gives back may complete the next.
            match self.ops.is_unfinished(id).then(|| &self.ops[id].work) {
                Some(Work::Receive(_)) => self.fail_receive(id, error.clone()),
                Some(_) => self.end_notified(id, Err(error.clone())),
                None => {}
            }
        }
        !waiters.is_empty()
    }

    /// `peer` will send no more messages or notifications, in any world.
    pub(super) fn on_silence(&mut self, peer: Rank, error: &Error, is_death: bool) {
        for world in self.worlds.with_member(peer) {
            self.depart_from(world, peer, error, is_death);
        }
        self.fail_waiters(Some(peer), error, |tag| world::is_fixed(tag.world));
    }

    pub(super) fn depart_from(&mut self, id: u64, peer: Rank, error: &Error, is_death: bool) {
        let is_in_world = |tag: Tag| tag.world == id;
        self.fail_waiters(Some(peer), error, is_in_world);
        let is_news =
            |world: &&mut World| peer != self.rank && !world.departures.gone.contains_key(&peer);
        let Some(world) = self.worlds.get(id).filter(is_news) else { return };
        world.departures.gone.insert(peer, error.clone());
        world.departures.latest = Some(error.clone());
        let is_reported = (is_death || world.last_word().is_some())
            && self.fail_waiters(None, error, is_in_world);
        if let Some(world) = self.worlds.get(id).filter(|_| is_death && !is_reported) {
            world.departures.unreported.push_back(error.clone());
        }
        if self.waiters(None).any(|(pattern, _)| is_in_world(pattern.tag))
            && let Err(error) = self.seek_sender(id)
        {
            self.fail_waiters(None, &error, is_in_world);
        }
    }
}
