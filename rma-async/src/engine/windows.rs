//! A window's life: its making, its fences, and its end.
//!
//! Its region is exposed from the start, and the protocols alone say who may touch it when. An
//! operation that takes the window from the program gives it back as its prize. If one fails, nobody
//! knows any more who is inside, so the window is *ruined*: its region is revoked, and the operation
//! gives the buffer. Otherwise the region stays until every rank has freed the window or is closing.

mod drains;
mod epochs;
mod frames;
mod locks;

use std::collections::BTreeMap;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::board::{LOCK_WINDOWS, locks_end};
use rma_core::collective::{Call, Rite};
use rma_core::element::Element;
use rma_core::error::{Cause, Error, Result, invalid};
use rma_core::memory::Words;
use rma_core::ops::OpId;
use rma_core::window::{Directory, Events, Locks, Pscw, Ticket};
use rma_core::wire::{Descriptor, RegionId};

pub(crate) use epochs::OWN_EPOCH;
pub(crate) use locks::{Grant, Request};

use super::circles::Collective;
use super::op::{Op, Prize, Work};
use super::{Attachment, State};
use crate::memory::{Chunk, Raw};

#[derive(Default)]
pub(super) struct Windows {
    /// Each has the number of its circle.
    table: BTreeMap<u64, Box<Window>>,
    /// Slots for lock words on the board: how many have been used, and those that are free again.
    slots: usize,
    free_slots: Vec<usize>,
    /// The locks that this rank holds, of all windows.
    locks_held: usize,
    /// Operations whose drain waits for a thread that is still inside an access.
    watched: Vec<OpId>,
}

struct Window {
    /// `None` once it is ruined.
    region: Option<RegionId>,
    directory: Directory<Part>,
    protocol: Protocol,
    events: Events,
    /// The last ticket or epoch that was given out.
    serial: u64,
    waits: BTreeMap<Ticket, OpId>,
    epochs: BTreeMap<u64, epochs::Epoch>,
    /// What the handles of each epoch to each rank share.
    passes: BTreeMap<(u64, Rank), Arc<Attachment>>,
    /// Locks and access epochs that have not been released.
    guards: usize,
    drains: usize,
    /// The operation that gets the buffer, once the program has let go, and what spoilt its last epoch.
    heir: Option<(OpId, Option<Error>)>,
    parting: Parting,
}

/// Another rank's part, or our own.
struct Part {
    region: Descriptor,
    /// A pass that the program has no handle to, for the next epoch.
    spare: Option<Arc<Attachment>>,
}

#[allow(
    clippy::large_enum_variant,
    reason = "a window is boxed whole, and a lock takes nanoseconds"
)]
enum Protocol {
    None,
    Pscw(Pscw),
    Locks { locks: Locks<Words>, slot: usize },
}

/// The collective by which the ranks agree that they are done.
enum Parting {
    NotYet,
    Meeting,
    Over(Result<()>),
}

pub(crate) struct WindowWork {
    window: u64,
    task: Task,
    drain: Option<Box<drains::Drain>>,
    /// The rank on which an operation of the epoch that it ends has failed.
    pub(super) failed_on: Option<Rank>,
}

enum Task {
    /// These four have the window.
    Create(Rite),
    Fence(Rite),
    Wait,
    Free {
        is_awaited: bool,
    },
    Part,
    /// These three only wait, under their ticket.
    Target {
        ticket: Ticket,
        epoch: u64,
        peer: Rank,
    },
    Start {
        ticket: Ticket,
    },
    Lock {
        ticket: Ticket,
        request: Request,
    },
    /// Drains, and then releases.
    End(Option<epochs::Epoch>),
    /// Waits for the answer to a release, with what the drain has found.
    Unlocking(Result<()>),
}

/// A call that needs an entry in the operation table only if it has to wait.
pub(crate) enum Begun<T> {
    Done(Result<T>),
    Waiting(OpId),
}

impl WindowWork {
    pub(super) fn is_draining(&self) -> bool {
        self.drain.is_some()
    }
}

impl Windows {
    pub(super) fn has(&self, id: u64) -> bool {
        self.table.contains_key(&id)
    }

    #[inline(always)]
    fn get(&mut self, id: u64) -> &mut Window {
        self.table.get_mut(&id).expect("a window lasts while it is used")
    }

    fn ids(&self) -> Vec<u64> {
        self.table.keys().copied().collect()
    }

    /// Whether every release that has begun has been sent, and answered if it will be.
    pub(super) fn are_quiet(&self) -> bool {
        self.table.values().all(|window| window.is_quiet())
    }
}

