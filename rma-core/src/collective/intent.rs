//! The arguments that partners compare, to check that they are in the same collective.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::derive;
use crate::Rank;
use crate::amo::Code;
use crate::element::Element;

macro_rules! kinds {
    ($(#[$doc:meta])* $type:ident { $($kind:ident: $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $type { $($kind),* }

        impl $type {
            fn from_wire(number: u8) -> Option<(Self, &'static str)> {
                [$((Self::$kind, $name)),*].get(number as usize).copied()
            }
        }
    };
}

kinds! {
    Kind {
        Sync: "",
        Split: "split",
        Array: "GlobalArray::new",
        Broadcast: "broadcast",
        Reduce: "reduce",
        Allreduce: "allreduce",
        ReduceScatter: "reduce_scatter",
        Scan: "scan",
        ExclusiveScan: "exclusive_scan",
        Scatter: "scatter",
        Gather: "gather",
        Allgather: "allgather",
        Alltoall: "alltoall",
        GatherUneven: "gather_uneven",
        AllgatherUneven: "allgather_uneven",
        AlltoallUneven: "alltoall_uneven",
    }
}

kinds! {
    /// The collectives that only synchronise.
    SyncKind {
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
}

/// Stands for a reduction of the program's own, which ranks cannot compare.
const CUSTOM: u8 = u8::MAX;

/// The arguments of a collective call, in their wire format.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C, packed(2))]
pub struct Intent {
    /// The bytes that each rank passes, or has for each other rank. An uneven gather has a hash of its
    /// counts here, and an uneven alltoall its [balance](Self::balanced).
    len: u64,
    /// The default if there are no elements.
    element: Element,
    /// A place in the group.
    root: Rank,
    kind: u8,
    detail: u8,
}

impl Intent {
    #[inline]
    pub fn new(kind: Kind, element: Element, len: usize) -> Self {
        Self { kind: kind as u8, element, len: len as u64, ..Self::default() }
    }

    #[inline]
    pub fn sync(kind: SyncKind) -> Self {
        Self { detail: kind as u8, ..Self::default() }
    }

    pub fn of(self, element: Element) -> Self {
        Self { element, ..self }
    }

    #[inline]
    pub fn rooted(self, root: Rank) -> Self {
        Self { root, ..self }
    }

    /// Names the reduction. `None` is one of the program's own.
    #[inline]
    pub fn by(self, code: Option<Code>) -> Self {
        Self { detail: code.map_or(CUSTOM, |code| code as u8), ..self }
    }

    /// Adds `counts` that must be the same on every rank.
    pub fn counted(self, counts: &[usize]) -> Self {
        Self { len: counts.iter().fold(0, |hash, &count| derive(hash, count as u64)), ..self }
    }

    /// Adds the counts that `place` sends to each rank and expects from each. The *balance* is a sum of hashes, in which
    /// a count that is sent cancels the same count where it is expected. The walk sums the balances of all ranks.
    pub fn balanced(self, place: Rank, sent: &[usize], expected: &[usize]) -> Self {
        let (place, hash) = (u64::from(place), |pair, count| derive(derive(0, pair), count as u64));
        let sent = (0..).zip(sent).map(|(to, &count)| hash(place << 32 | to, count));
        let expected = (0..).zip(expected).map(|(from, &count)| hash(from << 32 | place, count));
        let len = sent.chain(expected.map(u64::wrapping_neg)).fold(0, u64::wrapping_add);
        Self { len, ..self }
    }

    #[inline]
    pub fn is(self, kind: Kind) -> bool {
        self.kind == kind as u8
    }

    pub(super) fn is_in_balance(self) -> bool {
        self.len == 0
    }

    /// Returns true if the intents agree, and takes in what `theirs` adds: its balance, and its element type if
    /// that is more exact. A struct fits both `u64` and `f64`.
    #[inline]
    pub(super) fn agree(&mut self, theirs: Self) -> bool {
        let is_summed = self.is(Kind::AlltoallUneven);
        let len = if is_summed { self.len } else { theirs.len };
        let agrees = Self { element: self.element, len, ..theirs } == *self
            && theirs.element.fits(self.element);
        if agrees {
            self.element = self.element.or(theirs.element);
            self.len = self.len.wrapping_add(if is_summed { theirs.len } else { 0 });
        }
        agrees
    }

    /// A phrase that completes "rank N ...", for a rank whose intent does not agree with `ours`.
    pub(super) fn contrast(self, ours: Self) -> String {
        match (self.describe(), ours.describe()) {
            (theirs, ours) if theirs == ours && self.is(Kind::Array) => {
                format!("{theirs}, but with another shape or grid")
            }
            (theirs, ours) if theirs == ours => format!("{theirs}, but with other counts"),
            (theirs, ours) => format!("{theirs}, and this rank {ours}"),
        }
    }

    fn describe(self) -> String {
        use Kind::*;
        let Self { root, element, detail, len, .. } = self;
        let (kind, name) = match (Kind::from_wire(self.kind), SyncKind::from_wire(detail)) {
            (Some((Sync, _)), Some((_, does))) if element.size() == 0 => return does.into(),
            (Some((Sync, _)), Some((_, does))) => return format!("{does} of {element}"),
            (Some((Sync, _)), None) | (None, _) => return "does something unknown".into(),
            (Some(known), _) => known,
        };
        let how = match kind {
            Reduce | Allreduce | ReduceScatter | Scan | ExclusiveScan => {
                format!(" by {}", Code::from_wire(detail).map_or("its own function", Code::name))
            }
            _ => String::new(),
        };
        let root = match kind {
            Broadcast | Scatter => format!(" from rank {root}"),
            Reduce | Gather | GatherUneven => format!(" to rank {root}"),
            _ => String::new(),
        };
        let count = len.checked_div(element.size() as u64).unwrap_or(0);
        let data = match kind {
            Split | Array => String::new(),
            GatherUneven | AllgatherUneven | AlltoallUneven => format!(" of {element}"),
            ReduceScatter | Scatter | Alltoall => {
                format!(" with {count} of {element} for each rank")
            }
            _ => format!(" with {count} of {element}"),
        };
        format!("calls {name}{how}{root}{data}")
    }
}
