//! The operation table: where a future and the engine meet.
//!
//! An entry lives until its operation is complete and its future has released it. The entry
//! owns whatever the operation uses, so dropping or forgetting a future frees nothing early.
//! Wakers are handed back rather than woken or dropped here, because the caller holds a lock.

use std::num::NonZeroU64;
use std::ops::{Index, IndexMut};
use std::task::Waker;

use crate::error::{Error, Result};
use crate::lane::MOST_LANES;

/// The generation lies below this bit, and above the 32 of the index.
const LANE_SHIFT: u32 = 56;

/// Names an operation by lane, index and generation, so that a stale or made-up id from a peer finds nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OpId(NonZeroU64);

impl OpId {
    #[inline(always)]
    fn index(self) -> usize {
        self.0.get() as u32 as usize
    }

    /// The lane whose table holds the operation.
    #[inline(always)]
    pub fn lane(self) -> usize {
        (self.0.get() >> LANE_SHIFT) as usize % MOST_LANES
    }

    #[inline(always)]
    pub fn to_wire(self) -> u64 {
        self.0.get()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Awaited,
    /// The future is gone, and the work goes on. Completion frees the entry.
    Orphaned,
    Done,
    /// Free. What is left of the last operation is dropped when the entry is reused.
    Vacant,
}

/// The fields lie side by side, rather than in `Stage`, so that each step writes only its own.
struct Entry<T> {
    id: OpId,
    stage: Stage,
    /// Set while the operation is awaited and its future has parked.
    waker: Option<Waker>,
    /// Set when the operation has failed.
    error: Option<Error>,
    op: T,
}

impl<T> Entry<T> {
    fn is_unfinished(&self) -> bool {
        matches!(self.stage, Stage::Awaited | Stage::Orphaned)
    }
}

pub enum Completed<'a, T> {
    /// The entry waits for its future to claim it. Holds the future's waker, if the future has parked.
    Awaited(Option<Waker>),
    /// The entry is vacated, as by [`Ops::claim`].
    Orphaned(&'a mut T, Result<()>),
}

pub struct Ops<T> {
    entries: Vec<Entry<T>>,
    vacant: Vec<u32>,
    generation: u32,
    /// The top bit, and the lane.
    prefix: u64,
}

impl<T> Default for Ops<T> {
    fn default() -> Self {
        Self::of_lane(0)
    }
}

impl<T> Ops<T> {
    pub fn of_lane(lane: usize) -> Self {
        let prefix = 1 << 63 | (lane as u64) << LANE_SHIFT;
        Self { entries: Vec::new(), vacant: Vec::new(), generation: 0, prefix }
    }

    /// What the next `insert` will return.
    #[inline(always)]
    pub fn next_id(&self) -> OpId {
        let index = self.vacant.last().map_or(self.entries.len() as u32, |&index| index);
        let bits = self.prefix | u64::from(self.generation) << 32 | u64::from(index);
        OpId(NonZeroU64::new(bits).expect("the top bit is set"))
    }

    #[inline(always)]
    pub fn insert(&mut self, op: T) -> OpId {
        let id = self.next_id();
        self.generation = (self.generation + 1) % (1 << (LANE_SHIFT - 32));
        match self.vacant.pop() {
            Some(index) => {
                let entry = &mut self.entries[index as usize];
                (entry.id, entry.stage, entry.op) = (id, Stage::Awaited, op);
            }
            None => {
                self.entries.push(Entry { id, stage: Stage::Awaited, waker: None, error: None, op })
            }
        }
        id
    }

    #[inline(always)]
    fn entry(&self, id: OpId) -> Option<&Entry<T>> {
        self.entries.get(id.index()).filter(|entry| entry.id == id)
    }

    #[inline(always)]
    fn entry_mut(&mut self, id: OpId) -> &mut Entry<T> {
        let entry = &mut self.entries[id.index()];
        assert!(entry.id == id, "the operation is in the table");
        entry
    }

    /// Checks an id that came from a peer.
    pub fn unfinished(&self, wire: u64) -> Option<OpId> {
        NonZeroU64::new(wire).map(OpId).filter(|&id| self.is_unfinished(id))
    }

    pub fn is_unfinished(&self, id: OpId) -> bool {
        self.entry(id).is_some_and(Entry::is_unfinished)
    }

    pub fn iter_unfinished(&self) -> impl Iterator<Item = (OpId, &T)> {
        self.entries.iter().filter(|entry| entry.is_unfinished()).map(|entry| (entry.id, &entry.op))
    }

