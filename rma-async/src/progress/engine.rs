//! What threads share of one lane, and the lock on its driver.

use std::cell::Cell;
use std::mem::take;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};

use rma_core::Rank;
use rma_core::contain::contain;
use rma_core::control::ControlSegment;
use rma_core::error::Result;
use rma_launch::Member;
use rma_os::mutex::{Held, Mutex};

use super::alarm::Alarms;
use super::fork::Ancestry;
use super::lanes::{Lanes, Opener};
use super::parker::Parker;
use super::places::Places;
use super::spin::Spinning;
use crate::engine::base::{BlockUse, Identity, Kick, Mail, Moment, Pending};
use crate::engine::driver::{Driver, Offload, Parts, list_pending, obey, on_report};
use crate::engine::rma::HoldingBatches;
use crate::memory::{Counters, Heap};
use crate::network::Network;
use crate::settings::Settings;

thread_local! {
    static HAS_WOKEN: Cell<bool> = const { Cell::new(false) };
}

/// Whether an engine has woken a task from this thread since the last call.
pub(crate) fn has_woken_a_task() -> bool {
    HAS_WOKEN.replace(false)
}

type HostOf = dyn Fn(Rank) -> Result<String> + Send + Sync;

pub(crate) struct Engine {
    pub(crate) rank: Rank,
    pub(crate) size: Rank,
    /// The number in this rank's tokens.
    pub(crate) incarnation: u64,
    pub(crate) settings: Settings,
    pub(crate) heap: Arc<Heap>,
    pub(crate) transport_name: String,
    pub(crate) launcher: Option<Arc<Member>>,
    /// The other ranks, when they are in this process.
    pub(crate) siblings: OnceLock<Vec<Weak<Engine>>>,
    /// Asks the launcher for a rank's host, in a job that has several. That blocks.
    pub(crate) host_of: OnceLock<Arc<HostOf>>,
    pub(crate) is_simulated: bool,
    /// The first lane knows the others, and each of those knows the first.
    pub(super) lanes: Lanes,
    first_lane: Weak<Engine>,
    /// Held while a transport for connections is opened.
    pub(crate) opening: std::sync::Mutex<()>,
    /// What connections may use. Finding that out may load libfabric, so it waits for the first one over TCP.
    pub(crate) network: OnceLock<Network>,
    pub(crate) counters: Counters,
    pub(crate) batches: Arc<HoldingBatches>,
    pub(crate) wake_ups: AtomicU64,
    pub(crate) places: Places,
    pub(super) parker: Arc<Parker>,
    /// Whether there is a progress task that a future can leave its waiting to.
    pub(super) has_background: AtomicBool,
    /// A future that polls sets this, and the progress task clears it. It is a hint, and orders nothing.
    pub(super) is_polled: AtomicBool,
    pub(super) ancestry: Ancestry,
    pub(super) state: Mutex<Locked>,
}

pub(super) struct Locked {
    pub(super) driver: Driver,
    spinning: Spinning,
    pub(super) alarms: Alarms,
    /// The thread that started the latest one-sided operation.
    pub(super) last_thread: usize,
}

impl Engine {
    /// A further lane is given the `first`.
    pub(super) fn new(
        parts: Parts,
        opener: Option<Opener>,
        first: Weak<Self>,
    ) -> Result<Arc<Self>> {
        let Identity { rank, size, incarnation, settings, heap, .. } = parts.identity.clone();
        let parker = Arc::new(Parker::new()?);
        let engine = Self {
            rank,
            size,
            incarnation: incarnation.wrapping_add(rank.into()),
            heap,
            transport_name: parts.routes.name(),
            launcher: parts.launcher.clone(),
            siblings: OnceLock::new(),
            host_of: OnceLock::new(),
            is_simulated: parts.is_simulated,
            lanes: Lanes::new(opener, &settings),
            settings,
            first_lane: first,
            opening: Default::default(),
            network: OnceLock::new(),
            counters: Counters(ControlSegment::new(parts.control.words())),
            batches: Arc::default(),
            wake_ups: 0.into(),
            places: Places::default(),
            parker: parker.clone(),
            has_background: false.into(),
            is_polled: false.into(),
            ancestry: Ancestry::new(),
            state: Mutex::new(Locked {
                driver: Driver::new(parts, parker.into()),
                spinning: Spinning::default(),
                alarms: Alarms::default(),
                last_thread: 0,
            }),
        };
        Ok(Arc::new(engine).pause_at_fork())
    }

    /// This lane, which is the first, and the others.
    pub(crate) fn all_lanes(&self) -> impl Iterator<Item = &Engine> {
        [self].into_iter().chain(self.lanes.others().map(|lane| &**lane))
    }

    /// `None` if this is the first.
    pub(super) fn first_lane(&self) -> Option<Arc<Engine>> {
        self.first_lane.upgrade()
    }

