//! Every call is non-blocking, and every loop and wait is bounded.

use rma_core::control;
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
        SharedWords::create("control", control::BYTES, 4096).unwrap(),
        Duration::from_secs(10),
    )
    .unwrap()
}

fn events(transport: &mut ShmTransport) -> Vec<String> {
    transport.service();
    let mut frame = [0; MAX_FRAME];
    let next = || {
        Some(match transport.poll(&mut frame, None)? {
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
    a.connect(1, None).unwrap();
    b.connect(0, None).unwrap();
    assert_eq!(a.send(1, &[], b"early"), Post::Busy);
    // Each answers the other's knock, and says hello once its own is answered.
    assert!(events(&mut a).is_empty() && events(&mut b).is_empty());
    assert_eq!(events(&mut a), ["connected 1"]);
    assert_eq!(a.send(1, &[], b"bye"), Post::Done);
    drop(a);
    assert_eq!(events(&mut b), ["connected 0", "0 says bye", "rank 0 is lost: it disconnected"]);
}

#[test]
fn a_wrong_secret_is_refused_with_the_cause() {
    let mut owner = open(identity(0, 2));
    let mut stranger = open(Identity { secret: [8; 32], ..identity(1, 2) });
    stranger.connect(0, None).unwrap();
    assert!(events(&mut owner).is_empty());
    assert_eq!(
        events(&mut stranger),
        ["rank 0 is lost: it refused us: the secret is wrong, or that of another job"]
    );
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
    member.connect(0, None).unwrap();
    assert!(events(&mut owner).is_empty() && events(&mut member).is_empty());
    assert_eq!(events(&mut owner), ["connected 1"]);
    assert_eq!(events(&mut member), ["connected 0"]);
}

#[test]
fn a_peer_that_was_cut_off_cannot_come_back() {
    let [mut a, mut b] = [0, 1].map(|rank| open(identity(rank, 4)));
    a.disconnect(1);
    b.connect(0, None).unwrap();
    assert!(events(&mut a).is_empty() && events(&mut b).is_empty() && events(&mut a).is_empty());
    assert!(events(&mut b)[0].contains("has been connected before"));
}

#[test]
fn members_that_have_knocked_are_not_turned_away_by_a_crowd_of_strangers() {
    let [mut owner, mut member] = [0, 1].map(|rank| open(identity(rank, 5)));
    member.connect(0, None).unwrap();
    assert!(events(&mut owner).is_empty());
    let call = |_| {
        let fd = new_socket().unwrap();
        rustix::net::connect(&fd, &identity(0, 5).address(0)).map(|()| fd).unwrap()
    };
    let _silent: Vec<_> = (0..300).map(call).collect();
    assert!(events(&mut owner).is_empty() && events(&mut member).is_empty());
    assert_eq!(events(&mut owner), ["connected 1"]);
}

#[test]
fn no_frame_passes_a_segment_that_waits_for_room_in_the_socket() {
    let [mut a, mut b] = [0, 1].map(|rank| open(identity(rank, 6)));
    a.connect(1, None).unwrap();
    let both = [(); 2].map(|()| [events(&mut b), events(&mut a)].concat()).concat();
    assert_eq!(both, ["connected 0", "connected 1"]);
    let memory: Arc<dyn Memory> = Arc::new(crate::Segment::create("heap", 4096).unwrap());
    let gifts = (0..1000).take_while(|&key| a.give(1, key, &memory).is_ok()).count();
    assert!(gifts < 1000, "the socket never fills");
    let locator = a.share(1, Extent::of_segment(&memory, 7, 0, 1));
    assert_eq!(a.send(1, &[], b"use it"), Post::Busy);

    assert!(events(&mut b).is_empty());
    let fd = a.wait_fd().unwrap();
    let mut readable = [rustix::event::PollFd::new(&fd, rustix::event::PollFlags::IN)];
    let watchdog = Timespec { tv_sec: 60, tv_nsec: 0 };
    assert_eq!(rustix::event::poll(&mut readable, Some(&watchdog)), Ok(1));
    assert!(events(&mut a).is_empty());
    assert_eq!(a.send(1, &[], b"use it"), Post::Done);
    assert_eq!(b.map(0, locator.unwrap().key).unwrap().size(), 4096);
}
