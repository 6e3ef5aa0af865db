//! Where the other ranks' parts of a window are. Each is looked up on first use.

use std::collections::{BTreeMap, BTreeSet};

use super::{Event, Events, Ticket};
use crate::Rank;
use crate::error::Result;
use crate::ranks::RankMap;
use crate::wire::Seek;

pub struct Directory<P> {
    window: u64,
    known: RankMap<P>,
    sought: BTreeMap<Rank, BTreeSet<Ticket>>,
}

impl<P> Directory<P> {
    pub fn new(window: u64) -> Self {
        Self { window, known: RankMap::default(), sought: BTreeMap::new() }
    }

    #[inline(always)]
    pub fn get(&mut self, rank: Rank) -> Option<&mut P> {
        self.known.get_mut(rank)
    }

    /// Asks for the part of `rank`, unless it has been asked for already. A `ticket` waits for the answer.
    #[inline(always)]
    pub fn seek(&mut self, rank: Rank, ticket: Option<Ticket>, events: &mut Events) {
        if self.known.contains(rank) {
            return ticket.into_iter().for_each(|ticket| events.push(Event::Found(ticket, Ok(()))));
        }
        self.ask(rank, ticket, events);
    }

    #[cold]
    fn ask(&mut self, rank: Rank, ticket: Option<Ticket>, events: &mut Events) {
        let waiters = self.sought.entry(rank).or_insert_with(|| {
            events.send(rank, Seek { window: self.window });
            BTreeSet::new()
        });
        waiters.extend(ticket);
    }

    pub fn cancel(&mut self, rank: Rank, ticket: Ticket) {
        self.sought.entry(rank).and_modify(|waiters| _ = waiters.remove(&ticket));
    }

    /// Records the answer of `rank`, or the error if it will never answer.
    pub fn on_answer(&mut self, rank: Rank, part: Result<P>, events: &mut Events) {
        let Some(waiters) = self.sought.remove(&rank) else { return };
        let result = part.map(|part| _ = self.known.get_or_insert_with(rank, || part));
        waiters.into_iter().for_each(|ticket| events.push(Event::Found(ticket, result.clone())));
    }
}
