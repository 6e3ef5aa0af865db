//! What a rank's going means to the receives and notification waits, in each world that it is in.

use std::collections::VecDeque;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::error::{Error, ErrorKind, Result};
use rma_core::group::Group;
use rma_core::matching::Pattern;
use rma_core::ops::OpId;

use super::State;
use super::link::Link;
use super::op::Work;

pub(super) struct Departures {
    group: Arc<Group>,
    /// Other members that will send no more, and what the latest of them gave as its reason.
    count: Rank,
    latest: Option<Error>,
    /// Deaths that no wait for any source has been told of.
    unreported: VecDeque<Error>,
}

impl Departures {
    pub(super) fn new(group: Arc<Group>) -> Self {
        Self { group, count: 0, latest: None, unreported: VecDeque::new() }
    }

    /// Why no other member will ever send again, if none will.
    fn last_word(&self) -> Option<&Error> {
        self.latest.as_ref().filter(|_| self.count == self.group.size - 1)
    }
}

impl State {
    /// Completes a world that a split has founded, and gives its key.
    pub(super) fn open_world(&mut self, circle: u64, group: &Arc<Group>) -> u32 {
        let world = self.worlds.insert(Departures::new(group.clone())) as u32;
        self.circles.circle(circle).set_group(group.clone());
        let gone = self.links.iter().filter(|&(peer, _)| peer != self.rank && group.contains(peer));
        let gone = gone.filter_map(|(peer, link)| Some((peer, link.check_listening(peer).err()?)));
        for (peer, error) in gone.collect::<Vec<_>>() {
            let is_death = !self.link(peer).is_closing;
            self.depart_from(world, &error, is_death);
            if is_death {
                self.stop_circle(circle, error);
            }
        }
        world
    }

    pub(super) fn leave_world(&mut self, world: u32, circle: u64) {
        self.worlds.remove(world as usize);
        self.leave_circle(circle);
    }

    /// Whether a wait for any source has nothing left to learn.
    pub(crate) fn has_reported_all(&self, world: u32) -> bool {
        let departures = &self.worlds[world as usize];
        self.is_down() || (departures.last_word().is_some() && departures.unreported.is_empty())
    }

    /// Fails if it is futile to wait for `pattern`, or if there is a death to report first.
    #[inline(always)]
    pub(super) fn check_can_wait(&mut self, pattern: Pattern) -> Result<()> {
        self.check_running()?;
        if let Some(peer) = pattern.source() {
            return self.connect(peer)?.check_listening(peer);
        }
        self.keep_watch()?;
        let departures = &mut self.worlds[pattern.world as usize];
        let news = departures.unreported.pop_front().or_else(|| departures.last_word().cloned());
        news.map_or_else(|| self.seek_sender(pattern.world), Err)
    }

    /// A wait was dropped with `error` in it. If that is a death, the next for any source must hear of it.
    pub(super) fn give_back_death(&mut self, pattern: Pattern, error: &Error) {
        let unreported = &mut self.worlds[pattern.world as usize].unreported;
        if pattern.source().is_none()
            && error.kind() == ErrorKind::PeerLost
            && unreported.iter().all(|other| other.rank() != error.rank())
        {
            unreported.push_front(error.clone());
        }
    }

    /// A rank that closes tells only those that it has a link to, which are its partners in the job at
    /// least. So once we know of no member that is still there, a wait for any source dials another.
    fn seek_sender(&mut self, world: u32) -> Result<()> {
        let Departures { group, count, .. } = &self.worlds[world as usize];
        let is_there = |(peer, link): (Rank, &Link)| {
            peer != self.rank && !link.is_lost() && !link.is_closing && group.contains(peer)
        };
        if (*count == 0 && world == 0)
            || self.links.iter().any(|(peer, link)| is_there((peer, link)))
        {
            return Ok(());
        }
        let mut members = (0..group.size).map(|place| group.member(place));
        let stranger = members.find(|rank| !self.links.contains(*rank));
        stranger.map_or(Ok(()), |rank| self.connect(rank).map(drop))
    }

    /// The program's receives and notification waits whose pattern `is_hit`.
    fn waiters(&self, is_hit: impl Fn(Pattern) -> bool) -> impl Iterator<Item = OpId> {
        let posted = self.inbox.posted.iter().chain(self.notices.posted.iter());
        posted.filter_map(move |(pattern, id)| {
            (is_hit(pattern) && self.ops[id].parent.is_none()).then_some(id)
        })
    }

    /// Tells whether there were any.
    pub(super) fn fail_waiters(&mut self, error: &Error, is_hit: impl Fn(Pattern) -> bool) -> bool {
        let waiters: Vec<OpId> = self.waiters(is_hit).collect();
        for &id in &waiters {
            // What one gives back may complete the next.
            match self.ops.is_unfinished(id).then(|| &self.ops[id].work) {
                Some(Work::Receive(_)) => self.fail_receive(id, error.clone()),
                Some(_) => self.end_notified(id, Err(error.clone())),
                None => {}
            }
        }
        !waiters.is_empty()
    }

    /// `peer` will send no more messages or notifications.
    pub(super) fn on_silence(&mut self, peer: Rank, error: &Error, is_death: bool) {
        self.fail_waiters(error, |pattern| pattern.source() == Some(peer));
        let worlds =
            self.worlds.iter().filter(|(_, it)| peer != self.rank && it.group.contains(peer));
        for world in worlds.map(|(world, _)| world as u32).collect::<Vec<_>>() {
            self.depart_from(world, error, is_death);
        }
    }

    fn depart_from(&mut self, world: u32, error: &Error, is_death: bool) {
        let departures = &mut self.worlds[world as usize];
        departures.count += 1;
        departures.latest = Some(error.clone());
        let is_hit = |pattern: Pattern| pattern.source().is_none() && pattern.world == world;
        let is_reported =
            (is_death || departures.last_word().is_some()) && self.fail_waiters(error, is_hit);
        if is_death && !is_reported {
            self.worlds[world as usize].unreported.push_back(error.clone());
        }
        if self.waiters(is_hit).next().is_some()
            && let Err(error) = self.seek_sender(world)
        {
            self.fail_waiters(&error, is_hit);
        }
    }
}
