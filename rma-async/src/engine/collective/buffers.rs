//! The memory of a collective, and the steps that work on it alone.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use rma_core::amo::{Code, Number};
use rma_core::collective::{Area, Local, Merge, Span};
use rma_core::packet::copy_short;
use rma_core::reduce::Reduce;

use crate::engine::base::Base;
use crate::memory::Raw;

/// Folds the second slice into the first, which is the left side if the flag is set.
type Fold = dyn Fn(&mut [u8], &[u8], bool) + Send + Sync;

/// The program's code, which may panic, and never runs under the lock.
pub(crate) type CustomFold = Arc<Box<Fold>>;

/// Every call moves this a few times, so it is small.
#[derive(Default)]
pub(crate) struct Buffers {
    /// Each area, or while parts of it are on loan the piece that it starts with.
    areas: [Option<Raw>; 3],
    loose: Option<Box<Loose>>,
    pub(crate) custom: Option<CustomFold>,
    pub(crate) builtin: Option<(Code, Number)>,
}

/// What the loans of a collective have left of its areas.
#[derive(Default)]
struct Loose {
    /// The pieces that start at a later offset.
    pieces: Vec<(Area, usize, Raw)>,
    /// The areas of which a lost peer may still reach a piece, and which do not come back.
    spoiled: Vec<Area>,
}

impl Buffers {
    #[inline(always)]
    pub(crate) fn set(&mut self, area: Area, memory: Raw) {
        self.areas[area as usize] = Some(memory);
    }

    /// An area that has been set, before any of it is lent.
    #[inline(always)]
    pub(crate) fn get(&mut self, area: Area) -> Option<&mut Raw> {
        self.areas[area as usize].as_mut()
    }

    /// The bytes of `Data` that are here.
    pub(super) fn len(&self) -> usize {
        let later =
            self.loose.iter().flat_map(|loose| &loose.pieces).filter(|piece| piece.0 == Area::Data);
        self.areas[Area::Data as usize]
            .iter()
            .chain(later.map(|piece| &piece.2))
            .map(Raw::len)
            .sum()
    }

    /// The piece that has `span`, and the bytes in it.
    #[inline(always)]
    fn find(&mut self, span: Span) -> (&mut Raw, Range<usize>) {
        let has = |(area, at, piece): &&mut (Area, usize, Raw)| {
            *area == span.area && (*at..at + piece.len()).contains(&span.start)
        };
        match self.loose.as_mut().and_then(|loose| loose.pieces.iter_mut().find(has)) {
            Some((_, at, piece)) => (piece, span.start - *at..span.end - *at),
            None => {
                let first = self.areas[span.area as usize].as_mut();
                (first.expect("the bytes are not on loan"), span.start..span.end)
            }
        }
    }

    /// Takes the piece of `area` that starts `at` that offset.
    fn take(&mut self, area: Area, at: usize) -> Option<Raw> {
        let pieces = &mut self.loose.get_or_insert_default().pieces;
        match pieces.iter().position(|piece| (piece.0, piece.1) == (area, at)) {
            Some(index) => Some(pieces.swap_remove(index).2),
            None => self.areas[area as usize].take_if(|_| at == 0),
        }
    }

    pub(super) fn lend(&mut self, span: Span) -> Raw {
        let (piece, Range { start, end }) = self.find(span);
        let tail = (end < piece.len()).then(|| (span.area, span.end, piece.split_off(end)));
        let lent = (start > 0).then(|| piece.split_off(start));
        self.loose.get_or_insert_default().pieces.extend(tail);
        lent.or_else(|| self.take(span.area, span.start)).expect("a piece starts there")
    }

