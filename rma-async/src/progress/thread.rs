//! The progress thread. It steps the progress task of every lane of an endpoint, and sleeps when all are idle.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rma_fork::CloseOnFork;
use rustix::event::{PollFd, PollFlags};

use super::Engine;
use super::background::{Background, Next};
use super::places::check_fds;
use crate::fds::poll;

/// The progress task of one lane, and the fds that it sleeps on.
pub(super) struct LaneTask {
    background: Background,
    fds: Arc<[CloseOnFork]>,
    state: TaskState,
}

#[derive(Clone, Copy)]
enum TaskState {
    Running { has_news: bool },
    Resting { until: Option<Instant> },
    Stopped,
}

impl LaneTask {
    pub(super) fn new(background: Background, fds: Vec<CloseOnFork>) -> Self {
        Self { background, fds: fds.into(), state: TaskState::Running { has_news: false } }
    }
}

pub(super) fn run(first: &Engine) {
    let mut tasks = Vec::new();
    while {
        tasks.retain(|task: &LaneTask| !matches!(task.state, TaskState::Stopped));
        tasks.extend(first.places.take_new_lanes());
        !tasks.is_empty()
    } {
        let owned: Vec<_> = tasks.iter().map(|task| task.fds.clone()).collect();
        let all = owned.iter().flat_map(|fds| fds.iter());
        let mut fds: Vec<_> = all.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        while take_turns(first, &mut tasks, &mut fds) && !first.places.has_new_lanes() {}
    }
}

/// Takes a step for each lane that is not asleep. Returns false if a lane has stopped.
fn take_turns(first: &Engine, tasks: &mut [LaneTask], fds: &mut [PollFd<'_>]) -> bool {
    let (mut works, mut spins, mut rests, mut wake) = (false, false, false, None::<Instant>);
    for task in tasks.iter_mut() {
        if let TaskState::Running { has_news } = &mut task.state {
            match task.background.step(std::mem::take(has_news)) {
                Next::Work => works = true,
                Next::Spin => spins = true,
                Next::Rest(timer) => {
                    task.state =
                        TaskState::Resting { until: timer.map(|time| Instant::now() + time) }
                }
                Next::Stop => {
                    task.state = TaskState::Stopped;
                    return false;
                }
            }
        }
        if let TaskState::Resting { until } = task.state {
            (rests, wake) = (true, wake.into_iter().chain(until).min());
        }
    }
    if spins && !works {
        rustix::thread::sched_yield();
    }
    // A step may have consumed the kick that announced a new lane.
    if rests && !first.places.has_new_lanes() {
        let until_wake = || wake.map(|wake| wake.saturating_duration_since(Instant::now()));
        let timer = if works || spins { Some(Duration::ZERO) } else { until_wake() };

        poll(fds, timer);
        end_rests(tasks, fds);
    }
    true
}

/// Wakes each sleeping lane that has a readable fd or an expired timer.
fn end_rests(tasks: &mut [LaneTask], mut fds: &[PollFd<'_>]) {
    let now = Instant::now();
    for task in tasks {
        let own = fds.split_off(..task.fds.len()).expect("they are in the order of the tasks");
        if let TaskState::Resting { until } = task.state {
            let (is_readable, has_news) = check_fds(&task.background, own);
            if is_readable || until.is_some_and(|until| until <= now) {
                task.state = TaskState::Running { has_news };
            }
        }
    }
}
