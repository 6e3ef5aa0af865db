//! Windows: making one, its fences, its epochs and its locks.
//!
//! A window's region is exposed from the start, and the [protocols](rma_core::window) alone say who may
//! touch it when. An operation that takes the window from the program gives it back as it ends, unless
//! it [fails](freeing).

mod drains;
mod epochs;
mod frames;
mod freeing;
mod inspect;
mod locks;
mod piggyback;
mod pscw;

use std::sync::Arc;

use rma_core::Rank;
use rma_core::collective::{Intent, SyncKind};
use rma_core::element::Element;
use rma_core::error::{Error, Result};
use rma_core::fault::Fault;
use rma_core::ids::IdMap;
use rma_core::memory::Words;
use rma_core::ops::OpId;
use rma_core::ranks::RankMap;
use rma_core::window::{Directory, Events, Locks, Pscw};
use rma_core::wire::RegionId;
use slab::Slab;
use smallvec::SmallVec;

use drains::Drain;
pub(crate) use epochs::OWN_EPOCH;
use epochs::{Epochs, Guarded, RankPart};
use freeing::Parting;
use locks::KeptGuard;
pub(crate) use locks::{Grant, LockRequest};

use crate::engine::base::{Base, Errors, Handler, Op, OperationKind, Part, Pending, Service, Spin};
use crate::engine::collective::{Collective, CollectiveState, Collectives};
use crate::engine::group::GroupState;
use crate::engine::message::MessageState;
use crate::engine::region::{Attachment, RegionState, Regions};
use crate::engine::rma::{Rma, RmaState};
use crate::memory::{Chunk, Raw};

#[derive(Default)]
pub(crate) struct WindowState {
    requests: Slab<WindowRequest>,
    /// Each window has the number of its collective context.
    table: IdMap<Window>,
    /// How many sets of lock words in the control segment have been used, and those that are free again.
    lock_sets: usize,
    free_lock_sets: Vec<usize>,
    /// How many locks this rank holds, of all windows.
    locks_held: usize,
    /// The operations whose drain waits for a thread that is still inside an access.
    watched: Vec<OpId>,
}

struct Window {
    /// `None` once the window is ruined.
    region: Option<RegionId>,
    directory: Directory<RankPart>,
    protocol: Protocol,
    /// The tickets of these events are operations.
    events: Events,
    epochs: Epochs,
    kept: RankMap<SmallVec<[KeptGuard; 1]>>,
    /// How many locks and access epochs the program holds or awaits.
    guards: usize,
    /// How many operations wait for an address, and how many drain.
    lookups: usize,
    drains: usize,
    /// Once the program has let go: the operation that gets the buffer, and what spoilt the last epoch.
    heir: Option<(OpId, Option<Error>)>,
    parting: Parting,
}
#[allow(clippy::large_enum_variant, reason = "a box would put a load before each lock")]
enum Protocol {
    None,
    Pscw(Pscw),
    Locks { locks: Locks<Words>, set: usize },
}

struct WindowRequest {
    window: u64,
    task: Task,
    /// This rank's part, while the operation has the window.
    home: Option<Chunk>,
    drain: Option<Box<Drain>>,
}

enum Task {
    /// These four have the window. The first is a collective of the world with this number.
    Create(SyncKind, u64),
    Fence(SyncKind),
    Wait,
    Free(Ending),
    /// The collective by which the ranks agree that they are done with the window.
    Part,
    /// These three only wait, and so can be cancelled.
    Target {
        epoch: u32,
        peer: Rank,
    },
    Start,
    Lock(LockRequest),
    /// Drains an epoch, and then releases its guard.
    End(Option<Guarded>, Ending),
    /// Ends with this result once the owner has answered a release.
    Unlocking(Result<()>),
    /// Has succeeded. What it holds is given back if no future takes it.
    Granted(Option<Granted>),
}

/// The result of an operation that gives the window back: its number, and this rank's part.
pub(crate) struct Home(pub(crate) u64, pub(crate) Chunk);

/// The result of a wait for a target, a start or a lock.
pub(crate) enum Granted {
    Target(Arc<Attachment>),
    /// A window, and the number of an epoch of it.
    Epoch(u64, u32),
    Lock(Grant),
    /// A try has found the lock taken.
    Nothing,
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
    /// The ending of a value that is being dropped.
    pub(crate) fn of_drop() -> Self {
        if std::thread::panicking() { Self::Panicked } else { Self::Dropped }
    }
}

