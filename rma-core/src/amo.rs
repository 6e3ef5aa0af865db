//! Atomic memory operations as data, so that they can travel in a frame.

use crate::reduce::{Arithmetic, with_number};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Load,
    Swap,
    CompareExchange,
    Add,
    And,
    Or,
    Xor,
    Min,
    Max,
    Product,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    U32,
    I32,
    F32,
    U64,
    I64,
    F64,
}

impl Code {
    #[inline(always)]
    pub fn from_wire(code: u8) -> Option<Self> {
        use Code::*;
        [Load, Swap, CompareExchange, Add, And, Or, Xor, Min, Max, Product]
            .get(code as usize)
            .copied()
    }

    /// The operation's name as a reduction.
    pub fn name(self) -> &'static str {
        ["load", "replace", "compare-exchange", "sum", "and", "or", "xor", "min", "max", "product"]
            [self as usize]
    }
}

impl Number {
    #[inline(always)]
    pub fn from_wire(number: u8) -> Option<Self> {
        use Number::*;
        [U32, I32, F32, U64, I64, F64].get(number as usize).copied()
    }

    #[inline(always)]
    pub fn size(self) -> usize {
        if matches!(self, Self::U32 | Self::I32 | Self::F32) { 4 } else { 8 }
    }

    #[inline(always)]
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }
}

/// One operation on one word. Values are bit patterns, zero-extended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Amo {
    pub code: Code,
    pub number: Number,
    pub operand: u64,
    /// Used by [`Code::CompareExchange`] alone.
    pub expected: u64,
}

impl Amo {
    #[inline(always)]
    pub fn writes(self) -> bool {
        self.code != Code::Load
    }

    /// The new value, for the operations that need a compare-exchange loop.
    #[inline]
    pub(crate) fn combine(self, old: u64) -> u64 {
        with_number!(self.number, T => {
            T::from_word(old).combine(self.code, T::from_word(self.operand)).to_word()
        })
    }
}
