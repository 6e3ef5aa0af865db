//! Runs the targets on fixed inputs: random ones, and those that have once broken something.

use std::sync::mpsc::channel;
use std::time::Duration;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::scenes::SCENES;

/// Runs `target` on each input under a watchdog, and names the one that fails.
fn check(target: fn(&[u8]), inputs: impl IntoIterator<Item = Vec<u8>>) {
    let ((give, given), (report, reports)) = (channel::<Vec<u8>>(), channel());
    std::thread::spawn(move || {
        given.iter().map(|input| target(&input)).try_for_each(|()| report.send(()))
    });
    for input in inputs {
        give.send(input.clone()).unwrap();
        let outcome = reports.recv_timeout(Duration::from_secs(60));
        assert!(outcome.is_ok(), "{outcome:?} with {input:?}");
    }
}

/// Most bytes are small, as most fields are.
fn random(count: usize, len: usize) -> impl Iterator<Item = Vec<u8>> {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let mut byte = move || {
        let bits = random.next_u32();
        bits as u8 >> [0, 0, 4, 5][bits as usize >> 30]
    };
    (0..count).map(move |_| (0..len).map(|_| byte()).collect())
}

#[test]
fn every_scene_plays_to_its_end_if_nobody_lies() {
    let scenes = 0..SCENES.len() as u8;
    check(
        super::frames,
        scenes.flat_map(|scene| (0..8).map(move |flags| vec![scene, flags, flags])),
    );
    // The last rank to close is alone in driving the simulator through its longest delay.
    check(super::frames, [vec![11, 0, 174]]);
}

#[test]
fn a_lying_peer_harms_nobody_else() {
    check(super::frames, random(1000, 3 + 4 * 6));
}

#[test]
fn a_frame_of_any_kind_out_of_turn_harms_nobody_else() {
    const RETYPE: u8 = 8;
    for (scene, number) in (0..SCENES.len() as u8).flat_map(|scene| [1, 4, 9].map(|it| (scene, it)))
    {
        check(
            super::frames,
            (0..64).map(|kind| vec![scene, number & 1, 0, number, RETYPE, 0, kind]),
        );
    }
}

#[test]
fn any_bytes_are_a_packet_or_an_error() {
    // An item's head, with a short length and a small offset, and a word.
    let item = |r: &[u8]| [&r[..5], &[0; 3], &r[5..6], &[0; 7], &r[6..]].concat();
    check(
        super::packets,
        random(20_000, 14 * 3).map(|bytes| bytes.chunks(14).flat_map(item).collect()),
    );
}

#[test]
fn any_bytes_are_a_token_an_address_a_setting_a_handshake_or_an_error() {
    for target in [super::tokens, super::addresses, super::settings, super::handshake] {
        check(target, [0, 1, 3, 9, 30].into_iter().flat_map(|len| random(100, len)));
    }
}
