//! What threads share, the lock on the state, and what is put off until that lock is released.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;

use rma_core::Rank;
use rma_core::contain::contain;
use rma_core::control::ControlSegment;
use rma_core::error::Result;
use rma_core::transport::Transport;
use rma_launch::Member;
use rma_shm::SharedWords;

use super::batches::HoldingBatches;
use super::deferred::DeferredErrors;
use super::fork::Ancestry;
use super::lanes::{Lanes, Opener};
use super::mail::Mail;
use super::mutex::{Held, Mutex};
use super::{Exit, State};
use crate::diagnosis::Counters;
use crate::memory::{Heap, Raw};
use crate::progress::{Crew, Parker};
use crate::settings::Settings;

/// What bootstrap gives an engine.
pub(crate) struct Parts {
    pub(crate) rank: Rank,
    pub(crate) size: Rank,
    /// Names the job in tokens.
    pub(crate) incarnation: u64,
    /// The number of the job's own collective context.
    pub(crate) context: u64,
    pub(crate) settings: Settings,
    pub(crate) control: SharedWords,
    pub(crate) transport: Box<dyn Transport>,
    /// Present if further lanes would be of use.
    pub(crate) opener: Option<Opener>,
    pub(crate) launcher: Option<Arc<Member>>,
    /// Whether the launcher or the siblings tell of ranks that are gone.
    pub(crate) hears_of_deaths: bool,
    pub(crate) is_simulated: bool,
}

pub(crate) struct Engine {
    pub(crate) rank: Rank,
    pub(crate) size: Rank,
    /// What its tokens carry.
    pub(crate) incarnation: u64,
    pub(crate) settings: Settings,
    pub(crate) heap: Arc<Heap>,
    pub(crate) transport_name: String,
    pub(crate) launcher: Option<Arc<Member>>,
    /// The other ranks, when they are in this process.
    pub(crate) siblings: OnceLock<Vec<Weak<Engine>>>,
    pub(crate) is_simulated: bool,
    /// The first lane has the others, and each of those has the first.
    pub(crate) lanes: Lanes,
    first_lane: Weak<Engine>,
    /// Held while a transport for connections is opened.
    pub(crate) opening: std::sync::Mutex<()>,
    pub(crate) counters: Counters,
    pub(crate) batches: Arc<HoldingBatches>,
    deferred: Arc<DeferredErrors>,
    pub(crate) wake_ups: AtomicU64,
    pub(crate) crew: Crew,
    pub(crate) parker: Arc<Parker>,

    /// Whether there is a progress task that a future can leave its waiting to.
    pub(crate) has_background: AtomicBool,
    /// Set by a future that polls, and cleared by the progress task. It is a hint, and orders nothing.
    pub(crate) is_polled: AtomicBool,
    pub(super) ancestry: Ancestry,
    pub(super) state: Mutex<State>,
}

impl Engine {
    /// A further lane is given its number, and the first.
    pub(super) fn new(mut parts: Parts, further: Option<(usize, &Arc<Self>)>) -> Result<Arc<Self>> {
        let (lane, first) = further.unzip();
        let heap =
            first.map_or_else(|| Heap::new(parts.settings.heap_limit), |first| first.heap.clone());
        let parker = Arc::new(Parker::new()?);
        let deferred = first.map_or_else(Arc::default, |first| first.deferred.clone());
        Ok(Arc::new(Self {
            rank: parts.rank,
            size: parts.size,
            incarnation: parts.incarnation.wrapping_add(parts.rank.into()),
            opening: Default::default(),
            settings: parts.settings.clone(),
            heap: heap.clone(),
            transport_name: parts.transport.name().into(),
            launcher: parts.launcher.clone(),
            siblings: OnceLock::new(),
            is_simulated: parts.is_simulated,
            lanes: Lanes::new(parts.opener.take(), &parts.settings),
            first_lane: first.map_or_else(Weak::new, Arc::downgrade),
            counters: Counters(ControlSegment::new(parts.control.words())),
            batches: Arc::default(),
            deferred: deferred.clone(),
            wake_ups: 0.into(),
            crew: Crew::default(),
            parker: parker.clone(),

            has_background: false.into(),
            is_polled: false.into(),
            ancestry: Ancestry::new(),
            state: Mutex::new(State::new(parts, lane.unwrap_or(0), heap, deferred, parker.into())?),
        })
        .pause_at_fork())
    }

    /// This, which is the first, and the others.
    pub(crate) fn all_lanes(&self) -> impl Iterator<Item = &Engine> {
        [self].into_iter().chain(self.lanes.others().map(|lane| &**lane))
    }