    pub(super) fn give_back(&mut self, Span { area, start, end }: Span, piece: Option<Raw>) {
        let Some(mut piece) = piece else {
            return self.loose.get_or_insert_default().spoiled.push(area);
        };
        let join = |head: &mut Raw, tail| assert!(head.join(tail).is_ok(), "they were one");
        self.take(area, end).into_iter().for_each(|tail| join(&mut piece, tail));
        let (first, pieces) =
            (&mut self.areas[area as usize], &mut self.loose.get_or_insert_default().pieces);
        let later =
            pieces.iter_mut().filter(|piece| piece.0 == area).map(|(_, at, piece)| (*at, piece));
        match first
            .iter_mut()
            .map(|first| (0, first))
            .chain(later)
            .find(|(at, head)| at + head.len() == start)
        {
            Some((_, head)) => join(head, piece),
            None if start == 0 => *first = Some(piece),
            None => pieces.push((area, start, piece)),
        }
    }

    #[inline(always)]
    pub(super) fn bytes(&mut self, span: Span) -> Cow<'_, [u8]> {
        if span.is_empty() {
            return Cow::default();
        }
        let (piece, bytes) = self.find(span);
        piece.gather(bytes)
    }

    /// The bytes of `span`, unless they are scattered.
    pub(super) fn room(&mut self, span: Span) -> Option<&mut [u8]> {
        let (piece, bytes) = self.find(span);
        piece.is_contiguous().then(|| &mut piece.bytes_mut()[bytes])
    }

    /// Merges the data of a header, which no custom fold does.
    #[inline(always)]
    pub(super) fn merge(&mut self, span: Span, theirs: &[u8], merge: Merge) {
        let builtin = self.builtin;
        let (piece, bytes) = self.find(span);
        piece.zip(bytes, theirs, |ours, theirs| apply(ours, theirs, merge, builtin, None));
    }

    pub(super) fn runs_program_code(&self, local: &Local) -> bool {
        local.merge != Merge::Replace && self.custom.is_some()
    }

    /// Runs a local step, when nothing is on loan.
    pub(super) fn run(&mut self, Local { from, to, row, stride, merge }: Local) {
        let Ok([Some(source), Some(target)]) =
            self.areas.get_disjoint_mut([from.area as usize, to.area as usize])
        else {
            unreachable!("a local step goes from one area to another")
        };
        let apply = |ours: &mut _, theirs: &_| {
            apply(ours, theirs, merge, self.builtin, self.custom.as_ref())
        };
        for (theirs, at) in
            source.gather(from.start..from.end).chunks(row).zip((to.start..).step_by(stride))
        {
            target.zip(at..at + row, theirs, apply);
        }
    }

    /// Takes the buffer that has the result, and hands all else to `base`, which drops it with no lock held.
    #[inline(always)]
    pub(super) fn finish(&mut self, base: &mut Base) -> Option<Raw> {
        if let Self { areas: [data, None, None], loose: None, custom: None, .. } = self {
            return data.take();
        }
        self.finish_with_leftovers(base)
    }

    fn finish_with_leftovers(&mut self, base: &mut Base) -> Option<Raw> {
        let Self { mut areas, loose, custom, .. } = std::mem::take(self);
        let Loose { pieces, spoiled } = loose.map(|loose| *loose).unwrap_or_default();
        let has_out = areas[Area::Out as usize].is_some() || spoiled.contains(&Area::Out);
        let area = if has_out { Area::Out } else { Area::Data };
        let result = areas[area as usize].take_if(|_| !spoiled.contains(&area));
        let left = areas.into_iter().chain(pieces.into_iter().map(|piece| Some(piece.2)));
        left.chain([custom.map(Raw::owning)]).for_each(|left| base.free(left));
        result
    }
}

#[inline(always)]
fn apply(
    ours: &mut [u8],
    theirs: &[u8],
    merge: Merge,
    builtin: Option<(Code, Number)>,
    custom: Option<&CustomFold>,
) {
    match (merge, builtin, custom) {
        (Merge::Fold { is_ours_first }, Some((code, number)), _) => {
            Reduce { code, number, scale: None }.fold(ours, theirs, is_ours_first)
        }
        (Merge::Fold { is_ours_first }, _, Some(fold)) => fold(ours, theirs, is_ours_first),
        _ => copy_short(ours, theirs),
    }
}
