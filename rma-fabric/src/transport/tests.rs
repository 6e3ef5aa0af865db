//! Two or three transports on the stand-in, driven by hand, and callers that do not belong.

mod jams;
mod providers;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rma_core::PROTOCOL_VERSION;
use rma_core::transport::MAX_FRAME;

use super::*;
use crate::control::{Counts, Record, Refusal};
use crate::{Choice, Wishes};

const SECRET: [u8; 32] = [7; 32];

fn open_with(rank: Rank, secret: [u8; 32]) -> FabricTransport {
    open_on("efa", Membership { secret, rank, size: 3, timeout: Duration::from_secs(2) })
}

fn open_on(provider: &str, membership: Membership) -> FabricTransport {
    let wishes = Wishes {
        library: Some(rma_fabric_stand_in::path()),
        provider: Some(provider.into()),
        interface: None,
    };
    FabricTransport::open(Choice::make(&wishes, false, 1).unwrap(), membership, true).unwrap()
}

fn pair() -> [FabricTransport; 2] {
    [0, 1].map(|rank| open_with(rank, SECRET))
}

fn dial(from: &mut FabricTransport, peer: Rank, address: SocketAddr) {
    from.connect(peer, Some(address)).unwrap();
}

/// Drives `all` until there have been `count` events, and gives them in order of their transports.
fn events(all: &mut [FabricTransport], count: usize) -> Vec<String> {
    let (deadline, mut frame, mut seen) =
        (Instant::now() + Duration::from_secs(30), [0; MAX_FRAME], Vec::new());
    while seen.len() < count {
        assert!(Instant::now() < deadline, "only {seen:?} came");
        for (index, transport) in all.iter_mut().enumerate() {
            transport.service();
            let news =
                transport.poll(&mut frame, None).filter(|event| !matches!(event, Event::Parted));
            seen.extend(news.map(|event| match event {
                Event::Connected { peer, .. } => format!("{index}: {peer} connected"),
                Event::Frame { peer, len } => format!("{index}: {peer} sent {:?}", &frame[..len]),
                Event::Lost { error, silent: false, .. } => format!("{index}: {error}"),
                _ => panic!("nothing else was asked for"),
            }));
        }
        std::thread::yield_now();
    }
    seen.sort();
    seen
}

fn connect(both: &mut [FabricTransport]) {
    let address = both[1].address();
    dial(&mut both[0], 1, address);
    assert_eq!(events(both, 2), ["0: 1 connected", "1: 0 connected"]);
}

fn send(from: &mut FabricTransport, peer: Rank, byte: u8) {
    while from.send(peer, &[], &[byte]) == Post::Busy {
        assert!(from.poll(&mut [0; MAX_FRAME], None).is_none());
    }
}

/// What `transport` answers to `bytes` before it hangs up.
fn answer_to(transport: &mut FabricTransport, bytes: &[u8]) -> Vec<u8> {
    let mut stream = TcpStream::connect(transport.address()).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    stream.write_all(bytes).unwrap();
    let reader = std::thread::spawn(move || {
        let mut answer = Vec::new();
        // A reset follows the answer if some of the question was left unread.
        let _ = stream.read_to_end(&mut answer);
        answer
    });
    while !reader.is_finished() {
        transport.service();
    }
    reader.join().unwrap()
}

#[test]
fn strangers_are_refused_with_the_cause_and_members_still_get_in() {
    let mut both = pair();
    let _silent = TcpStream::connect(both[1].address()).unwrap();
    let hello = |from, to, secret| {
        let greeting = Greeting::new(from, "efa", [0; 3], [0; 256]);
        Record::Hello(greeting.signed([greeting.from, to], 1, secret, None)).encode().to_vec()
    };
    let other_version =
        [&hello(0, 1, &SECRET)[..8], &(PROTOCOL_VERSION + 1).to_le_bytes()].concat();
    for (bytes, refusal) in [
        (b"GET / HTTP/1.0\r\n\r\n".to_vec(), Refusal::Garbage),
        (Record::Ping(Counts::default()).encode().to_vec(), Refusal::Garbage),
        (other_version, Refusal::Version),
        (hello(0, 1, &[8; 32]), Refusal::Secret),
        (hello(0, 2, &SECRET), Refusal::Unwelcome),
        (hello(1, 1, &SECRET), Refusal::Unwelcome),
        (hello(3, 1, &SECRET), Refusal::Unwelcome),
    ] {
        assert_eq!(
            answer_to(&mut both[1], &bytes),
            Record::Refuse(refusal).encode(),
            "{refusal:?}"
        );
    }
    connect(&mut both);
    assert_eq!(
        answer_to(&mut both[1], &hello(0, 1, &SECRET)),
        Record::Refuse(Refusal::Unwelcome).encode()
    );
    send(&mut both[0], 1, 9);
    assert_eq!(events(&mut both, 1), ["1: 0 sent [9]"]);
}

