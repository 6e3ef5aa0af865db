//! A ring of frames from one producer to one consumer, in words that both have mapped.
//!
//! The ring is `CELLS` cache lines. A record starts on a line, with a header word that holds its
//! position and length, so a small frame and the news of it cross between cores as one line. The
//! header is written last: a producer that dies leaves nothing half-written to be seen. A record
//! that starts near the end runs on into an overhang instead of wrapping. A record that is marked
//! `STAGED` holds no frame, but says where one lies in the [staging area](crate::staging).
//!
//! | words | holds |
//! |---|---|
//! | `FREED` | the position up to which the consumer is done |
//! | `DATA..` | the cells, then the overhang |

use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rma_core::error::Violation;
use rma_core::racy;
use rma_core::transport::Landing;
use rma_core::word::{LINE, Word};

const FREED: usize = 0;
/// Lines are prefetched in pairs, so words with different writers stand two lines apart.
pub(crate) const APART: usize = 2 * LINE;
/// The words between `FREED` and here belong to the channel.
const DATA: usize = 3 * APART;

const STAGED: usize = 1 << 15;

const fn cells_for(len: usize) -> usize {
    (len + 7) / (8 * LINE) + 1
}

/// The words that a ring of `cells` needs for frames of up to `max_frame` bytes.
pub(crate) const fn words(cells: usize, max_frame: usize) -> usize {
    // The consumer frees a quarter at a time, and an emptied ring must have room for any frame.
    assert!(cells.is_power_of_two() && cells_for(max_frame) <= cells / 2 && max_frame < STAGED);
    DATA + (cells + cells_for(max_frame)) * LINE
}

fn header(position: u64, len: usize) -> u64 {
    (position + 1) << 16 | len as u64
}

#[inline(always)]
fn cell<W, const CELLS: usize>(words: &[W], position: u64) -> *const u8 {
    words.as_ptr().wrapping_add(DATA + position as usize % CELLS * LINE).cast()
}

pub(crate) struct Producer<S, const CELLS: usize> {
    words: S,
    position: u64,
    /// The last value read from `FREED`.
    freed: u64,
    /// Cells whose first word was last written as payload, and so might pass for a header.
    payload: Box<[bool; CELLS]>,
}

impl<W: Word, S: Deref<Target = [W]>, const CELLS: usize> Producer<S, CELLS> {
    pub(crate) fn new(words: S) -> Self {
        Self { words, position: 0, freed: 0, payload: Box::new([false; CELLS]) }
    }

    /// Appends `head`, which is whole words, and `body` as one frame, if there is room.
    #[inline(always)]
    pub(crate) fn push(&mut self, head: &[u8], body: &[u8]) -> bool {
        self.push_as(0, head, body)
    }

    /// Appends the `place` of a staged frame, if there is room, and gives the position of that record.
    pub(crate) fn push_staged(&mut self, place: &[u8]) -> Option<u64> {
        let position = self.position;
        self.push_as(STAGED, place, &[]).then_some(position)
    }

    /// Whether the consumer is done with the staged frame whose record is at `position`.
    pub(crate) fn is_read(&mut self, position: u64) -> bool {
        if self.freed <= position {
            self.freed = self.words[FREED].load(Acquire); // pairs with the store in `free`
        }
        self.freed > position
    }

    #[inline(always)]
    fn push_as(&mut self, mark: usize, head: &[u8], body: &[u8]) -> bool {
        let len = head.len() + body.len();
        let cells = cells_for(len);
        let end = self.position + cells as u64;
        // The cell after the record must be free too: it may have to be cleared.
        if end.wrapping_sub(self.freed) >= CELLS as u64 {
            self.freed = self.words[FREED].load(Acquire); // pairs with the store in `free`
            if end.wrapping_sub(self.freed) >= CELLS as u64 {
                return false;
            }
        }
        let (first, next) = (self.position as usize % CELLS, end as usize % CELLS);
        if std::mem::take(&mut self.payload[next]) {
            self.words[DATA + next * LINE].store(0, Relaxed);
        }
        let record = &self.words[DATA + first * LINE..];
        if cells == 1 {
            // With the bound in sight these loops unroll.
            let (mut words, (whole, tail)) = (record[1..LINE].iter(), body.as_chunks());
            for (chunk, word) in head.as_chunks().0.iter().chain(whole).zip(&mut words) {
                word.store(u64::from_le_bytes(*chunk), Relaxed);
            }
            store_tail(words.as_slice(), tail);
        } else {
            self.payload[first + 1..(first + cells).min(CELLS)].fill(true);
            store_frame(&record[1..], head, body);
        }
        record[0].store(header(self.position, mark | len), Release); // pairs with the load in `pop`
        self.position = end;
        true
    }

