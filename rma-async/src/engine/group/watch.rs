//! How this rank learns of the deaths of ranks that it has no link to.
//!
//! Our own launcher reports every death. Under any other, the first wait for any source makes every
//! rank link up with those a power of two away from it, and from then on pass losses along those links.

use std::collections::BTreeMap;
use std::mem::take;

use rma_core::Rank;
use rma_core::error::{Checked, Result, Violation, lost};
use rma_core::wire::{self, Frame};

use super::Groups;
use crate::engine::base::{Closing, Exit};

#[derive(Default)]
pub(super) struct Watch {
    /// The launcher, or the other ranks in this process, report every death.
    is_needless: bool,
    is_on: bool,
    /// The ranks that somebody has lost, and how.
    suspects: BTreeMap<Rank, Exit>,
    /// Ranks that the launcher has reported dead, and whose links have not ended yet.
    dead: Vec<Rank>,
    /// Ranks that have left since. They leave because of the death, and must not be blamed before it.
    left: Vec<Rank>,
}

impl Watch {
    pub(super) fn new(hears_of_deaths: bool) -> Self {
        Self { is_needless: hears_of_deaths, ..Self::default() }
    }
}

fn distances(size: Rank) -> impl Iterator<Item = Rank> {
    (0..size.next_power_of_two().ilog2()).map(|round| 1 << round)
}

impl Groups<'_> {
    pub(super) fn keep_watch(&mut self) -> Result<()> {
        if self.own.watch.is_needless || self.own.watch.is_on {
            return Ok(());
        }
        let (rank, size) = (self.base.rank, self.base.size);
        for distance in distances(size) {
            self.base.connect((rank + distance) % size)?;
            self.base.connect((rank + size - distance) % size)?;
        }
        self.tell_watchers(wire::Watch { reserved: 0 });
        self.own.watch.is_on = true;
        for (rank, exit) in self.own.watch.suspects.clone() {
            self.tell_watchers(wire::Suspect { rank, orderly: (exit == Exit::Left).into() });
        }
        Ok(())
    }

    /// If each rank does this once, all hear the news.
    fn tell_watchers(&mut self, news: impl Into<Frame> + Copy) {
        let (rank, size) = (self.base.rank, self.base.size);
        distances(size).for_each(|distance| self.base.post((rank + distance) % size, news));
    }

    /// From the last barrier on, a peer may be gone before it has answered a dial.
    pub(crate) fn on_watch(&mut self) {
        if self.base.closing < Some(Closing::Meeting)
            && let Err(error) = self.keep_watch()
        {
            rma_core::log!(warn, rank = self.base.rank, %error, "cannot watch for deaths");
        }
    }

    /// Passes on a loss, once.
    fn suspect(&mut self, rank: Rank, exit: Exit) {
        let Watch { is_needless, is_on, suspects, .. } = &mut self.own.watch;
        let is_news = !*is_needless && exit != Exit::Closed && rank != self.base.rank;
        if is_news && suspects.insert(rank, exit).is_none() && *is_on {
            self.tell_watchers(wire::Suspect { rank, orderly: (exit == Exit::Left).into() });
        }
    }

    pub(crate) fn on_suspect(&mut self, wire::Suspect { rank, orderly }: wire::Suspect) -> Checked {
        if rank >= self.base.size {
            return Err(Violation("it suspects a rank that does not exist"));
        }
        let exit = Exit::early(orderly != 0);
        self.suspect(rank, exit);
        if exit == Exit::Left {
            // The rank has said so itself.
            self.on_gone(rank, exit);
        } else if self.base.refusal.is_none() {
            // The rank may only have been disconnected, so we see for ourselves.
            let _ = self.base.connect(rank);
        }
        Ok(())
    }

    /// The launcher reports that `peer` has gone. If it has a link, that ends by itself after the last frame.
    pub(crate) fn on_gone(&mut self, peer: Rank, exit: Exit) {
        if peer >= self.base.size || self.base.is_down() {
            return;
        }
        let Watch { dead, left, .. } = &mut self.own.watch;
        match self.base.links.get(peer) {
            Some(link) => dead.extend((exit == Exit::Died && !link.is_lost()).then_some(peer)),
            None if exit == Exit::Left && !dead.is_empty() => left.push(peer),
            None => {
                self.base.lose(peer, lost(peer, "it died, or left without closing"), true, exit)
            }
        }
    }

    /// The link to a rank of the job has ended.
    pub(crate) fn on_lost(&mut self, peer: Rank, exit: Exit) {
        self.suspect(peer, exit);
        self.own.watch.dead.retain(|&dead| dead != peer);
        if self.own.watch.dead.is_empty() {
            take(&mut self.own.watch.left)
                .into_iter()
                .for_each(|peer| self.on_gone(peer, Exit::Left));
        }
    }
}
