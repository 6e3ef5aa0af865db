//! The transfers on memory that the origin cannot map, through a ring of bytes in each direction.
//!
//! That is a program's own memory, and all memory on a connection: its two ends map nothing of each other's but these
//! rings and those of their frames. One end copies a slice into its ring while the other copies the last one out.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use rma_core::error::{Checked, Violation};
use rma_core::memory::Words;
use rma_core::stream::{Arrival, Channel, HEAD, Sink, Source};

use crate::channel;
use crate::ring::APART;
use crate::segment::SharedWords;

/// The words that say how many bytes the producer has written, and how many the consumer has read.
const WRITTEN: usize = channel::BYTES.next_multiple_of(8 * APART) / 8;
const READ: usize = WRITTEN + APART;
/// Where the ring's bytes start in the segment. They get their pages when the first is written.
pub(crate) const START: usize = (8 * (READ + APART)).next_multiple_of(4096);
const SIZE: usize = 512 << 10;
/// The size of a link's segment.
pub(crate) const BYTES: usize = START + SIZE;
/// The most that is copied before the other end is told.
const SLICE: usize = 64 << 10;
/// From this length on, a transfer enters the ring by non-temporal stores. Cached lines are slow to reach a core on another die.
const LONG_TRANSFER: usize = 8 << 20;
const IMPOSSIBLE: Violation = Violation("it wrote an impossible position in its ring");

pub(crate) struct Bulk {
    pub(crate) channel: Channel,
    ours: SharedWords,
    outgoing: Words,
    incoming: Words,
    written: u64,
    read: u64,
}

/// The place in the segment of up to `len` bytes from `position` on, as far as they are contiguous.
fn place(position: u64, len: usize) -> std::ops::Range<usize> {
    let offset = position as usize % SIZE;
    START + offset..START + SIZE.min(offset + len)
}

/// How many bytes a ring holds. The peer has supplied one of the two positions.
fn filled(written: u64, read: u64) -> Checked<usize> {
    Some(written.wrapping_sub(read) as usize).filter(|&len| len <= SIZE).ok_or(IMPOSSIBLE)
}

impl Bulk {
    pub(crate) fn new(ours: SharedWords, incoming: Words) -> Self {
        let (channel, outgoing) = (Channel::default(), ours.words());
        Self { channel, ours, outgoing, incoming, written: 0, read: 0 }
    }

    /// The bytes that have pages behind them.
    pub(crate) fn backed(&self) -> usize {
        if self.written == 0 { 0 } else { SIZE }
    }

    pub(crate) fn motion(&self) -> u64 {
        self.written + self.read
    }

    fn unread(&self) -> Checked<usize> {
        filled(self.incoming[WRITTEN].load(Acquire), self.read) // pairs with the store in `write`
    }

    fn unsent(&self) -> Checked<usize> {
        filled(self.written, self.outgoing[READ].load(Acquire)) // pairs with the store in `read`
    }

    #[inline]
    pub(crate) fn has_news(&self) -> bool {
        self.unread() != Ok(0) || (!self.channel.outbox.is_empty() && self.unsent() != Ok(SIZE))
    }

    /// Writes up to a slice of the output. Returns true if there was any, and room for it.
    pub(crate) fn write(&mut self) -> Result<bool, String> {
        if self.channel.outbox.is_empty() {
            return Ok(false);
        } else if self.written == 0 {
            self.ours.back(START..BYTES).map_err(|error| error.to_string())?;
        }
        let room = SLICE.min(SIZE - self.unsent().map_err(|violation| violation.0)?);
        let (words, start): (&[AtomicU64], _) = (&self.outgoing, self.written);
        let is_long = self.channel.outbox.next_flow_len() >= LONG_TRANSFER;
        let len = self.channel.outbox.write_with(room, |sources| {
            let mut len = 0;
            for mut source in sources.iter().copied() {
                while source.len() > 0 && len < room {
                    let sink = Sink::of_words(words, place(start + len as u64, room - len));
                    len += if is_long {
                        source.drain_non_temporal(sink)
                    } else {
                        source.drain_into(sink)
                    };
                }
            }
            Ok::<_, String>(len)
        })?;
        self.written += len as u64;
        words[WRITTEN].store(self.written, Release);
        Ok(len > 0)
    }

    /// Reads up to a slice, or until one of our transfers has ended. `None` if there was nothing to read.
    pub(crate) fn read(&mut self) -> Checked<Option<Option<Arrival<'static>>>> {
        let (start, mut left, mut arrival) = (self.read, self.unread()?.min(SLICE), None);
        while arrival.is_none() {
            let len = match self.channel.chunk_left() {
                Some(rest) if left > 0 => self.read_chunk(rest.min(left)),
                None if left >= HEAD => HEAD,
                _ => break,
            };
            arrival = self.handle(len)?;
            (self.read, left) = (self.read + len as u64, left - len);
        }
        self.incoming[READ].store(self.read, Release);
        Ok((self.read > start).then_some(arrival))
    }

    /// Copies up to `len` bytes of the chunk that is arriving, unless it is unwanted, and returns their number.
    fn read_chunk(&mut self, len: usize) -> usize {
        let source = Source::of_words(&self.incoming, place(self.read, len));
        let len = source.len();
        source.scatter(self.channel.sinks().into_iter().flatten());
        self.channel.advance(len);
        len
    }

    /// Ends the chunk that is arriving if it is whole. If there is none, handles the head of `len` bytes.
    fn handle(&mut self, len: usize) -> Checked<Option<Arrival<'static>>> {
        let mut head = [0; HEAD];
        let mut bytes = &[][..];
        if self.channel.chunk_left().is_none() {
            let at =
                Source::of_words(&self.incoming, place(self.read, len)).drain_into(&mut head[..]);
            Source::of_words(&self.incoming, place(0, len - at)).drain_into(&mut head[at..]);
            bytes = &head;
        }
        match self.channel.take(&mut bytes)? {
            None if bytes.is_empty() => Ok(None),
            Some(Arrival::Completed { id, is_revoked }) => {
                Ok(Some(Arrival::Completed { id, is_revoked }))
            }
            _ => Err(Violation("it wrote a frame among its transfers")),
        }
    }
}
