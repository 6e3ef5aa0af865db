//! A collective context runs a group's collectives one after another: those of a world, or the fences of a window.
//!
//! At each [meeting](crate::doubling), two partners exchange a header with their intent, any fault, and the
//! data if it is small. A rank with a fault still goes to every meeting, so the ranks stay in step and the
//! next collective can succeed. A rank that is lost or leaves stops the context for good. A rank that learns
//! of that tells its partners when its own collective fails, and tells any rank that sends it a header later.

use std::ops::Range;
use std::sync::Arc;

use crate::Rank;
use crate::collective::{Call, Intent, Kind, Step, inline};
use crate::doubling::Doubling;
use crate::error::{Cause, Error, Result, Violation};
use crate::fault::Fault;
use crate::group::Group;
use crate::wire::{Broken, CollectiveHeader};

/// A partner sends a header only once it has our answer, and we answer only after reading all but its last header.
const MOST_UNREAD: usize = 2;

pub struct Context {
    id: u64,
    group: Arc<Group>,
    doubling: Doubling,
    /// How many collectives have run to their end.
    ended: u64,
    unread: Vec<Unread>,
    /// The first collective that cannot end, and why.
    obstacle: Option<(u64, Error)>,
    /// The ranks that have yet to be told of the obstacle, and whether our partners have been added to them.
    untold: Vec<Rank>,
    has_told_partners: bool,

    /// The remaining fields describe the collective under way. `call` is not needed if it moves no data.
    stage: Stage,
    call: Option<Call>,
    intent: Intent,
    error: Option<Error>,
    /// The number of meetings begun, and of the latest: the partner, any step, and the data that came inline.
    meetings: u32,
    partner: Rank,
    step: Option<Step>,
    inline: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Idle,
    Between,
    Writing,
    Waiting,
    /// The partners agree, and have data to exchange.
    Met,
    Exchanging,
}

struct Unread {
    from: Rank,
    header: CollectiveHeader,
    data: Vec<u8>,
}

#[derive(Clone, Copy)]
pub enum Next {
    /// Send the [header](Context::header) to this rank.
    Write(Rank),
    /// Run the [step](Context::take_step).
    Exchange,
    /// The collective has its [result](Context::take_result).
    End,
    /// Send the [news](Context::news) to this rank.
    Tell(Rank),
}

impl Context {
    pub fn new(id: u64, group: Arc<Group>) -> Self {
        Self {
            id,
            doubling: Doubling::new(group.place, group.size),
            group,
            ended: 0,
            unread: Vec::new(),
            obstacle: None,
            untold: Vec::new(),
            has_told_partners: false,
            stage: Stage::Idle,
            call: None,
            intent: Intent::default(),
            error: None,
            meetings: 0,
            partner: 0,
            step: None,
            inline: Vec::new(),
        }
    }

    pub fn group(&self) -> &Arc<Group> {
        &self.group
    }

    /// Headers may come before a split has told us who the members are.
    pub fn set_group(&mut self, group: Arc<Group>) {
        (self.doubling, self.group) = (Doubling::new(group.place, group.size), group);
    }

    pub fn partners(&self) -> impl Iterator<Item = Rank> {
        self.doubling.partners().map(|place| self.group.member(place))
    }

    /// The partner of the current meeting, and whether we are still waiting for it to arrive.
    pub fn meeting(&self) -> Option<(Rank, bool)> {
        let is_awaited = matches!(self.stage, Stage::Writing | Stage::Waiting);
        (self.stage != Stage::Idle).then_some((self.partner, is_awaited))
    }

    #[inline(always)]
    pub fn obstacle(&self) -> Option<&Error> {
        self.obstacle.as_ref().map(|(_, error)| error)
    }

    /// Starts a collective, once the last has ended. A rank that has `failed` still takes part, so the others fail too.
    #[inline(always)]
    pub fn begin(&mut self, call: Call, failed: Option<Error>) {
        self.call = Some(call).filter(|call| !matches!(call.kind, Kind::Sync(_)));
        (self.stage, self.meetings) = (Stage::Between, 0);
        (self.intent, self.error) = (call.intent(), failed);
    }

