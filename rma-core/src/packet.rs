//! A packet is many one-sided operations in one frame, for the owner of the memory to apply.
//!
//! A packet is a series of items, with no padding. Each `Region` item starts a *section*, whose other
//! items target that region. The answer has a bit for each section that was refused, followed by
//! the bytes that the items fetch, in order.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, transmute};

use crate::amo::{Amo, Code, Number};
use crate::error::Violation;
use crate::reduce::Reduce;
use crate::transport::SHORT_FRAME;
use crate::wire::{RegionId, packet_room};

/// Sections from this one on share the last bit of the answer.
pub const LAST_SECTION: u32 = 63;
/// Upper bound on an item's bytes other than its data, including a `Region` item before it.
const MOST_OVERHEAD: usize = 56;

const REGION: u8 = 1;
const PUT: u8 = 2;
const GET: u8 = 3;
const ACCUMULATE: u8 = 4;
const GET_ACCUMULATE: u8 = 5;
const ATOMIC: u8 = 6;
const DEFINE: u8 = 7;
const FORGET: u8 = 8;
const GUARD: u8 = 9;
/// In `code`, says that a scale follows.
const SCALED: u8 = 0x80;
const MALFORMED: Violation = Violation("it sent a malformed packet");

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Head {
    kind: u8,
    code: u8,
    number: u8,
    /// The slot of a layout, or zero for none. With one, a position follows.
    slot: u8,
    len: u32,
    offset: u64,
}

/// What is done to the bytes of a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Put,
    Get,
    Accumulate(Reduce),
    /// The operands are replaced by what the region held.
    GetAccumulate(Reduce),
}

impl Action {
    #[inline(always)]
    pub fn writes(self) -> bool {
        !matches!(self, Self::Get)
    }

    #[inline(always)]
    pub fn fetches(self) -> bool {
        matches!(self, Self::Get | Self::GetAccumulate(_))
    }

    #[inline(always)]
    pub fn reduce(self) -> Option<Reduce> {
        if let Self::Accumulate(how) | Self::GetAccumulate(how) = self { Some(how) } else { None }
    }
}

/// `len` bytes from `position` of the layout in `slot`, which lies at `offset`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Part {
    pub offset: usize,
    pub slot: u8,
    pub position: usize,
    pub len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item<'a> {
    Region(RegionId),
    /// The rest of the section is refused if this other region would be.
    Guard(RegionId),
    /// `data` is empty unless the action writes.
    Transfer {
        action: Action,
        part: Part,
        data: &'a [u8],
    },
    /// An atomic, which always fetches eight bytes.
    Atomic {
        offset: usize,
        amo: Amo,
    },
    /// More of the description of a layout, which has `pairs` in all.
    Define {
        slot: u8,
        pairs: usize,
        data: &'a [u8],
    },
    Forget {
        slot: u8,
    },
}

impl<'a> Item<'a> {
    /// Takes the first item off `bytes`.
    #[inline(always)]
    pub fn read(bytes: &mut &'a [u8]) -> Result<Self, Violation> {
        Self::try_read(bytes).ok_or(MALFORMED)
    }

    /// As `read`, if there is an item and it does not start a section.
    #[inline(always)]
    pub fn read_in_section(bytes: &mut &'a [u8]) -> Option<Self> {
        bytes.first().filter(|&&kind| kind != REGION).and_then(|_| Self::try_read(bytes))
    }

    #[inline(always)]
    fn try_read(bytes: &mut &'a [u8]) -> Option<Self> {
        let Head { kind, code, number, slot, len, offset } = take(bytes)?;
        let (len, offset) = (len as usize, offset as usize);
        let mut reduce = || {
            let scale = if code & SCALED == 0 { None } else { Some(take(bytes)?) };
            Reduce::new(Code::from_wire(code & !SCALED)?, Number::from_wire(number)?, scale)
        };
        let action = match kind {
            PUT => Action::Put,
            GET => Action::Get,
            ACCUMULATE => Action::Accumulate(reduce()?),
            GET_ACCUMULATE => Action::GetAccumulate(reduce()?),
            REGION | GUARD => {
                let region = RegionId { index: offset as u64, generation: take(bytes)? };
                return Some(if kind == GUARD {
                    Self::Guard(region)
                } else {
                    Self::Region(region)
                });
            }
            ATOMIC => {
                let [operand, expected] = take(bytes)?;
                let (code, number) = (Code::from_wire(code)?, Number::from_wire(number)?);
                return Some(Self::Atomic { offset, amo: Amo { code, number, operand, expected } });
            }
            DEFINE => {
                return Some(Self::Define { slot, pairs: offset, data: bytes.split_off(..len)? });
            }
            FORGET => return Some(Self::Forget { slot }),
            _ => return None,
        };
        let position = if slot == 0 { 0 } else { take(bytes)? };
        let data = bytes.split_off(..if action.writes() { len } else { 0 })?;
        Some(Self::Transfer { action, part: Part { offset, slot, position, len }, data })
    }

