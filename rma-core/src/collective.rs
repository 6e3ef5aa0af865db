//! What each rank gives and takes in a collective, and the letters in which partners check that they
//! are in the same one.

use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Rank;
use crate::amo::Code;
use crate::doubling::{Meeting, meetings};
use crate::element::Element;
use crate::error::{Cause, Error, ErrorKind, Result, lost};
use crate::reduce::Reduce;

/// A letter is an [`Intent`], and then the data if that has at most `INLINE` bytes.
pub const LETTER: usize = 4096;
pub const INLINE: usize = LETTER - size_of::<Intent>();

const BROADCAST: u32 = 1;
const ALLREDUCE: u32 = 2;
const ALLGATHER: u32 = 3;

const LOST: u32 = 1;
const CLOSED: u32 = 2;
const DISCORD: u32 = 3;
const FAILED: u32 = 4;

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Broadcast {
        root: Rank,
    },
    /// It has no scale.
    Allreduce(Reduce),
    Allgather,
}

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub kind: Kind,
    pub element: Element,
    /// The bytes that each rank passes. An allgather's data is that for each rank.
    pub len: usize,
}

/// A meeting, in bytes of the data.
#[derive(Clone, Debug)]
pub struct Errand {
    pub partner: Rank,
    pub give: Range<usize>,
    pub take: Range<usize>,
    pub merge: Merge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    Replace,
    /// Both partners put the lower ranks first, and so get the same bits.
    Fold {
        reduce: Reduce,
        is_ours_first: bool,
    },
}

impl Merge {
    pub fn apply(self, ours: &mut [u8], theirs: &mut [u8]) {
        match self {
            Self::Fold { reduce, is_ours_first: true } => return reduce.fold(ours, theirs),
            Self::Fold { reduce, .. } => reduce.fold(theirs, ours),
            Self::Replace => {}
        }
        ours.copy_from_slice(theirs);
    }
}

impl Call {
    pub fn errands(self, rank: Rank, size: Rank) -> impl Iterator<Item = Errand> {
        let bytes = move |ranks: &Range<Rank>| match self.kind {
            Kind::Broadcast { root } if ranks.contains(&root) => 0..self.len,
            Kind::Allreduce(_) if !ranks.is_empty() => 0..self.len,
            // It saturates only in a call that has failed for want of memory.
            Kind::Allgather => {
                self.len.saturating_mul(ranks.start as usize)
                    ..self.len.saturating_mul(ranks.end as usize)
            }
            _ => 0..0,
        };
        meetings(rank, size).map(move |Meeting { partner, given, taken }| {
            let merge = match self.kind {
                Kind::Allreduce(reduce) if taken != (0..size) => {
                    Merge::Fold { reduce, is_ours_first: rank < partner }
                }
                _ => Merge::Replace,
            };
            Errand { partner, give: bytes(&given), take: bytes(&taken), merge }
        })
    }

    /// `number` counts the rank's collectives.
    pub fn intent(self, number: u64) -> Intent {
        let (kind, detail) = match self.kind {
            Kind::Broadcast { root } => (BROADCAST, root),
            Kind::Allreduce(reduce) => (ALLREDUCE, reduce.code as u32),
            Kind::Allgather => (ALLGATHER, 0),
        };
        let (element, len) = (self.element, self.len as u64);
        Intent { number, kind, detail, element, len, fault: 0, culprit: 0 }
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Intent {
    number: u64,
    kind: u32,
    detail: u32,
    element: Element,
    len: u64,
    /// Zero, or why the sender has failed, and because of whom.
    fault: u32,
    culprit: Rank,
}

impl Intent {
    pub fn failed(self, error: &Error, rank: Rank) -> Self {
        let fault = match error.kind() {
            ErrorKind::PeerLost => LOST,
            ErrorKind::Closed => CLOSED,
            ErrorKind::Mismatch => DISCORD,
            _ => FAILED,
        };
        Self { fault, culprit: error.rank().map_or(rank, |culprit| culprit as Rank), ..self }
    }

    /// `letter` has just the room.
    pub fn write(self, data: &[u8], letter: &mut [u8]) {
        let (head, rest) = letter.split_at_mut(size_of::<Self>());
        head.copy_from_slice(self.as_bytes());
        rest.copy_from_slice(data);
    }

    /// Gives the `inline` bytes of data in the letter of `partner`, if that agrees and has not failed.
    pub fn check(self, partner: Rank, letter: &mut [u8], inline: usize) -> Result<&mut [u8]> {
        let discord = |rank, why: String| Err(Cause::Discord { rank, why }.into());
        let Some((theirs, _)) =
            Self::read_from_prefix(letter).ok().filter(|(theirs, _)| theirs.number == self.number)
        else {
            return discord(partner, "is out of step since an earlier one failed".into());
        };
        let (rank, data) = (theirs.culprit, &mut letter[size_of::<Self>()..]);
        let agrees = (theirs.kind, theirs.detail, theirs.len) == (self.kind, self.detail, self.len)
            && theirs.element.fits(self.element);
        match theirs.fault {
            LOST => Err(lost(rank, format!("rank {partner} says so"))),
            CLOSED => Err(Cause::PeerClosed { rank }.into()),
            _ if !agrees => {
                discord(partner, format!("calls {}, and this rank {}", theirs.name(), self.name()))
            }
            0 if data.len() == inline => Ok(data),
            0 => discord(partner, "sent data of the wrong length".into()),
            DISCORD => discord(rank, format!("differs from another, says rank {partner}")),
            _ => Err(Cause::PeerFailed { rank }.into()),
        }
    }

    fn name(self) -> String {
        let count = self.len.checked_div(self.element.size() as u64).unwrap_or(0);
        let data = format!("{count} of {}", self.element);
        match (self.kind, Code::from_wire(self.detail as u8)) {
            (BROADCAST, _) => format!("broadcast from rank {} with {data}", self.detail),
            (ALLREDUCE, Some(code)) => format!("allreduce by {} with {data}", code.name()),
            (ALLGATHER, _) => format!("allgather with {data}"),
            _ => "something unknown".into(),
        }
    }
}