    /// The caller's next action, or `None` until something else happens.
    #[inline(always)]
    pub fn next_action(&mut self) -> Option<Next> {
        loop {
            if self.obstacle.is_some()
                && let Some(number) = self.stop_if_obstructed()
            {
                return Some(number);
            }
            match self.stage {
                Stage::Between => {
                    if self.plan_meeting() {
                        (self.stage, self.meetings) = (Stage::Writing, self.meetings + 1);
                        return Some(Next::Write(self.partner));
                    }
                    (self.stage, self.ended) = (Stage::Idle, self.ended + 1);
                    return Some(Next::End);
                }
                Stage::Waiting => {
                    let at = self.unread.iter().position(|unread| unread.from == self.partner)?;
                    let Unread { header, data, .. } = self.unread.remove(at);
                    self.read(header, &data);
                }
                Stage::Met => {
                    self.stage = Stage::Exchanging;
                    return Some(Next::Exchange);
                }
                Stage::Idle | Stage::Writing | Stage::Exchanging => return None,
            }
        }
    }

    /// Chooses the next partner. Returns false after the last meeting.
    #[inline(always)]
    fn plan_meeting(&mut self) -> bool {
        if self.call.is_some() {
            return self.plan_step();
        }
        let goes_on = self.meetings < self.doubling.count();
        if goes_on {
            self.partner = self.group.member(self.doubling.partner(self.meetings));
        }
        goes_on
    }

    #[inline(never)]
    fn plan_step(&mut self) -> bool {
        let step = |call: Call| call.step(&self.group, self.meetings, self.error.is_some());
        let Some(step) = self.call.and_then(step) else { return false };
        self.partner = step.partner;
        let has_data = self.error.is_none() && !(step.give.is_empty() && step.take.is_empty());
        self.step = has_data.then_some(step);
        true
    }

    #[inline(always)]
    fn read(&mut self, header: CollectiveHeader, data: &[u8]) {
        if header.intent != self.intent || !header.fault.is_none() || self.step.is_some() {
            self.read_closely(header, data)
        } else {
            self.stage = Stage::Between
        }
    }

    #[inline(never)]
    fn read_closely(&mut self, header: CollectiveHeader, data: &[u8]) {
        self.error = self.error.take().or_else(|| self.check(header, data).err());
        self.step.take_if(|_| self.error.is_some());
        self.stage = if self.step.is_some() { Stage::Met } else { Stage::Between };
        self.inline = data.into();
    }

    fn check(
        &mut self,
        CollectiveHeader { intent, fault, .. }: CollectiveHeader,
        data: &[u8],
    ) -> Result<()> {
        let discord = |why: String| Err(Cause::Discord { rank: self.partner, why }.into());
        if !fault.is_loss() && !self.intent.agree(intent) {
            discord(format!("{}, and this rank {}", intent.describe(), self.intent.describe()))
        } else if !fault.is_none() {
            Err(fault.error(self.partner))
        } else if data.len() != self.step.as_ref().map_or(0, |step| inline(&step.take).len()) {
            discord("sent data of the wrong length".into())
        } else {
            Ok(())
        }
    }

    #[cold]
    fn stop_if_obstructed(&mut self) -> Option<Next> {
        let (_, error) = self.obstacle.clone().filter(|(first, _)| *first <= self.ended)?;
        let goes_on = match self.stage {
            Stage::Between => self.meetings > 0 && !self.plan_meeting(),
            // The partner starts to move large data once it has our header, so we must see that through.
            Stage::Waiting => self.step.as_ref().is_some_and(Step::is_large),
            Stage::Met | Stage::Exchanging => true,
            Stage::Idle | Stage::Writing => false,
        };
        if goes_on {
            return None;
        }
        if self.stage != Stage::Idle && !std::mem::replace(&mut self.has_told_partners, true) {
            self.untold = self.partners().collect();
        }
        self.untold.extend(self.unread.drain(..).map(|unread| unread.from));
        self.untold.pop().map(Next::Tell).or_else(|| {
            (self.error, self.step) = (Some(error), None);
            (std::mem::replace(&mut self.stage, Stage::Idle) != Stage::Idle).then_some(Next::End)
        })
    }

