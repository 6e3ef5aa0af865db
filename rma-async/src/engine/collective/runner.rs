//! Drives the state machine of one context through its queue of collectives.

use std::collections::VecDeque;
use std::mem::take;

use rma_core::Rank;
use rma_core::collective::{Context, INLINE, Intent, Next, Step, SyncKind, Take, Unread};
use rma_core::error::{Cause, Checked, Error, Result};
use rma_core::ops::OpId;
use rma_core::wire::{self, Loan};

use super::exchange::Away;
use super::recall::Recall;
use super::{Buffers, Collectives, Requests};
use crate::engine::base::{Base, Busy, Exit, FlushOf, LinkId, Spin};

pub(super) struct Runner {
    pub(super) context: Context,
    is_world: bool,
    /// How many collectives this rank has entered.
    pub(super) entered: u64,
    /// The operation whose collective is under way, and that collective's memory.
    pub(super) current: Option<OpId>,
    pub(super) buffers: Buffers,
    pub(super) away: Vec<Away>,
    /// A local step has that memory, outside the lock.
    pub(super) is_merging: bool,
    pub(super) recall: Option<Recall>,
    /// Says that a lost peer may still reach the program's memory, and so outranks any other error.
    pub(super) quarantine: Option<Error>,
    queue: VecDeque<Collective>,
    /// The collective that was entered last.
    latest: Option<Intent>,
    /// The program has dropped a collective without taking its result, and has entered none since.
    pub(super) is_cancelled: bool,
    /// The context is removed once its collectives have ended.
    is_left: bool,
}

pub(crate) struct Collective {
    pub(super) id: OpId,
    pub(super) intent: Intent,
    pub(super) steps: Result<Vec<Step>>,
    /// The collective begins only when a flush has ended.
    pub(super) awaits_flush: bool,
    pub(super) is_repeat: bool,
    pub(super) buffers: Buffers,
}

impl Collective {
    /// A collective without data.
    #[inline(always)]
    pub(crate) fn new(id: OpId, intent: Intent, failed: Option<Error>) -> Self {
        Self {
            id,
            intent,
            steps: failed.map_or(Ok(Vec::new()), Err),
            awaits_flush: false,
            is_repeat: false,
            buffers: Buffers::default(),
        }
    }
}

impl Runner {
    pub(super) fn new(context: Context, is_world: bool) -> Self {
        let (entered, current, buffers, away, queue, is_cancelled, is_left) = Default::default();
        Self {
            context,
            is_world,
            entered,
            current,
            buffers,
            away,
            is_merging: false,
            recall: None,
            quarantine: None,
            queue,
            latest: None,
            is_cancelled,
            is_left,
        }
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.current.is_none() && self.queue.is_empty()
    }

    /// The collective `id`, if it has not begun.
    pub(super) fn queued(&mut self, id: OpId) -> Option<&mut Collective> {
        self.queue.iter_mut().find(|queued| queued.id == id)
    }

    /// The collective that was entered after `id`, if it has not begun and is the same call as the one before it.
    pub(super) fn queued_retry(&mut self, id: OpId) -> Option<&mut Collective> {
        let place = self.queue.iter().position(|queued| queued.id == id);
        self.queue.get_mut(place.map_or(0, |place| place + 1)).filter(|next| next.is_repeat)
    }

    #[inline(always)]
    fn begin(&mut self, intent: Intent, steps: Result<Vec<Step>>, buffers: Buffers) {
        // The last collective has left nothing to drop.
        std::mem::forget(std::mem::replace(&mut self.buffers, buffers));
        self.context.begin(intent, steps);
    }

    /// Sends the short headers that can go at once, and gives the action after those.
    #[inline(always)]
    fn next_action(&mut self, base: &mut Base) -> Option<Next> {
        loop {
            let action = self.context.next_action();
            let Some(Next::Write(peer)) = action else { return action };
            let (header, give) = self.context.header(peer).expect("it is due");
            if give.len() > INLINE
                || !base.send_now_to(peer, header.into(), &self.buffers.bytes(give))
            {
                return action;
            }
            self.context.on_sent(peer);
        }
    }
}

