//! A collective context runs a group's collectives one after another: those of a world, or the fences of a window.
//!
//! At each meeting, two partners exchange a header with their intent, any fault, and the data or a loan of it.
//! The ranks stay in step whatever fails, so the next collective can succeed:
//!
//! - A collective is *refused* if a rank has failed at the call, or if intents differ. Every rank learns that
//!   in the walk, and does no more than the walk.
//! - A rank that fails later goes to all the meetings of its schedule, with its fault in place of data.
//!
//! A rank that is lost or leaves stops the context for good. A rank that learns of that tells its partners when its
//! own collective fails, and tells any rank that sends it a header later. Every loan is read or declined.

use std::sync::Arc;

use smallvec::SmallVec;

use super::intent::{Intent, Kind};
use super::schedule::{Local, Meet, Merge, Span, Step};
use super::walk::Walk;
use crate::Rank;
use crate::error::{Cause, Checked, Error, Result, Violation};
use crate::fault::Fault;
use crate::group::Group;
use crate::wire::{Broken, CollectiveHeader, Loan};

/// A partner sends a header only once it has our answer, and we answer only after reading all but its last header.
const MOST_UNREAD: usize = 2;

pub struct Context {
    id: u64,
    group: Arc<Group>,
    walk: Walk,
    /// How many collectives have run to their end.
    ended: u64,
    unread: Vec<Unread>,
    /// The first collective that cannot end, and why.
    obstacle: Option<(u64, Error)>,
    /// The ranks that have yet to be told of the obstacle, and whether our partners have been added to them.
    untold: Vec<Rank>,
    has_told_partners: bool,

    /// The remaining fields describe the collective under way.
    is_running: bool,
    intent: Intent,
    error: Option<Error>,
    is_refused: bool,
    /// Empty if the collective is only a walk.
    steps: Vec<Step>,
    /// How many steps have begun, and how many legs of the walk.
    begun: usize,
    legs: u32,
    /// The meetings that wait for a header.
    open: SmallVec<[Meeting; 1]>,
    /// How many loans, reads and local steps have not ended.
    parts: u32,
}

struct Meeting {
    /// A rank in the job.
    partner: Rank,
    stage: Stage,
    /// Its number among the steps, if it has one.
    step: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Due,
    Writing,
    Waiting,
}

/// A header that has come before its meeting.
pub struct Unread {
    pub from: Rank,
    pub header: CollectiveHeader,
    pub data: Vec<u8>,
}

#[derive(Clone, Copy)]
pub enum Next {
    /// Send the [header](Context::header) to this rank.
    Write(Rank),
    /// Handle the [unread](Context::take_unread) header with this index, as if it had just come.
    Hear(usize),
    /// Run the [local step](Context::local), which is a part.
    Local,
    /// The collective has its [result](Context::take_result).
    End,
    /// Send the [news](Context::news) to this rank.
    Tell(Rank),
    /// Tell this rank that we will not read the loan of this operation.
    Decline(Rank, u64),
}

/// What to do with the payload of a header.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Take {
    Nothing,
    Merge(Span, Merge),
    /// The payload is a loan, to be read into this span.
    Read(Span),
    /// The payload is a loan that we will not read, of this operation.
    Decline(u64),
}

impl Context {
    pub fn new(id: u64, group: Arc<Group>) -> Self {
        Self {
            id,
            walk: Walk::of(&group),
            group,
            ended: 0,
            unread: Vec::new(),
            obstacle: None,
            untold: Vec::new(),
            has_told_partners: false,
            is_running: false,
            intent: Intent::default(),
            error: None,
            is_refused: false,
            steps: Vec::new(),
            begun: 0,
            legs: 0,
            open: SmallVec::new(),
            parts: 0,
        }
    }

    pub fn group(&self) -> &Arc<Group> {
        &self.group
    }

    /// Headers may come before a split has told us who the members are.
    pub fn set_group(&mut self, group: Arc<Group>) {
        (self.walk, self.group) = (Walk::of(&group), group);
    }

    /// The partners of the walk.
    pub fn partners(&self) -> impl Iterator<Item = Rank> {
        self.walk.partners().map(|place| self.group.member(place))
    }

    /// A partner that has yet to arrive at a meeting.
    pub fn awaited(&self) -> Option<Rank> {
        self.open.first().map(|meeting| meeting.partner)
    }

    #[inline(always)]
    pub fn obstacle(&self) -> Option<&Error> {
        self.obstacle.as_ref().map(|(_, error)| error)
    }

    /// Starts a collective, once the last has ended. With no `steps`, it is a walk without data. A rank that has
    /// failed at the call still takes part, so the others fail too.
    #[inline(always)]
    pub fn begin(&mut self, intent: Intent, steps: Result<Vec<Step>>) {
        (self.is_running, self.intent, self.is_refused) = (true, intent, steps.is_err());
        (self.begun, self.legs) = (0, 0);
        match steps {
            Ok(steps) => (self.steps, self.error) = (steps, None),
            Err(error) => self.error = Some(error),
        }
    }

