//! Reads any bytes as a packet at the door, and as what a peer has written in its ring.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rustix::event::epoll;

use crate::door::{Door, Pass};
use crate::packet::{Received, Refusal, Socket};
use crate::ring::{self, Consumer};

const CELLS: usize = 16;
const LONGEST: usize = 256;

/// Panics if a decoder is wrong about `input`.
pub fn fuzz(input: &[u8]) {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(&input[..input.len().min(LONGEST)]).unwrap();
    let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC).unwrap());
    if let Received::Packet(packet, files) =
        Socket::new(OwnedFd::from(ours).into(), &epoll, 0).unwrap().receive()
    {
        let _ = Refusal::from_wire(packet.value).reason();
        let pass = Pass { secret: [0; 32], rank: 0, is_connection: input.len().is_multiple_of(2) };
        assert!(Door::check(&packet, files, &pass, true).is_err(), "a hello needs files");
    }

    let given = input.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).cycle();
    let words = given.chain(std::iter::repeat(0)).take(ring::words(CELLS, LONGEST));
    let mut consumer = Consumer::<_, CELLS>::new(words.map(AtomicU64::new).collect::<Vec<_>>());
    while let Ok(Some(popped)) = consumer.pop(&mut [0; LONGEST], None) {
        assert!(popped.len <= LONGEST);
    }
}

#[test]
fn a_frame_of_any_length_is_read_or_refused() {
    (0..400u64).chain([0xffff]).for_each(|len| fuzz(&(1 << 16 | len).to_le_bytes()));
}
