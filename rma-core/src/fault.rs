//! An error packed into two words, so that ranks can tell each other why they failed and which rank caused it.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Rank;
use crate::error::{Cause, Error, ErrorKind, lost};

const LOST: u32 = 1;
const CLOSED: u32 = 2;
const LEFT: u32 = 3;
const DISCORD: u32 = 4;
const POISONED: u32 = 5;
const FAILED: u32 = 6;
const CANCELLED: u32 = 7;
const UNFINISHED: u32 = 8;
const UNBALANCED: u32 = 9;

/// The default stands for no error.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Fault {
    code: u32,
    pub(crate) culprit: Rank,
}

impl Fault {
    /// Packs an `error` that occurred on `rank`.
    pub fn of(error: &Error, rank: Rank) -> Self {
        let code = match error.cause() {
            Cause::Lost { .. } => LOST,
            Cause::Left { .. } => LEFT,
            Cause::Discord { .. } => DISCORD,
            Cause::Unbalanced => UNBALANCED,
            Cause::Poisoned { .. } => POISONED,
            Cause::Cancelled { .. } => CANCELLED,
            Cause::Unfinished { .. } => UNFINISHED,
            _ if error.kind() == ErrorKind::Closed => CLOSED,
            Cause::PeerFailed { .. } | Cause::PeerLimit { .. } => FAILED,
            _ => return Self { code: FAILED, culprit: rank },
        };
        Self { code, culprit: error.rank().map_or(rank, |culprit| culprit as Rank) }
    }

    #[inline(always)]
    pub fn is_none(self) -> bool {
        self.code == 0
    }

    /// The error to report on a rank that received this fault from `teller`.
    pub fn error(self, teller: Rank) -> Error {
        let rank = self.culprit;
        match self.code {
            LOST => return lost(rank, format!("rank {teller} says so")),
            CLOSED => Cause::PeerClosed { rank },
            LEFT => Cause::Left { rank },
            DISCORD => {
                Cause::Discord { rank, why: format!("differs from another, says rank {teller}") }
            }
            UNBALANCED => Cause::Unbalanced,
            POISONED => Cause::Poisoned { rank },
            CANCELLED => Cause::Cancelled { rank },
            UNFINISHED => {
                Cause::Unfinished { rank, what: "dropped an epoch or a window without ending it" }
            }
            _ => Cause::PeerFailed { rank },
        }
        .into()
    }

    pub fn is_loss(self) -> bool {
        self.code == LOST
    }
}
