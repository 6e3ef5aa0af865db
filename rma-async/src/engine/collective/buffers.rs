//! The memory of a collective, and the steps that work on it alone.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use rma_core::collective::{Area, Local, Merge, Span};
use rma_core::reduce::Reduce;

use crate::memory::Raw;

/// Folds the second slice into the first, which is the left side if the flag is set.
pub(crate) type CustomFold = Arc<dyn Fn(&mut [u8], &[u8], bool) + Send + Sync>;

/// How a reduction folds.
pub(crate) enum Operator {
    /// It has no scale.
    Builtin(Reduce),
    /// The program's code, which may panic, and never runs under the lock.
    Custom(CustomFold),
}

#[derive(Default)]
pub(crate) struct Buffers {
    areas: [Pieces; 3],
    pub(crate) operator: Option<Operator>,
}

/// A buffer, of which parts may be out on loan.
#[derive(Default)]
struct Pieces {
    /// The piece that starts at zero, and the others with their offsets.
    first: Option<Raw>,
    others: Vec<(usize, Raw)>,
    /// A lost peer may still reach a piece, so the buffer does not come back.
    is_spoiled: bool,
}

impl Pieces {
    /// The piece that has `span`, and the bytes in it.
    #[inline(always)]
    fn find(&mut self, span: Span) -> (&mut Raw, Range<usize>) {
        let has = |(at, piece): &&mut (usize, Raw)| (*at..at + piece.len()).contains(&span.start);
        match self.others.iter_mut().find(has) {
            Some((at, piece)) => (piece, span.start - *at..span.end - *at),
            None => (self.first.as_mut().expect("the bytes are not on loan"), span.start..span.end),
        }
    }

    fn take(&mut self, at: usize) -> Option<Raw> {
        match self.others.iter().position(|other| other.0 == at) {
            Some(index) => Some(self.others.swap_remove(index).1),
            None => self.first.take_if(|_| at == 0),
        }
    }

    fn put(&mut self, at: usize, piece: Raw) {
        if at == 0 { self.first = Some(piece) } else { self.others.push((at, piece)) }
    }

    fn lend(&mut self, span: Span) -> Raw {
        let (piece, Range { start, end }) = self.find(span);
        let tail = (end < piece.len()).then(|| piece.split_off(end));
        let lent = (start > 0).then(|| piece.split_off(start));
        self.others.extend(tail.map(|tail| (span.end, tail)));
        lent.or_else(|| self.take(span.start)).expect("a piece starts there")
    }

    fn give_back(&mut self, span: Span, piece: Option<Raw>) {
        let Some(mut piece) = piece else { return self.is_spoiled = true };
        let join = |head: &mut Raw, tail| assert!(head.join(tail).is_ok(), "they were one");
        self.take(span.end).into_iter().for_each(|tail| join(&mut piece, tail));
        let first = self.first.as_mut().map(|first| (0, first));
        let mut all = first.into_iter().chain(self.others.iter_mut().map(|(at, it)| (*at, it)));
        match all.find(|(at, head)| at + head.len() == span.start) {
            Some((_, head)) => join(head, piece),
            None => self.put(span.start, piece),
        }
    }
}

impl Buffers {
    #[inline]
    pub(crate) fn set(&mut self, area: Area, memory: Raw) {
        self.areas[area as usize].first = Some(memory);
    }

    /// An area that has been set, before any of it is lent.
    #[inline]
    pub(crate) fn get(&mut self, area: Area) -> Option<&mut Raw> {
        self.areas[area as usize].first.as_mut()
    }

    /// The length of the data, as far as it is here.
    pub(super) fn len(&self) -> usize {
        let Pieces { first, others, .. } = &self.areas[Area::Data as usize];
        first.iter().chain(others.iter().map(|(_, piece)| piece)).map(Raw::len).sum()
    }

    #[inline(always)]
    pub(super) fn bytes(&mut self, span: Span) -> Cow<'_, [u8]> {
        if span.is_empty() {
            return Cow::default();
        }
        let (piece, bytes) = self.areas[span.area as usize].find(span);
        piece.gather(bytes)
    }

    /// The bytes of `span`, unless they are scattered.
    pub(super) fn room(&mut self, span: Span) -> Option<&mut [u8]> {
        let (piece, bytes) = self.areas[span.area as usize].find(span);
        piece.is_contiguous().then(|| &mut piece.bytes_mut()[bytes])
    }

    pub(super) fn lend(&mut self, span: Span) -> Raw {
        self.areas[span.area as usize].lend(span)
    }

    pub(super) fn give_back(&mut self, span: Span, piece: Option<Raw>) {
        self.areas[span.area as usize].give_back(span, piece);
    }

    #[inline(always)]
    pub(super) fn merge(&mut self, span: Span, theirs: &[u8], merge: Merge) {
        let (piece, bytes) = self.areas[span.area as usize].find(span);
        apply(piece, bytes, theirs, merge, self.operator.as_ref());
    }

    pub(super) fn runs_program_code(&self, local: &Local) -> bool {
        local.merge != Merge::Replace && matches!(self.operator, Some(Operator::Custom(_)))
    }

    pub(super) fn run(&mut self, Local { from, to, row, stride, merge }: Local) {
        let areas = self.areas.get_disjoint_mut([from.area as usize, to.area as usize]);
        let [(source, bytes), (target, room)] = match areas {
            Ok([source, target]) => [source.find(from), target.find(to)],
            Err(_) => unreachable!("a local step goes from one area to another"),
        };
        for (theirs, at) in source.gather(bytes).chunks(row).zip(room.step_by(stride)) {
            apply(target, at..at + row, theirs, merge, self.operator.as_ref());
        }
    }

    /// Takes the buffer that has the result.
    #[inline(always)]
    pub(super) fn take_result(&mut self) -> Option<Raw> {
        let [data, out, _] = &mut self.areas;
        let result = if out.first.is_some() || out.is_spoiled { out } else { data };
        result.first.take_if(|_| !result.is_spoiled)
    }

    /// Whether anything is left that should not be dropped under the lock.
    #[inline(always)]
    pub(super) fn is_spent(&self) -> bool {
        self.areas.iter().all(|area| area.first.is_none() && !area.is_spoiled)
            && !matches!(self.operator, Some(Operator::Custom(_)))
    }

    /// The custom operator comes as an empty buffer that owns it.
    pub(super) fn into_leftovers(self) -> impl Iterator<Item = Raw> {
        let pieces = self.areas.into_iter().flat_map(|Pieces { first, others, .. }| {
            first.into_iter().chain(others.into_iter().map(|(_, piece)| piece))
        });
        pieces.chain(match self.operator {
            Some(Operator::Custom(fold)) => Some(Raw::owning(fold)),
            _ => None,
        })
    }
}

#[inline(always)]
fn apply(ours: &mut Raw, bytes: Range<usize>, theirs: &[u8], merge: Merge, by: Option<&Operator>) {
    ours.zip(bytes, theirs, |ours, theirs| match (merge, by) {
        (Merge::Fold { is_ours_first }, Some(Operator::Builtin(reduce))) => {
            reduce.fold(ours, theirs, is_ours_first)
        }
        (Merge::Fold { is_ours_first }, Some(Operator::Custom(fold))) => {
            fold(ours, theirs, is_ours_first)
        }
        _ => ours.copy_from_slice(theirs),
    });
}
