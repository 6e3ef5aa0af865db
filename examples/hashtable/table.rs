//! The table. A rank's part of the window is a count of the heap cells taken, the heap, and its slots.

use rma_async::window::{NoEpochs, Window};
use rma_async::{Remote, World};

use crate::job::Result;
use crate::partition::Partition;

const TAKEN: usize = 0;
const HEAP: usize = 1;

// The words of a cell, in a slot or in the heap. The next is the offset of a cell in the heap.
const KEY: usize = 0;
const VALUE: usize = 1;
const NEXT: usize = 2;
const CELL: usize = 3;

/// The key of a free slot, and the next of a last cell. A new window is all of these.
const NONE: u64 = 0;

pub struct Table {
    window: Window<u64, NoEpochs>,
    /// Every rank's part.
    parts: Vec<Remote<u64>>,
    slots: usize,
    partition: Partition,
    /// The offset of the first slot in each part.
    first_slot: usize,
}

impl Table {
    /// Each heap has room for all the `keys`, so none overflows even if they hash to one slot.
    /// If any rank has no room, all fail.
    pub async fn new(world: &World, slots: usize, keys: usize) -> Result<Self> {
        let too_large = format!("a table of {slots} slots for {keys} keys is too large");
        if slots.saturating_add(keys) >= isize::MAX as usize / size_of::<[u64; CELL]>() {
            return Err(format!("{too_large} for the address space").into());
        }
        let (partition, first_slot) = (Partition::new(slots, world.size()), HEAP + CELL * keys);
        let len = first_slot + CELL * partition.range(world.rank()).len();
        let window = Window::<u64, NoEpochs>::allocate(world, len).await;
        let window = window.map_err(|error| format!("{too_large}: {error}"))?;
        let mut parts = Vec::new();
        for rank in 0..world.size() {
            parts.push(window.target(rank).await?);
        }
        Ok(Self { window, parts, slots, partition, first_slot })
    }

    /// The part that has the slot of `key`, and its offset there.
    fn slot_for(&self, key: u64) -> (&Remote<u64>, usize) {
        let (owner, slot) = self.partition.locate((hash(key) % self.slots as u64) as usize);
        (&self.parts[owner], self.first_slot + CELL * slot)
    }

    /// Adds a `key` that is new and not zero. Any number of inserts may run at once, but no lookup:
    /// a cell is linked in before it is filled.
    pub async fn insert(&self, key: u64, value: u64) -> Result<()> {
        let (part, slot) = self.slot_for(key);
        if part.compare_exchange(slot + KEY, NONE, key).await?.is_ok() {
            return Ok(part.put_value(slot + VALUE, value).await?);
        }
        let cell = HEAP + CELL * part.fetch_add(TAKEN, 1).await? as usize;
        // A swap gives each of the inserts that race here a different successor, with no retry.
        let next = part.swap(slot + NEXT, cell as u64).await?;
        Ok(part.put_slice(cell, &[key, value, next]).await?)
    }

    pub async fn look_up(&self, key: u64) -> Result<Option<u64>> {
        let (part, mut offset) = self.slot_for(key);
        loop {
            let cell = part.get_vec(offset, CELL).await?;
            match cell[NEXT] {
                _ if cell[KEY] == key => return Ok(Some(cell[VALUE])),
                NONE => return Ok(None),
                next => offset = next as usize,
            }
        }
    }

    /// Waits until all ranks are done with the table, and gives the cells that were taken of our heap.
    pub async fn free(self) -> Result<u64> {
        Ok(self.window.free().await?[TAKEN])
    }
}

/// The finaliser of SplitMix64.
fn hash(key: u64) -> u64 {
    let mixed = (key ^ (key >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}
