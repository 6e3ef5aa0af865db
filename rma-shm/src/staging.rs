//! The staging area: where a rank puts the longer frames for all its peers in the job. The link's ring says where each lies.
//!
//! A core takes up to three times as long to pass on a line that the reader has in its own cache from an earlier frame,
//! as it would in a short ring. The area is larger than that cache, and there is one for each rank and not for each pair.
//!
//! Frames go round the area in order. If the oldest has not been read when its place is needed, the area takes no
//! frame, and the sender does without it. So a peer that stops holds up no other.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use rma_core::Rank;
use rma_core::control::{STAGING, STAGING_BYTES};
use rma_core::error::Violation;
use rma_core::memory::Words;
use rma_core::transport::{Landing, MAX_FRAME};
use rma_core::word::LINE;

use crate::ring::{load_frame, store_frame};
use crate::segment::SharedWords;

/// A shorter frame would not make up for the line that says where it is.
pub(crate) const SHORTEST: usize = 2048;

/// The area's first word says up to which position frames are void: the sender has cut their readers off, and
/// may have overwritten them. The frames start a line later.
const VOID: usize = STAGING / 8;
const FRAMES: usize = VOID + LINE;
const ROOM: u64 = (STAGING_BYTES - 8 * LINE) as u64;

/// Where a frame lies: its position, which grows from lap to lap, and its length.
pub(crate) type Place = [u64; 2];

pub(crate) struct Staging {
    control: SharedWords,
    words: Words,
    /// `None` until the first frame.
    is_backed: Option<bool>,
    position: u64,
    /// The frames that are not known to have been read, oldest first.
    held: VecDeque<Held>,
}

struct Held {
    start: u64,
    peer: Rank,
    /// The position in the peer's ring of the record that names the frame.
    record: u64,
}

impl Staging {
    pub(crate) fn new(control: SharedWords) -> Self {
        Self {
            words: control.words(),
            control,
            is_backed: None,
            position: 0,
            held: VecDeque::new(),
        }
    }

    pub(crate) fn backed(&self) -> usize {
        if self.is_backed == Some(true) { STAGING_BYTES } else { 0 }
    }

    #[cold]
    fn back(&mut self) -> bool {
        self.held.reserve(STAGING_BYTES / SHORTEST + 1);
        *self.is_backed.insert(self.control.back(STAGING..STAGING + STAGING_BYTES).is_ok())
    }

    /// Copies a frame in, if there is room. [`Self::hold`] follows, unless the frame is not sent after all. `has_read`
    /// tells whether a peer is past a record of its ring, and gives `None` if its link is gone.
    pub(crate) fn store(
        &mut self,
        head: &[u8],
        body: &[u8],
        mut has_read: impl FnMut(Rank, u64) -> Option<bool>,
    ) -> Option<Place> {
        self.is_backed.unwrap_or_else(|| self.back()).then_some(())?;
        let len = (head.len() + body.len()) as u64;
        let start = if self.position % ROOM + len > ROOM {
            self.position.next_multiple_of(ROOM)
        } else {
            self.position
        };
        while let Some(&Held { start: oldest, peer, record }) =
            self.held.front().filter(|it| it.start + ROOM < start + len)
        {
            match has_read(peer, record) {
                Some(has_read) => has_read.then_some(())?,
                None => {
                    self.words[VOID].store(oldest + 1, Relaxed);
                    fence(SeqCst); // pairs with the fence in `load`
                }
            }
            self.held.pop_front();
        }
        store_frame(&self.words[FRAMES + (start % ROOM / 8) as usize..], head, body);
        Some([start, len])
    }

    /// Keeps the frame at `place` until `peer` has read the `record` that names it.
    pub(crate) fn hold(&mut self, [start, len]: Place, peer: Rank, record: u64) {
        self.position = (start + len).next_multiple_of(8 * LINE as u64);
        self.held.push_back(Held { start, peer, record });
    }
}

/// Copies a frame out of a peer's `control` segment as a ring would, and gives its length.
pub(crate) fn load(
    control: &[AtomicU64],
    [start, len]: Place,
    frame: &mut [u8],
    landing: Option<&mut Landing<'_>>,
) -> Result<usize, Violation> {
    if len > MAX_FRAME as u64 || start % ROOM + len > ROOM {
        return Err(Violation("it staged a frame out of bounds"));
    }
    load_frame(&control[FRAMES + (start % ROOM / 8) as usize..], len as usize, frame, landing)?;
    fence(Acquire); // if we have read any of a later frame, we see the word that was stored before it
    match start < control[VOID].load(Relaxed) {
        true => Err(Violation("it has disconnected this rank")),
        false => Ok(len as usize),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_stays_until_it_is_read_or_is_known_to_be_void() {
        let control = SharedWords::create("control", rma_core::control::BYTES, 0).unwrap();
        let (words, mut staging, mut frame) =
            (control.words(), Staging::new(control), vec![0; MAX_FRAME]);
        let mut store = |byte, has_read| {
            let place = staging.store(&[byte; 8], &[byte; 100_001], |_, _| has_read)?;
            staging.hold(place, 1, 0);
            Some(place)
        };
        let places: Vec<_> = (0..).map_while(|byte| store(byte, Some(false))).collect();
        assert_eq!(places.len(), STAGING_BYTES / 100_032);
        store(99, Some(true)).unwrap();
        for (byte, &place) in (0..).zip(&places).skip(1) {
            assert_eq!(load(&words, place, &mut frame, None), Ok(100_009));
            assert!(frame[..100_009].iter().all(|&found| found == byte));
        }
        store(99, None).unwrap();
        assert!(load(&words, places[1], &mut frame, None).is_err());
        assert!(load(&words, places[2], &mut frame, None).is_ok());
        assert!(load(&words, [ROOM - 64, 65], &mut frame, None).is_err());
    }
}
