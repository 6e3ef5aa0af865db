//! The way that a header takes to the fence that is spinning for it, and a post or a complete to the call.
//!
//! As [for messages](crate::engine::express), this sets the latency. It feeds the same state machines,
//! but decodes only the frame that it expects. A start or a wait that is met so is never an operation.

use rma_core::Rank;
use rma_core::collective::SyncKind;
use rma_core::context::Next;
use rma_core::error::Violation;
use rma_core::ops::OpId;
use rma_core::window::{Events, Pscw};
use rma_core::wire::{self, Body};

use super::epochs::Guarded;
use super::{Task, Window, WindowWork};
use crate::engine::express::spin;
use crate::engine::link::Status;
use crate::engine::op::{Prize, Work};
use crate::engine::{Engine, NETWORK, State};
use crate::progress::glance;

impl State {
    #[inline(always)]
    pub(crate) fn is_fence(&self, id: OpId) -> bool {
        matches!(self.ops[id].work, Work::Window(WindowWork { task: Task::Fence(_), .. }))
    }

    /// As [`State::express`], for a fence.
    #[inline(never)]
    pub(crate) fn express_fence(
        &mut self,
        id: OpId,
        looks: &mut usize,
        give_way: impl Fn() -> bool,
    ) -> Option<Prize> {
        self.ops.unparked(id).filter(|op| !op.is_traced())?;
        let prize = loop {
            let &mut WindowWork { window, task: Task::Fence(kind), drain: None, .. } =
                self.window_work(id)
            else {
                return None;
            };
            let is_ours = |it: &wire::CollectiveHeader| it.context == window && it.fault.is_none();
            let (peer, header) = self.expect_frame(looks, &give_way, is_ours)?;
            match self.fence_on(id, window, kind, peer, header) {
                Some(prize) => break prize,
                None if self.after.is_due || self.ops.is_done(id) => {
                    self.settle();
                    return None;
                }
                None => {}
            }
        };
        self.ops.vacate(id);
        self.leave_turns(id);
        Some(prize)
    }

    /// Starts an access epoch if the posts of `targets` come within a glance, and gives its number.
    #[inline(always)]
    pub(crate) fn start_at_once(
        &mut self,
        engine: &Engine,
        window: u64,
        targets: &[Rank],
    ) -> Option<u32> {
        let this = self.windows.get(window);
        let is_known = targets.iter().all(|&target| this.directory.get(target).is_some());
        (is_known && self.refusal.is_none()).then_some(())?;
        let this = self.listen(
            engine,
            window,
            |post: &wire::Post| post.window == window,
            Pscw::on_post,
            |pscw| pscw.has_posts(targets),
        )?;
        let targets = this.pscw().0.take_posts(targets);
        this.guards += 1;
        Some(this.epochs.open(Guarded::Access(targets)))
    }

    /// Tells whether all the origins complete within a glance, which ends the exposure.
    #[inline(always)]
    pub(crate) fn wait_at_once(&mut self, engine: &Engine, window: u64) -> bool {
        let is_ours = |done: &wire::Complete| done.window == window && done.fault.is_none();
        self.listen(engine, window, is_ours, Pscw::on_complete, Pscw::is_vacated).is_some()
    }

    /// Feeds frames to a window until it `is_ready`, unless that takes long or anything else happens.
    #[inline(always)]
    fn listen<F: Body>(
        &mut self,
        engine: &Engine,
        window: u64,
        is_ours: impl Fn(&F) -> bool,
        feed: impl Fn(&mut Pscw, Rank, F, &mut Events) -> Result<(), Violation>,
        is_ready: impl Fn(&Pscw) -> bool,
    ) -> Option<&mut Window> {
        let mut looks = None;
        while !is_ready(self.windows.get(window).pscw().0) {
            let looks = looks.get_or_insert_with(|| glance(engine, self));
            let (peer, frame) = self.expect_frame(looks, || engine.is_contended(), &is_ours)?;
            let (pscw, events) = self.windows.get(window).pscw();
            if let Err(violation) = feed(pscw, peer, frame, events) {
                self.expel(peer, violation);
                return None;
            } else if !events.is_empty() {
                self.review_window(window);
                return None;
            }
        }
        Some(self.windows.get(window))
    }

    /// The next event, if it is a frame in its turn that `is_expected`. Any other is handled.
    #[inline(always)]
    fn expect_frame<F: Body>(
        &mut self,
        looks: &mut usize,
        give_way: impl Fn() -> bool,
        is_expected: impl FnOnce(&F) -> bool,
    ) -> Option<(Rank, F)> {
        let transport = self.transports.get_mut(NETWORK)?;
        spin(
            &mut **transport,
            &mut self.frame,
            looks,
            give_way,
            #[inline(always)]
            |peer, frame| {
                let link = self.links.get_mut(peer).filter(|_| peer < self.size)?;
                matches!(link.status, Status::Open).then_some(())?;
                let body =
                    F::from_frame(link.order.next_if_none_early()?, frame).filter(is_expected)?;
                link.order.advance();
                Some((peer, body))
            },
        )
        .map_err(|other| self.handle_stray(other))
        .ok()
    }

    #[inline(always)]
    fn fence_on(
        &mut self,
        id: OpId,
        window: u64,
        kind: SyncKind,
        peer: Rank,
        header: wire::CollectiveHeader,
    ) -> Option<Prize> {
        let host = self.contexts.host(window);
        if let Err(violation) = host.context.on_header(peer, header, &[]) {
            self.expel(peer, violation);
            return None;
        }
        match host.next_action(&mut self.links, &mut self.transports) {
            Some(Next::End) if self.refusal.is_none() && host.end_if_last() => {
                self.windows.get(window).epochs.open_own(kind);
                Some(self.window_prize(id))
            }
            None => None,
            step => {
                self.take_steps(window, step);
                None
            }
        }
    }
}
