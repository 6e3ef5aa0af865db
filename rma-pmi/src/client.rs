//! One interface over both protocols, and the checks that they share.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::claim::claim;
use crate::detect::{self, Offer};
use crate::{PmiError, pmi1, pmix};

pub const MAX_KEY: usize = 32;
pub const MAX_VALUE: usize = 1024;

/// For every reply but the barrier's. Long, since one daemon may serve a whole node at start-up.
pub const PATIENCE: Duration = Duration::from_secs(120);
/// For the reply to finalizing, which only affects how the launcher reports the exit.
pub const PARTING: Duration = Duration::from_secs(10);

/// What the environment says about a launcher.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Detected {
    /// The process is on its own.
    None,
    /// A launcher offers the PMI-1 wire protocol.
    Pmi1,
    /// A launcher offers PMIx.
    Pmix,
    /// A launcher started the process, but there is no way to talk to it.
    Unusable(PmiError),
}

/// A joined protocol. Arguments have been checked, and dropping it finalizes.
pub trait Store: Send + std::fmt::Debug {
    fn rank(&self) -> u32;
    fn size(&self) -> u32;
    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), PmiError>;
    fn barrier(&mut self) -> Result<(), PmiError>;
    fn get(&mut self, rank: u32, key: &str) -> Result<Vec<u8>, PmiError>;
}

/// A rank's connection to its launcher. Calls block, and those of several threads take turns.
///
/// Dropping it finalizes, with a bounded wait. Its values stay available to the other ranks, but
/// under `mpirun` only while some process of the job is left on its node.
#[derive(Debug)]
pub struct Client {
    rank: u32,
    size: u32,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    store: Box<dyn Store>,
    /// Launchers differ on a repeated put, and on reading one's own before a barrier.
    own: HashMap<String, Vec<u8>>,
}

impl Client {
    /// What the environment says, without talking to anybody or loading anything.
    pub fn detect() -> Detected {
        match detect::offer(&variable) {
            Ok(None) => Detected::None,
            Ok(Some(Offer::Fd { .. } | Offer::Port { .. })) => Detected::Pmi1,
            Ok(Some(Offer::Pmix(_))) => Detected::Pmix,
            Err(error) => Detected::Unusable(error),
        }
    }

    /// Joins the job, which a process can do once. `None` if the environment names no launcher.
    pub fn from_env() -> Result<Option<Client>, PmiError> {
        // Neither protocol can start again after a failure, so that is final too.
        static NEXT_ANSWER: Mutex<Option<PmiError>> = Mutex::new(None);
        let mut next_answer = NEXT_ANSWER.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(error) = &*next_answer {
            return Err(error.clone());
        }
        let Some(offer) = detect::offer(&variable)? else { return Ok(None) };
        let joined = Self::join(offer);
        *next_answer = Some(joined.as_ref().err().cloned().unwrap_or(PmiError::JoinedTwice));
        joined.map(Some)
    }

    /// Keeps this process's children from joining, in a process that has joined through MPI.
    pub fn reserve() {
        if let Ok(Some(offer)) = detect::offer(&variable) {
            // This process does not use the launcher, so a failure is none of its concern.
            let _ = claim(&offer);
        }
    }

    fn join(offer: Offer) -> Result<Client, PmiError> {
        claim(&offer)?;
        Ok(match offer {
            Offer::Fd { fd, rank, size } => Self::new(pmi1::Session::inherit(fd, rank, size)?),
            Offer::Port { address, id } => Self::new(pmi1::Session::dial(&address, id)?),
            Offer::Pmix(identity) => Self::new(pmix::Session::join(&identity)?),
        })
    }

    pub(crate) fn new(store: impl Store + 'static) -> Client {
        let (rank, size) = (store.rank(), store.size());
        Client {
            rank,
            size,
            state: Mutex::new(State { store: Box::new(store), own: HashMap::new() }),
        }
    }

    /// This process's rank, which is less than the size.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// Publishes up to 1024 bytes under a key of this rank: up to 32 of `[a-z-]`, put once.
    pub fn put(&self, key: &str, value: &[u8]) -> Result<(), PmiError> {
        check_key(key)?;
        if value.len() > MAX_VALUE {
            return Err(PmiError::TooLong { len: value.len() });
        }
        let mut state = self.turn();
        if state.own.contains_key(key) {
            return Err(PmiError::PutTwice { key: key.into() });
        }
        state.store.put(key, value)?;
        state.own.insert(key.into(), value.into());
        Ok(())
    }

    /// Waits for all ranks, without a time limit, and makes earlier puts visible.
    pub fn barrier(&self) -> Result<(), PmiError> {
        self.turn().store.barrier()
    }

    /// Fetches what `rank` put before a barrier.
    pub fn get(&self, rank: u32, key: &str) -> Result<Vec<u8>, PmiError> {
        check_key(key)?;
        if rank >= self.size {
            return Err(PmiError::NoSuchRank { rank, size: self.size });
        }
        let mut state = self.turn();
        if rank != self.rank {
            return state.store.get(rank, key);
        }
        let missing = || PmiError::MissingKey { rank, key: key.into(), reason: "never put".into() };
        state.own.get(key).cloned().ok_or_else(missing)
    }

    fn turn(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

fn check_key(key: &str) -> Result<(), PmiError> {
    let plain = key.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-');
    if plain && (1..=MAX_KEY).contains(&key.len()) {
        Ok(())
    } else {
        Err(PmiError::BadKey { key: key.into() })
    }
}