/// A call that needs an entry in the operation table only if it has to wait.
pub(crate) enum Begun<T> {
    Done(Result<T>),
    Waiting(OpId),
}

pub(crate) struct Windows<'a> {
    pub(crate) base: &'a mut Base,
    pub(crate) regions: &'a mut RegionState,
    pub(crate) rma: &'a mut RmaState,
    pub(crate) groups: &'a mut GroupState,
    pub(crate) messages: &'a mut MessageState,
    pub(crate) collectives: &'a mut CollectiveState,
    pub(crate) own: &'a mut WindowState,
}

impl WindowState {
    #[inline(always)]
    fn get(&mut self, id: u64) -> &mut Window {
        self.table.get_mut(id).expect("a window lasts while it is used")
    }

    #[inline(always)]
    fn start(&mut self, base: &mut Base, window: u64, task: Task, home: Option<Chunk>) -> OpId {
        let (kind, errors) = match task {
            Task::Create(..) | Task::Free(_) | Task::Part => {
                (OperationKind::Window, Errors::Deferred)
            }
            Task::Target { .. } => (OperationKind::Attach, Errors::Ignored),
            Task::Start => (OperationKind::Epoch, Errors::Ignored),
            Task::Lock(_) => (OperationKind::Lock, Errors::Ignored),
            _ => (OperationKind::Epoch, Errors::Deferred),
        };
        let key = self.requests.insert(WindowRequest { window, task, home, drain: None });
        base.ops.insert(Op { errors, ..Op::new(Service::Window, key, kind, None) })
    }
}

