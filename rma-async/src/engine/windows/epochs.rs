//! Epochs, and the passes through which they reach a rank's part.
//!
//! A *pass* is an attachment that all handles of one epoch to one rank share. If none is left when the
//! epoch ends, and nothing went through the engine, it is kept for the next. Otherwise it is shut for
//! good and [drained](super::drains).

use std::sync::Arc;

use rma_core::Rank;
use rma_core::collective::Rite;
use rma_core::error::{Cause, Result};
use rma_core::fault::Fault;
use rma_core::ops::OpId;
use rma_core::window::{Events, Hold, Pscw, Target, Ticket};
use rma_core::wire::Descriptor;

use super::drains::Mishap;
use super::{Begun, Protocol, Task, Window, WindowWork};
use crate::engine::op::{Prize, Work};
use crate::engine::{Attachment, State};

/// The number of the epoch that needs no guard: between two fences, or all of a window's life.
pub(crate) const OWN_EPOCH: u64 = 0;

pub(super) enum Epoch {
    Own { is_writable: bool },
    Access(Vec<Target>),
    Locked(Hold),
}

impl Epoch {
    /// Whether it may write the part of `peer`.
    fn rights(&self, peer: Rank) -> Result<bool> {
        match self {
            Self::Own { is_writable } => Ok(*is_writable),
            Self::Access(targets) => {
                match targets.binary_search_by_key(&peer, |target| target.rank) {
                    Ok(at) => Ok(targets[at].is_writable),
                    Err(_) => Err(Cause::NotInGroup { rank: peer }.into()),
                }
            }
            Self::Locked(_) => Ok(true),
        }
    }
}

impl Window {
    pub(super) fn open_own_epoch(&mut self, after: Rite) {
        if let Rite::Fence | Rite::ReadOnlyFence | Rite::OpenWindow = after {
            self.epochs.insert(OWN_EPOCH, Epoch::Own { is_writable: after != Rite::ReadOnlyFence });
        }
    }

    /// Opens one that a guard will end, and gives its number.
    pub(super) fn open_epoch(&mut self, epoch: Epoch) -> u64 {
        let number = self.next_serial();
        self.epochs.insert(number, epoch);
        self.guards += 1;
        number
    }

    /// Gives the pass back if it has to be drained.
    #[inline(always)]
    pub(super) fn take_back(&mut self, pass: Arc<Attachment>) -> Option<Arc<Attachment>> {
        if !Attachment::is_untouched(&pass) {
            pass.shut();
            return Some(pass);
        }
        if let Some(part) = self.directory.get(pass.peer) {
            part.spare = Some(pass);
        }
        None
    }

    fn pscw(&mut self) -> (&mut Pscw, &mut Events) {
        let Protocol::Pscw(pscw) = &mut self.protocol else {
            unreachable!("the type has this mode")
        };
        (pscw, &mut self.events)
    }
}

impl State {
    /// Enters an operation that waits for the event with `ticket`.
    pub(super) fn await_ticket(&mut self, window: u64, ticket: Ticket, task: Task) -> OpId {
        let id = self.window_op(window, task);
        self.windows.get(window).waits.insert(ticket, id);
        id
    }

    /// A pass to the part of `peer`, whose address is known.
    #[inline(always)]
    pub(super) fn new_pass(
        &mut self,
        window: u64,
        peer: Rank,
        is_writable: bool,
    ) -> Result<Arc<Attachment>> {
        let part = self.windows.get(window).directory.get(peer).expect("it has been found");
        let region = Descriptor { writable: is_writable.into(), ..part.region };
        let spare = part.spare.take().filter(|spare| spare.region.writable == region.writable);
        spare.map_or_else(|| self.attach_again(peer, region), Ok)
    }

    /// `None` if the address has to be looked up first.
    pub(super) fn pass_of(
        &mut self,
        window: u64,
        epoch: u64,
        peer: Rank,
    ) -> Result<Option<Arc<Attachment>>> {
        self.reach(peer)?;
        let this = self.windows.get(window);
        if let Some(pass) = this.passes.get(&(epoch, peer)) {
            return Ok(Some(pass.clone()));
        }
        let is_writable = this.epochs.get(&epoch).ok_or(Cause::EpochEnded)?.rights(peer)?;
        if this.directory.get(peer).is_none() {
            return Ok(None);
        }
        let pass = self.new_pass(window, peer, is_writable)?;
        self.windows.get(window).passes.insert((epoch, peer), pass.clone());
        Ok(Some(pass))
    }

    pub(crate) fn start_target(&mut self, window: u64, epoch: u64, peer: Rank) -> Begun<Prize> {
        if let Some(pass) = self.pass_of(window, epoch, peer).transpose() {
            return Begun::Done(pass.map(Prize::Pass));
        }
        let this = self.windows.get(window);
        let ticket = this.next_serial();
        this.directory.seek(peer, Some(ticket), &mut this.events);
        let id = self.await_ticket(window, ticket, Task::Target { ticket, epoch, peer });
        self.review_window(window);
        Begun::Waiting(id)
    }

    /// Lets nothing more start in an epoch, and gives the passes that have to be drained.
    pub(super) fn close_epoch(
        &mut self,
        window: u64,
        number: u64,
    ) -> (Option<Epoch>, Vec<Arc<Attachment>>) {
        let this = self.windows.get(window);
        let (epoch, mut busy) = (this.epochs.remove(&number), Vec::new());
        while let Some((&key, _)) = this.passes.range((number, 0)..=(number, Rank::MAX)).next() {
            busy.extend(this.passes.remove(&key).and_then(|pass| this.take_back(pass)));
        }
        let is_late = |&id: &OpId| match self.ops[id].work {
            Work::Window(WindowWork { task: Task::Target { epoch, .. }, .. }) => epoch == number,
            _ => false,
        };
        for id in this.waits.values().copied().filter(is_late).collect::<Vec<_>>() {
            self.cancel_window_wait(id, Err(Cause::EpochEnded.into()));
        }
        (epoch, busy)
    }

