//! The steps of one rank in one collective, and the planner that lists them.

use std::ops::Range;

use smallvec::SmallVec;

use super::walk::{Leg, Walk};
use crate::Rank;
use crate::group::Group;
use crate::transport::SHORT_FRAME;
use crate::wire::eager_room;

/// Data of up to this many bytes travels in the header on every transport.
pub const INLINE: usize = eager_room(SHORT_FRAME);

/// One of the buffers of a collective.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Area {
    /// Starts with this rank's contribution, and ends with the result unless there is an `Out`.
    #[default]
    Data,
    Out,
    Scratch,
}

impl Area {
    #[inline]
    pub fn at(self, bytes: Range<usize>) -> Span {
        Span { area: self, start: bytes.start, end: bytes.end }
    }
}

/// Bytes of an area. The default is empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub area: Area,
    pub start: usize,
    pub end: usize,
}

impl Span {
    #[inline]
    pub fn len(self) -> usize {
        self.end - self.start
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.start == self.end
    }

    #[inline]
    pub(super) fn only_if(self, holds: bool) -> Self {
        if holds { self } else { Self::default() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Merge {
    #[default]
    Replace,
    /// Every rank puts the lower places first, and so gets the same bits.
    Fold { is_ours_first: bool },
}

/// A meeting, in which each partner sends the other a header and any data.
///
/// A `take` that is longer than [`INLINE`] replaces, and shares no byte with `give`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Meet {
    /// A place in the group.
    pub partner: Rank,
    pub give: Span,
    pub take: Span,
    pub merge: Merge,
    /// The meeting is the next one of the walk. Others take place only once all ranks agree.
    pub is_walk: bool,
    /// The next step is a meeting with another partner and other bytes, and runs at the same time.
    pub joins_next: bool,
}

/// Merges bytes into another area of the same rank, in rows of `row` bytes that lie `stride` apart there.
#[derive(Clone, Copy, Debug)]
pub struct Local {
    pub from: Span,
    pub to: Span,
    pub row: usize,
    pub stride: usize,
    pub merge: Merge,
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Meet(Meet),
    Local(Local),
    /// This leader has the sum of all [balances](super::Intent::balanced), and checks it.
    Audit,
}

#[derive(Default)]
pub struct Schedule {
    pub steps: Vec<Step>,
    /// Which bytes of this rank's contribution go where in `Data` at the start. Empty if they are in place.
    pub inputs: SmallVec<[(Range<usize>, usize); 1]>,
    /// How long each area must be.
    lens: [usize; 3],
}

impl Schedule {
    #[inline]
    pub fn len_of(&self, area: Area) -> usize {
        self.lens[area as usize]
    }

    #[inline(always)]
    fn cover(&mut self, span: Span) {
        let len = &mut self.lens[span.area as usize];
        *len = if span.is_empty() { *len } else { span.end.max(*len) };
    }
}

/// Lists the steps of one collective. Each algorithm is a method that ends with the [`Schedule`].
pub struct Planner {
    pub(super) walk: Walk,
    /// Whether the legs of `walk` are those of the group's walk.
    is_walking: bool,
    /// Folds run the program's code, which must not happen while a frame is being read.
    folds_apart: bool,
    schedule: Schedule,
}

impl Planner {
    #[inline(always)]
    pub fn new(group: &Group, folds_apart: bool) -> Self {
        let walk = Walk::of(group);
        let schedule =
            Schedule { steps: Vec::with_capacity(walk.count() as usize), ..Schedule::default() };
        Self { walk, is_walking: true, folds_apart, schedule }
    }

    #[inline(always)]
    pub(super) fn finish(self) -> Schedule {
        self.schedule
    }

    /// For an algorithm in which every rank must do its share. If there are teams, their walk goes first, with no data.
    pub(super) fn flatten(&mut self) {
        if self.walk.height > 0 {
            self.walk.legs().for_each(|leg| self.leg(&leg, Meet::default()));
            (self.walk, self.is_walking) = (self.walk.flat(), false);
        }
    }

    /// Adds the next leg of the walk.
    #[inline(always)]
    pub(super) fn leg(&mut self, leg: &Leg, meet: Meet) {
        self.meet(Meet { partner: leg.partner, is_walk: self.is_walking, ..meet });
    }

    /// Adds a meeting. If its `take` cannot land in place, it comes into `Scratch` and is merged from there.
    #[inline(always)]
    pub(super) fn meet(&mut self, meet: Meet) {
        let Meet { give, take, merge, .. } = meet;
        let is_fold = merge != Merge::Replace && !take.is_empty();
        if (is_fold && self.folds_apart) || (take.len() > INLINE && (is_fold || give == take)) {
            self.meet_by_scratch(meet);
        } else if meet.is_walk || !(give.is_empty() && take.is_empty()) {
            self.push(Step::Meet(meet));
        }
    }

    fn meet_by_scratch(&mut self, meet: Meet) {
        let landing = Area::Scratch.at(0..meet.take.len());
        self.push(Step::Meet(Meet { take: landing, merge: Merge::Replace, ..meet }));
        self.local(landing, meet.take, meet.merge);
    }

    pub(super) fn local(&mut self, from: Span, to: Span, merge: Merge) {
        self.spread(Local { from, to, row: from.len(), stride: from.len(), merge });
    }

    pub(super) fn spread(&mut self, local: Local) {
        if !local.from.is_empty() {
            self.push(Step::Local(local));
        }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, step: Step) {
        if let Step::Meet(Meet { give: one, take: other, .. })
        | Step::Local(Local { from: one, to: other, .. }) = step
        {
            self.schedule.cover(one);
            self.schedule.cover(other);
        }
        self.schedule.steps.push(step);
    }

    /// Has `bytes` of this rank's contribution start at `at` in `Data`.
    pub(super) fn input(&mut self, bytes: Range<usize>, at: usize) {
        if !bytes.is_empty() {
            self.schedule.cover(Area::Data.at(at..at + bytes.len()));
            self.schedule.inputs.push((bytes, at));
        }
    }

    /// Drops the start of `Data` as far as no step uses it, so that a rank has room only for what passes through it.
    pub(super) fn trim(&mut self) {
        let Schedule { steps, inputs, lens } = &mut self.schedule;
        let spans = steps.iter_mut().flat_map(|step| match step {
            Step::Meet(Meet { give, take, .. }) => Some([give, take]),
            Step::Local(Local { from, to, .. }) => Some([from, to]),
            Step::Audit => None,
        });
        let spans: Vec<_> =
            spans.flatten().filter(|span| span.area == Area::Data && !span.is_empty()).collect();
        let starts = spans.iter().map(|span| span.start).chain(inputs.iter().map(|input| input.1));
        let unused = starts.min().unwrap_or(0);
        for span in spans {
            (span.start, span.end) = (span.start - unused, span.end - unused);
        }
        inputs.iter_mut().for_each(|input| input.1 -= unused);
        lens[Area::Data as usize] -= unused;
    }
}

/// A meeting in which `span` goes out if we `give`, and comes in if we `take`.
#[inline(always)]
pub(super) fn pass(span: Span, gives: bool, takes: bool) -> Meet {
    Meet { give: span.only_if(gives), take: span.only_if(takes), ..Meet::default() }
}

/// As `pass`, and what comes in is folded.
#[inline(always)]
pub(super) fn fold(leg: &Leg, meet: Meet) -> Meet {
    Meet { merge: Merge::Fold { is_ours_first: leg.is_lower() }, ..meet }
}
