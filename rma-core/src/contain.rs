//! Keeps a panic in the program's code from unwinding through ours.
//!
//! Wakers, subscribers and the owners of memory are called in the middle of steps that decide who may
//! touch what. If one of them panics, the panic hook reports it and the step goes on.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `call`. Returns `None` if it panics.
#[inline]
pub fn contain<R>(call: impl FnOnce() -> R) -> Option<R> {
    // Dropping the payload could panic again.
    catch_unwind(AssertUnwindSafe(call)).map_err(std::mem::forget).ok()
}

/// Logs a `tracing` event at the given level, and [contains](contain) a panic of the subscriber.
#[doc(hidden)]
#[macro_export]
macro_rules! log {
    ($level:ident, $($event:tt)*) => {{
        $crate::contain::contain(|| tracing::$level!($($event)*));
    }};
}

/// A warning that the user must see. It goes to standard error in a program that keeps no log.
#[macro_export]
macro_rules! alert {
    ($($text:tt)*) => {{
        let text = format!($($text)*);
        if $crate::contain::contain(|| tracing::enabled!(tracing::Level::WARN)) == Some(true) {
            $crate::log!(warn, "{text}");
        } else {
            let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("{text}\n").as_bytes());
        }
    }};
}

/// A value of the program's whose drop is [contained](contain).
pub struct Contained<T>(Option<T>);

impl<T> Contained<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }

    pub fn get(&self) -> &T {
        self.0.as_ref().expect("it is taken only as it is dropped")
    }
}

impl<T> Drop for Contained<T> {
    fn drop(&mut self) {
        contain(|| self.0 = None);
    }
}