    /// Ends an access epoch or a lock-all.
    pub(crate) fn end_epoch(&mut self, window: u64, number: u64) -> Begun<()> {
        let (epoch, busy) = self.close_epoch(window, number);
        self.end_guard(window, epoch.expect("its guard ends it once"), busy)
    }

    #[inline(always)]
    pub(super) fn end_guard(
        &mut self,
        window: u64,
        epoch: Epoch,
        busy: Vec<Arc<Attachment>>,
    ) -> Begun<()> {
        if !busy.is_empty() && !self.has_flushed() {
            let id = self.window_op(window, Task::End(Some(epoch)));
            self.drain(id, busy);
            return Begun::Waiting(id);
        }
        let begun = match self.release_guard(window, epoch, &[]) {
            Ok(Some(ticket)) => {
                Begun::Waiting(self.await_ticket(window, ticket, Task::Unlocking(Ok(()))))
            }
            done => Begun::Done(done.map(drop)),
        };
        self.review_window(window);
        begun
    }

    /// Lets the next rank in, after a drain. Gives a ticket if there is an answer to wait for.
    #[inline(always)]
    pub(super) fn release_guard(
        &mut self,
        window: u64,
        epoch: Epoch,
        mishaps: &[Mishap],
    ) -> Result<Option<Ticket>> {
        let (rank, has_flushed) = (self.rank, self.has_flushed());
        self.windows.locks_held -= usize::from(matches!(epoch, Epoch::Locked(_)));
        let this = self.windows.get(window);
        this.guards -= 1;
        match epoch {
            // Peers have been told that we release nothing more, and may have reused their lock words.
            _ if has_flushed => self.check_running().map(|()| None),
            Epoch::Locked(hold) => {
                Ok(this.release_lock(hold, mishaps.iter().any(|it| it.may_yet_land)))
            }
            Epoch::Access(targets) => {
                let (pscw, events) = this.pscw();
                for Target { rank: target, .. } in targets {
                    let mishap = mishaps.iter().find(|mishap| mishap.peer == target);
                    pscw.complete(
                        target,
                        mishap.map_or_else(Fault::default, |it| Fault::of(&it.error, rank)),
                        events,
                    );
                }
                Ok(None)
            }
            Epoch::Own { .. } => unreachable!("it has no guard"),
        }
    }

    /// `origins` is in order, and has no rank twice.
    pub(crate) fn post_window(
        &mut self,
        window: u64,
        origins: &[Rank],
        is_writable: bool,
    ) -> Result<()> {
        self.check_running()?;
        let (pscw, events) = self.windows.get(window).pscw();
        pscw.post(origins, is_writable, events);
        self.review_window(window);
        Ok(())
    }

    pub(crate) fn start_wait(&mut self, window: u64) -> OpId {
        let this = self.windows.get(window);
        let ticket = this.next_serial();
        let (pscw, events) = this.pscw();
        pscw.wait(ticket, events);
        let id = self.await_ticket(window, ticket, Task::Wait);
        self.review_window(window);
        id
    }

    /// `targets` is in order, and has no rank twice. Looking each up also tells it that we count on it.
    pub(crate) fn start_access(&mut self, window: u64, targets: &[Rank]) -> Begun<Prize> {
        if let Err(error) = self.check_running() {
            return Begun::Done(Err(error));
        }
        let this = self.windows.get(window);
        let ticket = this.next_serial();
        targets.iter().for_each(|&target| this.directory.seek(target, None, &mut this.events));
        let (pscw, events) = this.pscw();
        pscw.start(ticket, targets, events);
        let id = self.await_ticket(window, ticket, Task::Start { ticket });
        self.review_window(window);
        Begun::Waiting(id)
    }

    /// Undoes the start of an epoch that the program has never seen.
    pub(in crate::engine) fn give_back_epoch(&mut self, window: u64, number: u64) {
        let this = self.windows.get(window);
        match this.epochs.remove(&number) {
            Some(Epoch::Access(posts)) => {
                this.guards -= 1;
                let (pscw, events) = this.pscw();
                pscw.give_back(posts, events);
                self.review_window(window);
            }
            epoch => {
                let begun = self.end_guard(window, epoch.expect("it is open"), Vec::new());
                self.let_run(begun);
            }
        }
    }

    /// Ends an operation that only waits, if `id` is one, and leaves nothing taken.
    pub(in crate::engine) fn cancel_window_wait(&mut self, id: OpId, result: Result<()>) {
        let Work::Window(WindowWork { window, task, .. }) = &self.ops[id].work else { return };
        let (ticket, sought) = match *task {
            Task::Target { ticket, peer, .. } => (ticket, Some(peer)),
            Task::Lock { ticket, request } => (ticket, request.target()),
            Task::Start { ticket } => (ticket, None),
            _ => return,
        };
        let window = *window;
        let this = self.windows.get(window);
        sought.inspect(|&peer| this.directory.cancel(peer, ticket));
        match &mut this.protocol {
            Protocol::Pscw(pscw) => pscw.cancel(ticket, &mut this.events),
            Protocol::Locks { locks, .. } => locks.cancel(ticket, &mut this.events),
            Protocol::None => {}
        }
        this.waits.remove(&ticket);
        self.complete(id, result);
        self.review_window(window);
    }

    /// Nobody will await it.
    pub(crate) fn let_run(&mut self, begun: Begun<()>) {
        if let Begun::Waiting(id) = begun {
            self.abandon(id);
        }
    }
}
