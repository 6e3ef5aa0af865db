//! Holds the state of each service, and lends a service its own state together with the layers below it.

use std::mem::replace;
use std::task::Waker;

use rma_core::control::ControlSegment;
use rma_core::error::{Error, Result};
use rma_core::{Rank, wire};

use super::Parts;
use crate::engine::alloc::{Alloc, AllocState};
use crate::engine::base::{Base, Busy, LinkId};
use crate::engine::collective::{CollectiveState, Collectives};
use crate::engine::group::{GroupState, Groups};
use crate::engine::message::{MessageState, Messages};
use crate::engine::pipe::{PipeState, Pipes};
use crate::engine::region::{RegionState, Regions};
use crate::engine::rma::{Rma, RmaState};
use crate::engine::window::{WindowState, Windows};

pub(crate) struct Services {
    /// First, so that the transports are dropped before any memory that they may be using.
    pub(crate) base: Base,
    pub(crate) regions: RegionState,
    pub(crate) rma: RmaState,
    pub(crate) groups: GroupState,
    pub(crate) messages: MessageState,
    pub(crate) alloc: AllocState,
    pub(crate) pipes: PipeState,
    pub(crate) collectives: CollectiveState,
    pub(crate) windows: WindowState,
}

impl Services {
    pub(super) fn new(parts: Parts, kick: Waker) -> Self {
        let job = parts.identity.job();
        Self {
            base: Base::new(
                parts.identity,
                ControlSegment::new(parts.control.words()),
                parts.routes,
            ),
            regions: RegionState::new(parts.control),
            rma: RmaState::default(),
            groups: GroupState::new(parts.context, job.clone(), parts.hears_of_deaths),
            messages: MessageState::default(),
            alloc: AllocState::new(kick, !parts.is_simulated),
            pipes: PipeState::default(),
            collectives: CollectiveState::new(parts.context, &job),
            windows: WindowState::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn regions(&mut self) -> Regions<'_> {
        Regions { base: &mut self.base, own: &mut self.regions }
    }

    #[inline(always)]
    pub(crate) fn rma(&mut self) -> Rma<'_> {
        Rma { base: &mut self.base, regions: &mut self.regions, own: &mut self.rma }
    }

    #[inline(always)]
    pub(crate) fn groups(&mut self) -> Groups<'_> {
        Groups { base: &mut self.base, own: &mut self.groups }
    }

    #[inline(always)]
    pub(crate) fn messages(&mut self) -> Messages<'_> {
        let Self { base, regions, rma, groups, messages, .. } = self;
        Messages { base, regions, rma, groups, own: messages }
    }

    #[inline(always)]
    pub(crate) fn alloc(&mut self) -> Alloc<'_> {
        let Self { base, regions, rma, groups, messages, alloc, .. } = self;
        Alloc { base, regions, rma, groups, messages, own: alloc }
    }

    #[inline(always)]
    pub(crate) fn pipes(&mut self) -> Pipes<'_> {
        let Self { base, regions, rma, groups, messages, pipes, .. } = self;
        Pipes { base, regions, rma, groups, messages, own: pipes }
    }

    #[inline(always)]
    pub(crate) fn collectives(&mut self) -> Collectives<'_> {
        let Self { base, regions, rma, groups, messages, collectives, .. } = self;
        Collectives { base, regions, rma, groups, messages, own: collectives }
    }

    #[inline(always)]
    pub(crate) fn windows(&mut self) -> Windows<'_> {
        let Self { base, regions, rma, groups, messages, collectives, windows, .. } = self;
        Windows { base, regions, rma, groups, messages, collectives, own: windows }
    }

    /// Has each service send what it has queued on an open link, the most urgent first.
    pub(super) fn transmit(&mut self, link: LinkId) -> Result<(), Busy> {
        self.alloc().serve(link);
        self.base.transmit_control(link)?;
        self.collectives().transmit(link)?;
        self.rma().transmit_answers(link)?;
        self.base.transmit_requests(link)?;
        self.rma().transmit_notices(link)?;
        self.messages().transmit(link)?;
        // No kind of bulk data waits for another to have room, and pipes go first only every other time.
        let pipes = self.base.links[link].outbox.take_turn().then(|| self.pipes().transmit(link));
        let others = self.rma().transmit_packets(link).and(self.rma().transmit_transfers(link));
        self.base
            .count_starving(link, self.messages.has_backlog(link) || self.rma.is_starved(link));
        others.and(pipes.unwrap_or_else(|| self.pipes().transmit(link)))
    }

    /// Whether no message, no notification and nothing of a pipe waits to go on a link.
    pub(super) fn has_said_all(&self, link: LinkId) -> bool {
        !self.messages.has_backlog(link)
            && !self.rma.holds_notices(link)
            && self.pipes.is_flushed(link)
    }

    /// Tells `peer` once that we are closing. The frame follows our last message, so it fails no receive that
    /// would have matched. Returns true if it has been queued, now or earlier.
    pub(super) fn say_closing(&mut self, peer: Rank) -> bool {
        let link = self.base.id(peer);
        if self.has_said_all(link) && !replace(&mut self.base.links[link].told_closing, true) {
            self.base.report_rdma(link);
            self.base.post(peer, wire::Closing { reserved: 0 });
        }
        self.base.links[link].told_closing
    }

    /// Ends the waits for what only the program at `peer` could bring about, other than messages.
    pub(super) fn stop_waiting_on(&mut self, peer: Rank, error: &Error) {
        self.alloc().fail_parked(peer, error);
        self.pipes().stop(peer, error);
    }

    /// Whether anything waits for another thread or process to leave some memory.
    #[inline(always)]
    pub(super) fn is_watching(&self) -> bool {
        self.regions.is_watching() || self.windows.is_watching() || self.rma.is_watching()
    }

    /// Removes the link of a connection that has ended, unless something still needs it. Returns true if it did.
    pub(super) fn forget(&mut self, peer: Rank) -> bool {
        let link = self.base.id(peer);
        let is_in_use = self.base.links[link].is_in_use()
            || self.rma.is_using(link)
            || self.messages.is_using(link)
            || self.alloc.is_using(link);
        let via = self.base.links[link].route.and_then(|route| self.base.links.routes.get(route));
        if is_in_use || via.is_some_and(|via| !via.forget(peer)) {
            return false;
        }
        self.regions().forget(link);
        self.rma.forget(link, peer);
        self.messages.forget(link, peer);
        self.alloc.forget(link);
        self.pipes.forget(link);
        self.base.forget(peer);
        true
    }
}