    /// Starts to fetch the line of the next record, which the consumer has from the last lap.
    #[inline(always)]
    pub(crate) fn prefetch(&self) {
        racy::prefetch_to_write(cell::<W, CELLS>(&self.words, self.position));
    }
}

#[inline(always)]
pub(crate) fn store_frame<W: Word>(words: &[W], head: &[u8], body: &[u8]) {
    store_bytes(words, head);
    store_bytes(&words[head.len() / 8..], body);
}

/// Copies the `len` bytes of a frame from `words` into `frame`, or its rest into `landing`.
#[inline(always)]
pub(crate) fn load_frame<W: Word>(
    words: &[W],
    len: usize,
    frame: &mut [u8],
    landing: Option<&mut Landing<'_>>,
) -> Result<(), Violation> {
    let chunks = frame.as_chunks_mut().0.get_mut(..len.div_ceil(8));
    let chunks = chunks.ok_or(Violation("it wrote an overlong frame"))?;
    if !landing.is_some_and(|landing| land(words, len, chunks, landing)) {
        W::load_all(words, chunks);
    }
    Ok(())
}

#[inline(never)]
fn store_bytes<W: Word>(words: &[W], bytes: &[u8]) {
    let (whole, tail) = bytes.as_chunks();
    W::store_all(words, whole);
    store_tail(&words[whole.len()..], tail);
}

#[inline(always)]
fn store_tail<W: Word>(words: &[W], tail: &[u8]) {
    if !tail.is_empty() {
        words[0]
            .store(tail.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)), Relaxed);
    }
}

/// Tells whether the frame of `len` bytes in `words` is the one for `landing`, and has gone there.
#[inline(never)]
fn land<W: Word>(
    words: &[W],
    len: usize,
    frame: &mut [[u8; 8]],
    landing: &mut Landing<'_>,
) -> bool {
    let head = landing.head.as_chunks().0;
    let is_expected = |(word, chunk): (&W, &[u8; 8])| word.load(Relaxed).to_le_bytes() == *chunk;
    let room = len.checked_sub(landing.head.len()).and_then(|rest| landing.room.get_mut(..rest));
    let Some(room) = room.filter(|_| words.iter().zip(head).all(is_expected)) else { return false };
    frame[..head.len()].copy_from_slice(head);
    let (words, (whole, tail)) = (&words[head.len()..], room.as_chunks_mut());
    W::load_all(words, whole);
    if !tail.is_empty() {
        tail.copy_from_slice(&words[whole.len()].load(Relaxed).to_le_bytes()[..tail.len()]);
    }
    landing.is_used = true;
    true
}

pub(crate) struct Consumer<S, const CELLS: usize> {
    words: S,
    position: u64,
    /// The last value written to `FREED`.
    freed: u64,
}

pub(crate) struct Popped {
    pub(crate) len: usize,
    /// The record is the place of a staged frame. The caller copies that frame, and then calls [`Consumer::free`].
    pub(crate) is_staged: bool,
    /// The producer has been given more room, and may be asleep waiting for it.
    pub(crate) made_room: bool,
}

impl<W: Word, S: Deref<Target = [W]>, const CELLS: usize> Consumer<S, CELLS> {
    pub(crate) fn new(words: S) -> Self {
        Self { words, position: 0, freed: 0 }
    }

    /// Whether `pop` would find a frame.
    #[inline(always)]
    pub(crate) fn has_frame(&self) -> bool {
        self.words[DATA + self.position as usize % CELLS * LINE].load(Relaxed) >> 16
            == header(self.position, 0) >> 16
    }

    /// Starts to fetch the line of the next frame.
    #[inline(always)]
    pub(crate) fn prefetch(&self) {
        racy::prefetch(cell::<W, CELLS>(&self.words, self.position));
    }

