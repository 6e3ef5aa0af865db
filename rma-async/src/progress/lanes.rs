//! Which lane an operation starts in, and opening a new one.

use std::mem::replace;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::sync::{Arc, OnceLock, PoisonError};

use rma_core::error::Result;
use rma_core::lane::MOST_LANES;
use rma_core::ops::OpId;
use rma_core::transport::Transport;
use rma_core::{Rank, control};

use super::engine::{Engine, Guard};
use super::handle::Handle;
use super::places::start_lane;
use crate::engine::base::{
    Base, Exit, FlushOf, Identity, OperationKind, Order, Routes, Status, new_control,
};
use crate::engine::driver::{Driver, Parts, obey};
use crate::engine::region::{Access, Attachment};
use crate::memory::thread_number;
use crate::settings::{LanePolicy, ProgressPlace, Settings};

/// Opens the transport of the lane with this number.
pub(crate) type Opener = Box<dyn Fn(usize) -> Result<Box<dyn Transport>> + Send + Sync>;

/// A thread that has no lane yet uses the first. Its entry is this value, plus how often it has found
/// another thread's operations in flight there.
const UNPLACED: u8 = MOST_LANES as u8;
/// After that many collisions a thread gets a lane. One task that moves between threads seldom collides.
const COLLISIONS: u8 = 32;

#[derive(Default)]
pub(super) struct Lanes {
    /// Absent if there is only ever one lane.
    opener: Option<Opener>,
    others: Box<[OnceLock<Arc<Engine>>]>,
    opened: AtomicUsize,
    /// How many threads and `Lane`s have been given a lane. It is locked while one is opened.
    given: std::sync::Mutex<usize>,
    /// Set once some lanes have been given twice, and so all are open.
    are_shared: AtomicBool,
    /// The threads that have released this lane's lock and are still delivering its mail.
    pub(super) deliveries: AtomicUsize,
    /// A hint for each thread number. A thread that starts after another has ended takes its place.
    of_thread: Box<[AtomicU8]>,
}

impl Lanes {
    pub(super) fn new(opener: Option<Opener>, settings: &Settings) -> Self {
        let Some(opener) = opener.filter(|_| settings.lane_limit > 1) else {
            return Self::default();
        };
        Self {
            opener: Some(opener),
            others: (1..settings.lane_limit).map(|_| OnceLock::new()).collect(),
            opened: 0.into(),
            given: usize::from(settings.lane_policy == LanePolicy::Scalable).into(),
            are_shared: false.into(),
            deliveries: 0.into(),
            of_thread: (0..control::SLOTS).map(|_| UNPLACED.into()).collect(),
        }
    }

    pub(super) fn others(&self) -> impl Iterator<Item = &Arc<Engine>> {
        // Acquire pairs with the store in `open_lane`.
        self.others[..self.opened.load(Acquire)].iter().filter_map(OnceLock::get)
    }
}

impl Handle {
    #[inline(always)]
    pub(crate) fn lane_of(&self, id: OpId) -> &Engine {
        self.lane(id.lane())
    }

    #[inline(always)]
    fn lane(&self, lane: usize) -> &Engine {
        let Some(index) = lane.checked_sub(1) else { return self };
        self.lanes.others[index].get().expect("a lane is opened before it is named")
    }

