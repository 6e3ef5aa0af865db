//! Carries frames between the ranks, and weighs their state.

use std::alloc::System;
use std::collections::VecDeque;

use cap::Cap;
use rma_core::Rank;
use rma_core::window::{Event, Events};
use rma_core::wire::Frame;

pub const WINDOW: u64 = 1;

#[global_allocator]
static ALLOCATOR: Cap<System> = Cap::new(System, usize::MAX);

pub struct Cost {
    pub messages: usize,
    pub bytes: usize,
}

pub struct Network {
    frames: VecDeque<(Rank, Rank, Frame)>,
    sent: Vec<usize>,
}

impl Network {
    pub fn new(ranks: Rank) -> Self {
        Self { frames: VecDeque::new(), sent: vec![0; ranks as usize] }
    }

    pub fn send(&mut self, from: Rank, to: Rank, frame: Frame) {
        self.sent[from as usize] += 1;
        self.frames.push_back((from, to, frame));
    }

    /// Sends the frames among the events of `rank`, up to the next event that is none.
    pub fn relay(&mut self, rank: Rank, events: &mut Events) -> Option<Event> {
        loop {
            match events.take()? {
                Event::Send(to, frame) => self.send(rank, to, *frame),
                other => return Some(other),
            }
        }
    }

    /// The sender, the receiver and the frame.
    pub fn deliver(&mut self) -> Option<(Rank, Rank, Frame)> {
        self.frames.pop_front()
    }

    /// The most that one rank has sent since the last call.
    pub fn take_most_sent(&mut self) -> usize {
        self.sent.iter_mut().map(std::mem::take).max().unwrap_or(0)
    }
}

/// The most bytes that one rank's state holds, by what dropping it frees.
pub fn heaviest<T>(ranks: Vec<T>) -> usize {
    let freed = |rank: T| {
        let before = ALLOCATOR.allocated();
        drop(rank);
        before.saturating_sub(ALLOCATOR.allocated())
    };
    size_of::<T>() + ranks.into_iter().map(freed).max().unwrap_or(0)
}