    /// Whether the last collective has succeeded, and nothing keeps later ones from ending.
    #[inline]
    pub fn is_clean(&self) -> bool {
        self.error.is_none() && self.obstacle.is_none()
    }

    #[inline(always)]
    pub fn take_result(&mut self) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)
    }

    /// The step that is due, and the data that came in the partner's header. [`Self::on_exchanged`] follows when all has moved.
    pub fn take_step(&mut self) -> (Step, Vec<u8>) {
        (self.step.take().expect("it is due"), std::mem::take(&mut self.inline))
    }

    pub fn news(&self) -> Broken {
        let fault = self.obstacle().map(|error| Fault::of(error, self.group.rank()));
        Broken { context: self.id, first: self.ended, fault: fault.unwrap_or_default() }
    }

    /// The header that is due to `partner`, if one is, and the bytes of the data that go with it.
    #[inline(always)]
    pub fn header(&self, partner: Rank) -> Option<(CollectiveHeader, Range<usize>)> {
        (self.stage == Stage::Writing && self.partner == partner).then(|| {
            let fault = self.error.as_ref().map(|error| Fault::of(error, self.group.rank()));
            let header = CollectiveHeader {
                context: self.id,
                intent: self.intent,
                fault: fault.unwrap_or_default(),
            };
            (header, self.step.as_ref().map_or(0..0, |step| inline(&step.give)))
        })
    }

    /// Records that the transport has taken the header. A rank that went on sooner might leave with it unsent.
    #[inline(always)]
    pub fn on_sent(&mut self) {
        self.stage = Stage::Waiting;
    }

    pub fn on_exchanged(&mut self, result: Result<()>) {
        (self.stage, self.error) = (Stage::Between, result.err());
    }

    /// Handles a partner's header. The caller must have carried out every pending action first.
    #[inline(always)]
    pub fn on_header(
        &mut self,
        from: Rank,
        header: CollectiveHeader,
        data: &[u8],
    ) -> std::result::Result<(), Violation> {
        if self.stage == Stage::Waiting && self.partner == from {
            self.read(header, data);
        } else if self.unread.iter().filter(|unread| unread.from == from).count() < MOST_UNREAD {
            self.unread.push(Unread { from, header, data: data.into() });
        } else {
            return Err(Violation("it went ahead in a collective"));
        }
        Ok(())
    }

    /// Records that the collectives from number `first` on cannot end.
    pub fn obstruct(&mut self, first: u64, error: Error) {
        if self.obstacle.as_ref().is_none_or(|(known, _)| first.max(self.ended) < *known) {
            self.obstacle = Some((first, error));
        }
    }

    pub fn on_broken(&mut self, from: Rank, broken: Broken) {
        self.obstruct(broken.first, broken.fault.error(from));
        if broken.first <= self.ended {
            self.stop_waiting_for(from);
        }
    }

    /// Records that `rank` will send no more headers. That stops only a collective that needs one from it.
    pub fn on_gone(&mut self, rank: Rank, error: &Error) {
        if self.stop_waiting_for(rank) {
            self.obstruct(self.ended, error.clone());
        }
    }

    fn stop_waiting_for(&mut self, rank: Rank) -> bool {
        let is_meeting =
            matches!(self.stage, Stage::Writing | Stage::Waiting) && self.partner == rank;
        // The rank will not act on our header, so we no longer have to run the step.
        self.step.take_if(|_| is_meeting);
        is_meeting
    }
}

#[cfg(test)]
mod tests;
