//! Feeds any bytes to a channel that is busy.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use zerocopy::IntoBytes;

use super::{Arrival, Channel, Head, Source, Span};
use crate::memory::{Extent, Memory};
use crate::transport::{Direction, Locator, Transfer};

/// The memory has five parts of this length: a guard, a writable registration, a read-only one, the
/// destination of a read and the source of a write.
const PART: usize = 64;

#[repr(C, align(65536))]
struct Page([AtomicU64; 8192]);

struct Pages(Box<[Page]>);

// SAFETY: the pages are aligned, never move, and consist of atomics, which may be written through `&`.
unsafe impl Memory for Pages {
    fn base(&self) -> NonNull<u8> {
        NonNull::from(&*self.0).cast()
    }

    fn size(&self) -> usize {
        size_of_val(&*self.0)
    }

    fn file(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

/// Panics if a channel is wrong about `input`.
pub fn fuzz(input: &[u8]) {
    records(input);
    records(&plausible_records(input));
}

/// Each five bytes become a head with small numbers, and a payload.
fn plausible_records(input: &[u8]) -> Vec<u8> {
    let record = |&[kind, ticket, len, key, offset]: &[u8; 5]| {
        let (len, offset) = (usize::from(len % 80), (offset as i8 as isize / 2) as usize);
        let head = Head {
            kind: (kind % 9).into(),
            ticket: (ticket % 3).into(),
            len,
            key: (key % 4).into(),
            offset,
        };
        [head.as_bytes(), &vec![1; if kind & 8 == 0 { len } else { 0 }]].concat()
    };
    input.as_chunks().0.iter().flat_map(record).collect()
}

pub(super) fn memory(len: usize) -> Arc<dyn Memory> {
    let pages =
        (0..len.div_ceil(size_of::<Page>())).map(|_| Page([const { AtomicU64::new(0) }; _]));
    Arc::new(Pages(pages.collect()))
}

pub(super) fn extent(memory: &Arc<dyn Memory>, offset: usize, len: usize) -> Extent<'_> {
    Extent::of_segment(memory, 0, offset, len)
}

pub(super) fn contents(extent: Extent<'_>) -> Vec<u8> {
    let (mut bytes, mut at, span) = (vec![0; extent.len], 0, Span::new(extent, false));
    span.sources(0, extent.len).for_each(|mut source| at += source.drain_into(&mut bytes[at..]));
    bytes
}

/// Only what is lent as writable may change, only until its loan ends, and a transfer ends once.
fn records(input: &[u8]) {
    let (memory, mut channel) = (memory(6 * PART), Channel::default());
    let part = |index| extent(&memory, index * PART, PART);
    let writable = channel.register(Span::new(part(1), true));
    channel.register(Span::new(part(2), false));
    for (id, direction) in [(3, Direction::Read), (4, Direction::Write)] {
        channel.start(Transfer { id, direction, local: part(id), remote: Locator::default() });
    }
    let (mut unread, mut settled) =
        (Vec::new(), [0, 2, 5].map(|index| (index, vec![0; PART])).to_vec());
    'connection: for (step, piece) in input.chunks(1 + input.len() % 47).enumerate() {
        unread.extend(piece);
        let mut rest = &unread[..];
        while let Some(arrival) = channel.take(&mut rest).transpose() {
            match arrival {
                Ok(Arrival::Completed { id, .. }) => {
                    assert!(settled.iter().all(|&(index, _)| index != id));
                    settled.push((id, contents(part(id))));
                }
                Ok(Arrival::Frame(_) | Arrival::Rail(..)) => {}
                Err(_) => break 'connection,
            }
        }
        unread = rest.to_vec();
        let offered = |sources: &[Source<'_>]| sources.iter().map(|it| it.len()).sum::<usize>();
        _ = channel
            .outbox
            .write_with(usize::MAX, |all| Ok::<_, ()>(offered(all).min(piece[0].into())));
        if step == input.len() % 17 {
            channel.cancel(3 + input.len() % 2);
        }
        if step == input.len() % 23 {
            channel.deregister(writable.key);
            settled.push((1, contents(part(1))));
        } else if step == input.len() % 19 && step < input.len() % 23 {
            if channel.bar(writable.key, 0..PART as u64).is_err() {
                break;
            }
            settled.push((1, contents(part(1))));
        }
    }
    settled.into_iter().for_each(|(index, bytes)| assert_eq!(contents(part(index)), bytes));
    assert_eq!(contents(part(4)), [0; PART]);
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn any_bytes_stay_within_what_is_lent(input in proptest::collection::vec(proptest::num::u8::ANY, 0..120)) {
        fuzz(&input);
    }
}
