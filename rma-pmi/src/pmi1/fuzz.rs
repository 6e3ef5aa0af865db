//! Joins a job whose launcher says anything.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::{Line, Link, Session, decode_piece};
use crate::client::{MAX_VALUE, Store};

const WELCOME: &[u8] = b"cmd=response_to_init\ncmd=maxes keylen_max=64 vallen_max=64\n\
    cmd=my_kvsname kvsname=job\ncmd=put_result\ncmd=barrier_out\ncmd=get_result value=";
/// It has to fit a socket's buffer, and so do our requests.
const LONGEST: usize = 2048;

/// The first byte says how much the launcher gets right before it says the rest.
pub fn fuzz(input: &[u8]) {
    let Some((&right, rest)) = input[..input.len().min(LONGEST)].split_first() else { return };
    let _ = (Line::parse(rest), decode_piece(&String::from_utf8_lossy(rest)));
    let (ours, mut launcher) = UnixStream::pair().unwrap();
    launcher.write_all(&[&WELCOME[..WELCOME.len().min(right.into())], rest].concat()).unwrap();
    launcher.shutdown(Shutdown::Write).unwrap();
    if let Ok(mut session) = Session::greet(Link::new(ours.into()), 0, 2, Duration::from_secs(1)) {
        let _ = (session.put("key", &[7; 8]), session.barrier());
        assert!(session.get(1, "key").unwrap_or_default().len() <= MAX_VALUE);
    }
}

#[test]
fn a_launcher_may_stop_or_go_wrong_at_any_byte() {
    (0..=u8::MAX).for_each(|right| fuzz(&[right, b'0', b'f', b'.', b'\n', 0xff]));
}