impl Window {
    #[inline(always)]
    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn is_quiet(&self) -> bool {
        self.drains == 0
            && !matches!(&self.protocol, Protocol::Locks { locks, .. } if !locks.is_idle())
    }

    /// Whether the program has let go of the window, and of all that came from it.
    fn is_given_up(&self) -> bool {
        (self.heir.is_some() || self.region.is_none()) && self.guards == 0 && self.waits.is_empty()
    }
}

impl State {
    fn window_op(&mut self, window: u64, task: Task) -> OpId {
        self.ops.insert(Op::new(
            Work::Window(WindowWork { window, task, drain: None, failed_on: None }),
            None,
            None,
        ))
    }

    fn window_work(&mut self, id: OpId) -> &mut WindowWork {
        let Work::Window(work) = &mut self.ops[id].work else { unreachable!("it is a window's") };
        work
    }

    /// `rite` says which mode it has.
    pub(crate) fn start_window(
        &mut self,
        world: u64,
        rite: Rite,
        element: Element,
        buffer: Result<Raw>,
    ) -> OpId {
        let (window, failed) = (self.circles.next_child(world), buffer.as_ref().err().cloned());
        let id = self.window_op(window, Task::Create(rite));
        self.ops[id].buffer = buffer.ok();
        if let Err(error) = self.check_running() {
            self.complete(id, Err(error));
            return id;
        }
        let failed = failed.or_else(|| self.open_window(id, world, rite, element).err());
        self.enter_circle(world, Collective::new(id, Call { element, ..Call::rite(rite) }, failed));
        id
    }

    fn open_window(&mut self, id: OpId, world: u64, rite: Rite, element: Element) -> Result<()> {
        let (window, group) =
            (self.window_work(id).window, self.circles.circle(world).group().clone());
        self.regions.reserve()?;
        let protocol = match rite {
            Rite::PscwWindow => Protocol::Pscw(Pscw::new(window)),
            Rite::LockWindow => {
                let slot = self.take_lock_slot()?;
                let words =
                    self.regions.board().lock_words(slot).expect("the board has every slot");
                Protocol::Locks { locks: Locks::new(window, group.member(0), words), slot }
            }
            _ => Protocol::None,
        };
        let mut buffer = self.ops[id].buffer.take();
        let own = self.expose(&mut buffer, element).expect("this rank is running, and has room");
        let (events, serial, waits, epochs, passes, guards, drains, heir) = Default::default();
        let (region, directory, parting) =
            (Some(own.region.id), Directory::new(window), Parting::NotYet);
        let new = Window {
            region,
            directory,
            protocol,
            events,
            serial,
            waits,
            epochs,
            passes,
            guards,
            drains,
            heir,
            parting,
        };
        self.windows.table.insert(window, Box::new(new));
        self.circles.found(window, group);
        Ok(())
    }

    fn take_lock_slot(&mut self) -> Result<usize> {
        let Windows { slots, free_slots, .. } = &mut self.windows;
        if let Some(slot) = free_slots.pop() {
            return Ok(slot);
        } else if *slots == LOCK_WINDOWS {
            let why = format!(
                "this rank already has {LOCK_WINDOWS} windows with locks, which is the limit"
            );
            return Err(Cause::Limit(why).into());
        }
        self.regions.back(locks_end(*slots)..locks_end(*slots + 1))?;
        *slots += 1;
        Ok(*slots - 1)
    }

    /// This rank's part of a window that the program has, or holds a lock of.
    pub(crate) fn home_of(&mut self, window: u64) -> Chunk {
        self.regions.chunk(self.windows.get(window).region.expect("it is not ruined"))
    }

    /// Ends the fence epoch if one is open. `rite` says what follows.
    pub(crate) fn start_fence(&mut self, window: u64, rite: Rite) -> OpId {
        let id = self.window_op(window, Task::Fence(rite));
        let (_, busy) = self.close_epoch(window, OWN_EPOCH);
        match self.check_running() {
            Ok(()) => self.drain(id, busy),
            Err(error) => self.ruin(id, error),
        }
        id
    }

    pub(super) fn on_window_met(&mut self, id: OpId, result: Result<()>) {
        let WindowWork { window, task, .. } = self.window_work(id);
        let window = *window;
        match (task, result) {
            (Task::Part, result) => {
                self.complete(id, Ok(()));
                if let Some(this) = self.windows.table.get_mut(&window) {
                    this.parting = Parting::Over(result);
                }
                self.review_window(window);
            }
            (&mut (Task::Create(rite) | Task::Fence(rite)), Ok(())) => {
                self.windows.get(window).open_own_epoch(rite);
                self.award(id, Prize::Window(window));
            }
            (_, Ok(())) => unreachable!("no other task meets"),
            (_, Err(error)) => self.ruin(id, error),
        }
    }