    /// How many bytes this item adds to the answer.
    #[inline(always)]
    pub fn fetched(&self) -> usize {
        match self {
            Self::Transfer { action, part, .. } if action.fetches() => part.len,
            Self::Atomic { .. } => 8,
            _ => 0,
        }
    }
}

/// A put or get with no layout, which is most of what batches hold and is quicker to read than an [`Item`].
pub struct Plain {
    pub is_put: bool,
    pub offset: usize,
    pub len: usize,
}

impl Plain {
    pub const HEAD: usize = size_of::<Head>();
    /// If `bytes` starts with a plain item, returns that item and the bytes after its head.
    #[inline(always)]
    pub fn read(mut bytes: &[u8]) -> Option<(Self, &[u8])> {
        let Head { kind: kind @ (PUT | GET), slot: 0, len, offset, .. } = take(&mut bytes)? else {
            return None;
        };
        Some((Self { is_put: kind == PUT, offset: offset as usize, len: len as usize }, bytes))
    }

    /// The item's offset, if `head` starts an eight-byte put (with `is_put`) or an eight-byte get (without).
    #[inline(always)]
    pub fn word_at(head: &[u8; Self::HEAD], is_put: bool) -> Option<usize> {
        let like = Head { kind: if is_put { PUT } else { GET }, len: 8, ..Head::default() };
        let ([ours, _], [theirs, offset]): ([u64; 2], [u64; 2]) =
            (transmute!(like), transmute!(*head));
        (ours == theirs).then_some(offset as usize)
    }
}

/// As `copy_from_slice`, with no call for a single word.
#[inline(always)]
pub fn copy_short(to: &mut [u8], from: &[u8]) {
    match (<&mut [u8; 8]>::try_from(&mut *to), from.try_into()) {
        (Ok(to), Ok(word)) => *to = word,
        _ => to.copy_from_slice(from),
    }
}

#[inline(always)]
fn take<T: FromBytes>(bytes: &mut &[u8]) -> Option<T> {
    T::read_from_bytes(bytes.split_off(..size_of::<T>())?).ok()
}

#[inline(always)]
fn give(room: &mut &mut [u8], value: impl IntoBytes + Immutable) {
    let place = room.split_off_mut(..size_of_val(&value)).expect("there is room for it");
    place.copy_from_slice(value.as_bytes());
}

/// A packet that is being filled. Before adding an item, the caller checks that there is [room](Self::room).
pub struct Packet {
    bytes: Box<[u8]>,
    /// The packet's room when it was empty.
    capacity: usize,
    len: usize,
    fetched: usize,
    sections: u32,
    has_atomics: bool,
}

impl Default for Packet {
    fn default() -> Self {
        let bytes = vec![0; Self::ROOM + MOST_OVERHEAD].into();
        Self { bytes, capacity: Self::ROOM, len: 0, fetched: 0, sections: 0, has_atomics: false }
    }
}

impl Packet {
    /// The room of an empty packet of the size that every transport carries.
    pub const ROOM: usize = packet_room(SHORT_FRAME) - MOST_OVERHEAD;

    pub const SIGNAL: usize = 32;

