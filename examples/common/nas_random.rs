//! The random numbers of the NAS Parallel Benchmarks.

const MULTIPLIER: u64 = 5u64.pow(13);
const MODULUS: u64 = 1 << 46;

pub struct NasRandom(u64);

impl NasRandom {
    pub fn new() -> Self {
        Self(314_159_265)
    }

    /// The next number, between 0 and 1.
    pub fn draw(&mut self) -> f64 {
        // The modulus divides 2^64, so wrapping loses nothing.
        self.0 = self.0.wrapping_mul(MULTIPLIER) % MODULUS;
        self.0 as f64 / MODULUS as f64
    }

    /// Passes over `draws` numbers, in time that grows with the logarithm of that.
    pub fn skip(&mut self, draws: u32) {
        self.0 = self.0.wrapping_mul(MULTIPLIER.wrapping_pow(draws)) % MODULUS;
    }
}
