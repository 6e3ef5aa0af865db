//! Atomic memory operations as data, so that they can travel in a frame.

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
    pub fn from_wire(code: u32) -> Option<Self> {
        use Code::*;
        [Load, Swap, CompareExchange, Add, And, Or, Xor, Min, Max]
            .into_iter()
            .find(|c| *c as u32 == code)
    }
}

impl Number {
    pub fn from_wire(number: u32) -> Option<Self> {
        use Number::*;
        [U32, I32, F32, U64, I64, F64].into_iter().find(|n| *n as u32 == number)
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
        macro_rules! pick {
            ($from_bits:expr, $add:expr) => {{
                let (a, b) = ($from_bits(old), $from_bits(self.operand));
                match self.code {
                    Code::Min => a.min(b),
                    Code::Max => a.max(b),
                    _ => $add(a, b),
                }
            }};
        }
        match self.number {
            Number::U32 => pick!(|bits| bits as u32, u32::wrapping_add).into(),
            Number::I32 => (pick!(|bits| bits as i32, i32::wrapping_add) as u32).into(),
            Number::F32 => {
                pick!(|bits| f32::from_bits(bits as u32), std::ops::Add::add).to_bits().into()
            }
            Number::U64 => pick!(|bits: u64| bits, u64::wrapping_add),
            Number::I64 => pick!(|bits| bits as i64, i64::wrapping_add) as u64,
            Number::F64 => pick!(f64::from_bits, std::ops::Add::add).to_bits(),
        }
    }
}
