//! The frames that engines exchange: an 8-byte header, a fixed body, and for some a payload.
//!
//! Fields are little-endian, as both supported architectures are.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Rank;
use crate::collective::Intent;
use crate::element::Element;
use crate::error::{Checked, Violation};
use crate::fault::Fault;
use crate::matching::{Tag, world};
use crate::transport::{Locator, MAX_FRAME};

const _: () = assert!(cfg!(target_endian = "little"));

pub const HEADER: usize = size_of::<Header>();
/// Room for the header and any body.
pub const MAX_HEAD: usize = HEADER + size_of::<Announce>();
pub const MAX_EAGER: usize = eager_room(MAX_FRAME);
pub const MAX_PACKET: usize = packet_room(MAX_FRAME);
const _: () = assert!(size_of::<Piggyback>() <= size_of::<Unpacked>());
/// The part of a frame that the documented eager limits leave for a header and a body.
const EAGER_HEAD: usize = 64;
const _: () = assert!(size_of::<Eager>() <= size_of::<InlinePut>());
const _: () = assert!(HEADER + size_of::<CollectiveHeader>() <= EAGER_HEAD);
const _: () = assert!(HEADER + size_of::<InlinePut>() <= EAGER_HEAD);

/// The longest message or notified put that travels in a frame of up to `frame` bytes.
pub const fn eager_room(frame: usize) -> usize {
    at_most(frame - EAGER_HEAD, 160 << 10)
}

/// The longest packet, answer or piece of a pipe's stream in such a frame. Longer ones would leave one side
/// idle while the other packs or unpacks.
pub const fn packet_room(frame: usize) -> usize {
    at_most(frame - HEADER - size_of::<Unpacked>(), (64 << 10) + 256)
}

const fn at_most(value: usize, limit: usize) -> usize {
    if value < limit { value } else { limit }
}

macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

layouts! {
    Header { kind: u32, sequence: u32 }
    RegionId { index: u64, generation: u64 }
    /// All that a peer needs to reach a region. `len` is in bytes.
    Descriptor { id: RegionId, locator: Locator, len: u64, element: Element, writable: u16, paging: u16, access: u32 }
    /// Data for a partner in a collective to read. The partner answers with `Finished`, even if it does not read it.
    Loan { op: u64, source: Descriptor }
}

impl Loan {
    /// The loan that is the `payload` of `header`, if it is one.
    #[inline(always)]
    pub fn of(header: &CollectiveHeader, payload: &[u8]) -> Checked<Option<Self>> {
        (header.is_lent != 0).then(|| Self::decode(payload)).transpose()
    }

    pub fn decode(payload: &[u8]) -> Checked<Self> {
        Self::read_from_bytes(payload).map_err(|_| Violation("it sent a malformed loan"))
    }

    pub fn encode(&self) -> Box<[u8]> {
        self.as_bytes().into()
    }
}

pub trait Body: FromBytes + Sized {
    const KIND: u32;

    /// The body and the payload of `frame`, if that is of this kind and has this number.
    #[inline(always)]
    fn from_frame(sequence: u32, frame: &[u8]) -> Option<(Self, &[u8])> {
        let (header, rest) = Header::split(frame).ok()?;
        Self::read_from_prefix(rest)
            .ok()
            .filter(|_| header == Header { kind: Self::KIND, sequence })
    }
}

