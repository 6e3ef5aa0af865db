//! Spreads word of deaths where no launcher does.
//!
//! A link tells of its own peer's death, and a collective passes its failure on. Only a wait for any
//! source can be left waiting for a rank that it has no link to. The first such wait has every rank
//! link up with those a power of two away from it, and from then on report losses to them.

use std::collections::BTreeMap;

use rma_core::Rank;
use rma_core::error::{Result, Violation};
use rma_core::wire;

use super::{Exit, State};

pub(super) enum Watch {
    /// Our launcher, or the other ranks in this process, tell of every death.
    Needless,
    /// Holds the ranks that somebody has lost, and how.
    Kept { is_on: bool, suspects: BTreeMap<Rank, Exit> },
}

impl Watch {
    pub(super) fn new(hears_of_deaths: bool) -> Self {
        if hears_of_deaths {
            Self::Needless
        } else {
            Self::Kept { is_on: false, suspects: BTreeMap::new() }
        }
    }
}

fn distances(size: Rank) -> impl Iterator<Item = Rank> {
    (0..size.next_power_of_two().ilog2()).map(|round| 1 << round)
}

impl State {
    #[inline(always)]
    pub(super) fn keep_watch(&mut self) -> Result<()> {
        if matches!(self.watch, Watch::Kept { is_on: false, .. }) {
            self.start_watch()
        } else {
            Ok(())
        }
    }

    #[cold]
    fn start_watch(&mut self) -> Result<()> {
        let (rank, size) = (self.rank, self.size);
        for distance in distances(size) {
            self.connect((rank + distance) % size)?;
            self.connect((rank + size - distance) % size)?;
        }
        self.tell_watchers(wire::Watch { reserved: 0 });
        if let Watch::Kept { is_on, suspects } = &mut self.watch {
            *is_on = true;
            for (rank, exit) in suspects.clone() {
                self.tell_watchers(wire::Suspect { rank, orderly: (exit == Exit::Left).into() });
            }
        }
        Ok(())
    }

    /// If each rank does this once, all hear the news.
    fn tell_watchers(&mut self, news: impl Into<wire::Frame> + Copy) {
        distances(self.size)
            .for_each(|distance| self.post((self.rank + distance) % self.size, news));
    }

    pub(super) fn on_watch(&mut self) {
        if !self.has_entered_last_barrier()
            && let Err(error) = self.keep_watch()
        {
            rma_core::log!(warn, rank = self.rank, %error, "cannot watch for deaths");
        }
    }

    /// Passes on a loss, once.
    pub(super) fn suspect(&mut self, rank: Rank, exit: Exit) {
        if let Watch::Kept { is_on, suspects } = &mut self.watch
            && exit != Exit::Closed
            && rank != self.rank
            && suspects.insert(rank, exit).is_none()
            && *is_on
        {
            self.tell_watchers(wire::Suspect { rank, orderly: (exit == Exit::Left).into() });
        }
    }

    pub(super) fn on_suspect(&mut self, news: wire::Suspect) -> std::result::Result<(), Violation> {
        let rank = Some(news.rank).filter(|&rank| rank < self.size);
        let rank = rank.ok_or(Violation("it suspects a rank that does not exist"))?;
        let exit = Exit::early(news.orderly != 0);
        self.suspect(rank, exit);
        if exit == Exit::Left {
            // It has said so itself.
            self.on_gone(rank, exit);
        } else if self.refusal.is_none() {
            // It may only have been disconnected, so we see for ourselves.
            let _ = self.connect(rank);
        }
        Ok(())
    }
}