    /// Copies the next frame into `frame`, which is whole words and as long as the longest frame.
    /// Its rest may go to `landing` instead.
    #[inline(always)]
    pub(crate) fn pop(
        &mut self,
        frame: &mut [u8],
        landing: Option<&mut Landing<'_>>,
    ) -> Result<Option<Popped>, Violation> {
        let record = &self.words[DATA + self.position as usize % CELLS * LINE..];
        let found = record[0].load(Acquire); // pairs with the store in `push`
        let (len, is_staged) = (found as usize % STAGED, found as usize & STAGED != 0);
        if found >> 16 != header(self.position, 0) >> 16 {
            return Ok(None);
        }
        if cells_for(len) == 1 {
            // The whole line is here already, and a fixed length needs no loop.
            for (chunk, word) in
                frame.as_chunks_mut().0[..LINE - 1].iter_mut().zip(&record[1..LINE])
            {
                *chunk = word.load(Relaxed).to_le_bytes();
            }
        } else {
            load_frame(&record[1..], len, frame, landing)?;
        }
        self.position += cells_for(len) as u64;
        let made_room = self.position - self.freed >= CELLS as u64 / 4 && !is_staged;
        if made_room {
            self.free();
        }
        Ok(Some(Popped { len, is_staged, made_room }))
    }

    /// Tells the producer that all that has been popped is done with.
    #[inline(always)]
    pub(crate) fn free(&mut self) {
        self.freed = self.position;
        self.words[FREED].store(self.freed, Release); // pairs with the loads in the producer
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::sync::Arc;
    use std::sync::atomic::AtomicU64;

    use proptest::prelude::*;

    use super::*;

    type Words = Arc<[AtomicU64]>;

    fn ring() -> (Producer<Words, 16>, Consumer<Words, 16>) {
        let words: Words = (0..words(16, 400)).map(|_| AtomicU64::new(0)).collect();
        (Producer::new(words.clone()), Consumer::new(words))
    }

    proptest! {
        #[test]
        fn frames_come_out_whole_even_when_their_bytes_look_like_headers(
            steps in prop::collection::vec(prop::option::of(0usize..=400), 0..300),
        ) {
            let (mut producer, mut consumer) = ring();
            let (mut model, mut frame) = (VecDeque::new(), [0; 400]);
            for step in steps {
                if let Some(len) = step {
                    // Each word is the header that its cell will be expected to hold on the next lap.
                    let forged = (1..).map(|word| header(producer.position + word / 8 + 16, 8));
                    let bytes: Vec<u8> = forged.flat_map(u64::to_le_bytes).take(len).collect();
                    let (head, body) = bytes.split_at(len / 16 * 8);
                    if producer.push(head, body) {
                        model.push_back(bytes);
                    } else {
                        prop_assert!(!model.is_empty(), "an empty ring has room");
                    }
                } else {
                    let popped = consumer.pop(&mut frame, None).unwrap();
                    prop_assert_eq!(popped.map(|popped| frame[..popped.len].to_vec()), model.pop_front());
                }
            }
        }
    }

    #[test]
    fn only_a_frame_that_has_the_head_and_fits_goes_to_the_landing() {
        let (mut producer, mut consumer) = ring();
        let body: Vec<u8> = (1..=200).collect();
        for (head, len, lands) in [(7, 96, true), (7, 101, true), (7, 102, false), (8, 96, false)] {
            assert!(producer.push(&[head; 16], &body[..len]));
            let (mut frame, mut room) = ([0; 400], [0; 101]);
            let mut landing = Landing { peer: 0, head: &[7; 16], room: &mut room, is_used: false };
            let popped = consumer.pop(&mut frame, Some(&mut landing)).unwrap().unwrap();
            assert_eq!((popped.len, landing.is_used), (16 + len, lands));
            assert_eq!(frame[..16], [head; 16]);
            let (filled, untouched) =
                if lands { room.split_at(len) } else { (&frame[16..16 + len], &room[..]) };
            assert_eq!(filled, &body[..len]);
            assert!(untouched.iter().all(|&byte| byte == 0));
        }
    }

    #[test]
    fn a_length_beyond_the_limit_is_a_violation() {
        let (producer, mut consumer) = ring();
        producer.words[DATA].store(header(0, 401), Relaxed);
        assert!(consumer.pop(&mut [0; 400], None).is_err());
    }
}
