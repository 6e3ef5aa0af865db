//! Post, start, complete and wait. With `k` neighbours, a post and a complete send `k` frames each,
//! and a start and a wait only watch what comes.
//!
//! A target posts again only when it has the last complete, so one post at most is kept for each.

use std::collections::{BTreeMap, VecDeque};

use super::{Event, Events, Ticket};
use crate::Rank;
use crate::error::{Error, Result, Violation};
use crate::fault::Fault;
use crate::wire::{Complete, Left, Post};

type Checked = std::result::Result<(), Violation>;

/// A rank that has posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub rank: Rank,
    pub is_writable: bool,
}

pub struct Pscw {
    window: u64,
    neighbours: BTreeMap<Rank, Neighbour>,
    /// The oldest has the first claim on each post.
    starts: VecDeque<Start>,
    exposure: Exposure,
    /// Why this rank takes no more part, once it does not.
    farewell: Option<Fault>,
}

#[derive(Default)]
struct Neighbour {
    /// Its post, until a start takes that.
    post: Option<Target>,
    /// It has our post, and has not completed.
    is_inside: bool,
    /// Why it will post and complete no more.
    gone: Option<Error>,
}

struct Start {
    ticket: Ticket,
    /// In order, each with its post once we have that.
    targets: Vec<(Rank, Option<Target>)>,
    missing: usize,
}

#[derive(Default)]
struct Exposure {
    inside: usize,
    error: Option<Error>,
    waiter: Option<Ticket>,
}

impl Start {
    /// Where the post of `rank` would go, if it lacks that.
    fn vacancy(&self, rank: Rank) -> Option<usize> {
        let at = self.targets.binary_search_by_key(&rank, |target| target.0).ok()?;
        self.targets[at].1.is_none().then_some(at)
    }

    fn into_posts(self) -> Vec<Target> {
        self.targets.into_iter().filter_map(|(_, post)| post).collect()
    }
}

impl Pscw {
    pub fn new(window: u64) -> Self {
        let (neighbours, starts, exposure, farewell) = Default::default();
        Self { window, neighbours, starts, exposure, farewell }
    }

    /// `origins` has no rank twice, and the last exposure has been waited for.
    pub fn post(&mut self, origins: &[Rank], is_writable: bool, events: &mut Events) {
        for &rank in origins {
            let origin = self.neighbours.entry(rank).or_default();
            if let Some(error) = &origin.gone {
                self.exposure.error.get_or_insert_with(|| error.clone());
            } else {
                origin.is_inside = true;
                self.exposure.inside += 1;
                events.send(rank, Post { window: self.window, writable: is_writable.into() });
            }
        }
    }

    pub fn wait(&mut self, ticket: Ticket, events: &mut Events) {
        self.exposure.waiter = Some(ticket);
        self.review_exposure(events);
    }

    fn review_exposure(&mut self, events: &mut Events) {
        let Exposure { inside, error, waiter } = &mut self.exposure;
        if let Some(ticket) = waiter.take_if(|_| *inside == 0 || error.is_some()) {
            events.push(Event::Waited(ticket, error.clone().map_or(Ok(()), Err)));
        }
    }

    /// `targets` is in order, and has no rank twice.
    pub fn start(&mut self, ticket: Ticket, targets: &[Rank], events: &mut Events) {
        let (mut start, mut gone) = (Start { ticket, targets: Vec::new(), missing: 0 }, None);
        for &rank in targets {
            let target = self.neighbours.entry(rank).or_default();
            let post = target.post.take();
            start.targets.push((rank, post));
            if post.is_none() {
                start.missing += 1;
                gone = gone.or_else(|| target.gone.clone());
            }
        }
        match gone {
            Some(error) => self.fail(start, error, events),
            None if start.missing == 0 => {
                events.push(Event::Started(ticket, Ok(start.into_posts())))
            }
            None => self.starts.push_back(start),
        }
    }

    fn fail(&mut self, start: Start, error: Error, events: &mut Events) {
        events.push(Event::Started(start.ticket, Err(error)));
        self.give_back(start.into_posts(), events);
    }

