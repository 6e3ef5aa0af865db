//! A pipe: a ring of cells in the reader's memory, which its writer fills and its reader frees in any order.
//!
//! The writer finds room in its [`Space`], fills it, and sends an [`Entry`] through the ring's
//! [`Queues`]. The reader sends the same entry back to free it. A writer that cannot map the ring sends a
//! stream of entries, each followed by its bytes, and the reader's engine writes the ring as its *stand-in*.

mod queues;
mod space;

pub use queues::{Bell, Queues};
pub use space::{Budget, Space};

/// The unit of room, and the alignment of every message.
pub const CELL: usize = 64;
pub const MOST_CELLS: usize = 1 << 24;
/// Upper bound on the messages that have been sent and not freed.
pub const MOST_MESSAGES: usize = (1 << 16) - 1;

/// The values of [`Signal::kind`](crate::wire::Signal).
pub mod signal {
    /// To the reader: the writer has received the offer, and has claimed the ring.
    pub const CLAIMED: u32 = 0;
    /// To the reader or the writer, which has armed its [bell](super::Bell).
    pub const WAKE_READER: u32 = 1;
    pub const WAKE_WRITER: u32 = 2;
    /// To a writer that streams: so many cells and messages are free again.
    pub const FREED: u32 = 3;
    /// To the writer: the reader has been dropped, having taken so many messages.
    pub const GONE: u32 = 4;
    /// To the reader: a message that has been announced to it will never come.
    pub const FAILED: u32 = 5;
    /// To a writer that streams: its stream has arrived up to the end.
    pub const ENDED: u32 = 6;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    InRing,
    /// The message travels as an ordinary message, and `len` is only what it counts as in the budget.
    Spilled,
    /// The end of the pipe. `len` is 1 if the writer was dropped without being closed.
    End,
    /// Only in a stream: the writer waits for room.
    Want,
}

/// One word: the length in bytes, above that the first cell, and then the kind. The top bit is the queue's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry(pub u64);

const CELL_SHIFT: u32 = 31;
const KIND_SHIFT: u32 = 56;

#[inline(always)]
pub fn cells_for(len: usize) -> usize {
    len.saturating_sub(1) / CELL + 1
}

impl Entry {
    #[inline(always)]
    pub fn new(kind: Kind, cell: usize, len: usize) -> Self {
        debug_assert!(cell < MOST_CELLS && len <= MOST_CELLS * CELL);
        Self((kind as u64) << KIND_SHIFT | (cell as u64) << CELL_SHIFT | len as u64)
    }

    #[inline(always)]
    pub fn kind(self) -> Kind {
        match (self.0 >> KIND_SHIFT) % 4 {
            0 => Kind::InRing,
            1 => Kind::Spilled,
            2 => Kind::End,
            _ => Kind::Want,
        }
    }

    #[inline(always)]
    pub fn cell(self) -> usize {
        (self.0 >> CELL_SHIFT) as usize % MOST_CELLS
    }

    #[inline(always)]
    pub fn bytes(self) -> usize {
        self.0 as usize % (1 << CELL_SHIFT)
    }
}
