//! What each rank sends and receives in a collective, and the *intent*: the arguments that partners compare
//! to check that they are in the same collective.

use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Rank;
use crate::amo::Code;
use crate::doubling::{Doubling, Meeting};
use crate::element::Element;
use crate::group::Group;
use crate::reduce::Reduce;

/// Data of up to this many bytes travels with the intent.
pub const INLINE: usize = 4096;

/// Roots are places in the group, and a reduction has no scale.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A collective that only synchronises.
    Sync(SyncKind),
    Broadcast {
        root: Rank,
    },
    Reduce {
        root: Rank,
        reduce: Reduce,
    },
    Allreduce(Reduce),
    Gather {
        root: Rank,
    },
    Allgather,
    /// An allgather of colours and keys.
    Split,
    /// Once all ranks agree on the arguments, each exchanges data with every other.
    Alltoall,
}

macro_rules! sync_kinds {
    ($($kind:ident: $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum SyncKind { $($kind),* }
        const SYNC_NAMES: &[&str] = &[$($name),*];
    };
}

sync_kinds! {
    Barrier: "enters a barrier",
    Close: "closes the world",
    Fence: "starts a fence epoch",
    ReadOnlyFence: "starts a read-only fence epoch",
    LastFence: "ends its fence epoch",
    Free: "frees or drops the window, or closes",
    FenceWindow: "makes a `Fence` window",
    PscwWindow: "makes a `Pscw` window",
    LockWindow: "makes a `Locks` window",
    OpenWindow: "makes a `NoEpochs` window",
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Call {
    pub kind: Kind,
    /// The default if there are no elements.
    pub element: Element,
    /// The bytes that each rank passes, or in an alltoall, the bytes that it has for each other rank.
    pub len: usize,
}

/// One step of a collective: the partner, and the bytes of the data to send and to receive.
#[derive(Clone, Debug)]
pub struct Step {
    /// The partner's rank in the job.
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

impl Step {
    /// Whether some of the step's data is too long for the headers.
    pub fn is_large(&self) -> bool {
        self.give.len().max(self.take.len()) > INLINE
    }
}

/// The part of a step's `bytes` that travels in a header: all or nothing.
pub fn inline(bytes: &Range<usize>) -> Range<usize> {
    if bytes.len() <= INLINE { bytes.clone() } else { 0..0 }
}

impl Call {
    #[inline]
    pub fn sync(kind: SyncKind) -> Self {
        Self { kind: Kind::Sync(kind), element: Element::default(), len: 0 }
    }

    /// The step with this `number`, or `None` past the last. Ranks that `disagree` stop once all have found out.
    #[inline]
    pub fn step(self, group: &Group, number: u32, disagree: bool) -> Option<Step> {
        let (place, size) = (group.place, group.size);
        let doubling = Doubling::new(place, size);
        // This saturates only in a call that has already failed for lack of memory.
        let blocks = |places: Range<Rank>, first: Rank| {
            let at = |place: Rank| self.len.saturating_mul(place.saturating_sub(first) as usize);
            at(places.start)..at(places.end)
        };
        if let Some(turn) = number.checked_sub(doubling.count()) {
            let goes_on = matches!(self.kind, Kind::Alltoall) && !(disagree && turn == 0);
            return (goes_on && turn + 1 < size).then(|| {
                // In each turn, the places of every pair have the same sum. We skip the turn with ourselves.
                let sum = turn + Rank::from(turn >= 2 * place % size);
                let other = (sum + size - place) % size;
                let (give, take) = (blocks(other..other + 1, 0), blocks(other..other + 1, 0));
                Step { partner: group.member(other), give, take, merge: Merge::Replace }
            });
        }
        let Meeting { partner, given, taken } = match self.kind {
            Kind::Reduce { root, .. } | Kind::Gather { root } => doubling.toward(root, number),
            _ => doubling.meeting(number),
        };
        let merge = match self.kind {
            Kind::Allreduce(reduce) | Kind::Reduce { reduce, .. } if taken != (0..size) => {
                Merge::Fold { reduce, is_ours_first: place < partner }
            }
            _ => Merge::Replace,
        };
        let [give, take] = [given, taken].map(|places| match self.kind {
            Kind::Broadcast { root } if places.contains(&root) => 0..self.len,
            Kind::Allreduce(_) | Kind::Reduce { .. } if !places.is_empty() => 0..self.len,
            Kind::Gather { root } => blocks(places, doubling.gathered(root).start),
            Kind::Allgather | Kind::Split => blocks(places, 0),
            _ => 0..0,
        });
        Some(Step { partner: group.member(partner), give, take, merge })
    }

    #[inline]
    pub fn intent(self) -> Intent {
        let (kind, detail, root) = match self.kind {
            Kind::Sync(kind) => (SYNC, kind as u16, 0),
            Kind::Broadcast { root } => (BROADCAST, 0, root),
            Kind::Reduce { root, reduce } => (REDUCE, reduce.code as u16, root),
            Kind::Allreduce(reduce) => (ALLREDUCE, reduce.code as u16, 0),
            Kind::Gather { root } => (GATHER, 0, root),
            Kind::Allgather => (ALLGATHER, 0, 0),
            Kind::Split => (SPLIT, 0, 0),
            Kind::Alltoall => (ALLTOALL, 0, 0),
        };
        Intent { kind, detail, root, element: self.element, len: self.len as u64 }
    }
}

const SYNC: u16 = 1;
const BROADCAST: u16 = 2;
const REDUCE: u16 = 3;
const ALLREDUCE: u16 = 4;
const GATHER: u16 = 5;
const ALLGATHER: u16 = 6;
const SPLIT: u16 = 7;
const ALLTOALL: u16 = 8;

/// The arguments of a collective call, in their wire format.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Intent {
    kind: u16,
    detail: u16,
    root: Rank,
    element: Element,
    len: u64,
}

impl Intent {
    /// Returns true if the intents agree. Keeps the more exact element type: a struct fits both `u64` and `f64`.
    #[inline]
    pub fn agree(&mut self, theirs: Self) -> bool {
        let agrees =
            Self { element: self.element, ..theirs } == *self && theirs.element.fits(self.element);
        if agrees {
            self.element = self.element.or(theirs.element);
        }
        agrees
    }

    /// A phrase that completes "this rank ...".
    pub fn describe(self) -> String {
        let Self { root, element, .. } = self;
        let count = self.len.checked_div(element.size() as u64).unwrap_or(0);
        let data = format!("with {count} of {element}");
        let how = Code::from_wire(self.detail as u8).map_or("something unknown", Code::name);
        match (self.kind, SYNC_NAMES.get(self.detail as usize)) {
            (SYNC, Some(kind)) if element.size() > 0 => format!("{kind} of {element}"),
            (SYNC, Some(&kind)) => kind.into(),
            (BROADCAST, _) => format!("calls broadcast from rank {root} {data}"),
            (REDUCE, _) => format!("calls reduce by {how} to rank {root} {data}"),
            (ALLREDUCE, _) => format!("calls allreduce by {how} {data}"),
            (GATHER, _) => format!("calls gather to rank {root} {data}"),
            (ALLGATHER, _) => format!("calls allgather {data}"),
            (SPLIT, _) => "calls split".into(),
            (ALLTOALL, _) => format!("calls alltoall {data} for each rank"),
            _ => "does something unknown".into(),
        }
    }
}
