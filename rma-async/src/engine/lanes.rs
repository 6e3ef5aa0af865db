//! Which lane an operation starts in, and opening a new one.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use rma_core::Rank;
use rma_core::control::SLOTS;
use rma_core::error::Result;
use rma_core::lane::MOST_LANES;
use rma_core::ops::OpId;
use rma_core::transport::Transport;

use super::link::Status;
use super::mail::Order;
use super::{Attachment, Engine, Exit, Guard, Handle, Parts, State, new_control};
use crate::memory::thread_number;
use crate::progress;
use crate::settings::{LanePolicy, ProgressPlace, Settings};

/// Opens the transport of the lane with this number.
pub(crate) type Opener = Box<dyn Fn(usize) -> Result<Box<dyn Transport>> + Send + Sync>;

/// A thread that has no lane yet uses the first. Its entry is this, plus how often it has found
/// another thread's operations in flight there.
const UNPLACED: u8 = MOST_LANES as u8;
/// After that many times it gets a lane. One task that moves between threads seldom counts.
const COLLISIONS: u8 = 32;

#[derive(Default)]
pub(crate) struct Lanes {
    /// Absent if there is only ever one.
    opener: Option<Opener>,
    others: Box<[OnceLock<Arc<Engine>>]>,
    opened: AtomicUsize,
    /// How many threads and `Lane`s have been given one. Held while one is opened.
    given: Mutex<usize>,
    /// Set once some have been given twice, and so all are open.
    are_shared: AtomicBool,
    /// By the thread's number, so one that starts after another has ended takes its place. Each is a hint.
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
            given: Mutex::new((settings.lane_policy == LanePolicy::Scalable).into()),
            are_shared: false.into(),
            of_thread: (0..SLOTS).map(|_| UNPLACED.into()).collect(),
        }
    }

    pub(crate) fn others(&self) -> impl Iterator<Item = &Arc<Engine>> {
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
        // A connection from outside the job has only the first.
        if attachment.mapped.is_some()
            || self.lanes.opener.is_none()
            || attachment.peer >= self.size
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
            let mut state = self.lane(lane.into()).lock();
            if state.serves(attachment.peer, chosen.is_some()) {
                return state;
            }
        }
        let mut state = self.lock();
        let is_newcomer = std::mem::replace(&mut state.last_thread, thread) != thread;
        if is_newcomer && lane >= UNPLACED && !state.flushes.is_idle() {
            entry.store(lane + 1, Relaxed);
        }
        state
    }

    #[cold]
    fn place_thread(&self, entry: &AtomicU8) -> u8 {
        // Those that it has collided with may have the lane to themselves now.
        for other in &self.lanes.of_thread {
            let _ = other
                .fetch_update(Relaxed, Relaxed, |entry| (entry > UNPLACED).then_some(UNPLACED));
        }
        let lane = self.next_lane().unwrap_or_else(|error| {
            rma_core::log!(warn, rank = self.rank, %error, "cannot open a lane, so the thread shares the first");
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
            self.lock().check_running()?;
            self.open_lane(lane, opener(lane)?)?;
        }
        *given += 1;
        self.lanes.are_shared.store(*given > self.settings.lane_limit, Release);
        Ok(lane as u8)
    }

    fn open_lane(&self, lane: usize, transport: Box<dyn Transport>) -> Result<()> {
        let parts = Parts {
            rank: self.rank,
            size: self.size,
            incarnation: 0,
            context: 0,
            settings: self.settings.clone(),
            control: new_control()?.0,
            transport,
            opener: None,
            launcher: None,
            hears_of_deaths: true,
            is_simulated: self.is_simulated,
        };
        let new = Engine::new(parts, Some((lane, &self.engine)))?;
        progress::start_lane(self, &new)?;
        // Until the new lane is published, its lock is as good as ours, and it has nothing to report.
        let (mut state, mut theirs) = (self.lock(), new.lock());
        for (peer, link) in
            state.links.iter().filter(|(peer, _)| *peer != self.rank && *peer < self.size)
        {
            if let Status::Lost(error) = &link.status {
                theirs.obey(Order::Lose(peer, error.clone()));
            }
        }
        drop(theirs);
        let refusal = state.refusal.clone();
        state.live_lanes += 1;
        if let Some(error) = refusal {
            drop(state);
            new.lock().go_down(error.clone());
            return Err(error);
        }
        self.lanes.others[lane - 1].get_or_init(|| new);
        self.lanes.opened.store(lane, Release);
        state.other_lanes = lane;
        Ok(())
    }
}

impl State {
    /// Whether this further lane takes an operation on `peer`, whom it dials if need be. If not, the
    /// first either gets there or has the better reason.
    #[inline]
    fn serves(&mut self, peer: Rank, is_chosen: bool) -> bool {
        if self.refusal.is_some() {
            return false;
        }
        match self.connect(peer).map(|link| &link.status) {
            Ok(Status::Open) => true,
            Ok(Status::Lost(_)) => false,
            Ok(Status::Connecting) if is_chosen => true,
            // The peer may refuse it, and a lane that nobody asked for must not fail an operation.
            Ok(Status::Connecting) => {
                if self.settings.place == ProgressPlace::Manual {
                    self.service();
                    self.turn();
                }
                false
            }
            Err(error) => {
                self.lose(peer, error, false, Exit::Died);
                false
            }
        }
    }

    /// Whether `id` waits for the other lanes, which its future should then help along.
    pub(crate) fn waits_for_lanes(&self, id: OpId) -> bool {
        self.live_lanes > 0 && self.ops[id].work.spans_lanes()
    }
}
