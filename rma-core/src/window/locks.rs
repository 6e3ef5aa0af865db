//! Shared locks, exclusive locks and lock-all.
//!
//! A shared lock takes the target's word, and lock-all the first rank's word for the whole window. An
//! exclusive lock takes both. Each is one exchange from a [slot](super::latch), or else one request to
//! the word's [keeper](super::keeper), which answers when it is that rank's turn.

use std::collections::BTreeMap;
use std::ops::Deref;

use super::keeper::{JUMPS, Keeper, TRIES, how};

use super::latch::{Class, LockWords, Slot};
use super::{Event, Events, Ticket};
use crate::Rank;
use crate::error::{Error, Result, Violation};
use crate::fault::Fault;
use crate::ranks::RankMap;
use crate::wire::{Lock, Unlock, Verdict};
use crate::word::Word;

type Checked = std::result::Result<(), Violation>;

/// The most locks of one window that a rank may be waiting for.
pub const MOST_REQUESTS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Shared(Rank),
    Exclusive(Rank),
    All,
}

/// A lock that is held, or the part of it taken so far. It is one word, so a guard carries it in a register.
#[derive(Clone, Copy, Debug)]
#[repr(align(8))]
pub struct Hold {
    target: Rank,
    /// The class of the lock's last word.
    class: Class,
    /// How many of the lock's words have been taken, and how each was taken.
    taken: u8,
    ways: [Way; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    Slot,
    Message,
}

impl Hold {
    #[inline(always)]
    fn new(scope: Scope) -> Self {
        let (target, class) = match scope {
            Scope::Shared(target) => (target, Class::Shared),
            Scope::Exclusive(target) => (target, Class::Exclusive),
            Scope::All => (0, Class::All),
        };
        Self { target, class, taken: 0, ways: [Way::Slot; 2] }
    }

    pub fn is_exclusive(self) -> bool {
        self.class == Class::Exclusive
    }

    /// If the target granted its word by message, returns that word's class and the rest of the hold.
    pub fn without_target(self) -> Option<(u32, Self)> {
        let taken = self.taken - 1;
        let is_by_message = self.class != Class::All && self.ways[taken as usize] == Way::Message;
        is_by_message.then_some((self.class as u32, Self { taken, ..self }))
    }

    /// Whether every word of the hold was taken through a slot, with no message.
    #[inline(always)]
    pub fn is_by_slot(self) -> bool {
        self.ways == [Way::Slot; 2]
    }
}

/// Releases a word that has been [taken out of](Hold::without_target) its hold.
pub fn unanswered_release(window: u64, class: u32) -> Unlock {
    Unlock { window, ticket: 0, class, how: how::QUIETLY }
}

/// How a lock is asked for.
#[derive(Clone, Copy, Default)]
pub struct Manner {
    /// The request fails rather than wait for a holder.
    pub tries: bool,
    /// The rank already holds another lock. A waiting lock-all may depend on that lock, through other ranks, so
    /// this request must not wait behind the lock-all.
    pub is_nested: bool,
}

pub struct Locks<S> {
    window: u64,
    /// The rank that owns the word for the whole window.
    first_rank: Rank,
    keeper: Keeper<S>,
    /// `None` once the owner is gone.
    slots: RankMap<Option<Slot<S>>>,
    /// Our slot in the word for the whole window.
    window_slot: Option<Slot<S>>,

    attempts: BTreeMap<Ticket, Attempt>,
    /// The owners that have yet to answer each release.
    releases: BTreeMap<Ticket, [Option<Rank>; 2]>,
}

struct Attempt {
    hold: Hold,
    manner: Manner,
    is_cancelled: bool,
}

impl<W: Word, S: Clone + Deref<Target = [W]>> Locks<S> {
    pub fn new(window: u64, first_rank: Rank, words: LockWords<S>) -> Self {
        let (slots, window_slot, attempts, releases) = Default::default();
        Self {
            window,
            first_rank,
            keeper: Keeper::new(window, words),
            slots,
            window_slot,
            attempts,
            releases,
        }
    }

    /// Whether no answer is due.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.attempts.is_empty() && self.releases.is_empty()
    }

