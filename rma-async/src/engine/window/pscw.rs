//! [Post, start, complete and wait](rma_core::window::Pscw).
//!
//! A start or a wait first spins briefly for its frames, and becomes an operation only if they are late.

use rma_core::Rank;
use rma_core::error::{Cause, Checked, Error, Result};
use rma_core::fault::Fault;
use rma_core::ops::OpId;
use rma_core::window::{Events, Pscw, Target, Terms};
use rma_core::wire::{self, Body};

use super::drains::Mishap;
use super::epochs::Guarded;
use super::{Granted, Protocol, Task, Window, Windows};
use crate::engine::base::Spin;
use crate::memory::Chunk;

impl Window {
    #[inline(always)]
    pub(super) fn pscw(&mut self) -> (&mut Pscw, &mut Events) {
        let Protocol::Pscw(pscw) = &mut self.protocol else {
            unreachable!("the window's type has this mode")
        };
        (pscw, &mut self.events)
    }
}

impl Windows<'_> {
    /// `origins` is in order, and has no rank twice.
    #[inline(always)]
    pub(crate) fn post(&mut self, window: u64, origins: &[Rank], terms: Terms) -> Result<()> {
        self.base.check_running()?;
        let (post, (pscw, events)) = (terms.post(window), self.own.get(window).pscw());
        for &peer in origins {
            if pscw.let_in(peer) && !self.base.send_now_to(peer, post.into(), &[]) {
                events.send(peer, post);
            }
        }
        if !events.is_empty() {
            self.review(window);
        }
        Ok(())
    }

    pub(crate) fn start_wait(&mut self, window: u64, home: Chunk) -> OpId {
        let id = self.start(window, Task::Wait, Some(home));
        let (pscw, events) = self.own.get(window).pscw();
        pscw.wait(id.to_wire(), events);
        self.review(window);
        id
    }

    /// `targets` is in order, and has no rank twice. Looking each up also tells it that we count on it.
    pub(crate) fn start_access(&mut self, window: u64, targets: &[Rank]) -> Result<OpId> {
        self.base.check_running()?;
        let id = self.start(window, Task::Start, None);
        let this = self.own.get(window);
        this.guards += 1;
        targets.iter().for_each(|&target| this.directory.seek(target, None, &mut this.events));
        let (pscw, events) = this.pscw();
        pscw.start(id.to_wire(), targets, events);
        self.review(window);
        Ok(id)
    }

    /// Starts an access epoch if the posts of `targets` come within the spin, and gives its number.
    #[inline(always)]
    pub(crate) fn start_at_once(
        &mut self,
        window: u64,
        targets: &[Rank],
        spin: &mut Spin<'_>,
    ) -> Option<u32> {
        let this = self.own.get(window);
        let is_known = targets.iter().all(|&target| this.directory.get(target).is_some());
        (is_known && self.base.refusal.is_none()).then_some(())?;
        let is_ours = |post: &wire::Post| post.window == window;
        let this =
            self.spin_until(window, spin, is_ours, Pscw::on_post, |pscw| pscw.has_posts(targets))?;
        let targets = this.pscw().0.take_posts(targets);
        this.guards += 1;
        Some(this.epochs.open(Guarded::Access(targets)))
    }

    /// Returns true if all the origins complete within the spin, which ends the exposure.
    #[inline(always)]
    pub(crate) fn wait_at_once(&mut self, window: u64, spin: &mut Spin<'_>) -> bool {
        let is_ours = |done: &wire::Complete| done.window == window && done.fault.is_none();
        self.spin_until(window, spin, is_ours, Pscw::on_complete, Pscw::is_vacated).is_some()
    }

    /// Feeds frames to a window until it `is_ready`. `None` if the spin runs out or anything else happens.
    #[inline(always)]
    fn spin_until<F: Body>(
        &mut self,
        window: u64,
        spin: &mut Spin<'_>,
        is_ours: impl Fn(&F) -> bool,
        feed: impl Fn(&mut Pscw, Rank, F, &mut Events) -> Checked,
        is_ready: impl Fn(&Pscw) -> bool,
    ) -> Option<&mut Window> {
        let (pscw, events) = self.own.get(window).pscw();
        while !is_ready(pscw) {
            let (peer, frame) = self.base.expect_frame(spin, &is_ours)?;
            if let Err(violation) = feed(pscw, peer, frame, events) {
                self.base.expel(peer, violation);
                return None;
            } else if !events.is_empty() {
                self.review(window);
                return None;
            }
        }
        Some(self.own.get(window))
    }

    pub(super) fn on_started(&mut self, window: u64, id: OpId, targets: Result<Vec<Target>>) {
        match targets {
            Ok(targets) => {
                let epoch = self.own.get(window).epochs.open(Guarded::Access(targets));
                self.grant(id, Granted::Epoch(window, epoch));
            }
            Err(error) => self.refuse_guard(window, id, Err(error)),
        }
    }

    pub(super) fn give_back_posts(&mut self, window: u64, targets: Vec<Target>) {
        let this = self.own.get(window);
        this.guards -= 1;
        let (pscw, events) = this.pscw();
        pscw.give_back(targets, events);
        self.review(window);
    }

    #[inline(always)]
    pub(super) fn complete_access(
        &mut self,
        window: u64,
        targets: Vec<Target>,
        is_clean: bool,
        mishaps: &[Mishap],
    ) {
        let (rank, what) = (self.base.rank, "dropped its access epoch");
        let unfinished = (!is_clean).then(|| Error::from(Cause::Unfinished { rank, what }));
        let fault = |peer| {
            let mishap = mishaps.iter().find(|mishap| mishap.peer == peer);
            let error = mishap.map(|mishap| &mishap.error).or(unfinished.as_ref());
            error.map_or_else(Fault::default, |error| Fault::of(error, rank))
        };
        let (pscw, events) = self.own.get(window).pscw();
        pscw.complete(targets, fault, |peer, complete| {
            if !self.base.send_now_to(peer, complete.into(), &[]) {
                events.send(peer, complete);
            }
        });
    }
}
