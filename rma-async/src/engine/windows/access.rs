//! [Post, start, complete and wait](rma_core::window::Pscw).

use rma_core::Rank;
use rma_core::error::Result;
use rma_core::error::{Cause, Error};
use rma_core::fault::Fault;
use rma_core::ops::OpId;
use rma_core::window::{Events, Pscw, Target};
use rma_core::wire;

use super::drains::Mishap;
use super::epochs::Guarded;
use super::{Begun, Protocol, Task, Window};
use crate::engine::State;
use crate::engine::op::Prize;
use crate::engine::outbox::try_transmit;
use crate::memory::Chunk;

impl Window {
    #[inline(always)]
    pub(super) fn pscw(&mut self) -> (&mut Pscw, &mut Events) {
        let Protocol::Pscw(pscw) = &mut self.protocol else {
            unreachable!("the type has this mode")
        };
        (pscw, &mut self.events)
    }
}

impl State {
    /// `origins` is in order, and has no rank twice.
    #[inline]
    pub(crate) fn post_window(
        &mut self,
        window: u64,
        origins: &[Rank],
        is_writable: bool,
    ) -> Result<()> {
        self.check_running()?;
        let post = wire::Post { window, writable: is_writable.into() };
        for &peer in origins {
            if self.windows.get(window).pscw().0.let_in(peer) && !self.try_post(peer, post) {
                self.windows.get(window).events.send(peer, post);
            }
        }
        if !self.windows.get(window).events.is_empty() {
            self.review_window(window);
        }
        Ok(())
    }

    #[inline(always)]
    fn try_post(&mut self, peer: Rank, post: wire::Post) -> bool {
        try_transmit(&mut self.links, &mut self.transports, peer, post.into(), &[])
    }

    pub(crate) fn start_wait(&mut self, window: u64, home: Chunk) -> OpId {
        let id = self.window_op(window, Task::Wait, Some(home));
        let (pscw, events) = self.windows.get(window).pscw();
        pscw.wait(id.to_wire(), events);
        if !events.is_empty() {
            self.review_window(window);
        }
        id
    }

    /// `targets` is in order, and has no rank twice. Looking each up also tells it that we count on it.
    pub(crate) fn start_access(&mut self, window: u64, targets: &[Rank]) -> Begun<Prize> {
        if let Err(error) = self.check_running() {
            return Begun::Done(Err(error));
        }
        let id = self.window_op(window, Task::Start, None);
        let this = self.windows.get(window);
        this.guards += 1;
        targets.iter().for_each(|&target| this.directory.seek(target, None, &mut this.events));
        let (pscw, events) = this.pscw();
        pscw.start(id.to_wire(), targets, events);
        if !events.is_empty() {
            self.review_window(window);
        }
        Begun::Waiting(id)
    }

    #[inline(always)]
    pub(super) fn on_started(&mut self, window: u64, id: OpId, targets: Result<Vec<Target>>) {
        let this = self.windows.get(window);
        match targets {
            Ok(targets) => {
                let epoch = this.epochs.open(Guarded::Access(targets));
                self.award(id, Prize::Epoch(window, epoch));
            }
            Err(error) => {
                this.guards -= 1;
                self.complete(id, Err(error));
            }
        }
    }

    pub(super) fn cancel_start(&mut self, window: u64, id: OpId, result: Result<()>) {
        let this = self.windows.get(window);
        this.guards -= 1;
        let (pscw, events) = this.pscw();
        pscw.cancel(id.to_wire(), events);
        self.complete(id, result);
    }

    pub(super) fn give_back_posts(&mut self, window: u64, targets: Vec<Target>) {
        let this = self.windows.get(window);
        this.guards -= 1;
        let (pscw, events) = this.pscw();
        pscw.give_back(targets, events);
        self.review_window(window);
    }

    #[inline(always)]
    pub(super) fn complete_access(
        &mut self,
        window: u64,
        targets: Vec<Target>,
        is_clean: bool,
        mishaps: &[Mishap],
    ) {
        let what = "dropped its access epoch";
        let unfinished =
            (!is_clean).then(|| Error::from(Cause::Unfinished { rank: self.rank, what }));
        let fault = |peer| {
            let mishap = mishaps.iter().find(|mishap| mishap.peer == peer);
            let error = mishap.map(|mishap| &mishap.error).or(unfinished.as_ref());
            error.map_or_else(Fault::default, |error| Fault::of(error, self.rank))
        };
        let (pscw, events) = self.windows.get(window).pscw();
        pscw.complete(targets, fault, |peer, complete| {
            if !try_transmit(&mut self.links, &mut self.transports, peer, complete.into(), &[]) {
                events.send(peer, complete);
            }
        });
    }
}
