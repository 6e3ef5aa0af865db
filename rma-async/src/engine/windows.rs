//! The table of windows, the making of one, and its fences.
//!
//! A window's region is exposed from the start, and the protocols alone say who may touch it when. An
//! operation that takes the window from the program gives it back as it ends, unless it [fails](parting).

mod access;
mod drains;
mod epochs;
mod express;
mod frames;
mod inspect;

mod locks;
mod parting;
mod riders;

use rma_core::Rank;
use rma_core::collective::{Call, SyncKind};
use rma_core::control::{LOCK_WINDOWS, locks_end};
use rma_core::element::Element;
use rma_core::error::{Cause, Error, Result};
use rma_core::ids::IdMap;
use rma_core::memory::Words;
use rma_core::ops::OpId;
use rma_core::window::{Directory, Events, Locks, Pscw};
use rma_core::wire::RegionId;

pub(crate) use epochs::OWN_EPOCH;

pub(crate) use locks::{Grant, Request};

use super::State;
use super::contexts::Collective;
use super::op::{Prize, Work};
use crate::memory::{Chunk, Raw};

#[derive(Default)]
pub(super) struct Windows {
    /// Each has the number of its collective context.
    table: IdMap<Window>,
    /// Slots for lock words on the control segment: how many have been used, and those that are free again.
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
    directory: Directory<epochs::Part>,
    protocol: Protocol,
    /// Their tickets are operations.
    events: Events,
    epochs: epochs::Epochs,
    /// Locks and access epochs that the program holds or awaits.
    guards: usize,
    /// Operations that wait for an address, and those that drain.
    lookups: usize,
    drains: usize,
    /// The operation that gets the buffer, once the program has let go, and what spoilt its last epoch.
    heir: Option<(OpId, Option<Error>)>,
    parting: parting::Parting,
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

pub(crate) struct WindowWork {
    window: u64,
    task: Task,
    /// This rank's part, while the operation has the window.
    home: Option<Chunk>,
    drain: Option<Box<drains::Drain>>,
    /// The rank on which an operation of the epoch that it ends has failed.
    pub(super) failed_on: Option<Rank>,
}

enum Task {
    /// These four have the window. The first is a collective of that world.
    Create(SyncKind, u64),
    Fence(SyncKind),
    Wait,
    Free(Ending),
    /// The collective by which the ranks agree that they are done.
    Part,
    /// These three only wait, and so can be cancelled.
    Target {
        epoch: u32,
        peer: Rank,
    },
    Start,
    Lock(Request),
    /// Drains, and then releases.
    End(Option<epochs::Guarded>, Ending),
    /// Ends with this once what it had of a lock is released.
    Unlocking(Result<()>),
    /// The same for a request that has failed or has been cancelled.
    Withdrawing(Result<()>),
}

/// How the program has let go of a window, an epoch or a lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    /// By the call that ends it.
    Explicit,
    Dropped,
    Panicked,
}

impl Ending {
    /// For a value that is being dropped.
    pub(crate) fn of_drop() -> Self {
        if std::thread::panicking() { Self::Panicked } else { Self::Dropped }
    }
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

    /// Whether its failure leaves nothing undone that the program has asked for.
    pub(super) fn only_waits(&self) -> bool {
        matches!(
            self.task,
            Task::Target { .. } | Task::Start | Task::Lock(_) | Task::Withdrawing(_)
        )
    }
}

impl Windows {
    pub(super) fn has(&self, id: u64) -> bool {
        self.table.contains(id)
    }

    #[inline(always)]
    fn get(&mut self, id: u64) -> &mut Window {
        self.table.get_mut(id).expect("a window lasts while it is used")
    }
}

impl State {
    #[inline(always)]
    fn window_op(&mut self, window: u64, task: Task, home: Option<Chunk>) -> OpId {
        self.enter_op(None, None, || {
            Work::Window(WindowWork { window, task, home, drain: None, failed_on: None })
        })
    }