    pub(super) fn siblings(&self) -> impl Iterator<Item = Arc<Engine>> {
        self.siblings.get().into_iter().flatten().filter_map(Weak::upgrade)
    }

    pub(super) fn try_lock(&self) -> Option<Guard<'_>> {
        self.state.try_lock().map(|state| Guard { engine: self, state: Some(state) })
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_> {
        Guard {
            engine: self,
            state: Some(self.state.try_lock().unwrap_or_else(|| self.lock_slowly())),
        }
    }

    /// Calls `call` under the lock. The release is inline, unlike that of a guard which is dropped.
    #[inline(always)]
    pub(crate) fn locked<R>(&self, call: impl FnOnce(&mut Guard<'_>) -> R) -> R {
        let mut guard = self.lock();
        let result = call(&mut guard);
        guard.unlock();
        result
    }

    /// The operations of all lanes that are unfinished, oldest first.
    pub(crate) fn pending(&self) -> Vec<Pending> {
        let (now, mut list) = (Moment::now(), Vec::new());
        self.all_lanes().for_each(|lane| list_pending(&mut lane.lock(), now, &mut list));
        list.sort_by_key(|pending| std::cmp::Reverse(pending.age));
        list
    }

    /// Counts operations on `peer`. The link of a connection counts its bytes itself.
    #[inline(always)]
    pub(crate) fn count(&self, peer: Rank, operations: usize, bytes: usize) {
        self.counters.add(operations, if peer < self.size { bytes } else { 0 });
    }

    /// Drops a share of a block's use.
    #[inline]
    pub(crate) fn let_go(&self, block: BlockUse) {
        block.into_last().inspect(|&block| self.lock().alloc().release_block(block));
    }

    /// Lets the driver finish, releases the lock, and then does what must not happen under it.
    #[inline(never)]
    pub(super) fn release(&self, mut state: Held<'_, Locked>) {
        state.driver.drain();
        if !state.driver.base.after.is_due {
            return;
        }
        let after = take(&mut state.driver.base.after);
        let has_mail = !after.mail.is_empty();
        if has_mail {
            self.lanes.deliveries.fetch_add(1, Relaxed);
        }
        drop(state);
        // Buffers are freed first, so that a future that is woken finds the memory free.
        drop(after.buffers);
        after.mail.into_iter().for_each(|mail| self.deliver(mail));
        if has_mail {
            self.lanes.deliveries.fetch_sub(1, Release); // pairs with the load in `lock_lane`
        }
        match after.kick {
            Kick::No => {}
            Kick::IfAsleep => self.parker.kick_if_asleep(),
            Kick::Now => self.parker.kick(),
        }
        for waker in after.first_waker.into_iter().chain(after.wakers) {
            HAS_WOKEN.set(true);
            contain(|| waker.wake());
        }
        after.stale_wakers.into_iter().for_each(|waker| _ = contain(|| drop(waker)));
        if let Some(exit) = after.left {
            self.siblings().for_each(|sibling| sibling.lock().groups().on_gone(self.rank, exit));
        }
    }

    #[cold]
    fn deliver(&self, mail: Mail) {
        match mail {
            Mail::Order(count, order) => self
                .lanes
                .others()
                .take(count)
                .for_each(|lane| obey(&mut lane.lock(), order.clone())),
            Mail::Report(report) => {
                _ = self.first_lane().map(|first| on_report(&mut first.lock(), report))
            }
        }
    }
}

pub(crate) struct Guard<'a> {
    pub(super) engine: &'a Engine,
    /// `None` only while the guard is dropped.
    state: Option<Held<'a, Locked>>,
}

impl<'a> Guard<'a> {
    #[inline(always)]
    pub(super) fn state(&mut self) -> &mut Locked {
        self.state.as_mut().expect("the lock is held until the guard is dropped")
    }

    #[inline(always)]
    pub(super) fn spinning(&mut self) -> &mut Spinning {
        &mut self.state().spinning
    }

    /// Releases the lock, does the work, and takes the lock again.
    pub(super) fn offload(self, work: Offload) -> Self {
        let engine = self.engine;
        drop(self);
        work.run(&engine.heap, || engine.lock())
    }

    /// Drops the guard inline. Left to itself, the compiler makes a call of that.
    #[inline(always)]
    pub(crate) fn unlock(mut self) {
        self.release();
        std::mem::forget(self);
    }

    #[inline(always)]
    fn release(&mut self) {
        if let Some(state) = self.state.take()
            && (state.driver.base.needs_drain || state.driver.base.after.is_due)
        {
            self.engine.release(state);
        }
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.release();
    }
}

impl Deref for Guard<'_> {
    type Target = Driver;

    #[inline(always)]
    fn deref(&self) -> &Driver {
        &self.state.as_ref().expect("the lock is held until the guard is dropped").driver
    }
}

impl DerefMut for Guard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Driver {
        &mut self.state().driver
    }
}
