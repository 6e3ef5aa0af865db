//! Each rank in turn takes each kind of lock, on the next rank, with nobody in its way.
//!
//! The ranks of a host map each other's lock words. A remote atomic is an access to such a word by the
//! rank that locks, or a request to its owner.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering;

use rma_core::Rank;
use rma_core::window::{Event, Events, Hold, LOCK_WORDS, LockWords, Locks, Manner, Scope};
use rma_core::wire::Frame;
use rma_core::word::Word;

use crate::job::{Network, WINDOW, heaviest};

const RANKS_PER_HOST: Rank = 32;

thread_local!(static ACCESSES: Cell<usize> = const { Cell::new(0) });

#[derive(Default)]
struct Counted(Cell<u64>);

impl Word for Counted {
    fn load(&self, _: Ordering) -> u64 {
        ACCESSES.set(ACCESSES.get() + 1);
        self.0.get()
    }

    fn store(&self, value: u64, order: Ordering) {
        self.swap(value, order);
    }

    fn swap(&self, value: u64, _: Ordering) -> u64 {
        ACCESSES.set(ACCESSES.get() + 1);
        self.0.replace(value)
    }

    fn replace(&self, old: u64, new: u64) -> bool {
        (self.load(Ordering::Relaxed) == old).then(|| self.0.set(new)).is_some()
    }

    fn fence() {}
}

type Words = Rc<[Counted]>;

struct Job {
    words: Vec<Words>,
    locks: Vec<Locks<Words>>,
    network: Network,
    events: Events,
    /// Those of the rank that is locking.
    atomics: usize,
}

impl Job {
    /// Delivers every frame, and gives the lock that `rank` is granted meanwhile, if any.
    fn drain(&mut self, rank: Rank) -> Option<Hold> {
        let (mut granted, mut actor) = (None, rank);
        loop {
            self.atomics += ACCESSES.take();
            while let Some(event) = self.network.relay(actor, &mut self.events) {
                if let Event::Locked(_, hold) = event {
                    granted = hold.expect("nothing fails");
                }
            }
            let Some((from, to, frame)) = self.network.deliver() else { return granted };
            self.on_frame(from, to, frame);
            actor = to;
        }
    }

    fn on_frame(&mut self, from: Rank, to: Rank, frame: Frame) {
        let (locks, events) = (&mut self.locks[to as usize], &mut self.events);
        let mut slot = None;
        let checked = match frame {
            Frame::Verdict(verdict) => {
                return locks.on_verdict(from, verdict, events).expect("it asked");
            }
            Frame::Lock(lock) => {
                self.atomics += 1;
                slot = (from / RANKS_PER_HOST == to / RANKS_PER_HOST)
                    .then(|| locks.new_slot(from))
                    .flatten();
                locks.on_lock(from, lock, events)
            }
            Frame::Unlock(unlock) => locks.on_unlock(from, unlock, events),
            _ => panic!("nobody leaves"),
        };
        checked.expect("it is in order");
        // The owner's own accesses are local.
        ACCESSES.take();
        if let Some(slot) = slot {
            let words = LockWords::new(self.words[to as usize].clone(), 0);
            self.locks[from as usize].on_slot(to, words, slot).expect("it is new");
        }
    }

    /// The remote atomics that it takes to get the lock, which is then released.
    fn lock(&mut self, rank: Rank, scope: Scope) -> usize {
        self.atomics = 0;
        self.locks[rank as usize].acquire(0, scope, Manner::default(), &mut self.events);
        let hold = self.drain(rank).expect("nobody is in its way");
        let atomics = self.atomics;
        self.locks[rank as usize].release(0, hold, false, &mut self.events);
        self.drain(rank);
        atomics
    }
}

/// The most atomics for an exclusive lock, a shared one and lock-all, and the most bytes.
pub fn costs(ranks: Rank) -> ([usize; 3], usize) {
    let words: Vec<Words> =
        (0..ranks).map(|_| (0..LOCK_WORDS).map(|_| Counted::default()).collect()).collect();
    let new =
        |words: &Words| Locks::new(WINDOW, 0, LockWords::new(words.clone(), 0).expect("they fit"));
    let (locks, network) = (words.iter().map(new).collect(), Network::new(ranks));
    let mut job = Job { words, locks, network, events: Events::default(), atomics: 0 };
    let mut most = [0; 3];
    ACCESSES.take();
    // The second time round, those that map a word have their slots.
    for rank in (0..ranks).chain(0..ranks) {
        let next = (rank + 1) % ranks;
        for (most, scope) in
            most.iter_mut().zip([Scope::Exclusive(next), Scope::Shared(next), Scope::All])
        {
            *most = job.lock(rank, scope).max(*most);
        }
    }
    (most, heaviest(job.locks) + LOCK_WORDS * 8)
}
