//! Drives the state machine of one context through its queue of collectives.

use std::collections::VecDeque;
use std::mem::take;

use rma_core::Rank;
use rma_core::collective::{Call, SyncKind};
use rma_core::context::{Context, Next};
use rma_core::error::{Cause, Checked, Error, Result};
use rma_core::ops::OpId;
use rma_core::wire::{self, Frame};

use super::Collectives;
use super::exchange::{Buffers, Exchange};
use crate::engine::base::{Base, Busy, Exit, FlushOf, LinkId, Spin};

pub(super) struct Runner {
    pub(super) context: Context,
    is_world: bool,
    /// How many collectives this rank has entered.
    pub(super) entered: u64,
    /// The operation whose collective is under way, and that collective's memory.
    pub(super) current: Option<OpId>,
    pub(super) buffers: Buffers,
    pub(super) exchange: Option<Exchange>,
    queue: VecDeque<Collective>,
    /// The call that was queued last.
    latest: Option<Call>,
    /// The program has dropped a collective without taking its result, and has entered none since.
    pub(super) is_cancelled: bool,
    /// The context is removed once its collectives have ended.
    is_left: bool,
}

pub(crate) struct Collective {
    pub(super) id: OpId,
    pub(super) call: Call,
    pub(super) failed: Option<Error>,
    /// The collective begins only when a flush has ended.
    pub(super) awaits_flush: bool,
    pub(super) is_repeat: bool,
    pub(super) buffers: Buffers,
}

impl Collective {
    pub(crate) fn new(id: OpId, call: Call, failed: Option<Error>) -> Self {
        Self {
            id,
            call,
            failed,
            awaits_flush: false,
            is_repeat: false,
            buffers: Buffers::default(),
        }
    }
}

impl Runner {
    pub(super) fn new(context: Context, is_world: bool) -> Self {
        let (entered, current, buffers, exchange, queue, is_cancelled, is_left) =
            Default::default();
        Self {
            context,
            is_world,
            entered,
            current,
            buffers,
            exchange,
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

    /// The collective that was entered after `id`, if it has not begun and is the same call as the one before it.
    pub(super) fn queued_retry(&mut self, id: OpId) -> Option<&mut Collective> {
        let place = self.queue.iter().position(|queued| queued.id == id);
        self.queue.get_mut(place.map_or(0, |place| place + 1)).filter(|next| next.is_repeat)
    }

    /// Sends the headers that can go at once, and gives the action after those.
    #[inline(always)]
    fn next_action(&mut self, base: &mut Base) -> Option<Next> {
        loop {
            let action = self.context.next_action();
            let Some(Next::Write(peer)) = action else { return action };
            if !self.send_header(
                peer,
                #[inline(always)]
                |frame, data| base.send_now_to(peer, frame, data),
            ) {
                return action;
            }
        }
    }

    /// Has `transmit` send the header that is due to `peer`, if one is. Returns false if the transport is busy.
    #[inline(always)]
    fn send_header(&mut self, peer: Rank, transmit: impl FnOnce(Frame, &[u8]) -> bool) -> bool {
        let Some((header, bytes)) = self.context.header(peer) else { return true };
        let data = self.buffers.data.as_ref().map(|data| data.gather(bytes)).unwrap_or_default();
        let is_sent = transmit(header.into(), &data);
        if is_sent {
            self.context.on_sent();
        }
        is_sent
    }
}

impl Collectives<'_> {
    pub(crate) fn enter(&mut self, context: u64, collective: Collective) {
        let runner = self.own.runner(context);
        let is_repeat = runner.latest.replace(collective.call) == Some(collective.call);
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
        let mut queue = self.own.runner(context).queue.iter_mut();
        queue
            .find(|this| this.id == id)
            .expect("the collective waits for its flush")
            .awaits_flush = false;
        self.advance(context);
    }

    /// As `enter`, for a collective without data. If the context is idle, the first header goes before
    /// `start` enters the operation, so that the two overlap.
    #[inline(always)]
    pub(crate) fn enter_sync(
        &mut self,
        context: u64,
        kind: SyncKind,
        start: impl FnOnce(&mut Base) -> OpId,
    ) -> OpId {
        let runner = self.own.runner(context);
        if runner.entered == 0 || !runner.is_idle() {
            let id = start(self.base);
            self.enter(context, Collective::new(id, Call::sync(kind), None));
            return id;
        }
        runner.entered += 1;
        runner.context.begin(Call::sync(kind), None);
        let action = runner.next_action(self.base);
        let id = *runner.current.insert(start(self.base));
        if let Some(action) = action {
            self.resume(context, action);
        }
        id
    }

    /// Spins for the headers of the collective `id`, which has no data. Returns true if it has succeeded
    /// and nothing follows it in the context. The caller then ends the operation.
    #[inline(always)]
    pub(crate) fn express(&mut self, context: u64, id: OpId, spin: &mut Spin<'_>) -> bool {
        while self.own.runner(context).current == Some(id) && !self.base.needs_drain {
            let is_ours = |header: &wire::CollectiveHeader| {
                header.context == context && header.fault.is_none()
            };
            let Some((peer, header)) = self.base.expect_frame(spin, is_ours) else { break };
            let runner = self.own.runner(context);
            if let Err(violation) = runner.context.on_header(peer, header, &[]) {
                self.base.expel(peer, violation);
                break;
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
            Some(Next::Exchange) => self.exchange(context),
            Some(Next::Tell(peer)) => {
                _ = self.base.links.find(peer).map(|_| self.base.post(peer, runner.context.news()))
            }
            Some(Next::End) => {
                let (id, result) = (
                    runner.current.take().expect("a collective has begun"),
                    runner.context.take_result(),
                );
                let Buffers { data, scratch } = take(&mut runner.buffers);
                self.base.free(scratch);
                self.end(id, data, result);
            }
            None if runner.current.is_some() => return false,
            None if runner.is_left && runner.queue.is_empty() => {
                self.own.remove(context, self.base.rank)
            }
            None => {
                let Some(next) = runner.queue.pop_front_if(|next| !next.awaits_flush) else {
                    return false;
                };
                (runner.current, runner.buffers) = (Some(next.id), next.buffers);
                runner.context.begin(next.call, next.failed);
            }
        }
        true
    }

    #[inline]
    pub(crate) fn transmit(&mut self, link: LinkId) -> Result<(), Busy> {
        while let Some(&context) = self.own.headers[link].front() {
            let (peer, links) = (self.base.links[link].peer, &mut self.base.links);
            let transmit = |frame, data: &[u8]| links.transmit(link, frame, data).is_ok();
            // The context may have stopped meanwhile.
            if self
                .own
                .runners
                .get_mut(context)
                .is_some_and(|runner| !runner.send_header(peer, transmit))
            {
                return Err(Busy);
            }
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
        match self.own.runners.get_mut(context) {
            Some(runner) => runner.context.on_header(peer, header, data)?,
            None => self.base.post(
                peer,
                wire::Broken {
                    context,
                    first: 0,
                    fault: self.own.why_left(context, self.base.rank),
                },
            ),
        }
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
