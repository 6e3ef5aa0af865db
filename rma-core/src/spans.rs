//! A *span* is the part of some memory that a transport registers as a whole, and keeps registered between transfers.
//!
//! A registration pins the pages that its addresses had at that time. So the memory closes it before it gives those pages up.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Weak;

/// A span of the heap stays within aligned windows of this size, so that one registration never takes very long.
const WINDOW: usize = 64 << 20;

/// A transport's registration of a span.
pub trait Registered: Send + Sync {
    /// No later transfer will use it.
    fn close(&self);
}

/// Registers the span that it is given or a part of that, or fails.
pub type Register<'a> = dyn FnMut(Range<usize>) -> Option<Weak<dyn Registered>> + 'a;

/// `range`, grown to multiples of `unit`.
pub fn widen(range: &Range<usize>, unit: usize) -> Range<usize> {
    range.start / unit * unit..range.end.next_multiple_of(unit)
}

/// The registrations of one memory, which are closed when this is dropped.
#[derive(Default)]
pub struct Registrations(Vec<(Range<usize>, Weak<dyn Registered>)>);

impl Registrations {
    pub fn add(&mut self, span: Range<usize>, register: &mut Register<'_>) {
        self.0.retain(|(_, registration)| registration.strong_count() > 0);
        self.0.extend(register(span.clone()).map(|registration| (span, registration)));
    }

    /// Closes those that have any byte of `range`.
    pub fn close(&mut self, range: &Range<usize>) {
        let hit =
            self.0.extract_if(.., |(span, _)| span.start < range.end && range.start < span.end);
        hit.filter_map(|(_, registration)| registration.upgrade()).for_each(|open| open.close());
    }
}

impl Drop for Registrations {
    fn drop(&mut self) {
        self.close(&(0..usize::MAX));
    }
}

/// The ranges of a segment that have pages, each as it was backed. Registering any other byte would give it a page.
#[derive(Default)]
pub struct Backed {
    /// The end of each range, by its start.
    ends: BTreeMap<usize, usize>,
}

impl Backed {
    pub fn insert(&mut self, range: Range<usize>) {
        self.ends.insert(range.start, range.end);
    }

    /// The ranges that have any byte of `range`, the last first.
    fn overlapping(&self, range: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let before = self.ends.range(..range.end).rev().map(|(&start, &end)| start..end);
        before.take_while(|backed| backed.end > range.start)
    }

    pub fn remove(&mut self, range: &Range<usize>) {
        for backed in self.overlapping(range).collect::<Vec<_>>() {
            self.ends.remove(&backed.start);
            let rests = [backed.start..range.start, range.end..backed.end];
            rests.into_iter().filter(|rest| !rest.is_empty()).for_each(|rest| self.insert(rest));
        }
    }

    /// The span of `range`, which is backed.
    pub fn span(&self, range: Range<usize>) -> Range<usize> {
        let window = widen(&range, WINDOW);
        self.overlapping(&range).fold(range.clone(), |span, backed| {
            span.start.min(backed.start).max(window.start)..span.end.max(backed.end).min(window.end)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    use super::*;

    impl Registered for AtomicBool {
        fn close(&self) {
            self.store(true, Relaxed);
        }
    }

    #[test]
    fn a_span_has_only_backed_bytes_and_stays_in_its_window() {
        let mut backed = Backed::default();
        [0..100, 100..300, 300..3 * WINDOW].into_iter().for_each(|range| backed.insert(range));
        assert_eq!(
            [10..20, 90..110, 100..101].map(|it| backed.span(it)),
            [0..100, 0..300, 100..300]
        );
        assert_eq!(backed.span(WINDOW + 1..WINDOW + 2), WINDOW..2 * WINDOW);
        backed.remove(&(50..200));
        assert_eq!([10..20, 250..260].map(|it| backed.span(it)), [0..50, 200..300]);
    }

    #[test]
    fn a_registration_is_closed_with_any_of_its_pages_and_with_its_memory() {
        let (mut all, flags) =
            (Registrations::default(), [(); 2].map(|()| Arc::<AtomicBool>::default()));
        for (span, flag) in [0..10, 10..20].into_iter().zip(&flags) {
            all.add(span, &mut |_| Some(Arc::downgrade(flag) as _));
        }
        all.close(&(9..10));
        assert_eq!(flags.each_ref().map(|flag| flag.load(Relaxed)), [true, false]);
        drop(all);
        assert!(flags[1].load(Relaxed));
    }
}
