//! Peers that stall, and transfers that keep messages back.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;
use crate::ofi::pages::{expose, read};

/// More than a port has receives at first, and more than fill its queue with posts.
const CROWD: Rank = 100;

fn open(rank: Rank) -> FabricTransport {
    // Each crowd takes some 600 descriptors.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    // No timer runs out unless a test makes it.
    let timeout = Duration::from_secs(3600);
    open_on("stream", Membership { secret: SECRET, rank, size: 2 + 2 * CROWD, timeout })
}

/// Takes steps until one returns true.
#[track_caller]
fn until(mut step: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !step() {
        assert!(Instant::now() < deadline, "it never happened");
    }
}

fn step(transport: &mut FabricTransport) -> Option<Event> {
    transport.service();
    transport.poll(&mut [0; SHORT_FRAME], None)
}

/// A new client of `server`, which is rank 0.
fn join(server: &mut FabricTransport, rank: Rank) -> FabricTransport {
    let mut client = open(rank);
    dial(&mut client, 0, server.address());
    until(|| {
        step(server);
        step(&mut client);
        client.link(0).is_open && client.link(0).posts + server.link(rank).posts == 0
    });
    client
}

fn passes_a_message(from: &mut FabricTransport, to: &mut FabricTransport) {
    let [sender, receiver] = [from.membership.rank, to.membership.rank];
    assert_eq!(from.send(receiver, &[], &[9]), Post::Done);
    until(|| {
        step(from);
        matches!(step(to), Some(Event::Frame { peer, .. }) if peer == sender)
    });
}

/// The provider of `client` takes a receive of the server's, and never fills it.
fn stall_in_a_message(client: &mut FabricTransport, server: &mut FabricTransport) {
    assert_eq!(client.send(0, &[], &[1]), Post::Done);
    (0..2).for_each(|_| _ = step(server));
}

#[test]
fn peers_that_stop_in_the_middle_of_a_message_leave_a_receive_for_the_others() {
    let mut server = open(0);
    let mut clients: Vec<_> = (1..2 + CROWD).map(|rank| join(&mut server, rank)).collect();
    clients[1..].iter_mut().for_each(|client| stall_in_a_message(client, &mut server));
    passes_a_message(&mut clients[0], &mut server);
    crash(clients.into_iter().chain([server]));
}

#[test]
fn peers_that_are_lost_in_the_middle_of_a_message_leave_a_receive_for_the_others() {
    let mut server = open(0);
    let mut healthy = join(&mut server, 1);
    for rank in 2..2 + 2 * CROWD {
        let mut client = join(&mut server, rank);
        stall_in_a_message(&mut client, &mut server);
        crash([client]);
        until(|| matches!(step(&mut server), Some(Event::Lost { .. })));
    }
    passes_a_message(&mut healthy, &mut server);
    crash([healthy, server]);
}

#[test]
fn peers_that_take_no_messages_leave_room_to_send_to_the_others() {
    let mut server = open(0);
    let mut clients: Vec<_> = (1..2 + CROWD).map(|rank| join(&mut server, rank)).collect();
    for rank in 2..2 + CROWD {
        while server.send(rank, &[], &[1]) == Post::Done {}
    }
    passes_a_message(&mut server, &mut clients[0]);
    crash(clients.into_iter().chain([server]));
}

/// Closes the control connections with no goodbye, and so with no wait for an answer.
fn crash(transports: impl IntoIterator<Item = FabricTransport>) {
    for mut transport in transports {
        transport.for_each_peer(|this, peer| this.link(peer).phase = Phase::Gone);
    }
}

#[test]
fn a_message_gets_past_reads_that_always_overlap() {
    const LEN: usize = LARGEST_PIECE / 4;
    let mut owner = open(0);
    let mut reader = join(&mut owner, 1);
    let remote = expose(&mut owner, 1, LEN);
    assert_eq!(read(&mut reader, 0, remote, LEN), Post::InFlight);
    assert_eq!(owner.send(1, &[], &[9]), Post::Done);
    let has_come = (0..64).any(|_| {
        step(&mut owner);
        _ = read(&mut reader, 0, remote, LEN);
        matches!(step(&mut reader), Some(Event::Frame { .. }))
    });
    assert!(has_come);
    until(|| step(&mut reader).is_none() && reader.link(0).posts == 0);
    assert_eq!(read(&mut reader, 0, remote, LEN), Post::InFlight);
    until(|| matches!(step(&mut reader), Some(Event::Completed { result: Ok(()), .. })));
    crash([owner, reader]);
}

#[test]
fn overdue_messages_lose_neither_end_while_reads_complete() {
    for (auditor, audited) in [(0, 1), (1, 0)] {
        let mut owner = open(0);
        let reader = join(&mut owner, 1);
        let (remote, mut both) = (expose(&mut owner, 1, 8), [owner, reader]);
        both[audited].link(auditor as Rank).sent += 1;
        // Tells whether the link has outlived one more ping.
        let audit = |both: &mut [FabricTransport; 2]| {
            both[auditor].link(audited as Rank).due = Some(Instant::now());
            both[auditor].run_timers();
            until(|| {
                both.iter_mut().for_each(|end| _ = end.service());
                !both[auditor].link(audited as Rank).awaits_pong
            });
            matches!(both[auditor].link(audited as Rank).phase, Phase::Joined)
        };
        for _ in 0..100 {
            assert_eq!(read(&mut both[1], 0, remote, 8), Post::InFlight);
            until(|| matches!(step(&mut both[1]), Some(Event::Completed { result: Ok(()), .. })));
            assert!(audit(&mut both), "rank {auditor} has lost its peer");
        }
        assert!(!(0..100).all(|_| audit(&mut both)), "with no reads, the message is missed");
        crash(both);
    }
}
