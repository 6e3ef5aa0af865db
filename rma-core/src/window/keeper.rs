//! The owner's side of its [lock words](super::latch): the queues of waiters, and the holds of lost ranks.
//!
//! A holder that is lost may still be running, so it keeps its hold for good. That *poisons* the word:
//! whoever would have to wait for it gets an error instead.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;

use super::latch::{BY_MESSAGE, Class, LockWords, QUEUED, SLOTS, update, without};
use super::{Events, MOST_REQUESTS, Ticket};
use crate::Rank;
use crate::error::{Cause, Violation};
use crate::fault::Fault;
use crate::wire::{Left, Lock, Unlock, Verdict};
use crate::word::Word;

type Checked<T = ()> = Result<T, Violation>;

/// The `flags` of a `Lock`: with `TRIES` it does not wait, and with `JUMPS` it goes ahead of the waiters.
pub(super) const TRIES: u32 = 1;
pub(super) const JUMPS: u32 = 2;

/// The `how` of an `Unlock`.
pub(super) mod how {
    /// Releases a hold that was granted by message. The owner answers.
    pub const RELEASE: u32 = 0;
    /// The sender has cleared its slot's bit while another rank waited.
    pub const NUDGE: u32 = 1;
    /// Withdraws the sender's request, unless that has been answered.
    pub const CANCEL: u32 = 2;
    /// Gives up a hold whose operations may yet land, which poisons the lock.
    pub const FORFEIT: u32 = 3;
    /// As `RELEASE`, with no answer.
    pub const QUIETLY: u32 = 4;
}

pub(super) struct Keeper<S> {
    window: u64,
    words: LockWords<S>,
    queues: [Queue; 2],
    /// The rank that has each slot's bit, and the bits of the ranks that are lost.
    slotted: Vec<Rank>,
    lost_slots: u64,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Request>,
    /// The ranks that wait or hold by message, and the sum of their holds.
    clients: BTreeMap<Rank, Client>,
    holds: u64,
    poisoner: Option<Rank>,
}

#[derive(Default)]
struct Client {
    waits: usize,
    holds: u64,
}

#[derive(Clone, Copy)]
struct Request {
    rank: Rank,
    ticket: Ticket,
    class: Class,
    tries: bool,
}

impl Queue {
    fn forget_if_idle(&mut self, rank: Rank) {
        if let Entry::Occupied(client) = self.clients.entry(rank)
            && (client.get().waits, client.get().holds) == (0, 0)
        {
            client.remove();
        }
    }
}

fn class_of(class: u32) -> Checked<Class> {
    Class::from_wire(class).ok_or(Violation("it named an unknown kind of lock"))
}

impl<W: Word, S: Deref<Target = [W]>> Keeper<S> {
    pub(super) fn new(window: u64, words: LockWords<S>) -> Self {
        words.clear();
        Self { window, words, queues: Default::default(), slotted: Vec::new(), lost_slots: 0 }
    }

    /// Assigns a slot to `rank`, unless it has one or there are no more.
    pub(super) fn new_slot(&mut self, rank: Rank) -> Option<u32> {
        let slot = self.slotted.len() as u32;
        (slot < SLOTS && !self.slotted.contains(&rank)).then(|| {
            self.slotted.push(rank);
            slot
        })
    }

    /// Whether another window may reuse the words. Unless `all_have_parted`, some ranks may yet use their slots.
    pub(super) fn is_reusable(&self, all_have_parted: bool) -> bool {
        all_have_parted || self.slotted.is_empty()
    }

    pub(super) fn on_lock(&mut self, rank: Rank, lock: Lock, events: &mut Events) -> Checked {
        let (class, tries) = (class_of(lock.class)?, lock.flags & TRIES != 0);
        // A holder may have cleared its bit, and its `NUDGE` may arrive after this request.
        self.serve(class.word(), events);
        let queue = &mut self.queues[class.word()];
        let client = queue.clients.entry(rank).or_default();
        if client.waits == MOST_REQUESTS {
            return Err(Violation("it asked for more locks than it may"));
        }
        client.waits += 1;
        let request = Request { rank, ticket: lock.ticket, class, tries };
        if lock.flags & JUMPS != 0 {
            queue.waiting.push_front(request);
            // Requests that jump the queue may keep a lock-all waiting for long. Those behind it must not starve too.
            if class.fits(self.words.get(class.word()).load(Relaxed)) {
                queue.waiting.make_contiguous().sort_by_key(|request| request.class != class);
            }
        } else if tries && !queue.waiting.is_empty() {
            self.answer(request, false, events);
        } else {
            queue.waiting.push_back(request);
        }
        self.serve(class.word(), events);
        Ok(())
    }

