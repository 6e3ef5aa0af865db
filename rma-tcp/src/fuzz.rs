//! Feeds any bytes to the decoders of a handshake and of TLS.

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rma_net::Membership;
use rma_net::socket::Record;
use zerocopy::IntoBytes;

use crate::hello::Greeting;
use crate::tls::{self, Tls};

/// Panics if a decoder is wrong about `input`.
pub fn fuzz(input: &[u8]) {
    greetings(input);
    tls_handshake(input);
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

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn any_bytes_are_read_or_refused(input in proptest::collection::vec(proptest::num::u8::ANY, 0..120)) {
        fuzz(&input);
    }
}
