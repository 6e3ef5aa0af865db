//! Feeds any bytes to the decoders of a handshake, of TLS, and of an open connection that is busy.

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use rma_core::memory::{Extent, Memory};
use rma_core::transport::{Direction, Locator, Transfer};
use rma_net::Membership;
use rma_net::socket::Record;
use zerocopy::IntoBytes;

use crate::channel::{Arrival, Channel};
use crate::head::Head;
use crate::hello::Greeting;
use crate::span::Span;
use crate::tls::{self, Tls};

/// The memory has five parts of this length: a guard, a writable registration, a read-only one, the
/// destination of a read and the source of a write.
const PART: usize = 64;

/// Panics if a decoder is wrong about `input`.
pub fn fuzz(input: &[u8]) {
    greetings(input);
    tls_handshake(input);
    records(input);
    records(&plausible_records(input));
}

fn greetings(input: &[u8]) {
    let member = |rank| Membership { rank, size: 2, ..Membership::none(Duration::ZERO) };
    let hello = Greeting::signed(&member(1), 0, false, None).unwrap();
    let mut changed = hello.as_bytes().to_vec();
    changed.iter_mut().zip(input).for_each(|(byte, by)| *byte ^= by);
    for greeting in [input, &changed].into_iter().filter_map(|it| Greeting::decode(it).ok()?) {
        assert_eq!(
            greeting.check_hello(&member(0)).is_ok(),
            greeting.as_bytes() == hello.as_bytes()
        );
        assert!(greeting.check_welcome(&member(1), &hello).is_err());
    }
}

fn tls_handshake(input: &[u8]) {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(&input[..input.len().min(4096)]).unwrap();
    drop(theirs);
    let mut tls = Tls::new(&[7; 32], input.len().is_multiple_of(2)).unwrap();
    while let Ok(plaintext) = tls.read(ours.as_fd(), &mut vec![0; tls::ROOM]) {
        assert!(plaintext == Some(0) && tls.is_handshaking());
    }
}

/// Each five bytes become a head with small numbers, and a payload.
fn plausible_records(input: &[u8]) -> Vec<u8> {
    let record = |&[kind, ticket, len, key, offset]: &[u8; 5]| {
        let (len, offset) = (usize::from(len % 80), (offset as i8 as isize / 2) as usize);
        let head = Head {
            kind: (kind % 8).into(),
            ticket: (ticket % 3).into(),
            len,
            key: (key % 4).into(),
            offset,
        };
        [head.as_bytes(), &vec![1; if kind & 8 == 0 { len } else { 0 }]].concat()
    };
    input.as_chunks().0.iter().flat_map(record).collect()
}

pub(crate) fn memory(len: usize) -> Arc<dyn Memory> {
    Arc::new(rma_shm::Segment::create("rma-test", len.next_multiple_of(1 << 16)).unwrap())
}

pub(crate) fn extent(memory: &Arc<dyn Memory>, offset: usize, len: usize) -> Extent<'_> {
    Extent { memory, segment: 0, offset, len }
}

pub(crate) fn contents(extent: Extent<'_>) -> Vec<u8> {
    let mut bytes = vec![0; extent.len];
    Span::new(extent, false).source(0, extent.len).drain_into(&mut bytes);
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
                Ok(Arrival::Frame(_)) => {}
                Err(_) => break 'connection,
            }
        }
        unread = rest.to_vec();
        let offered =
            |sources: &[crate::span::Source<'_>]| sources.iter().map(|it| it.len()).sum::<usize>();
        _ = channel.outbox.write_with(|sources| Ok::<_, ()>(offered(sources).min(piece[0].into())));
        if step == input.len() % 23 {
            channel.deregister(writable.key);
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
