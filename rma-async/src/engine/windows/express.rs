//! The way that a letter, a post or a complete takes to the future that is spinning for it.
//!
//! As [for messages](crate::engine::express), this sets the latency. It feeds the same state machines,
//! but decodes only the frame that it expects, and hands the prize straight to the future.

use rma_core::Rank;
use rma_core::circle::Step;
use rma_core::collective::Rite;
use rma_core::error::Violation;
use rma_core::ops::OpId;
use rma_core::window;
use rma_core::wire::{self, Body};

use super::epochs::Guarded;
use super::{Task, WindowWork};
use crate::engine::express::spin;
use crate::engine::link::Status;
use crate::engine::op::{Prize, Work};
use crate::engine::{NETWORK, State};

impl State {
    #[inline(always)]
    pub(crate) fn is_for_window(&self, id: OpId) -> bool {
        matches!(self.ops[id].work, Work::Window(_))
    }

    /// As [`State::express`], for an operation of a window.
    #[inline(never)]
    pub(crate) fn express_window(
        &mut self,
        id: OpId,
        looks: &mut usize,
        give_way: impl Fn() -> bool,
    ) -> Option<Prize> {
        self.ops.unparked(id).filter(|op| !op.is_traced())?;
        let prize = loop {
            let WindowWork { window, task, drain: None, .. } = self.window_work(id) else {
                return None;
            };
            let window = *window;
            let prize = match *task {
                Task::Fence(rite) => {
                    let is_ours = |it: &wire::Letter| it.circle == window && it.fault.is_none();
                    let (peer, letter) = self.expect_frame(looks, &give_way, is_ours)?;
                    self.fence_on(id, window, rite, peer, letter)
                }
                Task::Start => {
                    let (peer, post) =
                        self.expect_frame(looks, &give_way, |it: &wire::Post| it.window == window)?;
                    self.epoch_on(id, window, peer, |pscw, events| pscw.on_post(peer, post, events))
                }
                Task::Wait => {
                    let is_ours = |it: &wire::Complete| it.window == window && it.fault.is_none();
                    let (peer, done) = self.expect_frame(looks, &give_way, is_ours)?;
                    self.epoch_on(id, window, peer, |pscw, events| {
                        pscw.on_complete(peer, done, events)
                    })
                }
                _ => return None,
            };
            match prize {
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

    /// The next event, if it is a frame in its turn that `is_expected`. Any other is handled.
    #[inline(always)]
    fn expect_frame<F: Body>(
        &mut self,
        looks: &mut usize,
        give_way: impl Fn() -> bool,
        is_expected: impl FnOnce(&F) -> bool,
    ) -> Option<(Rank, F)> {
        let transport = self.transports.get_mut(NETWORK)?;
        let taken = spin(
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
        );
        taken.map_err(|other| other.map(|event| self.handle(event))).ok()
    }

    #[inline(always)]
    fn fence_on(
        &mut self,
        id: OpId,
        window: u64,
        rite: Rite,
        peer: Rank,
        letter: wire::Letter,
    ) -> Option<Prize> {
        let host = self.circles.host(window);
        if let Err(violation) = host.circle.on_letter(peer, letter, &[]) {
            self.expel(peer, violation);
            return None;
        }
        match host.next_step(&mut self.links, &mut self.transports) {
            Some(Step::End) if self.refusal.is_none() && host.end_if_last() => {
                self.windows.get(window).epochs.open_own(rite);
                Some(self.window_prize(id))
            }
            None => None,
            step => {
                self.take_steps(window, step);
                None
            }
        }
    }

    #[inline(always)]
    fn epoch_on(
        &mut self,
        id: OpId,
        window: u64,
        peer: Rank,
        feed: impl FnOnce(&mut window::Pscw, &mut window::Events) -> Result<(), Violation>,
    ) -> Option<Prize> {
        let this = self.windows.get(window);
        let (pscw, events) = this.pscw();
        if let Err(violation) = feed(pscw, events) {
            self.expel(peer, violation);
            return None;
        }
        match this.events.take_success(id.to_wire()) {
            Some(window::Event::Started(_, Ok(targets))) => {
                Some(Prize::Epoch(window, this.epochs.open(Guarded::Access(targets))))
            }
            Some(_) => Some(self.window_prize(id)),
            None => {
                self.review_window(window);
                None
            }
        }
    }
}