impl Collectives<'_> {
    pub(crate) fn enter(&mut self, context: u64, collective: Collective) {
        let runner = self.own.runner(context);
        let is_repeat = runner.latest.replace(collective.intent) == Some(collective.intent);
        runner.queue.push_back(Collective { is_repeat, ..collective });
        runner.entered += 1;
        if runner.entered == 1 {
            // All partners are dialled at once. One that cannot be dialled fails the meeting with it.
            runner.context.partners().for_each(|partner| _ = self.base.connect(partner));
        }
        self.advance(context);
    }

    pub(super) fn enter_after_flush(
        &mut self,
        context: u64,
        collective: Collective,
        scope: FlushOf,
    ) {
        let flush = self.base.flush(scope);
        self.base.adopt(collective.id, flush);
        self.enter(context, Collective { awaits_flush: true, ..collective });
    }

    pub(super) fn on_flushed(&mut self, context: u64, id: OpId) {
        let queued = self.own.runner(context).queued(id);
        queued.expect("the collective waits for its flush").awaits_flush = false;
        self.advance(context);
    }

    /// As `enter`, for the operation that `start` makes. If the context is idle, the first header goes
    /// before that, so that the two overlap.
    #[inline(always)]
    pub(crate) fn enter_new(
        &mut self,
        context: u64,
        intent: Intent,
        steps: Result<Vec<Step>>,
        buffers: Buffers,
        start: impl FnOnce(&mut Base, &mut Requests) -> OpId,
    ) -> OpId {
        let runner = self.own.runners.get_mut(context).expect("a context lasts while it is used");
        if runner.entered == 0 || !runner.is_idle() {
            let id = start(self.base, &mut self.own.requests);
            self.enter(context, Collective { steps, buffers, ..Collective::new(id, intent, None) });
            return id;
        }
        runner.begin(intent, steps, buffers);
        let action = runner.next_action(self.base);
        (runner.entered, runner.latest) = (runner.entered + 1, Some(intent));
        let id = *runner.current.insert(start(self.base, &mut self.own.requests));
        if let Some(action) = action {
            self.resume(context, action);
        }
        id
    }

    /// As `enter_new`, for a collective without data that is another service's operation.
    #[inline(always)]
    pub(crate) fn enter_sync(
        &mut self,
        context: u64,
        kind: SyncKind,
        start: impl FnOnce(&mut Base) -> OpId,
    ) -> OpId {
        self.enter_new(
            context,
            Intent::sync(kind),
            Ok(Vec::new()),
            Buffers::default(),
            |base, _| start(base),
        )
    }

    /// Spins for the headers of the collective `id`. Returns true if it has succeeded
    /// and nothing follows it in the context. The caller then ends the operation.
    #[inline(always)]
    pub(crate) fn express(&mut self, context: u64, id: OpId, spin: &mut Spin<'_>) -> bool {
        while self.own.runner(context).current == Some(id) && !self.base.needs_drain {
            let runner = self.own.runner(context);
            if runner.context.awaited().is_none() {
                break;
            }
            let is_ours = |header: &wire::CollectiveHeader, data: &[u8]| {
                header.context == context
                    && header.fault.is_none()
                    && header.is_lent == 0
                    && data.len() <= wire::MAX_EAGER
            };
            let Some((peer, header, len)) = self.base.expect_frame_with(spin, is_ours) else {
                break;
            };
            let data = &self.base.frame[wire::HEADER + size_of_val(&header)..][..len];
            match runner.context.on_header(peer, header, data) {
                Ok(Take::Merge(span, merge)) => runner.buffers.merge(span, data, merge),
                Ok(_) => {}
                Err(violation) => {
                    self.base.expel(peer, violation);
                    break;
                }
            }
            match runner.next_action(self.base) {
                Some(Next::End)
                    if runner.queue.is_empty() && !runner.is_left && runner.context.is_clean() =>
                {
                    runner.current = None;
                    return true;
                }
                Some(action) => self.resume(context, action),
                None => {}
            }
        }
        false
    }

    /// Goes on with an `action` that the state machine has already given.
    #[inline(never)]
    fn resume(&mut self, context: u64, action: Next) {
        if self.act(context, Some(action)) {
            self.advance(context);
        }
    }

    pub(super) fn advance(&mut self, context: u64) {
        while let Some(runner) = self.own.runners.get_mut(context) {
            let action = runner.next_action(self.base);
            if !self.act(context, action) {
                return;
            }
        }
    }

    /// Returns true if there may be more to do.
    fn act(&mut self, context: u64, action: Option<Next>) -> bool {
        let runner = self.own.runner(context);
        match action {
            Some(Next::Write(partner)) => {
                match self.base.connect(partner).and_then(|link| link.check_alive()) {
                    Ok(()) => {
                        self.own.headers[self.base.id(partner)].push_back(context);
                        self.base.mark_dirty(partner);
                    }
                    Err(error) => runner.context.on_gone(partner, &error),
                }
            }
            Some(Next::Hear(at)) => {
                let Unread { from, header, data } = runner.context.take_unread(at);
                let take = runner
                    .context
                    .on_header(from, header, &data)
                    .expect("it was checked as it came");
                self.take(context, from, take, &data);
            }
            Some(Next::Local) => self.run_local(context),
            Some(Next::Decline(peer, op)) => self.decline(peer, op),
            Some(Next::Tell(peer)) => {
                _ = self.base.links.find(peer).map(|_| self.base.post(peer, runner.context.news()))
            }
            Some(Next::End) => {
                let (id, result) = (
                    runner.current.take().expect("a collective has begun"),
                    runner.context.take_result(),
                );
                let (buffers, result) =
                    (take(&mut runner.buffers), runner.quarantine.take().map_or(result, Err));
                self.end(id, buffers, result);
            }
            None if runner.current.is_some() => return false,
            None if runner.is_left && runner.queue.is_empty() => {
                self.own.remove(context, self.base.rank)
            }
            None => {
                let Some(next) = runner.queue.pop_front_if(|next| !next.awaits_flush) else {
                    return false;
                };
                runner.current = Some(next.id);
                runner.begin(next.intent, next.steps, next.buffers);
            }
        }
        true
    }

    #[inline]
    pub(crate) fn transmit(&mut self, link: LinkId) -> Result<(), Busy> {
        while let Some(&context) = self.own.headers[link].front() {
            self.write(context, link)?;
            self.own.headers[link].pop_front();
            self.advance(context);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn on_header(
        &mut self,
        peer: Rank,
        header: wire::CollectiveHeader,
        data: &[u8],
    ) -> Checked {
        let context = header.context;
        let take = match self.own.runners.get_mut(context) {
            Some(runner) => runner.context.on_header(peer, header, data)?,
            None => {
                let fault = self.own.why_left(context, self.base.rank);
                self.base.post(peer, wire::Broken { context, first: 0, fault });
                Loan::of(&header, data)?.map_or(Take::Nothing, |loan| Take::Decline(loan.op))
            }
        };
        self.take(context, peer, take, data);
        self.advance(context);
        Ok(())
    }

    pub(crate) fn on_broken(&mut self, peer: Rank, broken: wire::Broken) {
        // A close must blame the rank that was lost, and not those that have failed to close since.
        if broken.fault.is_loss() {
            self.own.runner(self.own.last).context.obstruct(0, broken.fault.error(peer));
            self.advance(self.own.last);
        }
        if let Some(runner) = self.own.runners.get_mut(broken.context) {
            runner.context.on_broken(peer, broken);
            self.advance(broken.context);
        }
    }

    /// The collectives that this rank has entered go on, and later ones fail with `error`.
    pub(crate) fn stop(&mut self, context: u64, error: Error) {
        if let Some(runner) = self.own.runners.get_mut(context) {
            runner.context.obstruct(runner.entered, error);
            self.advance(context);
        }
    }

    pub(crate) fn leave(&mut self, context: u64) {
        self.own.runner(context).is_left = true;
        self.stop(context, Cause::Left { rank: self.base.rank }.into());
    }

    /// This rank is closing, and enters no more collectives in any world.
    pub(crate) fn stop_worlds(&mut self) {
        for context in self.own.runners.ids() {
            if self.own.runners.get(context).is_some_and(|runner| runner.is_world) {
                self.stop(context, Cause::Closed.into());
            }
        }
    }

    /// A death stops every context of `peer` at once. A peer that has left in good order may have done its
    /// part of what is under way, and stops only a collective that turns out to need it.
    pub(crate) fn on_lost(&mut self, peer: Rank, error: &Error, exit: Exit) {
        self.own.headers.take(self.base.id(peer));
        for id in self.own.runners.ids() {
            let Some(Runner { context, .. }) = self.own.runners.get_mut(id) else { continue };
            let is_fatal = exit == Exit::Died || (exit == Exit::Left && id == self.own.last);
            if is_fatal && context.group().contains(peer) {
                context.obstruct(0, error.clone());
            }
            context.on_gone(peer, error);
            self.advance(id);
        }
    }
}