    /// `None` if this is the first.
    pub(crate) fn first_lane(&self) -> Option<Arc<Engine>> {
        self.first_lane.upgrade()
    }

    #[inline(always)]
    pub(crate) fn try_lock(&self) -> Option<Guard<'_>> {
        self.state.try_lock().map(|state| Guard { engine: self, state: Some(state) })
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_> {
        Guard {
            engine: self,
            state: Some(self.state.try_lock().unwrap_or_else(|| self.lock_slowly())),
        }
    }

    /// Whether another thread waits for the lock. A future that spins under it then gives way.
    #[inline(always)]
    pub(crate) fn is_contended(&self) -> bool {
        self.state.is_contended()
    }

    pub(crate) fn siblings(&self) -> impl Iterator<Item = Arc<Engine>> {
        self.siblings.get().into_iter().flatten().filter_map(Weak::upgrade)
    }
}

/// How badly the progress task is needed.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kick {
    #[default]
    No,
    /// There is something that it must look after before it next sleeps without a timer.
    IfAsleep,
    Now,
}

/// Work for when the lock is released. A waker may run any code, even as it is dropped, and
/// freeing a buffer may take a system call.
#[derive(Default)]
pub(super) struct After {
    /// Whether any other field is set. The common case costs one test.
    pub(super) is_due: bool,
    /// Outboxes, the loopback or a close have steps to take first.
    pub(super) is_unsettled: bool,
    /// Kept apart so that waking one future allocates nothing.
    first_waker: Option<Waker>,
    wakers: Vec<Waker>,
    stale_wakers: Vec<Waker>,
    buffers: Vec<Raw>,
    mail: Vec<Mail>,
    kick: Kick,
    /// This rank has left without the others.
    left: Option<Exit>,
}

impl State {
    pub(crate) fn wake(&mut self, waker: Waker) {
        self.after.is_due = true;
        if let Some(other) = self.after.first_waker.replace(waker) {
            self.after.wakers.push(other);
        }
    }

    pub(crate) fn has_woken(&self) -> bool {
        self.after.first_waker.is_some()
    }

    pub(crate) fn drop_waker(&mut self, waker: Option<Waker>) {
        self.after.is_due |= waker.is_some();
        self.after.stale_wakers.extend(waker);
    }

    pub(super) fn free(&mut self, buffer: Option<Raw>) {
        self.after.is_due |= buffer.is_some();
        self.after.buffers.extend(buffer);
    }

    pub(super) fn mail(&mut self, mail: Mail) {
        self.after.is_due = true;
        self.after.mail.push(mail);
    }

    pub(super) fn has_mail(&self) -> bool {
        !self.after.mail.is_empty()
    }

    pub(crate) fn kick(&mut self, kick: Kick) {
        self.after.is_due = true;
        self.after.kick = self.after.kick.max(kick);
    }

    #[inline(always)]
    pub(super) fn unsettle(&mut self) {
        self.after.is_due = true;
        self.after.is_unsettled = true;
    }

    pub(super) fn tell_siblings(&mut self, exit: Exit) {
        self.after.is_due = true;
        self.after.left = Some(exit);
    }
}

pub(crate) struct Guard<'a> {
    engine: &'a Engine,
    state: Option<Held<'a, State>>,
}

impl Engine {
    #[inline(never)]
    pub(super) fn release(&self, mut state: Held<'_, State>) {
        state.settle();
        let after = std::mem::take(&mut state.after);
        drop(state);
        // Freed first, so that a future that is woken finds the memory free.
        drop(after.buffers);
        if !after.mail.is_empty() {
            self.deliver(after.mail);
        }
        match after.kick {
            Kick::No => {}
            Kick::IfAsleep => self.parker.kick_if_asleep(),
            Kick::Now => self.parker.kick(),
        }
        for waker in after.first_waker.into_iter().chain(after.wakers) {
            contain(|| waker.wake());
        }
        after.stale_wakers.into_iter().for_each(|waker| _ = contain(|| drop(waker)));
        if let Some(exit) = after.left {
            self.siblings().for_each(|sibling| sibling.lock().on_gone(self.rank, exit));
        }
    }
}

impl Guard<'_> {
    /// Drops the guard, inline: left to itself the compiler calls out for that.
    #[inline(always)]
    pub(crate) fn unlock(mut self) {
        self.release();
        std::mem::forget(self);
    }

    #[inline(always)]
    fn release(&mut self) {
        if let Some(state) = self.state.take().filter(|state| state.after.is_due) {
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
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        self.state.as_ref().expect("the lock is held until the guard is dropped")
    }
}

impl DerefMut for Guard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        self.state.as_mut().expect("the lock is held until the guard is dropped")
    }
}
