//! Nothing here blocks: every call is non-blocking and every loop is bounded.

use rma_core::board;
use rma_core::transport::MAX_FRAME;
use zerocopy::IntoBytes;

use super::*;
use crate::SharedWords;
use crate::door::new_socket;
use crate::packet::{HELLO, Packet, Received};

fn identity(rank: Rank, case: u128) -> Identity {
    Identity { job: u128::from(std::process::id()) << 64 | case, secret: [7; 32], rank, size: 3 }
}

fn open(identity: Identity) -> ShmTransport {
    ShmTransport::new(
        identity,
        Board::new(SharedWords::create("board", board::BYTES, 4096).unwrap().words()),
    )
    .unwrap()
}

fn events(transport: &mut ShmTransport) -> Vec<String> {
    transport.service();
    let mut frame = [0; MAX_FRAME];
    let next = || {
        Some(match transport.poll(&mut frame)? {
            Event::Connected { peer, .. } => format!("connected {peer}"),
            Event::Frame { peer, len } => {
                format!("{peer} says {}", String::from_utf8_lossy(&frame[..len]))
            }
            Event::Lost { error, .. } | Event::Failed(error) => error.to_string(),
            _ => unreachable!(),
        })
    };
    std::iter::from_fn(next).take(100).collect()
}

#[test]
fn frames_from_a_peer_that_dialled_at_the_same_time_and_left_still_arrive() {
    let [mut a, mut b] = [0, 1].map(|rank| open(identity(rank, 1)));
    a.connect(1).unwrap();
    b.connect(0).unwrap();
    assert_eq!(a.send(1, &[], b"early"), Post::Busy);
    assert_eq!(events(&mut a), ["connected 1"]);
    assert_eq!(a.send(1, &[], b"bye"), Post::Done);
    drop(a);
    assert_eq!(events(&mut b), ["connected 0", "0 says bye", "rank 0 is lost: it disconnected"]);
}

#[test]
fn a_wrong_secret_is_refused_with_the_cause() {
    let mut owner = open(identity(0, 2));
    let mut stranger = open(Identity { secret: [8; 32], ..identity(1, 2) });
    stranger.connect(0).unwrap();
    assert!(events(&mut owner).is_empty());
    assert_eq!(events(&mut stranger), ["rank 0 is lost: it refused us: the secret is wrong"]);
}

#[test]
fn strangers_are_refused_and_members_are_served() {
    let mut owner = open(identity(0, 3));
    let mut future_hello = Packet::new(HELLO, 1);
    future_hello.version += 1;
    let mut no_files = Packet::new(HELLO, 1);
    no_files.secret = [7; 32];
    let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC).unwrap());
    let call = || {
        let fd = new_socket().unwrap();
        rustix::net::connect(&fd, &identity(0, 3).address(0)).unwrap();
        Socket::new(fd, &epoll, 0).unwrap()
    };
    let _silent: Vec<_> = (0..300).map(|_| call()).collect();
    let cases = [
        (&[0xa5; 200][..], Refusal::Garbage),
        (future_hello.as_bytes(), Refusal::Version),
        (no_files.as_bytes(), Refusal::Garbage),
    ];
    for (bytes, expected) in cases {
        let stranger = call();
        rustix::io::write(&stranger, bytes).unwrap();
        assert!(events(&mut owner).is_empty());
        let Received::Packet(answer, _) = stranger.receive() else { panic!("no answer") };
        assert_eq!(Refusal::from_wire(answer.value), expected);
    }
    let mut member = open(identity(1, 3));
    member.connect(0).unwrap();
    assert_eq!(events(&mut owner), ["connected 1"]);
    assert_eq!(events(&mut member), ["connected 0"]);
}

#[test]
fn a_peer_that_was_cut_off_cannot_come_back() {
    let [mut a, mut b] = [0, 1].map(|rank| open(identity(rank, 4)));
    a.disconnect(1);
    b.connect(0).unwrap();
    assert!(events(&mut a).is_empty());
    assert!(events(&mut b)[0].contains("has been connected before"));
}
