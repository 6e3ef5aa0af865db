//! The arithmetic of accumulates and reductions, written once for words, vectors and collectives.

use crate::amo::{Amo, Code, Number};

/// How each element of a slice is combined with its target element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reduce {
    /// Never `Load` or `CompareExchange`. `Swap` replaces.
    pub code: Code,
    pub number: Number,
    /// In a scaled sum, the bits of the factor by which operands are first multiplied.
    pub scale: Option<u64>,
}

pub trait Arithmetic:
    Copy + zerocopy::FromBytes + zerocopy::IntoBytes + zerocopy::Immutable
{
    fn from_word(bits: u64) -> Self;
    fn to_word(self) -> u64;
    /// `self` is the old value. Integers wrap, and of a NaN and a number, `Min` and `Max` keep the number.
    fn combine(self, code: Code, operand: Self) -> Self;
}

macro_rules! arithmetic {
    ($($type:ty: $bits:ty, $add:path, $mul:path;)*) => {$(
        impl Arithmetic for $type {
            #[inline(always)]
            fn from_word(bits: u64) -> Self {
                Self::from_ne_bytes((bits as $bits).to_ne_bytes())
            }

            #[inline(always)]
            fn to_word(self) -> u64 {
                <$bits>::from_ne_bytes(self.to_ne_bytes()).into()
            }

            #[inline(always)]
            #[allow(clippy::eq_op, reason = "it finds a NaN, in a way that integers have too")]
            fn combine(self, code: Code, operand: Self) -> Self {
                match code {
                    Code::Add => $add(self, operand),
                    Code::Product => $mul(self, operand),
                    Code::Min => if (operand < self) | (self != self) { operand } else { self },
                    Code::Max => if (operand > self) | (self != self) { operand } else { self },
                    Code::And => Self::from_word(self.to_word() & operand.to_word()),
                    Code::Or => Self::from_word(self.to_word() | operand.to_word()),
                    Code::Xor => Self::from_word(self.to_word() ^ operand.to_word()),
                    Code::Load | Code::Swap | Code::CompareExchange => operand,
                }
            }
        }
    )*};
}

arithmetic! {
    u32: u32, u32::wrapping_add, u32::wrapping_mul;
    i32: u32, i32::wrapping_add, i32::wrapping_mul;
    f32: u32, std::ops::Add::add, std::ops::Mul::mul;
    u64: u64, u64::wrapping_add, u64::wrapping_mul;
    i64: u64, i64::wrapping_add, i64::wrapping_mul;
    f64: u64, std::ops::Add::add, std::ops::Mul::mul;
}

/// Evaluates `$body` with `$T` as the type that `$number` stands for.
macro_rules! with_number {
    ($number:expr, $T:ident => $body:expr) => {
        with_number!(@ $number, $T, $body, U32 u32, I32 i32, F32 f32, U64 u64, I64 i64, F64 f64)
    };
    (@ $number:expr, $T:ident, $body:expr, $($name:ident $type:ty),*) => {
        match $number {
            $($crate::amo::Number::$name => {
                type $T = $type;
                $body
            })*
        }
    };
}
pub(crate) use with_number;

/// A loop over elements, which is compiled once for each type and operation.
pub(crate) trait Kernel {
    fn run<T: Arithmetic>(self, combine: impl Fn(T, T) -> T);
}

impl Reduce {
    /// Checks what came from a peer.
    pub fn new(code: Code, number: Number, scale: Option<u64>) -> Option<Self> {
        let is_valid = !matches!(code, Code::Load | Code::CompareExchange)
            && (scale.is_none() || code == Code::Add);
        is_valid.then_some(Self { code, number, scale })
    }

    #[inline(always)]
    pub(crate) fn dispatch(self, kernel: impl Kernel) {
        macro_rules! among {
            ($T:ty, $($code:ident),*) => {
                match (self.code, self.scale.map(<$T>::from_word)) {
                    (_, Some(scale)) => kernel.run(|old: $T, operand| {
                        old.combine(Code::Add, scale.combine(Code::Product, operand))
                    }),
                    $((Code::$code, _) => kernel.run(|old: $T, operand| old.combine(Code::$code, operand)),)*
                    _ => kernel.run(|_, operand: $T| operand),
                }
            };
        }
        with_number!(self.number, T => among!(T, Add, Product, Min, Max, And, Or, Xor))
    }

    /// The atomic that applies this reduction, with `operand`, to one word.
    #[inline(always)]
    pub fn on_word(self, operand: u64) -> Amo {
        let Self { code, number, scale } = self;
        let operand = scale.map_or(operand, |scale| {
            Amo { code: Code::Product, number, operand, expected: 0 }.combine(scale)
        });
        Amo { code, number, operand, expected: 0 }
    }

    /// Multiplies `elements` by the scale, if there is one.
    #[inline]
    pub fn scale(self, elements: &mut [u8]) {
        if self.scale.is_some() {
            let size = self.number.size();
            for element in elements.chunks_exact_mut(size) {
                let mut word = [0; 8];
                word[..size].copy_from_slice(element);
                let scaled = self.on_word(u64::from_le_bytes(word)).operand;
                element.copy_from_slice(&scaled.to_le_bytes()[..size]);
            }
        }
    }

    /// The bits of the element that leaves any other as it is. A replacement has none, and gets zero.
    pub fn identity(self) -> u64 {
        with_number!(self.number, T => match self.code {
            Code::Product => (1 as T).to_word(),
            Code::Min => (f64::INFINITY as T).to_word(),
            Code::Max => (f64::NEG_INFINITY as T).to_word(),
            Code::And => T::from_word(u64::MAX).to_word(),
            _ => 0,
        })
    }

    /// Combines `operands` into `elements`, which are the left side if they `are_first`. Equal inputs give equal
    /// bits, on every rank.
    #[inline(never)]
    pub fn fold(self, elements: &mut [u8], operands: &[u8], are_first: bool) {
        struct Fold<'a>(&'a mut [u8], &'a [u8], bool);

        impl Kernel for Fold<'_> {
            #[inline(always)]
            fn run<T: Arithmetic>(self, combine: impl Fn(T, T) -> T) {
                let read = |bytes: &[u8]| T::read_from_bytes(bytes).expect("it is one element");
                let operands = self.1.chunks_exact(size_of::<T>());
                for (element, operand) in self.0.chunks_exact_mut(size_of::<T>()).zip(operands) {
                    let (ours, theirs) = (read(element), read(operand));
                    let (left, right) = if self.2 { (ours, theirs) } else { (theirs, ours) };
                    element.copy_from_slice(combine(left, right).as_bytes());
                }
            }
        }

        self.dispatch(Fold(elements, operands, are_first));
    }
}
