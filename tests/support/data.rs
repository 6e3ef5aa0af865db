//! Patterns, seeds, and futures that are cut short.
#![allow(dead_code, reason = "each test binary uses a part")]

use std::ops::Range;
use std::task::Poll;

use futures::poll;

/// Bytes that differ with their position and with `salt`, and are never zero.
pub fn pattern(len: usize, salt: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|at| ((at + salt % 251) % 251 + 1) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

#[track_caller]
pub fn assert_pattern(bytes: &[u8], len: usize, salt: usize) {
    assert_eq!(bytes.len(), len);
    assert!(bytes == pattern(len, salt), "{len} bytes are not pattern {salt}");
}

pub fn fill_pages(pages: &mut rma_async::Pages<u8>, salt: usize) {
    let (page_len, data) = (pages.page_len(), pattern(pages.len() * pages.page_len(), salt));
    pages.iter_mut().zip(data.chunks(page_len)).for_each(|(page, data)| page.copy_from_slice(data));
}

pub fn read_pages<'a>(pages: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    pages.collect::<Vec<_>>().concat()
}

pub fn is_zero(bytes: &[u8]) -> bool {
    bytes == vec![0; bytes.len()]
}

/// Polls `future` at most `polls` times.
pub async fn poll_times<F: Future + Unpin>(future: &mut F, polls: usize) -> Option<F::Output> {
    for _ in 0..polls {
        if let Poll::Ready(output) = poll!(&mut *future) {
            return Some(output);
        }
    }
    None
}

/// Drops `value` as a task that panics does. It skips the panic hook, and so prints nothing.
pub fn drop_in_a_panic<T>(value: T) {
    let task = std::panic::AssertUnwindSafe(move || {
        let _held = value;
        std::panic::resume_unwind(Box::new(()))
    });
    let _: Box<_> = std::panic::catch_unwind::<_, ()>(task).unwrap_err();
}

/// The first `count` seeds, or those of `CONFORMANCE_SEEDS=FIRST..END`.
pub fn seeds(count: u64) -> Range<u64> {
    let Ok(chosen) = std::env::var("CONFORMANCE_SEEDS") else { return 0..count };
    let range = chosen.split_once("..").and_then(|(a, b)| Some(a.parse().ok()?..b.parse().ok()?));
    range.filter(|range| !range.is_empty()).expect("CONFORMANCE_SEEDS is a range such as 0..1000")
}

pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound
    }
}
