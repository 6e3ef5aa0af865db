//! The top of the engine. The driver polls the transports, hands each event and each upcall to its
//! service, and has the services transmit. It also runs [connections](connections) and the [shutdown](shutdown).

mod connections;
mod events;
mod hangups;
mod loss;
mod mail;
mod offload;
mod operations;
mod services;
mod shutdown;

use std::mem::take;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use rma_core::Rank;
use rma_core::error::Result;
use rma_core::ops::OpId;
use rma_core::transport::{Event, Sleep};
use rma_launch::Member;
use rma_shm::SharedWords;

use connections::ConnectionState;
pub(crate) use connections::{Accepted, Connections, Introduction, ListenerId};
use events::on_event;
use loss::on_loss;
pub(crate) use mail::{obey, on_report};
pub(crate) use offload::Offload;
use operations::on_orphaned;
pub(crate) use operations::{Outcome, Output, abandon, abort, claim, list_pending, recall};
pub(crate) use services::Services;
pub(crate) use shutdown::Shutdown;
use shutdown::ShutdownState;

use crate::engine::base::{Base, Busy, Identity, Kick, Routes, Service, Upcall};

/// How many events one turn handles, so that a flood does not keep the lock for ever.
const EVENTS_PER_TURN: usize = 64;
/// A rank reaches the program's own memory through frames to itself. After this many bytes of those, it lets go of the lock.
const OWN_BYTES_PER_DRAIN: usize = 1 << 20;
/// A thread that leaves a region or a stripe rings no doorbell, so whatever waits for that checks this often.
const HAZARD_RECHECK: Duration = Duration::from_millis(1);

/// The engine of one lane.
pub(crate) struct Driver {
    services: Services,
    connections: ConnectionState,
    shutdown: ShutdownState,
}

/// What a lane is made from.
pub(crate) struct Parts {
    pub(crate) identity: Identity,
    /// The number of the job's own collective context.
    pub(crate) context: u64,
    pub(crate) control: SharedWords,
    pub(crate) routes: Routes,
    pub(crate) launcher: Option<Arc<Member>>,
    /// Whether the launcher, or the other ranks in this process, report the ranks that are gone.
    pub(crate) hears_of_deaths: bool,
    pub(crate) is_simulated: bool,
}

impl Deref for Driver {
    type Target = Services;

    #[inline(always)]
    fn deref(&self) -> &Services {
        &self.services
    }
}

impl DerefMut for Driver {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Services {
        &mut self.services
    }
}

impl Driver {
    /// `kick` wakes the progress task.
    pub(crate) fn new(mut parts: Parts, kick: Waker) -> Self {
        let shutdown = ShutdownState::new(parts.launcher.take());
        Self {
            services: Services::new(parts, kick),
            connections: ConnectionState::default(),
            shutdown,
        }
    }