    /// Fails an operation that has the window.
    fn ruin(&mut self, id: OpId, error: Error) {
        let window = self.window_work(id).window;
        let Some(this) = self.windows.table.get_mut(&window) else {
            return self.complete(id, Err(error));
        };
        this.parting = Parting::Over(Err(error.clone()));
        let region = this.region.take().expect("it is ruined once");
        self.stop_circle(window, error.clone());
        self.bequeath(region, id, Err(error));
        self.review_window(window);
    }

    fn bequeath(&mut self, region: RegionId, heir: OpId, result: Result<()>) {
        self.ops[heir].work = Work::Revoke { retired: None };
        self.end_region(region.index as usize, Some(heir), result);
    }

    pub(crate) fn start_free(&mut self, window: u64) -> Result<OpId> {
        let this = self.windows.get(window);
        let awaits_guard = |&id: &OpId| {
            matches!(
                &self.ops[id].work,
                Work::Window(WindowWork { task: Task::Start { .. } | Task::Lock { .. }, .. })
            )
        };
        // Those that are draining have been let go.
        if this.guards > this.drains || this.waits.values().any(awaits_guard) {
            self.drop_window(window);
            return Err(invalid(
                "a window cannot be freed while this rank holds or awaits a lock or an access epoch of it; end those first",
            ));
        }
        Ok(self.give_up_window(window, true))
    }

    pub(crate) fn drop_window(&mut self, window: u64) {
        let id = self.give_up_window(window, false);
        self.abandon(id);
    }

    fn give_up_window(&mut self, window: u64, is_awaited: bool) -> OpId {
        let id = self.window_op(window, Task::Free { is_awaited });
        let (_, busy) = self.close_epoch(window, OWN_EPOCH);
        self.drain(id, busy);
        id
    }

    /// Takes the next step towards its end, if one is due.
    fn wind_up(&mut self, window: u64) {
        let has_flushed = self.has_flushed();
        let Some(this) = self.windows.table.get_mut(&window).filter(|this| this.is_quiet()) else {
            return;
        };
        match &this.parting {
            Parting::NotYet if has_flushed || this.is_given_up() => {
                this.parting = Parting::Meeting;
                let failed = this.heir.as_ref().and_then(|(_, spoilt)| spoilt.clone());
                let id = self.window_op(window, Task::Part);
                self.abandon(id);
                self.leave_epochs(window);
                self.enter_circle(window, Collective::new(id, Call::rite(Rite::Free), failed));
            }
            Parting::Over(result) if this.is_given_up() => {
                let result = result.clone();
                self.remove_window(window, result);
            }
            _ => {}
        }
    }

    fn leave_epochs(&mut self, window: u64) {
        let fault = self.why_left(window);
        let this = self.windows.get(window);
        if let Protocol::Pscw(pscw) = &mut this.protocol {
            pscw.leave(fault, &mut this.events);
        }
        self.review_window(window);
    }

    fn remove_window(&mut self, window: u64, result: Result<()>) {
        let fault = self.why_left(window);
        let mut this = self.windows.table.remove(&window).expect("it is removed once");
        match &mut this.protocol {
            Protocol::Pscw(pscw) => pscw.leave(fault, &mut this.events),
            Protocol::Locks { locks, slot } => {
                locks.retire(fault, &mut this.events);
                // Unless all have agreed that they are done, some may yet use their seats.
                let is_free = result.is_ok() || !locks.has_given_seats();
                self.windows.free_slots.extend(is_free.then_some(*slot));
            }
            Protocol::None => {}
        }
        self.send_last_words(this.events);
        self.leave_circle(window);
        if let (Some(region), Some((heir, spoilt))) = (this.region, this.heir) {
            self.bequeath(region, heir, spoilt.map_or(result, Err));
        }
    }

    /// This rank is closing, which ends the waits for locks, posts and addresses.
    pub(super) fn stop_windows(&mut self, error: &Error) {
        for window in self.windows.ids() {
            let waits =
                self.windows.table.get(&window).into_iter().flat_map(|this| this.waits.values());
            for id in waits.copied().collect::<Vec<_>>() {
                if self.ops.is_unfinished(id) {
                    self.cancel_window_wait(id, Err(error.clone()));
                }
            }
            if self.has_flushed() && self.windows.has(window) {
                self.leave_epochs(window);
            }
        }
    }
}