macro_rules! frames {
    ($($(#[$doc:meta])* $kind:literal $name:ident { $($fields:tt)* })*) => {
        layouts! { $($(#[$doc])* $name { $($fields)* })* }
        $(const _: () = assert!(HEADER + size_of::<$name>() <= MAX_HEAD && size_of::<$name>().is_multiple_of(8));)*

        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Frame { $($name($name)),* }

        $(impl From<$name> for Frame {
            #[inline(always)]
            fn from(body: $name) -> Self { Self::$name(body) }
        })*

        $(impl Body for $name {
            const KIND: u32 = $kind;
        })*

        impl Frame {
            pub fn name(&self) -> &'static str {
                match self { $(Self::$name(_) => stringify!($name)),* }
            }

            /// Writes the header and the body, and returns them.
            #[inline(always)]
            pub fn encode<'a>(&self, sequence: u32, head: &'a mut [u8; MAX_HEAD]) -> &'a [u8] {
                let (kind, body) = match self { $(Self::$name(body) => ($kind, body.as_bytes())),* };
                // One store, so that a transport that reads whole words is not stalled.
                head[..HEADER].copy_from_slice(&(u64::from(sequence) << 32 | kind).to_le_bytes());
                head[HEADER..HEADER + body.len()].copy_from_slice(body);
                &head[..HEADER + body.len()]
            }

            /// Reads what follows a header of `kind`, and returns the frame and its payload.
            #[inline(always)]
            pub fn decode(kind: u32, bytes: &[u8]) -> Result<(Self, &[u8]), Violation> {
                let (frame, payload) = match kind {
                    $($kind => $name::read_from_prefix(bytes)
                        .map(|(body, rest)| (Self::$name(body), rest))
                        .map_err(|_| Violation("it sent a truncated frame"))?,)*
                    _ => return Err(Violation("it sent a frame of an unknown kind")),
                };
                let room = match frame {
                    Self::Eager(_) | Self::Brief(_) | Self::InlinePut(_) | Self::CollectiveHeader(_) => MAX_EAGER,
                    Self::Packed(_) | Self::Piggyback(_) | Self::Unpacked(_) | Self::Stream(_) | Self::PageTable(_) => MAX_PACKET,
                    _ => 0,
                };
                if payload.len() > room { Err(Violation("it sent an overlong frame")) } else { Ok((frame, payload)) }
            }
        }
    };
}

frames! {
    /// A whole message; its bytes follow.
    1 Eager { tag: Tag, element: Element }
    /// A message for the receiver to read, and to answer with `Finished`.
    2 Announce { tag: Tag, op: u64, source: Descriptor }
    3 Finished { op: u64, status: u64 }
    /// A message that is part of a lease. It may be read once `Sealed` has come.
    4 Deliver { tag: Tag, op: u64, lease: RegionId, offset: u64, len: u64, element: Element }
    /// Unless its `status` is `OK`, an operation on the block has failed, and so does the receive.
    5 Sealed { op: u64, status: u64 }
    6 Notify { tag: Tag }
    7 Credit { messages: u32, eager: u32, notices: u32, reserved: u32 }

    /// Answered by `Attached` or `AttachRefused`.
    8 Attach { op: u64, region: RegionId }
    9 Attached { op: u64, region: Descriptor }
    49 AttachRefused { op: u64, status: u64 }
    /// An attachment that was not asked for.
    10 Grant { region: Descriptor }
    /// Ends an attachment. A peer that reaches the region by RDMA answers with `Drained`.
    11 Revoke { region: RegionId }
    12 Drained { region: RegionId }
    /// A [packet](crate::packet) follows, whose items fetch `fetched` bytes. If it is `followed`, the
    /// answer to a later one will do, and so it needs none of its own unless it fetches or is refused.
    13 Packed { fetched: u32, followed: u32 }
    14 Answer { op: u64, status: u64 }

    /// Asks for `wanted` bytes, or failing that for no fewer than `least`.
    15 Lease { least: u64, wanted: u64 }
    16 Leased { region: Descriptor }
    /// No lease above `ceiling` can ever be granted. If this request is within that, `Room` follows when it may fit.
    17 LeaseRefused { status: u64, heap_limit: u64, ceiling: u64 }
    /// Asks the owner to zero freed bytes of a lease.
    18 Zero { lease: RegionId, offset: u64, len: u64 }
    19 Zeroed { lease: RegionId, offset: u64, len: u64 }
    20 Release { lease: RegionId }

    /// One side of a meeting in a [collective](crate::collective). Its data follows, or a [`Loan`] if that `is_lent`.
    /// `is_refused` is set if the fault is one that all ranks learn of.
    21 CollectiveHeader { context: u64, intent: Intent, is_refused: u8, is_lent: u8, fault: Fault }
    /// The sender's part in the collective context has stopped, at the collective with number `first`.
    22 Broken { context: u64, first: u64, fault: Fault }
    /// Follows the sender's last message. The sender will receive no more.
    23 Closing { reserved: u64 }
    /// The last frame. `closed` means that all ranks have closed; `quiet`, that the sender has no transfer in flight.
    24 Goodbye { closed: u32, quiet: u32 }
    /// A receive waits for `tag`, so the next message with it may come without credit. The same goes for
    /// a notification if this `is_notice`.
    25 Want { tag: Tag, is_notice: u64 }
    /// A notified put whose bytes follow. It is answered by an `Answer`.
    26 InlinePut { op: u64, region: RegionId, offset: u64, tag: Tag }

    /// Some rank waits for any source, so from now on the receiver passes on news of lost ranks.
    27 Watch { reserved: u64 }
    /// Some rank has lost `rank`. If `orderly` is set, it had received the goodbye of `rank`.
    28 Suspect { rank: u32, orderly: u32 }
    /// Answers the oldest `Packed` after skipping `passed` packets that needed no answer. `refused` has a bit for each
    /// refused section, and `is_poisoned` is set if a [poisoned](crate::stripe) lock was why. The fetched bytes follow.
    29 Unpacked { refused: u64, passed: u32, is_poisoned: u32 }

    /// Asks for the receiver's part of a [window](crate::window).
    30 Seek { window: u64 }
    31 Found { window: u64, status: u64, region: Descriptor }
    /// The sender takes no more part in the window's epochs, and answers no request for a lock.
    32 Left { window: u64, fault: Fault }
    /// If the sender `keeps` its interior, the receiver may reach only the bytes outside that.
    33 Post { window: u64, writable: u32, keeps: u32, interior: [u64; 2] }
    34 Complete { window: u64, fault: Fault }
    /// Answered by a `Verdict`, in its turn.
    35 Lock { window: u64, ticket: u64, class: u32, flags: u32 }
    36 Unlock { window: u64, ticket: u64, class: u32, how: u32 }
    37 Verdict { window: u64, ticket: u64, granted: u64, fault: Fault }
    /// The receiver may take the lock words in `index` of the sender's control segment by itself.
    38 Slot { window: u64, index: u32, slot: u32 }

    /// Asks for a `Leave` once the receiver has left this split world.
    39 Subscribe { world: u64 }
    40 Leave { world: u64, fault: Fault }
    /// A `Packed` that has only puts, and then a `Complete` or the release of a lock of `class`.
    41 Piggyback { window: u64, is_lock: u32, class: u32 }
    /// Follows `Closing` on a connection, when all that the sender has started there has ended.
    42 Quiet { reserved: u64 }
    43 Room { reserved: u64 }
    /// The owner is short of memory, and wants the next lease back that is empty.
    44 Recall { reserved: u64 }
    /// The reader of a [pipe](crate::pipe) is open. Its ring `is_given` if the two ranks map each other's memory.
    45 Offer { name: [u64; 2], pipe: u32, cells: u32, element: Element, is_given: u64 }
    /// Between the ends of a pipe. `kind` is a [signal](crate::pipe::signal).
    46 Signal { pipe: u32, kind: u32, cells: u32, messages: u32 }
    /// The next bytes of the stream of a pipe follow. If there are none, its writer has ended, and
    /// `is_broken` is set if the writer was dropped without being closed.
    47 Stream { pipe: u32, is_broken: u32 }
    /// Takes back every `Want` that has not been met.
    48 Unwant { is_notice: u64 }

    /// An `Eager` in the same world as the sender's last. With 32 bytes of payload, it still fits one cell of a ring.
    50 Brief { tag: u64, element: Element }
    /// After a failed last barrier: every live rank up to the sender has drained if `below` is set, and
    /// every one from the sender on if `above` is.
    51 Sweep { below: u32, above: u32 }
    /// A `Notify` that needs no credit, from a sender that is closing or leaving a world.
    52 LastNotify { tag: Tag }
    /// Answers `Lease` with zeroed bytes of a lease that the peer holds, where boxes have been dropped.
    53 Returned { lease: RegionId, offset: u64, len: u64 }
    /// On a connection: the bytes that the sender has moved by RDMA since it last said so.
    54 Moved { written: u64, read: u64 }
    /// Says where in their pool the pages of a region lie, ahead of its descriptor. The offset and the length of each
    /// run follow, as two words. The table lasts until the region's `Revoke`.
    55 PageTable { region: RegionId, is_last: u64 }
    /// The sender has cancelled the message or the loan that it announced as `op`. It is still answered by `Finished`.
    56 Retract { op: u64 }
    /// Answered at once by `Clock`. A server asks when it cannot tell whether a call has expired.
    57 ReadClock { op: u64 }
    58 Clock { op: u64, nanos: u64 }
    /// The sender has updated mapped memory in which the receiver [waits](crate::control) for a word.
    59 Poke { reserved: u64 }
}

/// The values of [`Descriptor::access`]: how the owner lets the peer reach a region.
pub mod access {
    pub const MAPPED: u32 = 0;
    pub const RDMA: u32 = 1;
    pub const FRAMES: u32 = 2;
    pub const STREAMED: u32 = 3;
}

/// The values of [`Descriptor::paging`].
pub mod paging {
    pub const NONE: u16 = 0;
    /// The region is a set of pages, which its locator reaches as one array.
    pub const ARRAY: u16 = 1;
    /// The region is a set of pages, and its locator is that of their pool. A `PageTable` has said where they lie.
    pub const TABLE: u16 = 2;
}

/// The most runs in all the page tables that one peer has for us.
pub const MOST_PAGE_RUNS: usize = 1 << 20;

/// The values of a `status` field.
pub mod status {
    pub const OK: u64 = 0;
    pub const REVOKED: u64 = 1;
    pub const CLOSED: u64 = 2;
    pub const HEAP_FULL: u64 = 3;
    pub const LIMIT: u64 = 4;
    pub const OVER_QUOTA: u64 = 5;
    pub const FAILED: u64 = 6;
    pub const CANCELLED: u64 = 7;
}

impl Header {
    #[inline(always)]
    pub fn split(frame: &[u8]) -> Result<(Self, &[u8]), Violation> {
        Self::read_from_prefix(frame).map_err(|_| Violation("it sent a frame without a header"))
    }
}

impl Frame {
    /// The rank that this frame blames for a failure, or else zero.
    #[inline]
    pub fn culprit(&self) -> Rank {
        match self {
            Self::CollectiveHeader(CollectiveHeader { fault, .. })
            | Self::Broken(Broken { fault, .. })
            | Self::Left(Left { fault, .. })
            | Self::Complete(Complete { fault, .. })
            | Self::Verdict(Verdict { fault, .. })
            | Self::Leave(Leave { fault, .. }) => fault.culprit,
            _ => 0,
        }
    }

    /// Whether only a rank of the same job may send this frame.
    pub fn is_for_members(&self) -> bool {
        use Frame::*;
        match self {
            Eager(self::Eager { tag, .. })
            | Announce(self::Announce { tag, .. })
            | Deliver(self::Deliver { tag, .. })
            | Notify(self::Notify { tag })
            | LastNotify(self::LastNotify { tag })
            | InlinePut(self::InlinePut { tag, .. }) => !world::is_fixed(tag.world),
            CollectiveHeader(_) | Broken(_) | Subscribe(_) | Leave(_) | Watch(_) | Suspect(_)
            | Seek(_) | Found(_) | Left(_) | Post(_) | Complete(_) | Lock(_) | Unlock(_)
            | Verdict(_) | Slot(_) | Piggyback(_) | Sweep(_) | Poke(_) => true,
            _ => false,
        }
    }

    /// Whether this frame ends a request, and so returns the request's credit.
    #[inline]
    pub fn is_reply(&self) -> bool {
        use Frame::*;
        matches!(
            self,
            Attached(_)
                | AttachRefused(_)
                | Answer(_)
                | Leased(_)
                | LeaseRefused(_)
                | Returned(_)
                | Zeroed(_)
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_bytes_are_refused_or_encode_back_to_themselves(
            kind in 0u32..60, sequence: u32, body in prop::collection::vec(any::<u32>(), 0..24),
        ) {
            let bytes = [Header { kind, sequence }.as_bytes(), body.as_bytes()].concat();
            let (header, rest) = Header::split(&bytes).unwrap();
            if let Ok((frame, payload)) = Frame::decode(header.kind, rest) {
                prop_assert_eq!([frame.encode(sequence, &mut [0; MAX_HEAD]), payload].concat(), bytes);
            }
        }
    }

    #[test]
    fn malformed_frames_are_violations() {
        assert!(Header::split(&[0; 7]).is_err());
        assert!(Frame::decode(0, &[0; 8]).is_err());
        assert!(Frame::decode(6, &[0; 15]).is_err());
        assert!(Frame::decode(6, &[0; 17]).is_err());
        assert!(Frame::decode(1, &[0; 25 + MAX_EAGER]).is_err());
    }
}