    /// The caller's next action, or `None` until something else happens.
    #[inline(always)]
    pub fn next_action(&mut self) -> Option<Next> {
        if self.obstacle.is_some() && self.must_stop() {
            return self.stop();
        }
        loop {
            for meeting in &mut self.open {
                let is_from_partner = |unread: &Unread| unread.from == meeting.partner;
                if meeting.stage == Stage::Due {
                    meeting.stage = Stage::Writing;
                    return Some(Next::Write(meeting.partner));
                } else if meeting.stage == Stage::Waiting
                    && let Some(at) = self.unread.iter().position(is_from_partner)
                {
                    return Some(Next::Hear(at));
                }
            }
            if !self.is_running || !self.open.is_empty() || self.parts > 0 {
                return None;
            } else if !self.is_refused && self.begun < self.steps.len() {
                if self.begin_step() {
                    return Some(Next::Local);
                }
            } else if self.legs < self.walk.count() {
                let partner = self.group.member(self.walk.leg(self.legs).partner);
                self.open.push(Meeting { partner, stage: Stage::Due, step: None });
                self.legs += 1;
            } else {
                self.ended += 1;
                return Some(self.end());
            }
        }
    }

    #[inline(always)]
    fn end(&mut self) -> Next {
        (self.is_running, self.steps) = (false, Vec::new());
        Next::End
    }

    /// Begins the next step and those that it joins. Returns true if that is a local step to run.
    #[inline]
    fn begin_step(&mut self) -> bool {
        loop {
            self.begun += 1;
            match self.steps[self.begun - 1] {
                Step::Meet(Meet { partner, is_walk, joins_next, .. }) => {
                    let (partner, step) = (self.group.member(partner), Some(self.begun as u32 - 1));
                    self.open.push(Meeting { partner, stage: Stage::Due, step });
                    self.legs += u32::from(is_walk);
                    if joins_next {
                        continue;
                    }
                }
                Step::Local(_) => self.parts += u32::from(self.error.is_none()),
                Step::Audit if self.intent.is_in_balance() => {}
                Step::Audit => self.refuse(Cause::Unbalanced.into()),
            }
            return self.parts > 0;
        }
    }

    /// The step that [`Next::Local`] stands for. [`Self::on_part_ended`] follows.
    pub fn local(&self) -> Local {
        let Step::Local(local) = self.steps[self.begun - 1] else { unreachable!("it is due") };
        local
    }

    /// The data of a meeting, of which there is none after a failure.
    #[inline(always)]
    fn meet(&self, step: Option<u32>) -> Option<&Meet> {
        match &self.steps[step.filter(|_| self.error.is_none())? as usize] {
            Step::Meet(meet) => Some(meet),
            _ => None,
        }
    }

    #[inline(always)]
    fn meeting(&self, partner: Rank, stage: Stage) -> Option<usize> {
        self.open.iter().position(|meeting| (meeting.partner, meeting.stage) == (partner, stage))
    }

    /// The header that is due to `partner`, if one is, and the data that goes with it.
    #[inline(always)]
    pub fn header(&self, partner: Rank) -> Option<(CollectiveHeader, Span)> {
        let step = self.open[self.meeting(partner, Stage::Writing)?].step;
        let fault = self.error.as_ref().map(|error| Fault::of(error, self.group.rank()));
        let header = CollectiveHeader {
            context: self.id,
            intent: self.intent,
            is_refused: self.is_refused.into(),
            is_lent: 0,
            fault: fault.unwrap_or_default(),
        };
        Some((header, self.meet(step).map_or(Span::default(), |meet| meet.give)))
    }

    /// Records that the transport has taken the header, or that a part waits for the answer to its loan. A rank
    /// that went on sooner might leave with the header unsent.
    #[inline(always)]
    pub fn on_sent(&mut self, partner: Rank) {
        let at = self.meeting(partner, Stage::Writing).expect("the header is due");
        self.open[at].stage = Stage::Waiting;
    }

    /// The next step waits until [`Self::on_part_ended`].
    pub fn add_part(&mut self) {
        self.parts += 1;
    }

    pub fn on_part_ended(&mut self, result: Result<()>) {
        self.parts -= 1;
        result.unwrap_or_else(|error| self.fail(error));
    }

    /// This rank cannot go on with its data.
    #[cold]
    pub fn fail(&mut self, error: Error) {
        self.error.get_or_insert(error);
    }

    #[cold]
    fn refuse(&mut self, error: Error) {
        if !std::mem::replace(&mut self.is_refused, true) {
            self.error = Some(error);
        }
    }

    pub fn take_unread(&mut self, at: usize) -> Unread {
        self.unread.remove(at)
    }