    /// Whether `id` is done. Only its future calls this, and the entry is not reused while the future lives.
    #[inline(always)]
    pub fn is_done(&self, id: OpId) -> bool {
        self.entries[id.index()].stage == Stage::Done
    }

    pub fn error(&self, id: OpId) -> Option<&Error> {
        self.entries[id.index()].error.as_ref()
    }

    #[inline]
    pub fn has_succeeded(&self, id: OpId) -> bool {
        self.is_done(id) && self.entries[id.index()].error.is_none()
    }

    /// An operation whose future is being polled and has left no waker, so that it can be [vacated](Self::vacate).
    #[inline(always)]
    pub fn unparked(&mut self, id: OpId) -> Option<&mut T> {
        let entry = self.entry_mut(id);
        (entry.stage == Stage::Awaited && entry.waker.is_none()).then_some(&mut entry.op)
    }

    /// Frees the entry of an operation whose future has its result.
    #[inline(always)]
    pub fn vacate(&mut self, id: OpId) {
        self.entries[id.index()].stage = Stage::Vacant;
        self.vacant.push(id.index() as u32);
    }

    /// Ends the work of an operation. Each is completed once.
    #[inline(always)]
    pub fn complete(&mut self, id: OpId, result: Result<()>) -> Completed<'_, T> {
        let entry = self.entry_mut(id);
        assert!(entry.is_unfinished(), "an operation is completed once");
        entry.error = result.err();
        if std::mem::replace(&mut entry.stage, Stage::Done) == Stage::Awaited {
            return Completed::Awaited(entry.waker.take());
        }
        let (op, result) = self.claim(id);
        Completed::Orphaned(op, result)
    }

    /// Vacates the entry of an operation that is done. The caller takes from it whatever it owns,
    /// which costs less than moving all of it.
    #[inline(always)]
    pub fn claim(&mut self, id: OpId) -> (&mut T, Result<()>) {
        assert!(self.is_done(id), "an operation is claimed when it is done");
        self.vacate(id);
        let entry = self.entry_mut(id);
        (&mut entry.op, entry.error.take().map_or(Ok(()), Err))
    }

    /// Makes a finished operation unfinished again, and returns the result that it had. Its future has been woken.
    pub fn reopen(&mut self, id: OpId) -> Result<()> {
        assert!(self.is_done(id), "an operation is reopened when it is done");
        let entry = self.entry_mut(id);
        entry.stage = Stage::Awaited;
        entry.error.take().map_or(Ok(()), Err)
    }

    /// Stores `waker`, for `complete` to return. Returns the waker that it replaces.
    pub fn park(&mut self, id: OpId, waker: &Waker) -> Option<Waker> {
        let slot =
            &mut Some(self.entry_mut(id)).filter(|entry| entry.stage == Stage::Awaited)?.waker;
        if slot.as_ref().is_some_and(|old| old.will_wake(waker)) {
            None
        } else {
            slot.replace(waker.clone())
        }
    }

    /// Takes the waker of an operation that is parked.
    pub fn unpark(&mut self, id: OpId) -> Option<Waker> {
        self.entry(id)?;
        self.entry_mut(id).waker.take()
    }

    /// Lets go of an operation whose future is being dropped.
    pub fn abandon(&mut self, id: OpId) -> Completed<'_, T> {
        let entry = self.entry_mut(id);
        if entry.stage == Stage::Awaited {
            entry.stage = Stage::Orphaned;
            return Completed::Awaited(entry.waker.take());
        }
        let (op, result) = self.claim(id);
        Completed::Orphaned(op, result)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.len() == self.vacant.len()
    }
}

impl<T> Index<OpId> for Ops<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: OpId) -> &T {
        &self.entry(id).expect("the operation is in the table").op
    }
}

impl<T> IndexMut<OpId> for Ops<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: OpId) -> &mut T {
        &mut self.entry_mut(id).op
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_id_does_not_find_the_next_user_of_its_entry() {
        let mut ops = Ops::default();
        let old = ops.insert('a');
        ops.complete(old, Ok(()));
        assert_eq!(ops.unfinished(old.to_wire()), None);
        assert_eq!(*ops.claim(old).0, 'a');
        assert_eq!(ops.unfinished(old.to_wire()), None);
        let new = ops.insert('b');
        assert_eq!(ops.unfinished(old.to_wire()), None);
        assert_eq!(ops.unfinished(new.to_wire()), Some(new));
        assert_eq!(ops.unfinished(0), None);
        assert_eq!(ops.unfinished(u64::MAX), None);
    }
}