    pub(crate) fn connections(&mut self) -> Connections<'_> {
        Connections { services: &mut self.services, own: &mut self.connections }
    }

    pub(crate) fn shutdown(&mut self) -> Shutdown<'_> {
        Shutdown {
            services: &mut self.services,
            connections: &mut self.connections,
            own: &mut self.shutdown,
        }
    }

    /// Handles at most one event. Returns true if there was one.
    #[inline(always)]
    pub(crate) fn poll(&mut self) -> bool {
        let Base { links, frame, .. } = &mut self.base;
        links.routes.poll(frame, None).map(|event| self.handle(event)).is_some()
    }

    #[inline(never)]
    fn handle(&mut self, event: Event) {
        on_event(self, event);
        self.drain();
    }

    /// Takes every step that needs no news from outside. This runs before the lock is released.
    #[inline(always)]
    pub(crate) fn drain(&mut self) {
        if self.base.needs_drain {
            self.drain_now();
        }
    }

    #[inline(never)]
    fn drain_now(&mut self) {
        let mut budget = OWN_BYTES_PER_DRAIN;
        while self.base.needs_drain {
            if let Some(upcall) = self.base.next_upcall() {
                self.on_upcall(upcall);
            } else if let Some(peer) = self.base.next_dirty() {
                if self.transmit(peer).is_err() {
                    self.base.put_off(peer);
                }
            } else if budget > 0
                && let Some(event) = self.base.poll_loopback()
            {
                if let Event::Frame { len, .. } = event {
                    budget = budget.saturating_sub(len);
                }
                on_event(self, event);
            } else {
                self.base.needs_drain = false;
                self.messages().ask_for_awaited();
                self.connections().forget_spent();
                if self.base.closing.is_some() && !self.base.needs_drain {
                    self.shutdown().advance();
                }
            }
        }
        self.base.has_own_frames = budget == 0;
        if self.base.has_own_frames {
            self.base.has_traffic = true;
            self.base.kick(Kick::Now);
        }
        // Any step may be the one that a close waits for.
        self.base.needs_drain = self.base.closing.is_some() || self.base.has_own_frames;
    }

    fn handle_upcalls(&mut self) {
        while let Some(upcall) = self.base.next_upcall() {
            self.on_upcall(upcall);
        }
    }

    fn on_upcall(&mut self, upcall: Upcall) {
        match upcall {
            Upcall::Orphaned(part) => on_orphaned(self, part),
            Upcall::Lost(loss) => on_loss(self, loss),
            Upcall::Uncopied { key, stored, buffer } => {
                self.messages().on_uncopied(key, stored, buffer)
            }
            Upcall::Read(key, buffer, result) => self.messages().on_read(key, buffer, result),
            Upcall::Met(id, result) if self.base.ops[id].service == Service::Window => {
                self.windows().on_met(id, result)
            }
            Upcall::Met(id, result) => self.shutdown().on_last_barrier(id, result),
            Upcall::BlockUnused(block) => self.alloc().release_block(block),
            Upcall::Stray(event) => on_event(self, event),
        }
    }

    fn transmit(&mut self, peer: Rank) -> Result<(), Busy> {
        let link = self.base.id(peer);
        if !self.base.links[link].is_open() {
            return Ok(());
        }
        let result = self.services.transmit(link);
        if self.base.links[link].shut.is_some() {
            self.connections().advance(peer);
        }
        result
    }

    /// Checks again on whatever waits for something that raises no event.
    #[inline(always)]
    pub(crate) fn retry(&mut self) {
        if self.base.has_blocked() || self.is_watching() || self.alloc.is_short() {
            self.retry_now();
        }
        self.messages().recheck_words();
        self.drain();
    }

    #[inline(never)]
    fn retry_now(&mut self) {
        if self.rma.is_watching() {
            self.rma().retry_stalled();
        }
        for peer in self.base.take_blocked() {
            let link = self.base.id(peer);
            self.rma.on_poll(link);
            self.pipes.on_poll(link);
            if self.transmit(peer).is_err() {
                self.base.hold_back(peer);
            }
        }
        self.regions().recheck_hazards();
        self.windows().recheck_drains();
        if self.alloc.is_short() {
            self.alloc().announce_room();
        }
    }

    /// Handles the events that have come, up to a bound or the end of `awaited`, and returns their number.
    pub(crate) fn catch_up(&mut self, awaited: Option<OpId>) -> usize {
        // Traffic is a long copy, which the futures that these events wake should not wait behind again and again.
        let had_traffic = take(&mut self.base.has_traffic);
        let is_over =
            |base: &Base| base.has_traffic || awaited.is_some_and(|id| base.ops.is_done(id));
        let events =
            (0..EVENTS_PER_TURN).take_while(|_| !is_over(&self.base) && self.poll()).count();
        self.base.has_traffic |= had_traffic;
        events
    }

    /// Does a bounded amount of whatever can be done. Returns true if there was any event.
    pub(crate) fn turn(&mut self) -> bool {
        self.drain();
        let events = self.catch_up(None);
        self.alloc().return_idle_leases();
        self.connections().check_deadlines();
        self.drain();
        self.retry();
        events > 0 || self.base.has_own_frames
    }

    /// Does the work that needs system calls. Returns true if there is traffic that may bring no event.
    pub(crate) fn service(&mut self) -> bool {
        self.connections().check_deadlines();
        let has_traffic = self.base.service();
        self.drain();
        has_traffic
    }

    /// How long the progress task may sleep before something falls due.
    pub(crate) fn until_next_timer(&self) -> Option<Duration> {
        let deadlines = [
            self.alloc.next_deadline(),
            self.connections.next_deadline(),
            self.messages.next_deadline(),
        ];
        let due = deadlines.into_iter().flatten().min();
        due.map(|due| due.saturating_duration_since(Instant::now()))
    }

    /// Asks to be woken by any news, and polls once more.
    pub(crate) fn arm(&mut self) -> Sleep {
        let sleep = self.base.links.routes.arm();
        self.messages().watch_words();
        match (self.turn(), self.is_watching()) {
            (true, _) => Sleep::No,
            (false, true) => sleep.min(Sleep::AtMost(HAZARD_RECHECK)),
            (false, false) => sleep,
        }
    }

    /// Has the next frame wake the progress task, even if that task believes the program to be polling.
    pub(crate) fn ask_for_interrupt(&mut self) {
        if (self.base.links.routes.arm_briefly() == Sleep::No) | self.turn() {
            // The turn's polls may have undone the arming.
            self.base.links.routes.arm_briefly();
            self.base.kick(Kick::IfAsleep);
        }
    }
}