    /// Turns an unread header with the loan `op` into one with the fault that `from` has cancelled the collective.
    /// Returns false if there is none. The caller declines the loan.
    pub fn retract(&mut self, from: Rank, op: u64) -> bool {
        let has_loan = |it: &&mut Unread| {
            it.from == from
                && matches!(Loan::of(&it.header, &it.data), Ok(Some(loan)) if loan.op == op)
        };
        let Some(Unread { header, data, .. }) = self.unread.iter_mut().find(has_loan) else {
            return false;
        };
        let fault = Fault::of(&Cause::Cancelled { rank: from }.into(), from);
        (*header, *data) = (CollectiveHeader { is_lent: 0, fault, ..*header }, Vec::new());
        true
    }

    /// Handles a partner's header. The caller must have carried out every pending action first.
    #[inline(always)]
    pub fn on_header(
        &mut self,
        from: Rank,
        header: CollectiveHeader,
        data: &[u8],
    ) -> Checked<Take> {
        let loan = Loan::of(&header, data)?;
        let Some(at) = self.meeting(from, Stage::Waiting) else {
            return self.keep(Unread { from, header, data: data.into() });
        };
        let step = self.open.swap_remove(at).step;
        if header.intent != self.intent
            || !header.fault.is_none()
            || self.intent.is(Kind::AlltoallUneven)
        {
            self.compare(from, header);
        }
        let (take, merge) = self.meet(step).map(|meet| (meet.take, meet.merge)).unwrap_or_default();
        let len = loan.map_or(data.len() as u64, |loan| loan.source.len);
        if len != take.len() as u64 || (loan.is_some() && len <= super::INLINE as u64) {
            self.fail(
                Cause::Discord { rank: from, why: "sent data of another length".into() }.into(),
            );
        }
        Ok(match (loan, self.error.is_none()) {
            (Some(_), true) => Take::Read(take),
            (Some(loan), false) => Take::Decline(loan.op),
            (None, true) if len > 0 => Take::Merge(take, merge),
            (None, _) => Take::Nothing,
        })
    }

    #[inline(never)]
    fn keep(&mut self, new: Unread) -> Checked<Take> {
        if self.unread.iter().filter(|unread| unread.from == new.from).count() == MOST_UNREAD {
            return Err(Violation("it went ahead in a collective"));
        }
        self.unread.push(new);
        Ok(Take::Nothing)
    }

    #[inline(never)]
    fn compare(
        &mut self,
        from: Rank,
        CollectiveHeader { intent, fault, is_refused, .. }: CollectiveHeader,
    ) {
        if !self.intent.agree(intent) {
            let discord = Cause::Discord { rank: from, why: intent.contrast(self.intent) };
            self.refuse(if fault.is_loss() { fault.error(from) } else { discord.into() });
        } else if is_refused != 0 {
            self.refuse(fault.error(from));
        } else if !fault.is_none() {
            self.fail(fault.error(from));
        }
    }

    /// Whether an obstacle stops the context now. A collective that has had all its meetings still ends.
    #[cold]
    fn must_stop(&self) -> bool {
        let is_meet = |step: &Step| matches!(step, Step::Meet(_));
        let has_met_all = || {
            (self.open.is_empty() && self.legs > 0 && self.legs == self.walk.count())
                && (self.is_refused || !self.steps[self.begun..].iter().any(is_meet))
        };
        self.obstacle.as_ref().is_some_and(|(first, _)| *first <= self.ended)
            && !(self.is_running && has_met_all())
    }

    #[cold]
    fn stop(&mut self) -> Option<Next> {
        if self.is_running && !std::mem::replace(&mut self.has_told_partners, true) {
            self.untold = self.partners().collect();
        }
        // With no leg on record, the collective cannot pass for one that has had all its meetings.
        self.legs = 0;
        self.untold.extend(self.open.drain(..).map(|meeting| meeting.partner));
        while let Some(Unread { from, header, data }) = self.unread.pop() {
            self.untold.push(from);
            if let Ok(Some(loan)) = Loan::of(&header, &data) {
                return Some(Next::Decline(from, loan.op));
            }
        }
        if let Some(rank) = self.untold.pop() {
            self.untold.retain(|&other| other != rank);
            return Some(Next::Tell(rank));
        }
        (self.is_running && self.parts == 0).then(|| {
            self.error = self.obstacle().cloned();
            self.end()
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

    pub fn news(&self) -> Broken {
        let fault = self.obstacle().map(|error| Fault::of(error, self.group.rank()));
        Broken { context: self.id, first: self.ended, fault: fault.unwrap_or_default() }
    }

    /// Records that the collectives from number `first` on cannot end.
    pub fn obstruct(&mut self, first: u64, error: Error) {
        if self.obstacle.as_ref().is_none_or(|(known, _)| first.max(self.ended) < *known) {
            self.obstacle = Some((first, error));
        }
    }

    pub fn on_broken(&mut self, from: Rank, broken: Broken) {
        self.obstruct(broken.first, broken.fault.error(from));
    }

    /// Records that `rank` will send no more headers. That stops only a collective that needs one from it.
    pub fn on_gone(&mut self, rank: Rank, error: &Error) {
        if self.open.iter().any(|meeting| meeting.partner == rank) {
            self.obstruct(self.ended, error.clone());
        }
    }
}

#[cfg(test)]
mod tests;
