//! The client of PMIx.

mod abi;
mod library;

use std::ffi::{CStr, CString, c_int};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use abi::{Proc, Status};
use library::{Got, Library};

use crate::PmiError;
use crate::client::{PARTING, PATIENCE, Store};
use crate::detect::Identity;

/// Starts every value, since libraries differ on what an empty one means.
const PREFIX: u8 = 1;
/// The server's limit on a get. Below our own, so that its error comes first and no call is left stuck.
const GET_SECONDS: c_int = PATIENCE.as_secs() as c_int / 2;

#[derive(Debug)]
pub struct Session {
    library: Library,
    me: Proc,
    size: u32,
    uncommitted: bool,
    /// Set once a call has been abandoned inside the library; finalizing would free what it uses.
    stuck: Option<PmiError>,
}

impl Session {
    pub fn join(identity: &Identity) -> Result<Self, PmiError> {
        let file = env::var_os("RMA_LIBPMIX").filter(|file| !file.is_empty());
        let file = file.unwrap_or_else(|| "libpmix.so.2".into());
        let library = Library::load(&file).map_err(|cause| PmiError::NoLibrary {
            file: file.display().to_string(),
            cause: cause.to_string(),
        })?;
        let no_server = |cause| PmiError::NoServer { cause };
        let me = within(PATIENCE, "join the job", move || library.init())?
            .map_err(|status| no_server(library.describe(status)))?;
        let mut session = Self { library, me, size: 0, uncommitted: false, stuck: None };

        // Some versions succeed without a server. The process then has a name of the library's
        // making, or a job of which nothing is known.
        let namespace = CStr::from_bytes_until_nul(&me.nspace).unwrap_or_default();
        if namespace.to_bytes() != identity.namespace.as_bytes() || me.rank != identity.rank {
            return Err(no_server(format!(
                "it made this process rank {} of {namespace:?}",
                me.rank
            )));
        }
        session.size = match session.fetch(abi::RANK_WILDCARD, abi::JOB_SIZE.into(), false)? {
            Ok(Got::Number(size)) if me.rank < size => size,
            Ok(_) => return Err(no_server(format!("the job has no rank {}", me.rank))),
            Err(status) => return Err(no_server(library.describe(status))),
        };
        match identity.size {
            Some((variable, expected)) if expected != session.size => {
                Err(PmiError::SizeMismatch { size: session.size, variable, expected })
            }
            _ => Ok(session),
        }
    }

    fn call<T: Send + 'static>(
        &mut self,
        action: &'static str,
        patience: Option<Duration>,
        call: impl FnOnce(Library) -> T + Send + 'static,
    ) -> Result<T, PmiError> {
        if let Some(error) = &self.stuck {
            return Err(error.clone());
        }
        let library = self.library;
        let Some(patience) = patience else { return Ok(call(library)) };
        let result = within(patience, action, move || call(library));
        if let Err(error @ PmiError::Silent { .. }) = &result {
            self.stuck = Some(error.clone());
        }
        result
    }

    fn perform(
        &mut self,
        action: &'static str,
        patience: Option<Duration>,
        call: impl FnOnce(Library) -> Result<(), Status> + Send + 'static,
    ) -> Result<(), PmiError> {
        self.call(action, patience, call)?
            .map_err(|status| PmiError::Refused { action, reason: self.library.describe(status) })
    }

    fn fetch(
        &mut self,
        rank: u32,
        key: CString,
        refresh: bool,
    ) -> Result<Result<Got, Status>, PmiError> {
        let owner = Proc { rank, ..self.me };
        self.call("fetch a value", Some(PATIENCE), move |library| {
            library.get(&owner, &key, GET_SECONDS, refresh)
        })
    }
}

impl Store for Session {
    fn rank(&self) -> u32 {
        self.me.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), PmiError> {
        let (name, value) = (name(key)?, [&[PREFIX], value].concat());
        self.uncommitted = true;
        // Stays within the process until the commit, so there is no reply to wait for.
        self.perform("publish a value", None, move |library| library.put(&name, &value))
    }

    fn barrier(&mut self) -> Result<(), PmiError> {
        if self.uncommitted {
            self.perform("publish a value", Some(PATIENCE), Library::commit)?;
            self.uncommitted = false;
        }
        self.perform("pass the launcher's barrier", None, Library::fence)
    }

    fn get(&mut self, rank: u32, key: &str) -> Result<Vec<u8>, PmiError> {
        let mut got = self.fetch(rank, name(key)?, false)?;
        // A node keeps the copy of a remote rank's values that it fetched first, without later puts.
        if matches!(got, Err(abi::ERR_NOT_FOUND)) {
            got = self.fetch(rank, name(key)?, true)?;
        }
        let reason = match got {
            Ok(Got::Bytes(bytes)) if bytes.first() == Some(&PREFIX) => return Ok(bytes[1..].into()),
            Ok(_) => "another program wrote it".into(),
            Err(status) => self.library.describe(status),
        };
        Err(PmiError::MissingKey { rank, key: key.into(), reason })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // On failure the launcher reports an unclean exit, which is all that we could do.
        let _ = self.perform("leave the job", Some(PARTING), Library::finalize);
    }
}

/// Keeps clear of the reserved keys, and of those of an MPI library in the same process.
fn name(key: &str) -> Result<CString, PmiError> {
    CString::new(format!("rma.{key}")).map_err(|_| PmiError::BadKey { key: key.into() })
}

/// Runs `call` on a thread that can be abandoned: PMIx leaves timeouts to the server, so they do
/// not help when the server is what hangs.
fn within<T: Send + 'static>(
    patience: Duration,
    action: &'static str,
    call: impl FnOnce() -> T + Send + 'static,
) -> Result<T, PmiError> {
    let (sender, result) = mpsc::channel();
    thread::Builder::new()
        .name("rma-pmix".into())
        .spawn(move || drop(sender.send(call())))
        .map_err(|cause| PmiError::System { action, cause: cause.to_string() })?;
    result
        .recv_timeout(patience)
        .map_err(|_| PmiError::Silent { action, seconds: patience.as_secs() })
}
