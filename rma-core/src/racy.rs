//! Every access to memory that another thread or process may be using at the same moment.
//!
//! R1. Such memory is never behind a reference, and the compiler never sees it being copied: the
//!     copy is inline assembly. To the abstract machine that is a series of relaxed atomic byte
//!     accesses, so a race tears the value and does nothing worse.
//! R2. Elements are plain old data, so a torn value is still a valid one.
//! R3. A copy is ordered only by the release and acquire operations that the caller puts around it.
#![allow(unsafe_code)]

mod vectors;

use std::arch::asm;
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

pub use vectors::{accumulate, copy_row};

use crate::amo::{Amo, Code};

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("only Linux on x86-64 and aarch64 is supported");

unsafe extern "C" {
    fn memcpy(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void;
    fn memset(to: *mut c_void, byte: c_int, len: usize) -> *mut c_void;
}

/// Calls a C function of three integer arguments, without letting the compiler see which function it is.
macro_rules! call_opaque {
    ($function:expr, $a:expr, $b:expr, $c:expr) => {
        #[cfg(target_arch = "x86_64")]
        asm!("call rax", in("rax") $function, in("rdi") $a, in("rsi") $b, in("rdx") $c, clobber_abi("C"));
        #[cfg(target_arch = "aarch64")]
        asm!("blr x16", in("x16") $function, in("x0") $a, in("x1") $b, in("x2") $c, clobber_abi("C"));
    };
}

/// Copies `len` bytes.
///
/// # Safety
///
/// Both ranges are mapped and do not overlap. No live reference covers `to`, and no live mutable
/// one covers `from`, other than those that the pointers derive from.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller vouches for the ranges, and the assembly touches nothing else (R1).
    unsafe {
        if len == 8 {
            #[cfg(target_arch = "x86_64")]
            asm!("mov {w}, [{f}]", "mov [{t}], {w}", f = in(reg) from, t = in(reg) to, w = out(reg) _,
                options(nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("ldr {w}, [{f}]", "str {w}, [{t}]", f = in(reg) from, t = in(reg) to, w = out(reg) _,
                options(nostack, preserves_flags));
        } else {
            call_opaque!(memcpy as *const (), to, from, len);
        }
    }
}

/// As [`copy`], but on x86-64 whole lines go to memory and stay in no cache.
///
/// # Safety
///
/// As for [`copy`].
pub unsafe fn copy_non_temporal(from: *const u8, to: *mut u8, len: usize) {
    const LINE: usize = 64;
    let start = (to.addr().wrapping_neg() % LINE).min(len);
    let end = if cfg!(target_arch = "x86_64") { len - (len - start) % LINE } else { start };
    // SAFETY: the caller vouches for the ranges, each store is aligned, and the assembly touches nothing else (R1).
    // The fence orders these stores before later ones, as all others are.
    unsafe {
        copy(from, to, start);
        #[cfg(target_arch = "x86_64")]
        if start < end {
            asm!(
                "2:",
                ".irp part, 0, 16, 32, 48",
                r"movdqu {v}, [{f} + {at} + \part]",
                r"movntdq [{t} + {at} + \part], {v}",
                ".endr",
                "add {at}, 64",
                "cmp {at}, {end}",
                "jb 2b",
                "sfence",
                f = in(reg) from, t = in(reg) to, at = inout(reg) start => _, end = in(reg) end, v = out(xmm_reg) _,
                options(nostack),
            );
        }
        copy(from.add(end), to.add(end), len - end);
    }
}

/// Copies as many of `chunks` as there are `words`.
#[inline(always)]
pub fn store_words(words: &[AtomicU64], chunks: &[[u8; 8]]) {
    let to = words.as_ptr().cast_mut().cast();
    // SAFETY: within both slices. The pointer derives from a reference that allows writes (R1).
    unsafe { copy(chunks.as_ptr().cast(), to, 8 * words.len().min(chunks.len())) }
}

/// The reverse of [`store_words`].
#[inline(always)]
pub fn load_words(words: &[AtomicU64], chunks: &mut [[u8; 8]]) {
    let len = 8 * words.len().min(chunks.len());
    // SAFETY: within both slices, and `chunks` is ours to write.
    unsafe { copy(words.as_ptr().cast(), chunks.as_mut_ptr().cast(), len) }
}

/// Clears `len` bytes.
///
/// # Safety
///
/// As for the destination of [`copy`].
#[inline]
pub unsafe fn zero(to: *mut u8, len: usize) {
    // SAFETY: the caller vouches for the range, and `memset` touches nothing else (R1).
    unsafe {
        call_opaque!(memset as *const (), to, 0usize, len);
    }
}

/// Starts to bring the line at `at` into the cache. It is a hint, so any address will do.
#[inline(always)]
pub fn prefetch(at: *const u8) {
    // SAFETY: it accesses nothing, and never faults.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetcht0 [{}]", in(reg) at, options(nostack, preserves_flags, readonly));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) at, options(nostack, preserves_flags, readonly));
    }
}

/// As [`prefetch`], and takes the line from the cores that share it.
#[inline(always)]
pub fn prefetch_to_write(at: *const u8) {
    // SAFETY: it accesses nothing, and never faults. Processors that lack it do nothing.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        asm!("prefetchw [{}]", in(reg) at, options(nostack, preserves_flags, readonly))
    };
    #[cfg(target_arch = "aarch64")]
    prefetch(at);
}

/// Applies `amo` to the word at `at`, and returns the bits that the word held.
///
/// # Safety
///
/// `at` is mapped for `amo.number.size()` bytes and aligned to that. No live reference covers it, but
/// for shared ones if `amo` only loads.
#[inline(always)]
pub unsafe fn apply(at: *mut u8, amo: Amo) -> u64 {
    macro_rules! on {
        ($atomic:ty, $bits:ty) => {{
            // SAFETY: mapped and aligned by the caller's word. The reference does not leave this
            // function, and whatever races with it is an atomic or a copy under R1.
            let word = unsafe { <$atomic>::from_ptr(at.cast()) };
            let operand = amo.operand as $bits;
            match amo.code {
                Code::Load => word.load(SeqCst),
                Code::Swap => word.swap(operand, SeqCst),
                Code::CompareExchange => word
                    .compare_exchange(amo.expected as $bits, operand, SeqCst, SeqCst)
                    .unwrap_or_else(|old| old),
                Code::And => word.fetch_and(operand, SeqCst),
                Code::Or => word.fetch_or(operand, SeqCst),
                Code::Xor => word.fetch_xor(operand, SeqCst),
                Code::Add if !amo.number.is_float() => word.fetch_add(operand, SeqCst),
                Code::Add | Code::Min | Code::Max | Code::Product => word
                    .fetch_update(SeqCst, SeqCst, |old| Some(amo.combine(old.into()) as $bits))
                    .unwrap_or_else(|old| old),
            }
        }};
    }
    if amo.number.size() == 8 { on!(AtomicU64, u64) } else { on!(AtomicU32, u32).into() }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_non_temporal_copy_writes_just_its_bytes_at_any_alignment() {
        let from: Vec<u8> = (1..=255).cycle().take(300).collect();
        for (at, len) in (0..64).flat_map(|at| (0..=from.len()).map(move |len| (at, len))) {
            let (mut to, mut expected) = ([0; 500], [0; 500]);
            expected[at..at + len].copy_from_slice(&from[..len]);
            // SAFETY: both ranges lie within their arrays.
            unsafe { super::copy_non_temporal(from.as_ptr(), to[at..].as_mut_ptr(), len) };
            assert_eq!(to, expected);
        }
    }
}
