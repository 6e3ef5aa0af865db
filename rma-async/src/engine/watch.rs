//! Spreads word of deaths where no launcher does.
//!
//! A link tells of its own peer's death, and a barrier passes its failure on. Only a wait for any
//! source can be left waiting for a rank that it has no link to. The first such wait has every rank
//! link up with its barrier partners, as it would to close, and from then on report losses to them.

use std::collections::BTreeMap;

use rma_core::Rank;
use rma_core::error::{Result, Violation};
use rma_core::wire;

use super::State;
use super::barrier::LAST;

pub(super) enum Watch {
    /// Our launcher, or the other ranks in this process, tell of every death.
    Needless,
    /// Holds the ranks that somebody has lost, and how many barriers each is known to have passed.
    Kept { is_on: bool, suspects: BTreeMap<Rank, u64> },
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
        self.connect_partners()?;
        self.tell_targets(wire::Watch { reserved: 0 });
        if let Watch::Kept { is_on, suspects } = &mut self.watch {
            *is_on = true;
            for (rank, barriers) in suspects.clone() {
                self.tell_targets(wire::Suspect { rank: rank.into(), barriers });
            }
        }
        Ok(())
    }

    pub(super) fn on_watch(&mut self) {
        if let Err(error) = self.keep_watch() {
            tracing::warn!(rank = self.rank, %error, "cannot watch for deaths");
        }
    }

    /// Passes on a loss, once.
    pub(super) fn suspect(&mut self, rank: Rank, barriers: u64) {
        if let Watch::Kept { is_on, suspects } = &mut self.watch
            && barriers != LAST
            && rank != self.rank
            && suspects.insert(rank, barriers).is_none()
            && *is_on
        {
            self.tell_targets(wire::Suspect { rank: rank.into(), barriers });
        }
    }

    pub(super) fn on_suspect(&mut self, news: wire::Suspect) -> std::result::Result<(), Violation> {
        let rank = Rank::try_from(news.rank).ok().filter(|&rank| rank < self.size);
        let rank = rank.ok_or(Violation("it suspects a rank that does not exist"))?;
        self.suspect(rank, news.barriers);
        if news.barriers > 0 {
            // Only its own goodbye gives a count.
            self.on_gone(rank, news.barriers);
        } else if self.refusal.is_none() {
            // It may only have been disconnected, so we see for ourselves.
            let _ = self.connect(rank);
        }
        Ok(())
    }
}
