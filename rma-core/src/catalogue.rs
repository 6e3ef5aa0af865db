//! The layouts that a peer has been told of, so that one that is reused is not sent again.
//!
//! The origin decides which layouts are kept, and the target enforces the same bounds. Packets are applied
//! in order, so a layout can be used in the packet that ends its description.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use zerocopy::FromBytes;

use crate::error::Violation;
use crate::layout::Shape;
use crate::packet::Packet;

/// The longest description that is kept. Beyond it, each block travels with its offset.
pub const LONGEST: usize = (1 << 19) + 1;
/// This many of the longest descriptions fit at once, so they can be used in turn without being sent again.
pub const AT_ONCE: usize = 4;
const TOTAL: usize = AT_ONCE * LONGEST;

struct Told {
    shape: Weak<Shape>,
    slot: u8,
    pairs: usize,
    sent: usize,
    used: u64,
}

/// The origin's side.
#[derive(Default)]
pub struct Sent {
    by_id: BTreeMap<u64, Told>,
    total: usize,
    uses: u64,
}

impl Sent {
    /// Adds to `packet` what the peer lacks of `shape`. Returns the shape's slot once the peer has all of it.
    pub fn describe(&mut self, shape: &Arc<Shape>, packet: &mut Packet) -> Option<u8> {
        if !self.by_id.contains_key(&shape.id()) {
            self.admit(shape, packet)?;
        }
        self.uses += 1;
        let told = self.by_id.get_mut(&shape.id())?;
        let more = told.sent..told.pairs.min(told.sent + packet.room() / 16);
        (told.sent, told.used) = (more.end, self.uses);
        if !more.is_empty() {
            packet.define(told.slot, told.pairs, more.map(|index| shape.pair(index)));
        }
        (told.sent == told.pairs).then_some(told.slot)
    }

    /// Forgets the layouts that have been dropped, and then the least recently used, to make room.
    fn admit(&mut self, shape: &Arc<Shape>, packet: &mut Packet) -> Option<()> {
        let pairs = shape.pairs();
        let is_live = |told: &Told| told.shape.strong_count() > 0;
        while let Some((&id, told)) = self.by_id.iter().min_by_key(|(_, t)| (is_live(t), t.used))
            && (!is_live(told) || self.total + pairs > TOTAL || self.by_id.len() == u8::MAX.into())
        {
            (packet.room() > 0).then(|| packet.forget(told.slot))?;
            self.total -= told.pairs;
            self.by_id.remove(&id);
        }
        let mut is_taken = [false; 256];
        self.by_id.values().for_each(|told| is_taken[usize::from(told.slot)] = true);
        let slot = (1..=u8::MAX).find(|&slot| !is_taken[usize::from(slot)])?;
        self.total += pairs;
        let told = Told { shape: Arc::downgrade(shape), slot, pairs, sent: 0, used: 0 };
        self.by_id.insert(shape.id(), told);
        Some(())
    }
}

enum Heard {
    Partly(Vec<[u64; 2]>),
    Whole(Shape),
}

/// The target's side.
#[derive(Default)]
pub struct Received {
    by_slot: BTreeMap<u8, (usize, Heard)>,
    total: usize,
}

impl Received {
    pub fn define(&mut self, slot: u8, pairs: usize, data: &[u8]) -> Result<(), Violation> {
        const INVALID: Violation = Violation("it described an impossible layout, or too many");
        if !self.by_slot.contains_key(&slot) {
            let total = self.total.checked_add(pairs).filter(|&total| total <= TOTAL);
            self.total = total.ok_or(INVALID)?;
        }
        let new = || (pairs, Heard::Partly(Vec::new()));
        let (pairs, heard) = self.by_slot.entry(slot).or_insert_with(new);
        let Heard::Partly(so_far) = heard else { return Err(INVALID) };
        for pair in data.chunks(16) {
            so_far.push(FromBytes::read_from_bytes(pair).map_err(|_| INVALID)?);
        }
        if so_far.len() >= *pairs {
            let shape = Shape::from_pairs(so_far).filter(|_| so_far.len() == *pairs);
            *heard = Heard::Whole(shape.ok_or(INVALID)?);
        }
        Ok(())
    }

    pub fn forget(&mut self, slot: u8) {
        self.total -= self.by_slot.remove(&slot).map_or(0, |(pairs, _)| pairs);
    }

    /// Slot zero stands for no layout.
    pub fn get(&self, slot: u8) -> Result<Option<&Shape>, Violation> {
        match self.by_slot.get(&slot) {
            _ if slot == 0 => Ok(None),
            Some((_, Heard::Whole(shape))) => Ok(Some(shape)),
            _ => Err(Violation("it used a layout that it has not described")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::packet::Item;

    /// Makes `shape` known, and returns the bytes that that took.
    fn tell(sent: &mut Sent, received: &mut Received, shape: &Arc<Shape>) -> usize {
        let mut cost = 0;
        loop {
            let mut packet = Packet::default();
            let slot = sent.describe(shape, &mut packet);
            let mut bytes = packet.bytes();
            cost += bytes.len();
            while !bytes.is_empty() {
                match Item::read(&mut bytes).unwrap() {
                    Item::Define { slot, pairs, data } => {
                        received.define(slot, pairs, data).unwrap()
                    }
                    Item::Forget { slot } => received.forget(slot),
                    other => panic!("{other:?}"),
                }
            }
            if let Some(slot) = slot {
                assert_eq!(received.get(slot).unwrap().unwrap().extent(), shape.extent());
                return cost;
            }
        }
    }

    fn blocks(count: usize) -> Arc<Shape> {
        Arc::new(Shape::indexed((0..count).map(|index| (2 * index, 1))).unwrap())
    }

    #[test]
    fn a_layout_is_sent_once_unless_others_have_crowded_it_out() {
        for (fitting, size) in [(255, 3), (AT_ONCE, LONGEST - 1)] {
            let (mut sent, mut received) = Default::default();
            let shapes: Vec<_> = (0..=fitting).map(|_| blocks(size)).collect();
            let mut cost = |index: usize| tell(&mut sent, &mut received, &shapes[index]);
            assert!((0..fitting).all(|index| cost(index) > 16 * size));
            assert!((0..fitting).all(|index| cost(index) == 0));
            assert!(cost(fitting) > 0 && cost(1) == 0 && cost(0) > 0);
        }
    }

    #[test]
    fn a_dropped_layout_is_forgotten_with_the_next_new_one() {
        let (mut sent, mut received) = Default::default();
        (1..600).for_each(|count| _ = tell(&mut sent, &mut received, &blocks(count)));
        assert_eq!((received.by_slot.len(), received.total), (1, 600));
    }

    #[test]
    fn descriptions_that_are_too_long_or_unfinished_are_violations() {
        let mut received = Received::default();
        assert!(received.define(1, TOTAL + 1, &[]).is_err());
        assert!(received.define(2, 2, &[0; 16]).is_ok() && received.get(2).is_err());
        assert!(received.define(2, 2, &[0; 32]).is_err());
    }
}
