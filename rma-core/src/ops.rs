//! The operation table: where a future and the engine meet.
//!
//! An entry lives until it is both complete and let go by its future, whichever comes last. It
//! owns whatever the operation uses, so dropping or forgetting a future frees nothing early.
//! Wakers are handed back rather than woken or dropped here, because the caller holds a lock.

use std::num::NonZeroU64;
use std::ops::{Index, IndexMut};
use std::task::Waker;

use crate::error::{Error, Result};

/// An index and a generation, so that an id that a peer echoes late or makes up finds nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpId(NonZeroU64);

impl OpId {
    #[inline(always)]
    fn index(self) -> usize {
        self.0.get() as u32 as usize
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
    /// What is left of its operation is dropped when the entry is reused.
    Vacant,
}

/// The fields lie side by side, rather than in `Stage`, so that each step writes only its own.
struct Entry<T> {
    id: OpId,
    stage: Stage,
    /// Set while it is awaited and its future has parked.
    waker: Option<Waker>,
    /// Set when it is done and has failed.
    error: Option<Error>,
    op: T,
}

impl<T> Entry<T> {
    fn is_unfinished(&self) -> bool {
        matches!(self.stage, Stage::Awaited | Stage::Orphaned)
    }
}

pub enum Completed<'a, T> {
    /// The entry waits for its future, which this waker belongs to if it has parked.
    Awaited(Option<Waker>),
    /// The entry is vacated, as by [`Ops::claim`].
    Orphaned(&'a mut T, Result<()>),
}

/// An operation whose future is still there, and which can be completed with no second look-up.
pub struct Awaited<'a, T>(&'a mut Entry<T>);

impl<T> Awaited<'_, T> {
    #[inline(always)]
    pub fn op(&mut self) -> &mut T {
        &mut self.0.op
    }

    #[inline(always)]
    pub fn succeed(self) -> Option<Waker> {
        self.0.stage = Stage::Done;
        self.0.waker.take()
    }
}

pub struct Ops<T> {
    entries: Vec<Entry<T>>,
    vacant: Vec<u32>,
    generation: u32,
}

impl<T> Default for Ops<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), vacant: Vec::new(), generation: 0 }
    }
}

impl<T> Ops<T> {
    #[inline(always)]
    pub fn insert(&mut self, op: T) -> OpId {
        let index = self.vacant.pop().unwrap_or(self.entries.len() as u32);
        self.generation = self.generation.wrapping_add(1);
        let bits = 1 << 63 | u64::from(self.generation) << 32 | u64::from(index);
        let (id, stage) =
            (OpId(NonZeroU64::new(bits).expect("the top bit is set")), Stage::Awaited);
        match self.entries.get_mut(index as usize) {
            Some(entry) => (entry.id, entry.stage, entry.op) = (id, stage, op),
            None => self.entries.push(Entry { id, stage, waker: None, error: None, op }),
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

    /// Only a future asks this, and its entry is not reused while it lives.
    #[inline(always)]
    pub fn is_done(&self, id: OpId) -> bool {
        self.entries[id.index()].stage == Stage::Done
    }

    #[inline(always)]
    pub fn awaited(&mut self, id: OpId) -> Option<Awaited<'_, T>> {
        Some(self.entry_mut(id)).filter(|entry| entry.stage == Stage::Awaited).map(Awaited)
    }

    /// Ends the work of an operation. Each is completed once.
    #[inline(always)]
    pub fn complete(&mut self, id: OpId, result: Result<()>) -> Completed<'_, T> {
        let entry = self.entry_mut(id);
        assert!(entry.is_unfinished(), "an operation is completed once");
        entry.error = result.err();
        if entry.stage == Stage::Awaited {
            return Completed::Awaited(Awaited(entry).succeed());
        }
        entry.stage = Stage::Done;
        let (op, result) = self.claim(id);
        Completed::Orphaned(op, result)
    }

    /// Vacates the entry of an operation that is done. The caller takes from it whatever it owns,
    /// which costs less than moving all of it.
    #[inline(always)]
    pub fn claim(&mut self, id: OpId) -> (&mut T, Result<()>) {
        self.vacant.push(id.index() as u32);
        let entry = self.entry_mut(id);
        assert!(entry.stage == Stage::Done, "an operation is claimed when it is done");
        entry.stage = Stage::Vacant;
        (&mut entry.op, entry.error.take().map_or(Ok(()), Err))
    }

    /// Has `waker` returned on completion, and gives back the one that it replaces.
    pub fn park(&mut self, id: OpId, waker: &Waker) -> Option<Waker> {
        let slot = &mut self.awaited(id)?.0.waker;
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
