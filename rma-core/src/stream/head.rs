//! What an open connection carries: a series of records, each a [`Head`] and for some kinds a payload.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const HEAD: usize = size_of::<Head>();
const _: () = assert!(HEAD == 32);
/// The longest payload of a transfer's record. A frame may have to wait for one: 2 ms at 1 Gbit/s.
pub const CHUNK: usize = 256 << 10;
/// The transfers that one side may have in flight.
pub const MOST_TRANSFERS: usize = 256;

/// The values of [`Head::kind`].
pub mod kind {
    /// A frame of the engine's follows.
    pub const FRAME: u32 = 1;
    /// A chunk follows, for `offset` in the memory that has `key`.
    pub const WRITE: u32 = 2;
    /// The last chunk of a write. It is answered by `WRITTEN` or `REFUSED`.
    pub const LAST_WRITE: u32 = 3;
    /// Asks for `len` bytes from `offset` in the memory that has `key`.
    pub const READ: u32 = 4;
    /// The next chunk of the answer to a read follows.
    pub const DATA: u32 = 5;
    pub const WRITTEN: u32 = 6;
    /// Ends a write or a read whose memory has been revoked, or a read that has been cancelled.
    pub const REFUSED: u32 = 7;
    /// Asks for no more of a read. A write is cancelled by a `LAST_WRITE` with no bytes.
    pub const CANCEL: u32 = 8;
    /// Says where the further rail with the number `ticket` can be dialled: `len` is the port, and the rest the address.
    pub const RAIL: u32 = 9;
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Head {
    pub kind: u32,
    /// The origin's number for the transfer.
    pub ticket: u32,
    pub len: usize,
    pub key: u64,
    pub offset: usize,
}

impl Head {
    pub fn frame(len: usize) -> Self {
        Self { kind: kind::FRAME, len, ..Self::default() }
    }

    pub fn rail(number: u32, door: SocketAddr) -> Self {
        let ip = match door.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        let (len, key, offset) = (door.port().into(), (ip >> 64) as u64, ip as usize);
        Self { kind: kind::RAIL, ticket: number, len, key, offset }
    }

    pub(super) fn door(&self) -> SocketAddr {
        let ip = Ipv6Addr::from_bits(u128::from(self.key) << 64 | self.offset as u128);
        SocketAddr::new(ip.to_canonical(), self.len as u16)
    }

    pub fn answer(kind: u32, ticket: u32) -> Self {
        Self { kind, ticket, ..Self::default() }
    }
}

pub(super) fn offsets(offset: usize, len: usize) -> Range<u64> {
    offset as u64..offset.saturating_add(len) as u64
}
