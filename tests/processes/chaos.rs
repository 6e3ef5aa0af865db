//! The [random program](crate::model) between real processes, which are stopped and killed at random.

use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use rma_async::{Result, World};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::data::{Random, seeds};
use crate::model::{Cast, Program, assert_follows_a_death, play};
use crate::support::kernel::KILLED;
use crate::support::processes::{Processes, number_from_env};
use crate::support::{ON_NETWORK, PATIENCE};

const RANKS: usize = 4;
const PID: u64 = 100;

/// One rank stops and resumes the others from a thread, and may kill one.
struct Plot {
    plotter: usize,
    victim: Option<usize>,
    random: Random,
}

impl Plot {
    fn new(seed: u64) -> Self {
        let mut random = Random(!seed);
        let plotter = random.below(RANKS);
        let victim =
            (!seed.is_multiple_of(3)).then(|| (plotter + 1 + random.below(RANKS - 1)) % RANKS);
        Self { plotter, victim, random }
    }

    fn carry_out(mut self, pids: Vec<i32>, ended: Receiver<()>) {
        let open = |&pid| pidfd_open(Pid::from_raw(pid).unwrap(), PidfdFlags::empty()).ok();
        let ranks: Vec<_> = pids.iter().map(open).collect();
        // A rank may have ended already.
        let signal = |rank: usize, signal| {
            ranks[rank].iter().for_each(|fd| _ = pidfd_send_signal(fd, signal))
        };
        let fuse = self.random.below(if ON_NETWORK { 60 } else { 15 });
        for round in 0.. {
            let rank = (self.plotter + 1 + self.random.below(RANKS - 1)) % RANKS;
            let [stop, gap] =
                [(); 2].map(|()| Duration::from_micros(self.random.below(2000) as u64));
            signal(rank, Signal::STOP);
            std::thread::sleep(stop);
            signal(rank, Signal::CONT);
            let has_ended = ended.recv_timeout(gap) != Err(RecvTimeoutError::Timeout);
            if let Some(victim) = self.victim.take_if(|_| round == fuse || has_ended) {
                signal(victim, Signal::KILL);
            }
            if has_ended {
                return;
            }
        }
    }
}

async fn play_amid_signals(world: World, seed: u64) -> Result<()> {
    let (plot, (end, ended)) = (Plot::new(seed), channel());
    let (victim, mut plotting) = (plot.victim, None);
    world.peer(plot.plotter)?.send_value(PID, std::process::id() as i32).await?;
    if world.rank() == plot.plotter {
        let mut pids = Vec::new();
        for rank in 0..RANKS {
            pids.push(world.peer(rank)?.recv_value(PID).await?);
        }
        plotting = Some(std::thread::spawn(|| plot.carry_out(pids, ended)));
    }
    let program = Program::for_world(&mut Random(seed), RANKS, 1000);
    let outcome = play(Cast::World(world.clone()), &program, |_| {}).await;
    drop(end);
    plotting.into_iter().for_each(|thread| thread.join().unwrap());
    match victim {
        None => return outcome,
        Some(victim) if victim == world.rank() => std::thread::sleep(PATIENCE),
        Some(_) => outcome.err().iter().for_each(assert_follows_a_death),
    }
    Ok(())
}

#[test]
fn a_random_workload_matches_its_model_amid_stops_and_kills() {
    for seed in seeds(if ON_NETWORK { 3 } else { 12 }) {
        let ranks = Processes::ranks(RANKS as u32).keep_going().env("SEED", seed);
        let outcome = ranks
            .join(async |world| play_amid_signals(world, number_from_env("SEED") as u64).await);
        println!("the latest run was CONFORMANCE_SEEDS={seed}..{}", seed + 1);
        match Plot::new(seed).victim {
            None => outcome.succeeds(),
            Some(_) => outcome.ends(KILLED, RANKS - 1),
        }
    }
}
