//! Puts a peer's frames back in the order in which it sent them.

use std::collections::BTreeMap;

use crate::error::Violation;

/// A transport may deliver a frame this far ahead of an earlier one, and no further.
pub const WINDOW: u32 = 4096;
/// Upper bound on the total bytes of the frames that are early.
const MOST_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Resequencer {
    next: u32,
    early: BTreeMap<u32, Box<[u8]>>,
    early_bytes: usize,
}

impl Resequencer {
    /// Whether `frame` is due now. If it is early, a copy is kept for [`Self::take_due`].
    #[inline(always)]
    pub fn admit(&mut self, sequence: u32, frame: &[u8]) -> Result<bool, Violation> {
        if sequence == self.next {
            self.advance();
            return Ok(true);
        }
        self.keep(sequence, frame).map(|()| false)
    }

    fn keep(&mut self, sequence: u32, frame: &[u8]) -> Result<(), Violation> {
        self.early_bytes += frame.len();
        if sequence.wrapping_sub(self.next) > WINDOW
            || self.early_bytes > MOST_BYTES
            || self.early.insert(sequence, frame.into()).is_some()
        {
            return Err(Violation("it sent a frame out of sequence"));
        }
        Ok(())
    }

    /// The number of the frame that is due.
    pub fn due(&self) -> u32 {
        self.next
    }

    /// The number of the frame that is due, if no later frame has arrived early.
    #[inline(always)]
    pub fn next_if_none_early(&self) -> Option<u32> {
        self.early.is_empty().then_some(self.next)
    }

    /// Moves past the frame that is due.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.next = self.next.wrapping_add(1);
    }

    #[inline(always)]
    pub fn take_due(&mut self) -> Option<Box<[u8]>> {
        (!self.early.is_empty()).then_some(())?;
        let frame = self.early.remove(&self.next)?;
        self.early_bytes -= frame.len();
        self.advance();
        Some(frame)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn early_frames_wait_their_turn_across_the_wrap() {
        let mut order = Resequencer { next: u32::MAX, ..Default::default() };
        assert_eq!(order.admit(1, b"c"), Ok(false));
        assert_eq!(order.admit(0, b"b"), Ok(false));
        assert_eq!(order.take_due(), None);
        assert_eq!(order.admit(u32::MAX, b"a"), Ok(true));
        assert_eq!(*order.take_due().unwrap(), *b"b");
        assert_eq!(*order.take_due().unwrap(), *b"c");
        assert_eq!(order.next_if_none_early(), Some(2));
    }

    #[test]
    fn only_the_bytes_that_still_wait_count_against_the_limit() {
        let (mut order, frame) = (Resequencer::default(), vec![0; MOST_BYTES / 2]);
        assert_eq!(order.admit(1, &frame), Ok(false));
        assert_eq!(order.admit(0, b""), Ok(true));
        assert!(order.take_due().is_some());
        assert_eq!([3, 4].map(|sequence| order.admit(sequence, &frame)), [Ok(false); 2]);
        assert!(order.admit(5, b"a").is_err());
    }

    #[test]
    fn repeats_and_leaps_are_violations() {
        let mut order = Resequencer::default();
        assert_eq!(order.admit(0, b""), Ok(true));
        assert!(order.admit(0, b"").is_err());
        assert!(order.admit(WINDOW + 2, b"").is_err());
        assert_eq!(order.admit(5, b""), Ok(false));
        assert!(order.admit(5, b"").is_err());
    }
}
