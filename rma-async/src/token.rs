//! [`Token`].

use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use rma_core::wire::RegionId;
use serde::{Deserialize, Serialize};

/// The name of a [`Region`](crate::Region), which a peer turns into a [`Remote`](crate::Remote)
/// with [`Peer::attach`](crate::Peer::attach).
///
/// It is plain data: send it with [`Peer::send_value`](crate::Peer::send_value), in a struct of your
/// own, or through serde. Bounds, rights and the element type come from the owner, so a made-up or
/// outdated token grants nothing. [`Region`](crate::Region) has an example.
#[derive(Pod, Zeroable, Serialize, Deserialize)]
#[repr(transparent)]
#[serde(transparent, bound = "")]
pub struct Token<T> {
    /// The owner's incarnation, the region's index, and its generation.
    words: [u64; 3],
    #[serde(skip)]
    element: PhantomData<fn() -> T>,
}

impl<T> Token<T> {
    pub(crate) fn new(incarnation: u64, region: RegionId) -> Self {
        Self { words: [incarnation, region.index, region.generation], element: PhantomData }
    }

    pub(crate) fn parts(self) -> (u64, RegionId) {
        let [incarnation, index, generation] = self.words;
        (incarnation, RegionId { index, generation })
    }
}

impl<T> Clone for Token<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Token<T> {}

impl<T> PartialEq for Token<T> {
    fn eq(&self, other: &Self) -> bool {
        self.words == other.words
    }
}

impl<T> Eq for Token<T> {}

impl<T> Hash for Token<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.words.hash(state);
    }
}

// The generation is what lets a peer in, so it stays out of logs.
impl<T> fmt::Debug for Token<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").field("region", &self.words[1]).finish_non_exhaustive()
    }
}
