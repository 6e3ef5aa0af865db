//! Reads any bytes as a record of a handshake, and as the changes to a signed one.

use std::io::Write;
use std::os::unix::net::UnixStream;

use super::handshake::{Line, Record};

const SECRET: u128 = 7;

/// Panics if a decoder is wrong about `input`, or takes a hello that nobody has signed.
pub fn handshake(input: &[u8]) {
    let challenge = Record::challenge().unwrap();
    let hello = Record::hello(&challenge, SECRET, 1, 0, bytemuck::Zeroable::zeroed()).unwrap();
    let signed = bytemuck::bytes_of(&hello);
    let mut changed = signed.to_vec();
    changed.iter_mut().zip(input).for_each(|(byte, by)| *byte ^= by);
    for bytes in [&input[..input.len().min(signed.len())], &changed] {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        let mut line = Line::new(std::os::fd::OwnedFd::from(ours).into());
        let mut is_taken = false;
        for piece in bytes.chunks(input.len().clamp(signed.len() / 3, signed.len())) {
            theirs.write_all(piece).unwrap();
            let Ok(record) = line.receive() else { break };
            match record.map(|record| record.check_answer(SECRET, &challenge)) {
                Some(Ok(())) => is_taken = true,
                Some(Err(refusal)) => assert!(!refusal.why.contains(char::is_control)),
                None => {}
            }
        }
        assert_eq!(is_taken, bytes == signed);
    }
}
