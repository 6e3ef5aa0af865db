//! Post, start, complete and wait. With `k` neighbours, a post and a complete send `k` frames each,
//! and a start and a wait only watch what comes.
//!
//! A target posts again only after it has received the last complete, so at most one post is kept for each target.

use std::collections::VecDeque;

use super::{Event, Events, Ticket};
use crate::Rank;
use crate::error::{Error, Violation};
use crate::fault::Fault;
use crate::ranks::RankMap;
use crate::wire::{Complete, Left, Post};

type Checked = Result<(), Violation>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub rank: Rank,
    /// `None` until the target has posted.
    pub terms: Option<Terms>,
}

/// What a post allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub is_writable: bool,
    /// The start and the end of the bytes that the target keeps to itself.
    pub interior: Option<[u64; 2]>,
}

impl Terms {
    #[inline(always)]
    pub fn post(self, window: u64) -> Post {
        let (writable, keeps) = (self.is_writable.into(), self.interior.is_some().into());
        Post { window, writable, keeps, interior: self.interior.unwrap_or_default() }
    }
}

pub struct Pscw {
    window: u64,
    neighbours: RankMap<Neighbour>,
    /// The starts that wait. The oldest has the first claim on each post.
    starts: VecDeque<Start>,
    /// The last epoch's list, so that the next allocates nothing.
    spare: Vec<Target>,
    exposure: Exposure,
    /// Why this rank has left the window's epochs, if it has.
    left: Option<Fault>,
}

#[derive(Default)]
struct Neighbour {
    /// The neighbour's post, until a start takes it.
    post: Option<Terms>,
    /// We have posted to the neighbour, and it has not completed.
    is_inside: bool,
    /// Why the neighbour will post and complete no more.
    gone: Option<Error>,
}

struct Start {
    ticket: Ticket,
    /// Sorted by rank.
    targets: Vec<Target>,
    missing: usize,
}

#[derive(Default)]
struct Exposure {
    inside: usize,
    error: Option<Error>,
    waiter: Option<Ticket>,
}

impl Start {
    /// The index of `rank` among the targets, if this start still lacks its post.
    #[inline]
    fn vacancy(&self, rank: Rank) -> Option<usize> {
        let at = self.targets.binary_search_by_key(&rank, |target| target.rank).ok()?;
        self.targets[at].terms.is_none().then_some(at)
    }
}

impl Pscw {
    pub fn new(window: u64) -> Self {
        let (neighbours, starts, spare, exposure, left) = Default::default();
        Self { window, neighbours, starts, spare, exposure, left }
    }

    #[inline(always)]
    fn neighbour(&mut self, rank: Rank) -> &mut Neighbour {
        self.neighbours.get_or_insert_with(rank, Neighbour::default)
    }

    /// A rank that has our post, and has not completed.
    pub fn origin_inside(&self) -> Option<Rank> {
        self.neighbours.iter().find(|(_, origin)| origin.is_inside).map(|(rank, _)| rank)
    }

    /// A rank whose post the oldest start lacks.
    pub fn target_awaited(&self) -> Option<Rank> {
        let mut targets = self.starts.front()?.targets.iter();
        targets.find(|target| target.terms.is_none()).map(|target| target.rank)
    }

    /// Adds an origin to the exposure, after the last exposure's wait. Returns true if it must be sent a [`Post`].
    #[inline(always)]
    pub fn let_in(&mut self, rank: Rank) -> bool {
        let origin = self.neighbour(rank);
        if let Some(error) = origin.gone.clone() {
            self.exposure.error.get_or_insert(error);
            return false;
        }
        origin.is_inside = true;
        self.exposure.inside += 1;
        true
    }

    /// Whether a wait would succeed at once, and so need not be made.
    #[inline(always)]
    pub fn is_vacated(&self) -> bool {
        self.exposure.inside == 0 && self.exposure.error.is_none()
    }

    #[inline]
    pub fn wait(&mut self, ticket: Ticket, events: &mut Events) {
        self.exposure.waiter = Some(ticket);
        self.review_exposure(events);
    }

    #[inline]
    fn review_exposure(&mut self, events: &mut Events) {
        let Exposure { inside, error, waiter } = &mut self.exposure;
        if let Some(ticket) = waiter.take_if(|_| *inside == 0 || error.is_some()) {
            events.push(Event::Waited(ticket, error.clone().map_or(Ok(()), Err)));
        }
    }

    /// Whether a start would find all its posts.
    #[inline(always)]
    pub fn has_posts(&self, ranks: &[Rank]) -> bool {
        ranks.iter().all(|&rank| self.neighbours.get(rank).is_some_and(|it| it.post.is_some()))
    }

    /// Takes the posts that have arrived. If none is missing, this amounts to a start with no ticket.
    #[inline(always)]
    pub fn take_posts(&mut self, ranks: &[Rank]) -> Vec<Target> {
        let mut targets = std::mem::take(&mut self.spare);
        for &rank in ranks {
            targets.push(Target { rank, terms: self.neighbour(rank).post.take() });
        }
        targets
    }

