//! Rank 1 lies to rank 0 while they play a scene. Nothing may panic or leave its bounds, all that rank 0
//! has started must end once it gives rank 1 up, and its traffic with rank 2 must go on.

use std::cell::RefCell;
use std::task::{Context, Waker};
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use rma_sim::{Network, Plan};

use super::GUARD;
use super::lies::Liar;
use super::scenes::{Actor, SCENES};
use crate::settings::Choices;
use crate::{ProgressPlace, Result, World, bootstrap};

/// After so many polls with no motion the simulator has delivered all that it ever will.
const QUIET_POLLS: usize = 210;
const MOST_POLLS: usize = 100_000;

type Part<'a> = Option<LocalBoxFuture<'a, Result<()>>>;

/// Polls until all have ended or nothing moves, and gives their errors.
fn play(worlds: &[World], parts: &mut [Part<'_>]) -> Vec<crate::Error> {
    let motion = || worlds.iter().map(|world| world.handle().lock().base.motion()).sum::<u64>();
    let (mut seen, mut quiet, mut errors) = (0, 0, Vec::new());
    for _ in 0..MOST_POLLS {
        for part in parts.iter_mut() {
            let poll =
                part.as_mut().map(|part| part.poll_unpin(&mut Context::from_waker(Waker::noop())));
            if let Some(std::task::Poll::Ready(result)) = poll {
                errors.extend(result.err());
                *part = None;
            }
        }
        let now = motion();
        quiet = if std::mem::replace(&mut seen, now) == now { quiet + 1 } else { 0 };
        if quiet == QUIET_POLLS || parts.iter().all(Option::is_none) {
            break;
        }
    }
    errors
}

fn greet(worlds: &[World]) {
    let (to, from) = (worlds[0].peer(2).unwrap(), worlds[2].peer(0).unwrap());
    let greeting = async move {
        futures::try_join!(to.send_slice(99, &[7u8; 5000]), async {
            assert_eq!(*from.recv::<u8>(99).await?, [7; 5000]);
            Ok(())
        })
        .map(drop)
    };
    let mut parts = [Some(greeting.boxed_local())];
    let errors = play(worlds, &mut parts);
    assert!(errors.is_empty() && parts[0].is_none(), "a bystander has suffered: {errors:?}");
}

/// The input is a scene, flags, a seed, and [lies](super::lies::Lie).
pub fn frames(input: &[u8]) {
    let Some((&[scene, flags, seed], lies)) = input.split_first_chunk() else { return };
    let (scene, lies) = (SCENES[usize::from(scene) % SCENES.len()], lies.as_chunks().0);
    let choices = Choices {
        place: Some(ProgressPlace::Manual),
        spin: Some(Duration::from_secs((flags & 2).into())),
        offload_threshold: Some(if flags & 4 == 0 { 1 << 20 } else { 1 }),
        heap_limit: Some(4 << 20),
        peer_quota: Some(64 << 10),
        lane_limit: Some(1),
        ..Choices::default()
    };
    let network = Network::new(
        3,
        &Plan {
            seed: seed.into(),
            mapped: flags & 1 != 0,
            frames_only: flags & 8 != 0,
            kills: vec![],
        },
    );
    let mut liar = Liar::new(lies);
    network.tamper(1, 0, move |frame| liar.tell(frame));
    let worlds =
        bootstrap::simulated(&choices.resolve_in(&|_| None).unwrap(), 3, &network).unwrap();
    let worlds: Vec<_> = worlds.into_iter().map(World::new).collect();
    greet(&worlds);

    // The liar may have its own guards overwritten, by lying about where its memory is.
    let (guards, liars_guards) = (RefCell::default(), RefCell::default());
    let actor = |rank: usize| {
        let world = worlds[rank].clone();
        let guards = if rank == 1 { &liars_guards } else { &guards };
        Actor { peer: world.peer([1, 0, 2][rank]).unwrap(), world, guards }
    };
    let mut parts: Vec<Part<'_>> =
        (0..scene.ranks).map(|rank| Some((scene.play)(actor(rank)))).collect();
    let errors = play(&worlds, &mut parts);
    let is_whole = errors.is_empty() && parts.iter().all(Option::is_none);
    let pending = || Vec::from_iter(worlds.iter().map(|world| world.endpoint().pending()));
    assert!(is_whole || !lies.is_empty(), "with no lie: {errors:?}, {:#?}", pending());

    for rank in [0, 2] {
        worlds[rank].peer(1).unwrap().disconnect();
    }
    parts.remove(1);
    play(&worlds, &mut parts);
    assert!(parts.iter().all(Option::is_none), "it hangs: {:#?}", pending());
    if !scene.closes {
        greet(&worlds);
    }
    assert!(guards.borrow().iter().all(|guard| guard.iter().all(|&byte| byte == GUARD)));
}