impl Windows<'_> {
    fn regions(&mut self) -> Regions<'_> {
        Regions { base: self.base, own: self.regions }
    }

    fn rma(&mut self) -> Rma<'_> {
        Rma { base: self.base, regions: self.regions, own: self.rma }
    }

    #[inline(always)]
    fn collectives(&mut self) -> Collectives<'_> {
        Collectives {
            base: self.base,
            regions: self.regions,
            rma: self.rma,
            groups: self.groups,
            messages: self.messages,
            own: self.collectives,
        }
    }

    #[inline]
    fn start(&mut self, window: u64, task: Task, home: Option<Chunk>) -> OpId {
        self.own.start(self.base, window, task, home)
    }

    #[inline]
    fn request(&mut self, id: OpId) -> &mut WindowRequest {
        &mut self.own.requests[self.base.key(id)]
    }

    fn grant(&mut self, id: OpId, granted: Granted) {
        self.request(id).task = Task::Granted(Some(granted));
        self.base.complete(id, Ok(()));
    }

    fn why_left(&self, window: u64) -> Fault {
        self.collectives.why_left(window, self.base.rank)
    }

    pub(crate) fn take_granted(&mut self, id: OpId) -> Option<Granted> {
        Some(if let Task::Granted(granted) = &mut self.request(id).task {
            granted.take()?
        } else {
            Granted::Nothing
        })
    }

    #[inline]
    pub(crate) fn take_home(&mut self, id: OpId) -> Option<Home> {
        let WindowRequest { window, home, .. } = self.request(id);
        Some(Home(*window, home.take()?))
    }

    /// Makes a window, as a collective of `world`. `kind` says which mode the window has.
    pub(crate) fn start_create(
        &mut self,
        world: u64,
        kind: SyncKind,
        element: Element,
        buffer: Result<Raw>,
    ) -> OpId {
        let (window, failed) = (self.collectives.next_child(world), buffer.as_ref().err().cloned());
        let id = self.start(window, Task::Create(kind, world), None);
        self.base.ops[id].buffer = buffer.ok();
        if let Err(error) = self.base.check_running() {
            self.base.complete(id, Err(error));
            return id;
        }
        let failed = self.collectives.take_cancellation(world, self.base.rank).or(failed);
        let failed = failed.or_else(|| self.open(id, window, world, kind, element).err());
        self.collectives()
            .enter(world, Collective::new(id, Intent::sync(kind).of(element), failed));
        id
    }

    fn open(
        &mut self,
        id: OpId,
        window: u64,
        world: u64,
        kind: SyncKind,
        element: Element,
    ) -> Result<()> {
        let group = self.collectives.group(world);
        self.regions.reserve()?;
        let protocol = match kind {
            SyncKind::PscwWindow => Protocol::Pscw(Pscw::new(window)),
            SyncKind::LockWindow => {
                let set = self.take_lock_set()?;
                let words =
                    self.base.control.lock_words(set).expect("the control segment has every set");
                Protocol::Locks { locks: Locks::new(window, group.member(0), words), set }
            }
            _ => Protocol::None,
        };
        let mut buffer = self.base.ops[id].buffer.take();
        let own = self
            .regions()
            .expose(&mut buffer, element)
            .expect("this rank is running, and has room");
        let (events, kept, guards, lookups, drains, heir, parting) = Default::default();
        let (region, directory, epochs) =
            (Some(own.region.id), Directory::new(window), Epochs::new());
        self.own.table.insert(
            window,
            Window {
                region,
                directory,
                protocol,
                events,
                epochs,
                kept,
                guards,
                lookups,
                drains,
                heir,
                parting,
            },
        );
        self.collectives.found(window, group, false);
        self.request(id).home = Some(self.home_of(window));
        Ok(())
    }

    /// This rank's part of a window that is not ruined.
    pub(crate) fn home_of(&mut self, window: u64) -> Chunk {
        self.regions.chunk(self.own.get(window).region.expect("the window is not ruined"))
    }

    /// Ends the fence epoch if one is open. `kind` says what follows.
    #[inline(always)]
    pub(crate) fn start_fence(&mut self, window: u64, home: Chunk, kind: SyncKind) -> OpId {
        let busy = self.close_epoch(window, OWN_EPOCH);
        if busy.is_empty() && self.base.refusal.is_none() {
            let Self { base, regions, rma, groups, messages, collectives, own } = self;
            let start = |base: &mut Base| own.start(base, window, Task::Fence(kind), Some(home));
            return Collectives { base, regions, rma, groups, messages, own: collectives }
                .enter_sync(window, kind, start);
        }
        let id = self.start(window, Task::Fence(kind), Some(home));
        match self.base.check_running() {
            Ok(()) => self.drain(id, busy),
            Err(error) => self.ruin(id, error),
        }
        id
    }

    /// The collective of `id` has ended.
    pub(crate) fn on_met(&mut self, id: OpId, result: Result<()>) {
        let &mut WindowRequest { window, ref task, .. } = self.request(id);
        match (task, result) {
            (&(Task::Create(kind, _) | Task::Fence(kind)), Ok(())) => {
                self.own.get(window).epochs.open_own(kind);
                self.base.complete(id, Ok(()));
            }
            (Task::Part, result) => self.on_parted(window, id, result),
            (_, result) => self.ruin(id, result.expect_err("no other task has a collective")),
        }
    }

    /// Spins for the end of `id` if it is a fence. If the fence succeeds, the operation is freed and its result returned.
    #[inline(always)]
    pub(crate) fn express(&mut self, id: OpId, spin: &mut Spin<'_>) -> Option<Home> {
        (self.base.ops[id].service == Service::Window && self.base.is_express(id)).then_some(())?;
        let key = self.base.key(id);
        let WindowRequest { window, task: Task::Fence(kind), .. } = self.own.requests[key] else {
            return None;
        };
        self.collectives().express(window, id, spin).then_some(())?;
        self.own.get(window).epochs.open_own(kind);
        self.base.ops.vacate(id);
        Some(Home(window, self.own.requests.remove(key).home.expect("a fence has the window")))
    }
}

impl Handler for Windows<'_> {
    fn cancel(&mut self, id: OpId) {
        self.cancel_wait(id, Ok(()));
    }

    fn fail(&mut self, id: OpId, error: Error) {
        self.base.complete(id, Err(error));
    }

    fn on_part(&mut self, id: OpId, _part: &mut Part) {
        self.on_drain_flushed(id);
    }

    #[inline]
    fn release(&mut self, key: usize) {
        match self.own.requests.remove(key) {
            WindowRequest { window, home: Some(_), .. } => {
                self.drop_window(window, Ending::Dropped)
            }
            WindowRequest { task: Task::Granted(Some(Granted::Epoch(window, epoch))), .. } => {
                self.give_back_epoch(window, epoch)
            }
            WindowRequest { task: Task::Granted(Some(Granted::Lock(grant))), .. } => {
                self.drop_lock(grant)
            }
            _ => {}
        }
    }

    fn inspect(&mut self, id: OpId, pending: &mut Pending) -> Option<&'static str> {
        self.inspect_request(id, pending)
    }
}
