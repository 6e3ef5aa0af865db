//! The steps that a seed gives.

use crate::data::Random;

/// The capacity of each pipe.
pub const PIPE: usize = 24_000;

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Put,
    StridedPut,
    Get,
    Add,
    Accumulate,
    Batch,
    Send,
    Deliver,
    Revoke,
    Pipe,
    /// These two are checked by [the oracle of pools](super::pools).
    LendPages,
    SendPages,
    /// These five may have a mishap, and are checked by [their own oracle](super::mishaps).
    OpenBatch,
    Upload,
    Gift,
    Access,
    Transaction,
    /// These three need a world, as the two before them do.
    Lock,
    SharedLock,
    Barrier,
}

/// What goes wrong at the origin, half way through a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mishap {
    None,
    /// It returns early, and so drops its guard.
    Return,
    Panic,
    /// The second half fails, with its future dropped.
    Failure,
}

#[derive(Debug)]
pub struct Step {
    pub action: Action,
    pub from: usize,
    pub to: usize,
    pub offset: usize,
    pub len: usize,
    /// How often a future is polled before it is dropped.
    pub polls: usize,
    pub mishap: Mishap,
}

pub struct Program {
    pub(super) parties: usize,
    /// Each party has this many bytes of every region to itself.
    pub(super) share: usize,
    pub(super) page_len: usize,
    pub(super) steps: Vec<Step>,
}

impl Step {
    pub(super) fn adds(&self) -> bool {
        matches!(self.action, Action::Add | Action::Accumulate | Action::Batch | Action::OpenBatch)
    }
}

impl Program {
    pub fn for_world(random: &mut Random, ranks: usize, steps: usize) -> Self {
        Self::new(random, ranks, steps, true)
    }

    pub fn for_connection(random: &mut Random, steps: usize) -> Self {
        Self::new(random, 2, steps, false)
    }

    fn new(random: &mut Random, parties: usize, steps: usize, is_world: bool) -> Self {
        use Action::*;
        let actions = [
            Put,
            Put,
            StridedPut,
            Get,
            Add,
            Accumulate,
            Batch,
            Send,
            Send,
            Deliver,
            Revoke,
            Pipe,
            Pipe,
            LendPages,
            LendPages,
            SendPages,
            OpenBatch,
            Upload,
            Gift,
            Access,
            Transaction,
            Lock,
            Lock,
            SharedLock,
            Barrier,
        ];
        let share = if random.below(8) == 0 { 200_000 } else { 10_000 };
        let page_len = [7, 1100, 5000][random.below(3)];
        let step = |_| {
            let action = actions[random.below(actions.len() - if is_world { 0 } else { 6 })];
            let longest = [2, 100, 9000, share][random.below(4)];
            let len = random.below(longest);
            let [from, to, offset, polls] =
                [parties, parties, share - len, 4].map(|n| random.below(n));
            // A message fits beside one that its reader holds, or is larger than the pipe.
            let len = if matches!(action, Pipe) && len > 9000 { len + PIPE } else { len };
            let mishap =
                [Mishap::None, Mishap::Return, Mishap::Panic, Mishap::Failure][random.below(4)];
            Step {
                action,
                from,
                to: if is_world { to } else { 1 - from },
                offset,
                len,
                polls,
                mishap,
            }
        };
        Self { parties, share, page_len, steps: (0..steps).map(step).collect() }
    }

    pub(super) fn has_pipe(&self, from: usize, to: usize) -> bool {
        self.count_at(to, |step| step.from == from && matches!(step.action, Action::Pipe)) > 0
    }

    pub(super) fn count_at(&self, to: usize, test: impl Fn(&Step) -> bool) -> u64 {
        self.steps.iter().filter(|step| step.to == to && test(step)).count() as u64
    }
}
