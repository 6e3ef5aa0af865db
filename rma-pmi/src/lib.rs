//! Talks to the launchers of clusters, through PMI-1 or PMIx.
//!
//! This crate is internal to `rma-async` and has no stable API.

/// Why a process could not join its job, or could not be served by its launcher.
#[doc(hidden)]
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PmiError {
    #[error("this process has already joined its job; join once and share the result")]
    JoinedTwice,
}

#[doc(hidden)]
#[derive(Clone, Debug)]
pub enum Detected {
    None,
    Pmi1,
    Pmix,
    Unusable(PmiError),
}

#[doc(hidden)]
#[derive(Debug)]
pub struct Client(std::convert::Infallible);

impl Client {
    pub fn detect() -> Detected {
        Detected::None
    }

    pub fn from_env() -> Result<Option<Client>, PmiError> {
        Ok(None)
    }

    pub fn rank(&self) -> u32 {
        match self.0 {}
    }

    pub fn size(&self) -> u32 {
        match self.0 {}
    }

    pub fn put(&self, _key: &str, _value: &[u8]) -> Result<(), PmiError> {
        match self.0 {}
    }

    pub fn barrier(&self) -> Result<(), PmiError> {
        match self.0 {}
    }

    pub fn get(&self, _rank: u32, _key: &str) -> Result<Vec<u8>, PmiError> {
        match self.0 {}
    }
}
