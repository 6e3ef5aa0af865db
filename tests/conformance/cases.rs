//! Random cases, which follow from the transport, the size of the world and the first of `CONFORMANCE_SEEDS`.

use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash, Hasher};

use proptest::prelude::Strategy;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use rma_async::World;

use crate::harness::seeds;

pub struct Cases(TestRunner);

impl Cases {
    pub fn new(worlds: &[World]) -> Self {
        let mut hasher = DefaultHasher::new();
        (worlds[0].endpoint().transport_name(), worlds.len(), seeds(1).start).hash(&mut hasher);
        let seed = hasher.finish().to_le_bytes().repeat(4);
        let random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed);
        Self(TestRunner::new_with_rng(Config::default(), random))
    }

    pub fn draw<S: Strategy>(&mut self, strategy: S) -> S::Value {
        strategy.new_tree(&mut self.0).expect("nothing is filtered out").current()
    }
}

/// Prints a case that ends in an error, a panic or a hang.
pub struct Trial<'a>(pub &'a dyn Debug);

impl Trial<'_> {
    pub fn pass(self) {
        std::mem::forget(self);
    }
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        eprintln!("the case was {:?}", self.0);
    }
}