    pub(super) fn on_unlock(&mut self, rank: Rank, unlock: Unlock, events: &mut Events) -> Checked {
        let (index, ticket) = (class_of(unlock.class)?.word(), unlock.ticket);
        let queue = &mut self.queues[index];
        match unlock.how {
            how::RELEASE | how::QUIETLY => {
                let client = queue.clients.get_mut(&rank).filter(|client| client.holds > 0);
                client.ok_or(Violation("it released a lock that it does not hold"))?.holds -= 1;
                queue.holds -= 1;
                queue.forget_if_idle(rank);
                if queue.holds == 0 && queue.poisoner.is_none() {
                    update(self.words.get(index), |word| without(word, BY_MESSAGE));
                }
                if unlock.how == how::RELEASE {
                    events
                        .send(rank, Verdict { window: self.window, ticket, ..Verdict::default() });
                }
            }
            how::CANCEL => {
                let is_it = |request: &Request| (request.rank, request.ticket) == (rank, ticket);
                let at = queue.waiting.iter().position(is_it);
                if let Some(request) = at.and_then(|at| queue.waiting.remove(at)) {
                    self.answer(request, false, events);
                }
            }
            how::FORFEIT => self.poison(index, rank),
            _ => {}
        }
        self.serve(index, events);
        Ok(())
    }

    /// Records that `rank` will never release its holds.
    pub(super) fn on_holder_gone(&mut self, rank: Rank, events: &mut Events) {
        for (slot, _) in self.slotted.iter().enumerate().filter(|(_, slotted)| **slotted == rank) {
            self.lost_slots |= 1 << slot;
        }
        for index in 0..2 {
            let queue = &mut self.queues[index];
            if let Some(client) = queue.clients.remove(&rank) {
                queue.waiting.retain(|request| request.rank != rank);
                if client.holds > 0 {
                    self.poison(index, rank);
                }
            }
            self.serve(index, events);
        }
    }

    /// Refuses the waiters, and makes the ranks that have a slot ask by message from now on.
    pub(super) fn retire(&mut self, fault: Fault, events: &mut Events) {
        for index in 0..2 {
            update(self.words.get(index), |word| word | QUEUED);
            let clients = std::mem::take(&mut self.queues[index]).clients;
            let waiters = clients.into_iter().filter(|(_, client)| client.waits > 0);
            waiters.for_each(|(rank, _)| events.send(rank, Left { window: self.window, fault }));
        }
    }

    fn poison(&mut self, index: usize, rank: Rank) {
        self.queues[index].poisoner.get_or_insert(rank);
        update(self.words.get(index), |word| word | BY_MESSAGE);
    }

    /// Answers the requests at the head of a queue that need not wait, and marks the word if any must.
    fn serve(&mut self, index: usize, events: &mut Events) {
        loop {
            let (word, queue) = (self.words.get(index), &mut self.queues[index]);
            // Relaxed is enough: an exchange confirms what depends on this value, or a later frame makes us look again.
            let old = word.load(Relaxed);
            let lost = old & self.lost_slots;
            if lost != 0 && queue.poisoner.is_none() {
                if word.replace(old, old | BY_MESSAGE) {
                    queue.poisoner = Some(self.slotted[lost.trailing_zeros() as usize]);
                }
                continue;
            }
            let first = queue.waiting.front().copied();
            let is_granted = first.is_some_and(|first| first.class.fits(old));
            let is_refused = first.is_some_and(|first| first.tries || queue.poisoner.is_some());
            let new = match first {
                Some(first) if is_granted => first.class.join(old, BY_MESSAGE),
                Some(_) if is_refused => old,
                Some(_) => old | QUEUED,
                None => old & !QUEUED,
            };
            if new != old && !word.replace(old, new) {
                continue;
            }
            let Some(first) = queue.waiting.pop_front_if(|_| is_granted || is_refused) else {
                return;
            };
            self.answer(first, is_granted, events);
        }
    }

    fn answer(&mut self, request: Request, is_granted: bool, events: &mut Events) {
        let Request { rank, ticket, class, .. } = request;
        let queue = &mut self.queues[class.word()];
        let client = queue.clients.get_mut(&rank).expect("whoever waits is a client");
        client.waits -= 1;
        client.holds += u64::from(is_granted);
        queue.holds += u64::from(is_granted);
        queue.forget_if_idle(rank);
        let poisoner = queue.poisoner.filter(|_| !is_granted);
        let fault = poisoner.map(|rank| Fault::of(&Cause::Poisoned { rank }.into(), rank));
        let (granted, fault) = (is_granted.into(), fault.unwrap_or_default());
        events.send(rank, Verdict { window: self.window, ticket, granted, fault });
    }
}
