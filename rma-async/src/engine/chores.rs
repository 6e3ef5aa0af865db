//! Work too long to do under the lock: large copies, allocations and reductions.
//!
//! The progress task and any future that is being awaited take chores alike.

use std::collections::{BTreeMap, VecDeque};

use rma_core::ops::OpId;

use super::exchange::Fold;
use super::lessor::Application;
use super::lock::Kick;
use super::moves::Piece;
use super::op::{Step, Work};
use super::{Engine, Guard, State};
use crate::memory::Fill;

#[derive(Default)]
pub(super) struct Chores {
    /// Moves with chunks left to take, oldest first.
    copies: BTreeMap<u64, usize>,
    next_ticket: u64,
    needs: VecDeque<Need>,
    folds: VecDeque<Fold>,
}

pub(crate) enum Need {
    Message { key: usize, len: usize },
    Lease(Application),
}

pub(crate) enum Chore {
    Copy(Piece),
    Allocate(Need),
    Fold(Fold),
}

impl Chores {
    pub(super) fn remove_copy(&mut self, ticket: u64) {
        self.copies.remove(&ticket);
    }
}

impl State {
    pub(super) fn need_copy(&mut self, key: usize) -> u64 {
        self.kick(Kick::Now);
        self.chores.next_ticket += 1;
        self.chores.copies.insert(self.chores.next_ticket, key);
        self.chores.next_ticket
    }

    pub(super) fn need_memory(&mut self, need: Need) {
        self.kick(Kick::Now);
        self.chores.needs.push_back(need);
    }

    pub(super) fn need_fold(&mut self, fold: Fold) {
        self.kick(Kick::Now);
        self.chores.folds.push_back(fold);
    }

    #[inline(always)]
    pub(crate) fn has_chores(&self) -> bool {
        !self.chores.copies.is_empty()
            || !self.chores.needs.is_empty()
            || !self.chores.folds.is_empty()
    }

    /// Takes a chore: one for the operation that the caller awaits if there is one, else the oldest.
    /// Allocations and reductions of more than `most` bytes are left to the progress task.
    pub(crate) fn take_chore(&mut self, awaited: Option<OpId>, most: usize) -> Option<Chore> {
        let own = awaited.and_then(|id| match &self.ops[id].work {
            Work::OneSided { step: Step::Moving(key), .. } => Some(*key),
            Work::Receive(receive) => self.move_of_receive(receive),
            _ => None,
        });
        if let Some(piece) = own.and_then(|key| self.take_piece(key, true)) {
            return Some(Chore::Copy(piece));
        }
        let is_small = |need: &mut Need| matches!(*need, Need::Message { len, .. } | Need::Lease(Application { wanted: len, .. }) if len <= most);
        if let Some(need) = self.chores.needs.pop_front_if(is_small) {
            return Some(Chore::Allocate(need));
        }
        if let Some(fold) = self.chores.folds.pop_front_if(|fold| fold.len() <= most) {
            return Some(Chore::Fold(fold));
        }
        let (_, &key) = self.chores.copies.first_key_value()?;
        self.take_piece(key, awaited.is_some()).map(Chore::Copy)
    }
}

impl Engine {
    /// Releases the lock, does the chore, and takes the lock again.
    pub(crate) fn do_chore<'a>(&'a self, state: Guard<'a>, chore: Chore) -> Guard<'a> {
        drop(state);
        let mut state;
        match chore {
            Chore::Copy(piece) => {
                let copied = piece.copy();
                state = self.lock();
                state.on_piece_copied(copied);
            }
            Chore::Fold(mut fold) => {
                fold.run();
                state = self.lock();
                state.on_folded(fold);
            }
            Chore::Allocate(Need::Message { key, len }) => {
                let memory = self.heap.allocate(len, Fill::Anything);
                state = self.lock();
                state.on_message_memory(key, memory);
            }
            Chore::Allocate(Need::Lease(application)) => {
                let frees = self.heap.frees(None);
                let memory = application.allocate(&self.heap);
                state = self.lock();
                state.on_lease_memory(application, memory, frees);
            }
        }
        state.settle();
        state
    }
}
