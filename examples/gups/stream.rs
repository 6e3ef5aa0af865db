//! HPCC's random stream. A step multiplies by x, among the polynomials over GF(2) modulo
//! x^64 + x^2 + x + 1, so the value after n steps is x^n, and squaring reaches it quickly.

use std::ops::Range;

/// The values that `steps` give, counting from zero.
pub fn values(steps: Range<usize>) -> impl Iterator<Item = u64> {
    let mut value = after(steps.start);
    steps.map(move |_| {
        value = step(value);
        value
    })
}

fn step(value: u64) -> u64 {
    (value << 1) ^ if value >> 63 == 1 { 7 } else { 0 }
}

fn after(steps: usize) -> u64 {
    (0..usize::BITS).rev().fold(1, |power, bit| {
        let square = multiply(power, power);
        if (steps >> bit) & 1 == 1 { step(square) } else { square }
    })
}

fn multiply(a: u64, b: u64) -> u64 {
    (0..u64::BITS).rev().fold(0, |product, bit| step(product) ^ (a * ((b >> bit) & 1)))
}