    /// Lets an empty packet grow to `len` bytes, until it is cleared.
    pub fn widen(&mut self, len: usize) {
        if self.bytes.len() < len {
            self.bytes = vec![0; len].into();
        }
        self.capacity = len - MOST_OVERHEAD;
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    /// The length of the packet's answer.
    #[inline(always)]
    pub fn fetched(&self) -> usize {
        self.fetched
    }

    pub fn sections(&self) -> u32 {
        self.sections
    }

    /// Whether it has an atomic or an accumulate.
    pub fn has_atomics(&self) -> bool {
        self.has_atomics
    }

    pub fn clear(&mut self) {
        self.has_atomics = false;
        (self.capacity, self.len, self.fetched, self.sections) = (Self::ROOM, 0, 0, 0);
    }

    /// How many bytes one more item can carry or fetch: a multiple of eight.
    #[inline(always)]
    pub fn room(&self) -> usize {
        self.capacity.saturating_sub(self.len.max(self.fetched)) & !7
    }

    /// A quick, conservative test for room: if it returns false, `room` may still have space for `len` bytes.
    #[inline(always)]
    pub fn has_plenty(&self, len: usize) -> bool {
        const MOST: usize = Packet::ROOM - 8;
        self.len < MOST && self.len.max(self.fetched).saturating_add(len) < MOST
    }

    #[inline(always)]
    fn extend(&mut self, len: usize) -> &mut [u8] {
        let place = &mut self.bytes[self.len..][..len];
        self.len += len;
        place
    }

    #[inline(always)]
    fn push(&mut self, value: impl IntoBytes + Immutable) {
        give(&mut self.extend(size_of_val(&value)), value);
    }

    #[inline]
    pub fn region(&mut self, RegionId { index, generation }: RegionId) {
        self.sections += 1;
        self.push(Head { kind: REGION, offset: index, ..Head::default() });
        self.push(generation);
    }

    /// Adds a signal, which needs [`Self::SIGNAL`] bytes of room: an atomic that fetches nothing. With a `guard`, it
    /// is applied only if that region is still there. It ends its section.
    pub fn signal(&mut self, guard: Option<RegionId>, offset: usize, amo: Amo) {
        if let Some(RegionId { index, generation }) = guard {
            self.push(Head { kind: GUARD, offset: index, ..Head::default() });
            self.push(generation);
        }
        let (reduce, len) =
            (Reduce { code: amo.code, number: amo.number, scale: None }, amo.number.size());
        self.transfer(Action::Accumulate(reduce), Part { offset, len, ..Part::default() })
            .copy_from_slice(&amo.operand.to_le_bytes()[..len]);
    }

    /// Adds a transfer. Returns the space for its data, which the caller fills.
    #[inline(always)]
    pub fn transfer(&mut self, action: Action, part: Part) -> &mut [u8] {
        let Part { offset, slot, position, len } = part;
        let kind = match action {
            Action::Put => PUT,
            Action::Get => GET,
            Action::Accumulate(_) => ACCUMULATE,
            Action::GetAccumulate(_) => GET_ACCUMULATE,
        };
        let (code, number, scale) = action
            .reduce()
            .map_or((0, 0, None), |how| (how.code as u8, how.number as u8, how.scale));
        let code = code | scale.map_or(0, |_| SCALED);
        let extras = 8 * (usize::from(scale.is_some()) + usize::from(slot != 0));
        self.has_atomics |= action.reduce().is_some();
        self.fetched += if action.fetches() { len } else { 0 };
        let mut room =
            self.extend(size_of::<Head>() + extras + if action.writes() { len } else { 0 });
        give(&mut room, Head { kind, code, number, slot, len: len as u32, offset: offset as u64 });
        if let Some(scale) = scale {
            give(&mut room, scale);
        }
        if slot != 0 {
            give(&mut room, position);
        }
        room
    }

    /// Adds an atomic, which needs eight bytes of room.
    #[inline(always)]
    pub fn atomic(&mut self, offset: usize, Amo { code, number, operand, expected }: Amo) {
        let (code, number, offset) = (code as u8, number as u8, offset as u64);
        self.push(Head { kind: ATOMIC, code, number, offset, ..Head::default() });
        self.push([operand, expected]);
        (self.fetched, self.has_atomics) = (self.fetched + 8, true);
    }

    pub fn define(
        &mut self,
        slot: u8,
        pairs: usize,
        more: impl ExactSizeIterator<Item = [u64; 2]>,
    ) {
        let len = 16 * more.len() as u32;
        self.push(Head { kind: DEFINE, slot, len, offset: pairs as u64, ..Head::default() });
        more.for_each(|pair| self.push(pair));
    }

    pub fn forget(&mut self, slot: u8) {
        self.push(Head { kind: FORGET, slot, ..Head::default() });
    }

    /// Keeps only the last `left` bytes, less the first `done` bytes of the transfer that they start with.
    /// Those bytes must start within a section on `region`, and use no layout.
    #[cold]
    pub fn keep_last(&mut self, left: usize, mut done: usize, region: RegionId) {
        let old = std::mem::take(self);
        let mut rest = &old.bytes()[old.len - left..];
        self.region(region);
        while let Ok(item) = Item::read(&mut rest) {
            match item {
                Item::Region(region) => self.region(region),
                Item::Atomic { offset, amo } => self.atomic(offset, amo),
                Item::Transfer { action, part, data } => {
                    let part = Part { offset: part.offset + done, len: part.len - done, ..part };
                    self.transfer(action, part).copy_from_slice(&data[done..]);
                }
                _ => unreachable!("a batch has no layouts and no signals"),
            }
            done = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_largest_item_fits_its_room_and_reads_back() {
        let reduce = Reduce { code: Code::Add, number: Number::F64, scale: Some(3) };
        let (mut packet, region) = (Packet::default(), RegionId { index: 1, generation: 2 });
        let part = Part { offset: 8, slot: 9, position: 16, len: packet.room() };
        packet.region(region);
        packet.transfer(Action::GetAccumulate(reduce), part).fill(7);
        assert_eq!((packet.room(), packet.fetched()), (0, part.len));
        let (mut bytes, data) = (packet.bytes(), &vec![7; part.len][..]);
        assert_eq!(Item::read(&mut bytes), Ok(Item::Region(region)));
        let action = Action::GetAccumulate(reduce);
        assert_eq!(Item::read(&mut bytes), Ok(Item::Transfer { action, part, data }));
        assert!(bytes.is_empty());
    }

    proptest! {
        #[test]
        fn any_bytes_are_refused_or_used_up(bytes in prop::collection::vec(prop_oneof![Just(0u8), 0u8..10], 0..200)) {
            let mut rest = &bytes[..];
            while let before @ 1.. = rest.len() && Item::read(&mut rest).is_ok() {
                prop_assert!(rest.len() + size_of::<Head>() <= before);
            }
        }
    }
}
