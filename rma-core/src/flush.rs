//! Tracks when all the operations that started before a flush have ended, regardless of later ones.

use std::collections::VecDeque;

/// The operations between two flushes.
struct Epoch<W> {
    open: usize,
    waiter: W,
}

pub struct Flushes<W> {
    /// Epochs that a flush has ended, oldest first.
    ended: VecDeque<Epoch<W>>,
    /// The number of the first epoch in `ended`, or of the current epoch if `ended` is empty.
    first: u64,
    /// Unfinished operations of the current epoch.
    open: usize,
}

impl<W> Default for Flushes<W> {
    fn default() -> Self {
        Self { ended: VecDeque::new(), first: 0, open: 0 }
    }
}

impl<W> Flushes<W> {
    /// Counts a new operation, and returns the epoch to pass to [`Self::end`].
    pub fn begin(&mut self) -> u64 {
        self.open += 1;
        self.first + self.ended.len() as u64
    }

    pub fn end(&mut self, epoch: u64) {
        *self
            .ended
            .get_mut((epoch - self.first) as usize)
            .map_or(&mut self.open, |epoch| &mut epoch.open) -= 1;
    }

    pub fn flush(&mut self, waiter: W) {
        self.ended.push_back(Epoch { open: std::mem::take(&mut self.open), waiter });
    }

    /// The next waiter that has nothing left to wait for.
    pub fn take_flushed(&mut self) -> Option<W> {
        self.ended.front().filter(|epoch| epoch.open == 0)?;
        self.first += 1;
        self.ended.pop_front().map(|epoch| epoch.waiter)
    }

    pub fn is_idle(&self) -> bool {
        self.open == 0 && self.ended.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flush_waits_for_earlier_operations_and_not_for_later_ones() {
        let mut flushes = Flushes::default();
        let a = flushes.begin();
        flushes.flush('x');
        let b = flushes.begin();
        flushes.flush('y');
        let c = flushes.begin();
        flushes.end(b);
        assert_eq!(flushes.take_flushed(), None);
        flushes.end(a);
        assert_eq!([(); 3].map(|()| flushes.take_flushed()), [Some('x'), Some('y'), None]);
        assert!(!flushes.is_idle());
        flushes.end(c);
        assert!(flushes.is_idle());
    }
}