    /// Whether another call of `acquire` is allowed.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.attempts.len() < MOST_REQUESTS
    }

    /// The owner and class of the word that comes after `taken` others.
    #[inline(always)]
    fn word(&self, hold: Hold, taken: u8) -> Option<(Rank, Class)> {
        match (hold.class, taken) {
            (Class::All, 0) => Some((self.first_rank, Class::All)),
            (Class::Exclusive, 0) => Some((self.first_rank, Class::Writer)),
            (class @ Class::Shared, 0) | (class @ Class::Exclusive, 1) => {
                Some((hold.target, class))
            }
            _ => None,
        }
    }

    #[inline(always)]
    fn slot(&mut self, owner: Rank, class: Class) -> Option<&mut Slot<S>> {
        match class {
            Class::Writer | Class::All => self.window_slot.as_mut(),
            Class::Shared | Class::Exclusive => self.slots.get_mut(owner)?.as_mut(),
        }
    }

    /// Takes a lock on one part if that needs no message and no wait.
    #[inline(always)]
    pub fn take_at_once(&mut self, scope: Scope, events: &mut Events) -> Option<Hold> {
        let hold = Hold::new(scope);
        let slot = self.slots.get_mut(hold.target)?.as_mut()?;
        if hold.is_exclusive() && !self.window_slot.as_mut()?.take(Class::Writer) {
            return None;
        }
        if slot.take(hold.class) {
            return Some(Hold { taken: 1 + u8::from(hold.is_exclusive()), ..hold });
        }
        if hold.is_exclusive() {
            self.leave_slot(self.first_rank, Class::Writer, events);
        }
        None
    }

    /// Releases a lock on one part that [was taken from slots](Hold::is_by_slot).
    #[inline(always)]
    pub fn release_at_once(&mut self, hold: Hold, events: &mut Events) {
        if hold.is_exclusive() {
            self.leave_slot(hold.target, Class::Exclusive, events);
            self.leave_slot(self.first_rank, Class::Writer, events);
        } else {
            self.leave_slot(hold.target, Class::Shared, events);
        }
    }

    #[inline(always)]
    fn leave_slot(&mut self, owner: Rank, class: Class, events: &mut Events) {
        if let Some(slot) = self.slot(owner, class)
            && slot.release(class)
        {
            events.send(owner, self.unlock(0, class, how::NUDGE));
        }
    }

    /// [`Event::Locked`] follows.
    pub fn acquire(&mut self, ticket: Ticket, scope: Scope, manner: Manner, events: &mut Events) {
        self.proceed(
            ticket,
            Attempt { hold: Hold::new(scope), manner, is_cancelled: false },
            events,
        );
    }

    fn proceed(&mut self, ticket: Ticket, mut attempt: Attempt, events: &mut Events) {
        let Attempt { hold, manner, .. } = &mut attempt;
        while let Some((owner, class)) = self.word(*hold, hold.taken) {
            if !self.slot(owner, class).is_some_and(|slot| slot.take(class)) {
                let jumps = class == Class::Writer && manner.is_nested;
                let flags = u32::from(manner.tries) * TRIES + u32::from(jumps) * JUMPS;
                events
                    .send(owner, Lock { window: self.window, ticket, class: class as u32, flags });
                self.attempts.insert(ticket, attempt);
                return;
            }
            hold.taken += 1;
        }
        events.push(Event::Locked(ticket, Ok(Some(*hold))));
    }

    /// Returns true if `ticket` was waiting. Then only [`Event::Unlocked`] follows, once its words are all released.
    pub fn cancel(&mut self, ticket: Ticket, events: &mut Events) -> bool {
        let Some(attempt) = self.attempts.get_mut(&ticket) else { return false };
        attempt.is_cancelled = true;
        let hold = attempt.hold;
        let (owner, class) = self.word(hold, hold.taken).expect("an attempt waits for a word");
        events.send(owner, self.unlock(ticket, class, how::CANCEL));
        true
    }

    fn unlock(&self, ticket: Ticket, class: Class, how: u32) -> Unlock {
        Unlock { window: self.window, ticket, class: class as u32, how }
    }

    /// Releases `hold`. Returns true if no answer is needed; otherwise [`Event::Unlocked`] follows. Set
    /// `is_forfeit` if the hold's operations may yet land, which poisons the lock.
    pub fn release(
        &mut self,
        ticket: Ticket,
        hold: Hold,
        is_forfeit: bool,
        events: &mut Events,
    ) -> bool {
        if is_forfeit {
            self.forfeit(ticket, hold, events);
        }
        is_forfeit || self.give_up(ticket, hold, events)
    }

    fn forfeit(&mut self, ticket: Ticket, hold: Hold, events: &mut Events) {
        for taken in 0..hold.taken {
            let (owner, class) = self.word(hold, taken).expect("it was taken");

            events.send(owner, self.unlock(ticket, class, how::FORFEIT));
        }
    }

    fn give_up(&mut self, ticket: Ticket, hold: Hold, events: &mut Events) -> bool {
        let mut asked = [None; 2];
        for index in (0..hold.taken).rev() {
            let (owner, class) = self.word(hold, index).expect("it was taken");
            match hold.ways[index as usize] {
                Way::Slot => self.leave_slot(owner, class, events),

                Way::Message => {
                    asked[index as usize] = Some(owner);
                    events.send(owner, self.unlock(ticket, class, how::RELEASE));
                }
            }
        }
        asked == [None; 2] || {
            self.releases.insert(ticket, asked);
            false
        }
    }

    pub fn on_verdict(&mut self, from: Rank, verdict: Verdict, events: &mut Events) -> Checked {
        let ticket = verdict.ticket;
        if self.on_released(ticket, from, events) {
            return Ok(());
        }
        let is_refusal = verdict.granted == 0 && verdict.fault.is_none();
        let must_wait = |attempt: &Attempt| !attempt.manner.tries && !attempt.is_cancelled;
        if is_refusal && self.attempts.get(&ticket).is_some_and(must_wait) {
            return Err(Violation("it refused a lock for no reason"));
        }
        let attempt = self.take_attempt(ticket, from);
        let mut attempt = attempt.ok_or(Violation("it answered a lock that was not asked for"))?;
        if verdict.granted != 0 {
            attempt.hold.ways[attempt.hold.taken as usize] = Way::Message;
            attempt.hold.taken += 1;
        }
        if verdict.granted == 0 || attempt.is_cancelled {
            let fault = Some(verdict.fault).filter(|fault| !fault.is_none());
            self.fail(
                ticket,
                attempt,
                fault.map_or(Ok(()), |fault| Err(fault.error(from))),
                events,
            );
        } else {
            self.proceed(ticket, attempt, events);
        }
        Ok(())
    }

    /// The attempt, if it waits for `owner`.
    fn take_attempt(&mut self, ticket: Ticket, owner: Rank) -> Option<Attempt> {
        let hold = self.attempts.get(&ticket)?.hold;
        self.word(hold, hold.taken).filter(|word| word.0 == owner)?;
        self.attempts.remove(&ticket)
    }

    /// Returns true if a release was waiting for `owner`.
    fn on_released(&mut self, ticket: Ticket, owner: Rank, events: &mut Events) -> bool {
        let Some(asked) = self.releases.get_mut(&ticket) else { return false };
        let was_asked =
            asked.iter_mut().any(|asked| asked.take_if(|rank| *rank == owner).is_some());
        if *asked == [None; 2] {
            self.releases.remove(&ticket);
            events.push(Event::Unlocked(ticket));
        }
        was_asked
    }

    fn fail(&mut self, ticket: Ticket, attempt: Attempt, result: Result<()>, events: &mut Events) {
        if !attempt.is_cancelled {
            events.push(Event::Locked(ticket, result.map(|()| None)));
        }
        if self.give_up(ticket, attempt.hold, events) {
            events.push(Event::Unlocked(ticket));
        }
    }

    /// Records that `owner` will answer no more.
    pub fn on_owner_gone(&mut self, owner: Rank, error: &Error, events: &mut Events) {
        self.slots.get_mut(owner).map(Option::take);
        self.window_slot.take_if(|_| owner == self.first_rank);
        for ticket in self.attempts.keys().copied().collect::<Vec<_>>() {
            if let Some(attempt) = self.take_attempt(ticket, owner) {
                self.fail(ticket, attempt, Err(error.clone()), events);
            }
        }
        for ticket in self.releases.keys().copied().collect::<Vec<_>>() {
            while self.on_released(ticket, owner, events) {}
        }
    }

    pub fn on_slot(&mut self, owner: Rank, words: Option<LockWords<S>>, slot: u32) -> Checked {
        let slot = words.and_then(|words| Slot::new(words, slot));
        let slot = slot
            .filter(|_| !self.slots.contains(owner))
            .ok_or(Violation("it gave a slot that cannot be"))?;
        if owner == self.first_rank {
            self.window_slot = Some(slot.clone());
        }
        self.slots.get_or_insert_with(owner, || Some(slot));
        Ok(())
    }

    /// Assigns a slot to `rank`, which maps our words, unless it has one or there are no more.
    pub fn new_slot(&mut self, rank: Rank) -> Option<u32> {
        self.keeper.new_slot(rank)
    }

    /// Whether no rank can touch our words any more.
    pub fn is_reusable(&self, all_have_parted: bool) -> bool {
        self.keeper.is_reusable(all_have_parted)
    }

    pub fn on_lock(&mut self, rank: Rank, lock: Lock, events: &mut Events) -> Checked {
        self.keeper.on_lock(rank, lock, events)
    }

    pub fn on_unlock(&mut self, rank: Rank, unlock: Unlock, events: &mut Events) -> Checked {
        self.keeper.on_unlock(rank, unlock, events)
    }

    /// Records that `rank` will never release its holds, which poisons those of our words that it holds.
    pub fn on_holder_gone(&mut self, rank: Rank, events: &mut Events) {
        self.keeper.on_holder_gone(rank, events);
    }

    /// Stops serving this rank's lock words.
    pub fn retire(&mut self, fault: Fault, events: &mut Events) {
        self.keeper.retire(fault, events);
    }
}