    /// Locks the lane for an operation on `attachment`: the one that is `chosen`, or the thread's.
    #[inline]
    pub(crate) fn lock_lane(&self, attachment: &Attachment, chosen: Option<u8>) -> Guard<'_> {
        // A connection from outside the job has only the first lane.
        if matches!(attachment.access, Access::Mapped(_) | Access::Streamed(_))
            || self.lanes.opener.is_none()
            || attachment.peer >= self.size
            || attachment.peer == self.rank
        {
            return self.lock();
        }
        let thread = thread_number();
        let entry = &self.lanes.of_thread[thread];
        let mut lane = chosen.unwrap_or_else(|| entry.load(Relaxed));
        let is_dedicated = self.settings.lane_policy == LanePolicy::Dedicated;
        if lane >= UNPLACED + COLLISIONS || (lane == UNPLACED && is_dedicated) {
            lane = self.place_thread(entry);
        }
        // Threads that must share do so by core, so that those that run at once seldom meet.
        // Acquire pairs with the store in `next_lane`.
        if chosen.is_none() && !self.is_simulated && self.lanes.are_shared.load(Acquire) {
            lane = (rustix::thread::sched_getcpu() % self.settings.lane_limit) as u8;
        }
        if (1..UNPLACED).contains(&lane) {
            // The program may know of a loss or a close that the further lanes have yet to be told of.
            if self.lanes.deliveries.load(Acquire) > 0 {
                let first = self.lock();
                let is_lost = first
                    .base
                    .links
                    .get(attachment.peer)
                    .is_some_and(|link| link.check_alive().is_err());
                if is_lost || first.base.refusal.is_some() {
                    return first;
                }
            }
            let mut guard = self.lane(lane.into()).lock();
            if serves(&mut guard, attachment.peer, chosen.is_some()) {
                return guard;
            }
        }
        let mut guard = self.lock();
        let is_newcomer = replace(&mut guard.state().last_thread, thread) != thread;
        if is_newcomer && lane >= UNPLACED && !guard.base.is_flushed(FlushOf::All) {
            entry.store(lane + 1, Relaxed);
        }
        guard
    }

    #[cold]
    fn place_thread(&self, entry: &AtomicU8) -> u8 {
        // The threads that this one has collided with may have the first lane to themselves now.
        for other in &self.lanes.of_thread {
            let _ = other
                .fetch_update(Relaxed, Relaxed, |entry| (entry > UNPLACED).then_some(UNPLACED));
        }
        let lane = self.next_lane().unwrap_or_else(|error| {
            rma_core::log!(warn, rank = self.rank, %error, "cannot open a lane, so using the first");
            0
        });
        entry.store(lane, Relaxed);
        lane
    }

    /// Gives out the lanes in turn, and opens each the first time.
    pub(crate) fn next_lane(&self) -> Result<u8> {
        self.check_own()?;
        let Some(opener) = &self.lanes.opener else { return Ok(0) };
        let mut given = self.lanes.given.lock().unwrap_or_else(PoisonError::into_inner);
        let lane = *given % self.settings.lane_limit;
        if lane > self.lanes.opened.load(Relaxed) {
            self.lock().base.check_running()?;
            self.open_lane(lane, opener(lane)?)?;
        }
        *given += 1;
        self.lanes.are_shared.store(*given > self.settings.lane_limit, Release);
        Ok(lane as u8)
    }

    fn open_lane(&self, lane: usize, transport: Box<dyn Transport>) -> Result<()> {
        let (Engine { rank, size, is_simulated, .. }, deferred) =
            (&*self.engine, self.lock().base.deferred.clone());
        let identity = Identity {
            rank: *rank,
            size: *size,
            per_host: *size,
            lane,
            incarnation: 0,
            settings: self.settings.clone(),
            heap: self.heap.clone(),
            deferred,
        };
        let parts = Parts {
            identity,
            context: 0,
            control: new_control()?.0,
            routes: Routes::new(*rank, vec![transport], None)?,
            launcher: None,
            hears_of_deaths: true,
            is_simulated: *is_simulated,
        };
        let new = Engine::new(parts, None, Arc::downgrade(&self.engine))?;
        start_lane(self, &new)?;
        // Until the new lane is published, nobody else takes its lock, and it has nothing to report.
        let (mut first, mut theirs) = (self.lock(), new.lock());
        for link in first.base.links.iter().filter(|link| link.peer != *rank && link.peer < *size) {
            if let Err(error) = link.check_alive() {
                obey(&mut theirs, Order::Lose(link.peer, error));
            }
        }
        drop(theirs);
        first.base.live_lanes += 1;
        if let Err(error) = first.base.check_running() {
            drop(first);
            new.lock().shutdown().go_down(error.clone());
            return Err(error);
        }
        self.lanes.others[lane - 1].get_or_init(|| new);
        self.lanes.opened.store(lane, Release);
        first.base.other_lanes = lane;
        Ok(())
    }
}

/// Whether a further lane takes an operation on `peer`, which it dials if need be. Otherwise the first
/// lane either reaches the peer or has the better error.
#[inline]
fn serves(lane: &mut Driver, peer: Rank, is_chosen: bool) -> bool {
    if lane.base.refusal.is_some() {
        return false;
    }
    match lane.base.connect(peer).map(|link| &link.status) {
        Ok(Status::Open) => true,
        Ok(Status::Lost(_)) => false,
        Ok(Status::Connecting) if is_chosen => true,
        // The peer may refuse the lane, and a lane that nobody asked for must not fail an operation.
        Ok(Status::Connecting) => {
            if lane.base.settings.place == ProgressPlace::Manual {
                lane.service();
                lane.turn();
            }
            false
        }
        Err(error) => {
            lane.base.lose(peer, error, false, Exit::Died);
            false
        }
    }
}

/// Whether `id` may wait for the other lanes, which its future should then drive too.
pub(super) fn waits_for_lanes(base: &Base, id: OpId) -> bool {
    use OperationKind::*;
    base.live_lanes > 0
        && matches!(base.ops[id].kind, Flush | Ready | Close | Collective | Window | Epoch)
}
