//! Atomic operations on single words.

use std::task::Poll;

use rma_core::amo::Code;
use rma_core::error::Result;
use rma_core::transport::Direction;

use super::Remote;
use crate::engine::rma::Fetched;
use crate::finish::Wait;
use crate::operation::{Entry, Operation};
use crate::word::{Integer, Word, amo, from_bits, to_bits};

/// Turns the old bits of a word, and those that were expected, into an operation's result.
trait Reading<R> {
    fn read(old: u64, expected: u64) -> R;

    fn finish(wait: Wait<'_, '_>) -> Poll<Result<R>> {
        wait.map(|Fetched { old, expected }, _| Self::read(old, expected))
    }
}

struct Old;

struct Nothing;

struct Exchanged;

impl<T: Word> Reading<T> for Old {
    #[inline(always)]
    fn read(old: u64, _: u64) -> T {
        from_bits(old)
    }
}

impl Reading<()> for Nothing {
    fn read(_: u64, _: u64) {}
}

impl<T: Word> Reading<std::result::Result<T, T>> for Exchanged {
    #[inline(always)]
    fn read(old: u64, expected: u64) -> std::result::Result<T, T> {
        if old == expected { Ok(from_bits(old)) } else { Err(from_bits(old)) }
    }
}

macro_rules! fetching {
    ($($(#[$doc:meta])* $name:ident: $code:ident;)*) => {$(
        $(#[$doc])*
        /// Gives the value that was there before.
        ///
        /// # Cancel safety
        ///
        /// The operation is applied all the same.
        #[inline(always)]
        pub fn $name(&self, offset: usize, value: T) -> Operation<T> {
            self.atomic::<Old, _>(offset, Code::$code, to_bits(value), 0)
        }
    )*};
}

/// All atomics and accumulates on an element are atomic against each other, from every rank and from the owner, and
/// sequentially consistent once awaited. They are not atomic against put and get.
impl<T: Word> Remote<T> {
    /// Atomically reads the element at `offset`. This one works on a read-only region too.
    ///
    /// # Cancel safety
    ///
    /// The result is discarded.
    #[inline(always)]
    pub fn load(&self, offset: usize) -> Operation<T> {
        self.atomic::<Old, _>(offset, Code::Load, 0, 0)
    }

    /// Atomically writes the element at `offset`.
    ///
    /// # Cancel safety
    ///
    /// The operation is applied all the same.
    #[inline(always)]
    pub fn store(&self, offset: usize, value: T) -> Operation<()> {
        self.atomic::<Nothing, _>(offset, Code::Swap, to_bits(value), 0)
    }

    /// Atomically writes `new` at `offset` if the bits there are those of `current`. As in the
    /// standard library, gives the value that was there before: `Ok` if it was replaced, else `Err`.
    ///
    /// # Cancel safety
    ///
    /// The operation is applied all the same.
    #[inline(always)]
    pub fn compare_exchange(
        &self,
        offset: usize,
        current: T,
        new: T,
    ) -> Operation<std::result::Result<T, T>> {
        self.atomic::<Exchanged, _>(offset, Code::CompareExchange, to_bits(new), to_bits(current))
    }

    fetching! {
        /// Atomically replaces the element at `offset`.
        swap: Swap;
        /// Atomically adds to the element at `offset`. Integers wrap.
        fetch_add: Add;
        /// Atomically lowers the element at `offset` to `value`. Of a NaN and a number, the number stays.
        fetch_min: Min;
        /// Atomically raises the element at `offset` to `value`. Of a NaN and a number, the number stays.
        fetch_max: Max;
    }

    #[inline(always)]
    fn atomic<How: Reading<R>, R>(
        &self,
        offset: usize,
        code: Code,
        operand: u64,
        expected: u64,
    ) -> Operation<R> {
        let amo = amo::<T>(code, operand, expected);
        match self.apply_inline(offset, amo) {
            Some(old) => self.ready(Direction::Read, How::read(old, expected)),
            None => {
                Operation::waiting(self.enter_atomic(offset, code, operand, expected), How::finish)
            }
        }
    }

    #[inline(never)]
    fn enter_atomic(&self, offset: usize, code: Code, operand: u64, expected: u64) -> Entry {
        self.count(size_of::<T>());
        let amo = amo::<T>(code, operand, expected);
        let id = self.lock_in_order().rma().start_atomic(self.site(offset, 1), amo);
        Entry::new(self.handle(), id)
    }
}

impl<T: Integer> Remote<T> {
    fetching! {
        /// Atomically applies a bitwise and to the element at `offset`.
        fetch_and: And;
        /// Atomically applies a bitwise or to the element at `offset`.
        fetch_or: Or;
        /// Atomically applies a bitwise exclusive or to the element at `offset`.
        fetch_xor: Xor;
    }
}
