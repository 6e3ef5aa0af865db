//! Applies one packet at its target. If a stripe is locked, it stops there and resumes on a later call.

use rma_core::catalogue::Received;
use rma_core::error::Violation;
use rma_core::packet::{Item, LAST_SECTION, Plain};
use rma_core::wire::{self, RegionId};

use crate::memory::{Stop, View};

const INVALID: Violation = Violation("it sent a packet that is out of bounds or not allowed");

#[derive(Default)]
pub(crate) struct Unpacker {
    /// Where the current item starts, in the packet and in the answer, and how much of it is done.
    at: usize,
    answered: usize,
    done: usize,
    region: RegionId,
    sections: u32,
    pub(super) refused: u64,
    /// A section was refused because it met a poisoned stripe lock.
    pub(super) is_poisoned: bool,
    pub(super) answer: Vec<u8>,
    pub(super) is_followed: bool,
}

impl Unpacker {
    /// `answer` is an empty buffer.
    pub(crate) fn new(packed: wire::Packed, mut answer: Vec<u8>) -> Self {
        answer.resize(packed.fetched as usize, 0);
        Self { answer, is_followed: packed.followed != 0, ..Self::default() }
    }

    fn refuse_section(&mut self) -> Result<(), Violation> {
        self.refused |= 1 << self.sections.checked_sub(1).ok_or(INVALID)?.min(LAST_SECTION);
        Ok(())
    }

    /// Applies `packet` from where the last call stopped. Returns true when done, and false if a stripe is locked.
    pub(crate) fn apply<'a>(
        &mut self,
        packet: &[u8],
        layouts: &mut Received,
        view_of: impl Fn(RegionId) -> Option<View<'a>>,
    ) -> Result<bool, Violation> {
        let (mut view, mut rest) = (view_of(self.region), &packet[self.at..]);
        while !rest.is_empty() {
            if let (Some(view), Some(_)) = (&view, Plain::read(rest)) {
                let (total, before) = (self.answer.len(), rest.len());
                let mut room = &mut self.answer[self.answered..];
                view.unpack_plain(&mut rest, &mut room);
                (self.at, self.answered) = (packet.len() - rest.len(), total - room.len());
                if rest.len() < before {
                    continue;
                }
            }
            let item = Item::read(&mut rest)?;
            let answer = self.answer.get_mut(self.answered..self.answered + item.fetched());
            let answer = answer.ok_or(INVALID)?;
            match (item, &view) {
                (Item::Region(region), _) => {
                    (view, self.region) = (view_of(region), region);
                    self.sections += 1;
                    view.iter().for_each(|view| view.prefetch(rest));
                }
                (Item::Guard(other), _) => view = view.filter(|_| view_of(other).is_some()),
                (Item::Define { slot, pairs, data }, _) => layouts.define(slot, pairs, data)?,
                (Item::Forget { slot }, _) => layouts.forget(slot),
                (_, None) => self.refuse_section()?,
                (_, Some(view)) => {
                    let slot = if let Item::Transfer { part, .. } = item { part.slot } else { 0 };
                    match view.unpack(item, layouts.get(slot)?, self.done, answer) {
                        Ok(()) => {}
                        Err(Stop::Refused) => return Err(INVALID),
                        Err(Stop::Blocked(_, stripe)) if view.is_poisoned(stripe) => {
                            self.is_poisoned = true;
                            self.refuse_section()?;
                        }
                        Err(Stop::Blocked(done, _)) => {
                            self.done += done;
                            return Ok(false);
                        }
                    }
                }
            }
            self.answered += item.fetched();
            (self.at, self.done) = (packet.len() - rest.len(), 0);
        }
        Ok(true)
    }
}
