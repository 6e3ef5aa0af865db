//! Accumulates, and copies short runs, a vector at a time. Loads and stores are assembly (R1), and the
//! compiler sees only the arithmetic between them.

use std::arch::asm;

use super::copy;
use crate::layout::Row;
use crate::reduce::{Arithmetic, Kernel, Reduce};

/// # Safety
///
/// Each method is called with a pointer to that many bytes, where the processor has such registers.
trait Vector: Copy {
    unsafe fn load(from: *const u8) -> Self;
    unsafe fn store(self, to: *mut u8);
}

macro_rules! vector {
    ($type:ty, $class:ident, $load:literal, $store:literal $(, #[$feature:meta])?) => {
        impl Vector for $type {
            #[inline]
            $(#[$feature])?
            unsafe fn load(from: *const u8) -> Self {
                let vector;
                // SAFETY: by the terms of the trait.
                unsafe { asm!($load, v = out($class) vector, p = in(reg) from, options(nostack, preserves_flags, readonly)) };
                vector
            }

            #[inline]
            $(#[$feature])?
            unsafe fn store(self, to: *mut u8) {
                // SAFETY: by the terms of the trait.
                unsafe { asm!($store, v = in($class) self, p = in(reg) to, options(nostack, preserves_flags)) };
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m128i as Narrow, __m256i as Wide};
#[cfg(target_arch = "x86_64")]
vector!(Narrow, xmm_reg, "movdqu {v}, [{p}]", "movdqu [{p}], {v}");
#[cfg(target_arch = "x86_64")]
vector!(Wide, ymm_reg, "vmovdqu {v}, [{p}]", "vmovdqu [{p}], {v}", #[target_feature(enable = "avx2")]);
#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::uint8x16_t as Narrow;
#[cfg(target_arch = "aarch64")]
vector!(Narrow, vreg, "ldr {v:q}, [{p}]", "str {v:q}, [{p}]");

/// Copies the runs of `row`, from its first side to its second.
///
/// # Safety
///
/// As for [`copy`], of each run.
#[inline(always)]
pub unsafe fn copy_row(from: *const u8, to: *mut u8, row: &Row) {
    #[inline(always)]
    fn each(from: *const u8, to: *mut u8, row: &Row, copy: impl Fn(*const u8, *mut u8)) {
        let (mut from, mut to) =
            (from.wrapping_add(row.offsets[0]), to.wrapping_add(row.offsets[1]));
        for _ in 0..row.count {
            copy(from, to);
            (from, to) = (from.wrapping_add(row.steps[0]), to.wrapping_add(row.steps[1]));
        }
    }
    const WIDTH: usize = size_of::<Narrow>();
    // SAFETY: the caller vouches for each run, and every vector lies within one.
    unsafe {
        let vector =
            |from: *const u8, to: *mut u8, at| Narrow::load(from.add(at)).store(to.add(at));
        // The last of each length overlaps the one before.
        match row.len {
            8 => each(from, to, row, |from, to| copy(from, to, 8)),
            len @ WIDTH..=32 => each(from, to, row, |from, to| {
                [0, len - WIDTH].into_iter().for_each(|at| vector(from, to, at));
            }),
            len @ 33..=64 => each(from, to, row, |from, to| {
                let places = [0, WIDTH, len - 2 * WIDTH, len - WIDTH];
                let vectors = places.map(|at| Narrow::load(from.add(at)));
                vectors.into_iter().zip(places).for_each(|(vector, at)| vector.store(to.add(at)));
            }),
            len => each(from, to, row, |from, to| copy(from, to, len)),
        }
    }
}

/// Made only by [`accumulate`], whose safety conditions it relies on, and with a `V` that the processor has.
struct Sweep<V> {
    target: *mut u8,
    operands: *mut u8,
    len: usize,
    fetches: bool,
    vector: std::marker::PhantomData<V>,
}

impl<V: Vector> Kernel for Sweep<V> {
    #[inline(always)]
    fn run<T: Arithmetic>(self, combine: impl Fn(T, T) -> T) {
        let Self { target, operands, len, fetches, .. } = self;
        let (width, size) = (size_of::<V>(), size_of::<T>());
        let (whole, unrolled) = (len / width * width, len / (4 * width) * (4 * width));
        // SAFETY: every access lies within `len` of the two pointers. A vector is plain bytes, as
        // many as its lanes have, and aligned for them.
        unsafe {
            macro_rules! sweep {
                ($at:expr) => {{
                    let (old, operand) = (V::load(target.add($at)), V::load(operands.add($at)));
                    let mut new = old;
                    let (lanes, others) =
                        ((&raw mut new).cast::<T>(), (&raw const operand).cast::<T>());
                    for lane in 0..width / size {
                        *lanes.add(lane) = combine(*lanes.add(lane), *others.add(lane));
                    }
                    new.store(target.add($at));
                    old
                }};
            }
            let unrolled = if fetches { 0 } else { unrolled };
            for at in (0..unrolled).step_by(4 * width) {
                sweep!(at);
                sweep!(at + width);
                sweep!(at + 2 * width);
                sweep!(at + 3 * width);
            }
            for at in (unrolled..whole).step_by(width) {
                let old = sweep!(at);
                if fetches {
                    old.store(operands.add(at));
                }
            }
            for at in (whole..len).step_by(size) {
                let [mut old, mut operand] = [T::new_zeroed(); 2];
                copy(target.add(at), (&raw mut old).cast(), size);
                copy(operands.add(at), (&raw mut operand).cast(), size);
                let new = combine(old, operand);
                copy((&raw const new).cast(), target.add(at), size);
                if fetches {
                    copy((&raw const old).cast(), operands.add(at), size);
                }
            }
        }
    }
}

/// Combines `len` bytes of `operands` into `target`, with no atomicity of its own. If it `fetches`,
/// the operands are replaced by what the target held.
///
/// # Safety
///
/// As for [`copy`] from `operands` to `target`, and the other way too if it `fetches`. `len` is a
/// whole number of elements.
pub unsafe fn accumulate(
    reduce: Reduce,
    target: *mut u8,
    operands: *mut u8,
    len: usize,
    fetches: bool,
) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide(reduce: Reduce, sweep: Sweep<Wide>) {
            reduce.dispatch(sweep);
        }
        let sweep = Sweep { target, operands, len, fetches, vector: Default::default() };
        // SAFETY: the processor has the feature.
        return unsafe { wide(reduce, sweep) };
    }
    reduce.dispatch(Sweep::<Narrow> { target, operands, len, fetches, vector: Default::default() });
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use zerocopy::IntoBytes;

    use super::*;
    use crate::amo::{Code, Number};

    proptest! {
        #[test]
        fn vectors_of_each_width_atomics_and_folds_give_the_same_bits(
            code in 0u8..10, number in 0u8..6, scale in prop::option::of(0u32..9), fetches: bool,
            words in prop::collection::vec([any::<u64>(); 2], 0..20),
        ) {
            let (code, number) = (Code::from_wire(code).unwrap(), Number::from_wire(number).unwrap());
            let scale = scale.filter(|_| code == Code::Add).map(u64::from);
            let Some(reduce) = Reduce::new(code, number, scale) else { return Ok(()) };
            // Which of two NaNs a sum keeps is up to the compiler.
            let mask = if number.is_float() { !(1 << 62 | 1 << 30) } else { u64::MAX };
            let [old, operands] = [0, 1].map(|side| Vec::from_iter(words.iter().map(|pair| pair[side] & mask)));
            let (mut expected, len, size) = (old.clone(), 8 * old.len(), number.size());
            reduce.fold(expected.as_mut_bytes(), operands.as_bytes(), true);

            for way in 0..3 {
                let (mut new, mut fetched) = (old.clone(), operands.clone());
                let (target, near) = (new.as_mut_ptr().cast::<u8>(), fetched.as_mut_ptr().cast());
                match way {
                    // SAFETY: two vectors of `len` bytes.
                    0 => unsafe { accumulate(reduce, target, near, len, fetches) },
                    1 => reduce.dispatch(Sweep::<Narrow> { target, operands: near, len, fetches, vector: Default::default() }),
                    _ => for (index, operand) in operands.as_bytes().chunks(size).enumerate() {
                        let operand = operand.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
                        // SAFETY: an aligned element of `new`.
                        unsafe { crate::racy::apply(target.add(index * size), reduce.on_word(operand)) };
                    },
                }
                prop_assert_eq!(&new, &expected);
                prop_assert_eq!(&fetched, if fetches && way < 2 { &old } else { &operands });
            }
        }
    }
}