    #[inline(always)]
    fn window_work(&mut self, id: OpId) -> &mut WindowWork {
        let Work::Window(work) = &mut self.ops[id].work else { unreachable!("it is a window's") };
        work
    }

    /// `kind` says which mode it has.
    pub(crate) fn start_window(
        &mut self,
        world: u64,
        kind: SyncKind,
        element: Element,
        buffer: Result<Raw>,
    ) -> OpId {
        let (window, failed) = (self.contexts.next_child(world), buffer.as_ref().err().cloned());
        let id = self.window_op(window, Task::Create(kind, world), None);
        self.ops[id].buffer = buffer.ok();
        if let Err(error) = self.check_running() {
            self.complete(id, Err(error));
            return id;
        }
        let failed = self.take_cancellation(world).or(failed);
        let failed = failed.or_else(|| self.open_window(id, world, kind, element).err());
        self.enter_context(
            world,
            Collective::new(id, Call { element, ..Call::sync(kind) }, failed),
        );
        id
    }

    fn open_window(
        &mut self,
        id: OpId,
        world: u64,
        kind: SyncKind,
        element: Element,
    ) -> Result<()> {
        let (window, group) =
            (self.window_work(id).window, self.contexts.context(world).group().clone());
        self.regions.reserve()?;
        let protocol = match kind {
            SyncKind::PscwWindow => Protocol::Pscw(Pscw::new(window)),
            SyncKind::LockWindow => {
                let slot = self.take_lock_slot()?;
                let words = self
                    .regions
                    .control()
                    .lock_words(slot)
                    .expect("the control segment has every slot");
                Protocol::Locks { locks: Locks::new(window, group.member(0), words), slot }
            }
            _ => Protocol::None,
        };
        let mut buffer = self.ops[id].buffer.take();
        let own = self.expose(&mut buffer, element).expect("this rank is running, and has room");
        let new = Window {
            region: Some(own.region.id),
            directory: Directory::new(window),
            protocol,
            events: Events::default(),
            epochs: epochs::Epochs::new(),
            guards: 0,
            lookups: 0,
            drains: 0,
            heir: None,
            parting: parting::Parting::NotYet,
        };
        self.windows.table.insert(window, new);
        self.contexts.found(window, group);
        self.window_work(id).home = Some(self.home_of(window));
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

    /// This rank's part of a window that is not ruined.
    pub(crate) fn home_of(&mut self, window: u64) -> Chunk {
        self.regions.chunk(self.windows.get(window).region.expect("it is not ruined"))
    }

    /// Ends the fence epoch if one is open. `kind` says what follows.
    #[inline]
    pub(crate) fn start_fence(&mut self, window: u64, home: Chunk, kind: SyncKind) -> OpId {
        let busy = self.close_epoch(window, OWN_EPOCH);
        let enter = |state: &mut Self| state.window_op(window, Task::Fence(kind), Some(home));
        if busy.is_empty() && self.refusal.is_none() {
            return self.enter_kind(window, kind, enter);
        }
        let id = enter(self);
        match self.check_running() {
            Ok(()) => self.drain(id, busy),
            Err(error) => self.ruin(id, error),
        }
        id
    }

    #[inline(always)]
    pub(super) fn on_window_met(&mut self, id: OpId, result: Result<()>) {
        let WindowWork { window, task, .. } = self.window_work(id);
        let window = *window;
        match (task, result) {
            (&mut (Task::Create(kind, _) | Task::Fence(kind)), Ok(())) => {
                self.windows.get(window).epochs.open_own(kind);
                self.give_window(id);
            }
            (Task::Part, result) => self.on_parted(window, id, result),
            (_, result) => self.ruin(id, result.expect_err("no other task meets")),
        }
    }

    /// What an operation that has the window ends with.
    #[inline(always)]
    fn window_prize(&mut self, id: OpId) -> Prize {
        let WindowWork { window, home, .. } = self.window_work(id);
        Prize::Window(*window, home.take().expect("it has the window"))
    }

    #[inline(always)]
    fn give_window(&mut self, id: OpId) {
        let prize = self.window_prize(id);
        self.award(id, prize);
    }
}