#[test]
fn a_dialler_from_another_job_learns_why_it_was_refused() {
    let mut both = [open_with(0, [8; 32]), open_with(1, SECRET)];
    let address = both[1].address();
    dial(&mut both[0], 1, address);
    assert_eq!(
        events(&mut both, 1),
        [format!(
            "0: rank 1 is lost: {address} refused the connection: the secret is wrong, or that of another job"
        )]
    );
}

#[test]
fn a_listener_that_is_no_member_never_sees_the_secret_and_is_not_believed() {
    let mut newer = Record::Ping(Counts::default()).encode();
    newer[8] += 1;
    let forged = Record::Welcome(Greeting::new(1, "efa", [0; 3], [0; 256]).signed(
        [1, 0],
        1,
        &SECRET,
        Some(0),
    ))
    .encode();
    for (answer, words) in
        [(&b"SSH-2.0"[..], "no member"), (&forged, "no member"), (&newer, "speaks version")]
    {
        let (listener, mut ours) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), [open_with(0, SECRET)]);
        dial(&mut ours[0], 1, listener.local_addr().unwrap());
        let mut stream = listener.accept().unwrap().0;
        stream.write_all(answer).unwrap();
        assert!(events(&mut ours, 1)[0].contains(words));
        let mut heard = forged;
        stream.read_exact(&mut heard).unwrap();
        assert!(!heard.windows(8).any(|window| window == &SECRET[..8]));
    }
}

#[test]
fn a_message_without_the_links_token_is_dropped() {
    let mut both = pair();
    connect(&mut both);
    for (change, byte) in [(1, 8), (1, 9)] {
        both[0].link(1).route.as_mut().unwrap().token ^= change;
        send(&mut both[0], 1, byte);
    }
    assert_eq!(events(&mut both, 1), ["1: 0 sent [9]"]);
    send(&mut both[0], 1, 10);
    assert_eq!(events(&mut both, 1), ["1: 0 sent [10]"]);
}

#[test]
fn a_message_that_the_fabric_has_lost_is_noticed_by_counting() {
    let mut both = pair();
    connect(&mut both);
    both[0].link(1).sent += 1;
    send(&mut both[0], 1, 9);
    assert_eq!(events(&mut both, 1), ["1: 0 sent [9]"]);
    let lost = events(&mut both, 2);
    assert!(lost[0].contains("has disconnected this rank"), "{lost:?}");
    assert!(lost[1].contains("its messages over efa do not arrive"), "{lost:?}");
}

#[test]
fn dials_that_cross_make_one_link_whoever_polls_first() {
    for first in [0, 1] {
        let mut both = pair();
        let [zero, one] = [0, 1].map(|rank| both[rank].address());
        dial(&mut both[0], 1, one);
        dial(&mut both[1], 0, zero);
        (0..4).for_each(|_| _ = both[first].service());
        assert_eq!(events(&mut both, 2), ["0: 1 connected", "1: 0 connected"]);
        assert!(both[0].link(1).crossed.is_none());
    }
}

#[test]
fn frames_that_the_goodbye_has_overtaken_come_before_the_loss() {
    let mut both = pair();
    connect(&mut both);
    send(&mut both[0], 1, 9);
    both[0].disconnect(1);
    both[1].service();
    assert_eq!(events(&mut both, 1), ["1: 0 sent [9]"]);
    assert_eq!(
        events(&mut both, 1),
        ["1: rank 0 is lost: it has gone, or has disconnected this rank"]
    );
}

#[test]
fn a_rank_that_is_slow_to_poll_still_gets_the_last_messages() {
    let mut both = pair();
    connect(&mut both);
    send(&mut both[0], 1, 9);
    both[0].disconnect(1);
    while !matches!(both[1].link(0).phase, Phase::Ending(_)) {
        both[1].service();
    }
    (0..100).for_each(|_| assert!(both[0].poll(&mut [0; MAX_FRAME], None).is_none()));
    both[1].link(0).due = Some(Instant::now());
    both[1].run_timers();
    assert_eq!(events(&mut both, 1), ["1: 0 sent [9]"]);
}

#[test]
fn a_dialler_that_is_turned_away_before_its_hello_tries_again() {
    let (listener, mut ours) = (TcpListener::bind("127.0.0.1:0").unwrap(), [open_with(0, SECRET)]);
    dial(&mut ours[0], 1, listener.local_addr().unwrap());
    let door = std::thread::spawn(move || listener.incoming().take(4).count());
    assert!(events(&mut ours, 1)[0].contains("its process ended"));
    assert_eq!(door.join().unwrap(), 4);
}
