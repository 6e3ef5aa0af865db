//! One direction of a link: a segment that holds a ring, its consumer's bell, and a flag for the end of the link.
//! It also holds a [ring of bytes](crate::bulk).

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rma_core::error::Result;
use rma_core::memory::{Flag, Words};
use rma_core::transport::SHORT_FRAME;

use crate::bulk;
use crate::ring::{self, APART, Consumer, Producer};
use crate::segment::SharedWords;

const CELLS: usize = 1024;
pub(crate) const BYTES: usize = ring::words(CELLS, SHORT_FRAME) * 8;
const BELL: usize = APART;
/// Set by a producer that closes its sockets and lives on. Without it, their end means its death.
const LEFT: usize = 2 * APART;
/// The producer's [flag](rma_core::transport::Mappable) that it has ended the link.
const CUT: usize = LEFT + 1;

pub(crate) struct Outgoing {
    pub(crate) ring: Producer<Words, CELLS>,
    pub(crate) segment: SharedWords,
    words: Words,
}

impl Outgoing {
    pub(crate) fn create() -> Result<Self> {
        let segment = SharedWords::create("rma-ring", bulk::BYTES, bulk::START)?;
        Ok(Self { ring: Producer::new(segment.words()), words: segment.words(), segment })
    }

    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.words.file().expect("this process made the segment")
    }

    #[inline(always)]
    pub(crate) fn their_bell(&self) -> &AtomicU64 {
        &self.words[BELL]
    }

    pub(crate) fn cut(&self) -> Flag {
        self.words.flag(CUT)
    }

    pub(crate) fn leave(&self) {
        self.words[LEFT].store(1, SeqCst); // before the socket closes, and so before `has_left` is asked
    }
}

pub(crate) struct Incoming {
    pub(crate) ring: Consumer<Words, CELLS>,
    pub(crate) words: Words,
}

impl Incoming {
    pub(crate) fn map(file: BorrowedFd<'_>) -> Result<Self> {
        let words = SharedWords::map(file, bulk::BYTES)?.words();
        Ok(Self { ring: Consumer::new(words.clone()), words })
    }

    pub(crate) fn our_bell(&self) -> &AtomicU64 {
        &self.words[BELL]
    }

    pub(crate) fn cut(&self) -> Flag {
        self.words.flag(CUT)
    }

    pub(crate) fn has_left(&self) -> bool {
        self.words[LEFT].load(SeqCst) != 0
    }
}
