//! Holds back the unfinished line of one stream. No I/O, no clock.

use std::mem;
use std::time::Duration;

/// An unfinished line, such as a prompt, is released after this much silence.
const PAUSE: Duration = Duration::from_millis(200);
/// One that keeps growing, such as a progress bar, is released at this age.
const MAX_AGE: Duration = Duration::from_secs(1);
const MAX_LINE: usize = 1 << 20;

#[derive(Default)]
pub struct Lines {
    held: Vec<u8>,
    first_byte: Duration,
    last_byte: Duration,
}

impl Lines {
    /// Gives the bytes to write now.
    pub fn push(&mut self, bytes: &[u8], now: Duration) -> Vec<u8> {
        let whole = match bytes.iter().rposition(|&byte| byte == b'\n') {
            Some(newline) => newline + 1,
            None if self.held.len() + bytes.len() >= MAX_LINE => bytes.len(),
            None => 0,
        };
        let mut ready = vec![];
        if whole > 0 {
            ready = self.take();
            ready.extend_from_slice(&bytes[..whole]);
        }
        if self.held.is_empty() {
            self.first_byte = now;
        }
        self.last_byte = now;
        self.held.extend_from_slice(&bytes[whole..]);
        ready
    }

    /// When to stop waiting for the rest of the line.
    pub fn deadline(&self) -> Option<Duration> {
        (!self.held.is_empty()).then(|| (self.last_byte + PAUSE).min(self.first_byte + MAX_AGE))
    }

    pub fn take(&mut self) -> Vec<u8> {
        mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_lines_pass_at_once() {
        let mut lines = Lines::default();
        assert_eq!(lines.push(b"a", Duration::ZERO), b"");
        assert_eq!(lines.push(b"b\nc\nd", Duration::ZERO), b"ab\nc\n");
        assert_eq!(lines.deadline(), Some(PAUSE));
        assert_eq!(lines.push(b"\n", Duration::ZERO), b"d\n");
        assert_eq!(lines.deadline(), None);
    }

    #[test]
    fn a_growing_line_is_held_for_bounded_time_and_space() {
        let mut lines = Lines::default();
        lines.push(b".", Duration::ZERO);
        lines.push(b".", MAX_AGE - PAUSE / 2);
        assert_eq!(lines.deadline(), Some(MAX_AGE));
        assert_eq!(lines.push(&vec![b'.'; MAX_LINE], MAX_AGE).len(), MAX_LINE + 2);
    }
}
