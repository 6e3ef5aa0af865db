//! The empty lease that is kept for each peer, and giving that back once it is idle or recalled.

use std::time::{Duration, Instant};

use rma_core::Rank;

use crate::engine::{Kick, State};

/// A spare goes back when it has lain unused from one check to the next.
const INTERVAL: Duration = Duration::from_millis(500);

pub(in crate::engine) struct IdleCheck {
    /// A simulation has no clock.
    is_on: bool,
    pub(in crate::engine) due: Option<Instant>,
}

impl IdleCheck {
    pub(in crate::engine) fn new(is_on: bool) -> Self {
        Self { is_on, due: None }
    }
}

impl State {
    pub(super) fn keep_as_spare(&mut self, peer: Rank, key: usize) {
        let lessee = &mut self.link(peer).lessee;
        lessee.is_spare_fresh = true;
        if let Some(surplus) = lessee.spare.replace(key) {
            self.release_lease(peer, surplus);
        }
        if self.idle_check.is_on && self.idle_check.due.is_none() {
            self.idle_check.due = Some(Instant::now() + INTERVAL);
            self.kick(Kick::IfAsleep);
        }
    }

    pub(super) fn release_spare(&mut self, peer: Rank) {
        if let Some(spare) = self.link(peer).lessee.spare.take() {
            self.release_lease(peer, spare);
        }
    }

    pub(in crate::engine) fn on_recall(&mut self, peer: Rank) {
        let lessee = &mut self.link(peer).lessee;
        (lessee.is_recalled, lessee.last_wanted) = (true, 0);
        // A lease that has just come is the spare until the allocation that asked for it is placed.
        if lessee.waiting.is_empty() {
            self.release_spare(peer);
        }
    }

    pub(in crate::engine) fn return_idle_leases(&mut self) {
        if self.idle_check.due.take_if(|due| *due <= Instant::now()).is_none() {
            return;
        }
        let keepers = self.links.iter().filter(|(_, link)| link.lessee.spare.is_some());
        for peer in keepers.map(|(peer, _)| peer).collect::<Vec<_>>() {
            match std::mem::take(&mut self.link(peer).lessee.is_spare_fresh) {
                true => self.idle_check.due = Some(Instant::now() + INTERVAL),
                false => {
                    self.link(peer).lessee.last_wanted = 0;
                    self.release_spare(peer);
                }
            }
        }
    }
}