    /// Ends a start that still waits. The posts that it had are there for the next.
    pub fn cancel(&mut self, ticket: Ticket, events: &mut Events) {
        let at = self.starts.iter().position(|start| start.ticket == ticket);
        if let Some(start) = at.and_then(|at| self.starts.remove(at)) {
            self.give_back(start.into_posts(), events);
        }
    }

    /// Undoes a start whose epoch has not been used.
    pub fn give_back(&mut self, posts: Vec<Target>, events: &mut Events) {
        posts.into_iter().for_each(|post| self.offer(post, events));
    }

    fn offer(&mut self, post: Target, events: &mut Events) {
        let mut starts = self.starts.iter().enumerate();
        let Some((index, at)) = starts.find_map(|(i, start)| Some((i, start.vacancy(post.rank)?)))
        else {
            return self.neighbours.entry(post.rank).or_default().post = Some(post);
        };
        let start = &mut self.starts[index];
        (start.targets[at].1, start.missing) = (Some(post), start.missing - 1);
        if start.missing == 0
            && let Some(start) = self.starts.remove(index)
        {
            events.push(Event::Started(start.ticket, Ok(start.into_posts())));
        }
    }

    /// Our operations on `target` have ended. With a fault, some may yet land.
    pub fn complete(&mut self, target: Rank, fault: Fault, events: &mut Events) {
        events.send(target, Complete { window: self.window, fault });
    }

    /// Tells every neighbour, and those that turn up later, that we will post and complete no more.
    pub fn leave(&mut self, fault: Fault, events: &mut Events) {
        if self.farewell.is_none() {
            self.farewell = Some(fault);
            let left = Left { window: self.window, fault };
            self.neighbours.keys().for_each(|&rank| events.send(rank, left));
        }
    }

    /// `rank` is going to wait for a post of ours, or has posted.
    pub fn on_interest(&mut self, rank: Rank, events: &mut Events) {
        self.neighbours.entry(rank).or_insert_with(|| {
            if let Some(fault) = self.farewell {
                events.send(rank, Left { window: self.window, fault });
            }
            Neighbour::default()
        });
    }

    pub fn on_post(&mut self, rank: Rank, post: Post, events: &mut Events) -> Checked {
        self.on_interest(rank, events);
        if self.neighbours[&rank].post.is_some() {
            return Err(Violation("it posted twice"));
        }
        self.offer(Target { rank, is_writable: post.writable != 0 }, events);
        Ok(())
    }

    pub fn on_complete(&mut self, rank: Rank, complete: Complete, events: &mut Events) -> Checked {
        let fault = Some(complete.fault).filter(|fault| !fault.is_none());
        let was_inside = self.let_out(rank, fault.map_or(Ok(()), |fault| Err(fault.error(rank))));
        self.review_exposure(events);
        // One whose own wait has failed says that it has left, and may still complete.
        let is_gone = self.neighbours.get(&rank).is_some_and(|origin| origin.gone.is_some());
        (was_inside || is_gone)
            .then_some(())
            .ok_or(Violation("it completed an epoch that was not posted"))
    }

    fn let_out(&mut self, rank: Rank, result: Result<()>) -> bool {
        let origin = self.neighbours.get_mut(&rank);
        let was_inside = origin.is_some_and(|origin| std::mem::take(&mut origin.is_inside));
        if was_inside {
            self.exposure.inside -= 1;
            self.exposure.error = self.exposure.error.take().or(result.err());
        }
        was_inside
    }

    /// `rank` will post and complete no more.
    pub fn on_gone(&mut self, rank: Rank, error: &Error, events: &mut Events) {
        let Some(neighbour) = self.neighbours.get_mut(&rank) else { return };
        neighbour.gone.get_or_insert_with(|| error.clone());
        self.let_out(rank, Err(error.clone()));
        self.review_exposure(events);
        while let Some(at) = self.starts.iter().rposition(|start| start.vacancy(rank).is_some())
            && let Some(start) = self.starts.remove(at)
        {
            self.fail(start, error.clone(), events);
        }
    }
}
