//! What the launcher does for its ranks: the key-value store, the barrier and the notices. No I/O.

use std::collections::HashMap;
use std::mem;

use crate::Leave;
use crate::wire::{Gone, Reply, Request};

#[derive(Clone, Default)]
struct RankState {
    waiting: bool,
    /// Has been announced as gone, or left in a way that is never announced.
    left: bool,
}

pub struct Exchange {
    store: HashMap<Vec<u8>, Vec<u8>>,
    ranks: Vec<RankState>,
    waiting: Vec<u32>,
    /// Ranks that will enter no further barrier, earliest first.
    absent: Vec<u32>,
    notices: Vec<Gone>,
    replies: Vec<(u32, Reply)>,
}

impl Exchange {
    pub fn new(size: u32) -> Self {
        Self {
            store: HashMap::new(),
            ranks: vec![RankState::default(); size as usize],
            waiting: vec![],
            absent: vec![],
            notices: vec![],
            replies: vec![],
        }
    }

    /// False if the request is out of turn.
    pub fn on_request(&mut self, rank: u32, request: Request<'_>) -> bool {
        let state = &mut self.ranks[rank as usize];
        match request {
            _ if state.waiting => return false,
            Request::Join => return false,
            Request::Put { key, value } => {
                self.store.insert(key.to_vec(), value.to_vec());
                self.replies.push((rank, Reply::Done));
            }
            Request::Get { key } => {
                let reply = self.store.get(key).cloned().map_or(Reply::Missing, Reply::Value);
                self.replies.push((rank, reply));
            }
            Request::Barrier => {
                state.waiting = true;
                self.waiting.push(rank);
                self.release_barrier();
            }
        }
        true
    }

    pub fn on_leave(&mut self, rank: u32, how: Leave) {
        let first = !mem::replace(&mut self.ranks[rank as usize].left, true);
        if let (true, Leave::Early { is_orderly }) = (first, how) {
            self.notices.push(Gone { rank, is_orderly });
            self.mark_absent(rank);
        }
    }

    pub fn on_disconnect(&mut self, rank: u32) {
        self.on_leave(rank, Leave::Early { is_orderly: false });
        self.mark_absent(rank);
    }

    /// Every announcement so far, oldest first.
    pub fn notices(&self) -> &[Gone] {
        &self.notices
    }

    pub fn take_replies(&mut self) -> Vec<(u32, Reply)> {
        mem::take(&mut self.replies)
    }

    fn mark_absent(&mut self, rank: u32) {
        if !self.absent.contains(&rank) {
            self.absent.push(rank);
            self.release_barrier();
        }
    }

    fn release_barrier(&mut self) {
        let missing = self.absent.iter().copied().find(|&rank| !self.ranks[rank as usize].waiting);
        if missing.is_some() || self.waiting.len() == self.ranks.len() {
            for rank in self.waiting.drain(..) {
                self.ranks[rank as usize].waiting = false;
                self.replies
                    .push((rank, missing.map_or(Reply::Done, |rank| Reply::Broken { rank })));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_that_dies_inside_a_barrier_breaks_only_the_next() {
        let mut exchange = Exchange::new(2);
        assert!(exchange.on_request(0, Request::Barrier));
        exchange.on_disconnect(0);
        assert!(exchange.on_request(1, Request::Barrier));
        assert_eq!(exchange.take_replies(), [(0, Reply::Done), (1, Reply::Done)]);
        assert!(exchange.on_request(1, Request::Barrier));
        assert_eq!(exchange.take_replies(), [(1, Reply::Broken { rank: 0 })]);
    }

    #[test]
    fn one_rank_cannot_fill_a_barrier_alone() {
        let mut exchange = Exchange::new(2);
        assert!(exchange.on_request(0, Request::Barrier));
        assert!(!exchange.on_request(0, Request::Barrier));
        assert_eq!(exchange.take_replies(), []);
    }

    #[test]
    fn a_rank_is_announced_at_most_once() {
        let mut exchange = Exchange::new(3);
        exchange.on_leave(0, Leave::Closed);
        exchange.on_leave(1, Leave::Early { is_orderly: true });
        (0..3).chain(0..3).for_each(|rank| exchange.on_disconnect(rank));
        let expected = [Gone { rank: 1, is_orderly: true }, Gone { rank: 2, is_orderly: false }];
        assert_eq!(exchange.notices(), expected);
    }
}