    /// Starts an access epoch. `ranks` must be sorted, with no rank twice.
    pub fn start(&mut self, ticket: Ticket, ranks: &[Rank], events: &mut Events) {
        let targets = self.take_posts(ranks);
        let lacking = || targets.iter().filter(|target| target.terms.is_none());
        let missing = lacking().count();
        match lacking().find_map(|target| self.neighbours.get(target.rank)?.gone.clone()) {
            Some(error) => self.fail(Start { ticket, targets, missing }, error, events),
            None if missing == 0 => events.push(Event::Started(ticket, Ok(targets))),
            None => self.starts.push_back(Start { ticket, targets, missing }),
        }
    }

    #[cold]
    fn fail(&mut self, start: Start, error: Error, events: &mut Events) {
        events.push(Event::Started(start.ticket, Err(error)));
        self.give_back(start.targets, events);
    }

    /// Cancels a start that still waits. The posts that it had taken are left for the next start.
    pub fn cancel(&mut self, ticket: Ticket, events: &mut Events) {
        let at = self.starts.iter().position(|start| start.ticket == ticket);
        if let Some(start) = at.and_then(|at| self.starts.remove(at)) {
            self.give_back(start.targets, events);
        }
    }

    /// Undoes a start whose epoch has not been used.
    pub fn give_back(&mut self, targets: Vec<Target>, events: &mut Events) {
        for Target { rank, terms } in targets {
            terms.inspect(|&terms| self.offer(rank, terms, events));
        }
    }

    #[inline]
    fn offer(&mut self, rank: Rank, terms: Terms, events: &mut Events) {
        let vacancy = |index| Some((index, self.starts.get(index)?.vacancy(rank)?));
        let Some((index, at)) = (0..self.starts.len()).find_map(vacancy) else {
            return self.neighbour(rank).post = Some(terms);
        };
        let start = &mut self.starts[index];
        (start.targets[at].terms, start.missing) = (Some(terms), start.missing - 1);
        if start.missing == 0 {
            let start =
                if index == 0 { self.starts.pop_front() } else { self.starts.remove(index) };
            let Start { ticket, targets, .. } = start.expect("it is there");
            events.push(Event::Started(ticket, Ok(targets)));
        }
    }

    /// Ends an access epoch, once our operations on `targets` have ended. With a `fault`, some may yet land.
    #[inline]
    pub fn complete(
        &mut self,
        mut targets: Vec<Target>,
        fault: impl Fn(Rank) -> Fault,
        mut send: impl FnMut(Rank, Complete),
    ) {
        for &Target { rank, .. } in &targets {
            send(rank, Complete { window: self.window, fault: fault(rank) });
        }
        targets.clear();
        self.spare = targets;
    }

    /// Tells every neighbour, and those that turn up later, that we will post and complete no more.
    pub fn leave(&mut self, fault: Fault, events: &mut Events) {
        if self.left.is_none() {
            self.left = Some(fault);
            let left = Left { window: self.window, fault };
            self.neighbours.iter().for_each(|(rank, _)| events.send(rank, left));
        }
    }

    /// Records that `rank` will wait for our post, or has posted. Returns true if we hold a post from it.
    #[inline(always)]
    pub fn on_interest(&mut self, rank: Rank, events: &mut Events) -> bool {
        let neighbour = self.neighbours.get_or_insert_with(rank, || {
            if let Some(fault) = self.left {
                events.send(rank, Left { window: self.window, fault });
            }
            Neighbour::default()
        });
        neighbour.post.is_some()
    }

    #[inline]
    pub fn on_post(&mut self, rank: Rank, post: Post, events: &mut Events) -> Checked {
        if self.on_interest(rank, events) {
            return Err(Violation("it posted twice"));
        }
        let interior = (post.keeps != 0).then_some(post.interior);
        self.offer(rank, Terms { is_writable: post.writable != 0, interior }, events);
        Ok(())
    }

    #[inline]
    pub fn on_complete(&mut self, rank: Rank, complete: Complete, events: &mut Events) -> Checked {
        let error = (!complete.fault.is_none()).then(|| complete.fault.error(rank));
        // An origin whose own wait has failed says that it has left, and may still complete.
        if !self.let_out(rank, error, events)
            && self.neighbours.get(rank).is_none_or(|it| it.gone.is_none())
        {
            return Err(Violation("it completed an epoch that was not posted"));
        }
        Ok(())
    }

    /// Removes `rank` from the exposure. Returns true if it was in it.
    #[inline(always)]
    fn let_out(&mut self, rank: Rank, error: Option<Error>, events: &mut Events) -> bool {
        let origin = self.neighbours.get_mut(rank);
        let was_inside = origin.is_some_and(|origin| std::mem::take(&mut origin.is_inside));
        if was_inside {
            self.exposure.inside -= 1;
            self.exposure.error = self.exposure.error.take().or(error);
            self.review_exposure(events);
        }
        was_inside
    }

    /// Records that `rank` will post and complete no more.
    pub fn on_gone(&mut self, rank: Rank, error: &Error, events: &mut Events) {
        let Some(neighbour) = self.neighbours.get_mut(rank) else { return };
        neighbour.gone.get_or_insert_with(|| error.clone());
        self.let_out(rank, Some(error.clone()), events);
        while let Some(at) = self.starts.iter().rposition(|start| start.vacancy(rank).is_some())
            && let Some(start) = self.starts.remove(at)
        {
            self.fail(start, error.clone(), events);
        }
    }
}
