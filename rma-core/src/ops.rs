//! The operation table: where a future and the engine meet.
//!
//! An entry lives until it is both complete and let go by its future, whichever comes last. It
//! owns whatever the operation uses, so dropping or forgetting a future frees nothing early.
//! Wakers are handed back rather than woken or dropped here, because the caller holds a lock.

use std::num::NonZeroU64;
use std::ops::{Index, IndexMut};
use std::task::Waker;

use crate::error::Result;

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

enum Stage {
    Awaited(Option<Waker>),
    /// The future is gone, and the work goes on. Completion frees the entry.
    Orphaned,
    Done(Result<()>),
    /// The entry is vacant. What is left of its operation is dropped when it is reused.
    Claimed,
}

struct Entry<T> {
    id: OpId,
    stage: Stage,
    op: T,
}

impl<T> Entry<T> {
    fn is_unfinished(&self) -> bool {
        matches!(self.stage, Stage::Awaited(_) | Stage::Orphaned)
    }
}

pub enum Completed<T> {
    /// The entry waits for its future, which this waker belongs to if it has parked.
    Awaited(Option<Waker>),
    Orphaned(T, Result<()>),
}

pub struct Ops<T> {
    entries: Vec<Option<Entry<T>>>,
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
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.entries.push(None);
            (self.entries.len() - 1) as u32
        });
        self.generation = self.generation.wrapping_add(1);
        let bits = 1 << 63 | u64::from(self.generation) << 32 | u64::from(index);
        let id = OpId(NonZeroU64::new(bits).expect("the top bit is set"));
        self.entries[index as usize] = Some(Entry { id, stage: Stage::Awaited(None), op });
        id
    }

    #[inline(always)]
    fn entry(&self, id: OpId) -> Option<&Entry<T>> {
        self.entries.get(id.index())?.as_ref().filter(|entry| entry.id == id)
    }

    #[inline(always)]
    fn entry_mut(&mut self, id: OpId) -> &mut Entry<T> {
        self.entries[id.index()]
            .as_mut()
            .filter(|entry| entry.id == id)
            .expect("the operation is in the table")
    }

    /// Checks an id that came from a peer.
    pub fn unfinished(&self, wire: u64) -> Option<OpId> {
        NonZeroU64::new(wire).map(OpId).filter(|&id| self.is_unfinished(id))
    }

    pub fn is_unfinished(&self, id: OpId) -> bool {
        self.entry(id).is_some_and(|entry| entry.is_unfinished())
    }

    pub fn iter_unfinished(&self) -> impl Iterator<Item = (OpId, &T)> {
        self.entries.iter().flatten().filter(|e| e.is_unfinished()).map(|e| (e.id, &e.op))
    }

    #[inline(always)]
    pub fn is_done(&self, id: OpId) -> bool {
        self.entry(id).is_some_and(|entry| matches!(entry.stage, Stage::Done(_)))
    }

    /// Ends the work of an operation. Each is completed once.
    #[inline(always)]
    pub fn complete(&mut self, id: OpId, result: Result<()>) -> Completed<T> {
        match std::mem::replace(&mut self.entry_mut(id).stage, Stage::Done(result)) {
            Stage::Awaited(waker) => Completed::Awaited(waker),
            Stage::Orphaned => self.remove(id),
            Stage::Done(_) | Stage::Claimed => unreachable!("an operation was completed twice"),
        }
    }

    /// Vacates the entry of an operation that is done. The caller takes from it whatever it owns,
    /// which costs less than moving all of it.
    #[inline(always)]
    pub fn claim(&mut self, id: OpId) -> (&mut T, Result<()>) {
        self.vacant.push(id.index() as u32);
        let entry = self.entry_mut(id);
        match std::mem::replace(&mut entry.stage, Stage::Claimed) {
            Stage::Done(result) => (&mut entry.op, result),
            _ => unreachable!("an operation was claimed before it was done"),
        }
    }

    #[inline(never)]
    fn remove(&mut self, id: OpId) -> Completed<T> {
        let result = self.claim(id).1;
        Completed::Orphaned(
            self.entries[id.index()].take().expect("it was just claimed").op,
            result,
        )
    }

    /// Has `waker` returned on completion, and gives back the one that it replaces.
    pub fn park(&mut self, id: OpId, waker: &Waker) -> Option<Waker> {
        match &mut self.entry_mut(id).stage {
            Stage::Awaited(slot) if !slot.as_ref().is_some_and(|old| old.will_wake(waker)) => {
                slot.replace(waker.clone())
            }
            _ => None,
        }
    }

    /// Takes the waker of an operation that is parked.
    pub fn unpark(&mut self, id: OpId) -> Option<Waker> {
        self.entry(id)?;
        if let Stage::Awaited(waker) = &mut self.entry_mut(id).stage { waker.take() } else { None }
    }

    /// Lets go of an operation whose future is being dropped.
    pub fn abandon(&mut self, id: OpId) -> Completed<T> {
        let stage = &mut self.entry_mut(id).stage;
        if let Stage::Awaited(waker) = stage {
            let waker = waker.take();
            *stage = Stage::Orphaned;
            return Completed::Awaited(waker);
        }
        self.remove(id)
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
