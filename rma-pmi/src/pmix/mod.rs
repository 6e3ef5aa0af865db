//! The client of PMIx.

mod abi;
mod library;

use std::env;
use std::ffi::{CStr, CString, OsStr, c_int};
use std::sync::mpsc;
use std::time::Duration;

use abi::{Proc, Status};
use library::{Got, Library};

use crate::PmiError;
use crate::client::{PARTING, PATIENCE, Store};
use crate::detect::{Identity, SLURM_NAMESPACE};

/// Starts every value, since libraries differ on what an empty one means.
const PREFIX: u8 = 1;
/// The server's limit on a get. Below our own, so that a server that obeys it leaves no call stuck.
const GET_SECONDS: c_int = PATIENCE.as_secs() as c_int / 2;

#[derive(Debug)]
pub struct Session {
    library: Library,
    me: Proc,
    size: u32,
    uncommitted: bool,
    /// Whether barriers carry the values, which otherwise travel only when asked for.
    collect: bool,
    /// A call has been abandoned inside the library, and finalizing would free what it uses.
    stuck: bool,
}

impl Session {
    pub fn join(identity: &Identity) -> Result<Self, PmiError> {
        let file = env::var_os("RMA_LIBPMIX").unwrap_or_default();
        let file = match rma_os::typed::trim_file_name(&file) {
            name if name.is_empty() => OsStr::new("libpmix.so.2"),
            name => name,
        };
        let library = Library::load(file).map_err(|cause| PmiError::NoLibrary {
            file: format!("{file:?}"),
            cause: cause.to_string().escape_debug().to_string(),
        })?;
        let no_server = |cause| PmiError::NoServer { cause };
        let me = within(PATIENCE, "join the job", move || library.init())?
            .map_err(|status| no_server(library.describe(status)))?;
        // Slurm 22.05 runs a fence that collects nothing over a tree, and in a step with fewer nodes
        // than `TreeWidth` no node of that tree waits for another. A collecting fence uses a ring.
        let collect = identity.namespace.starts_with(SLURM_NAMESPACE);
        let mut session = Self { library, me, size: 0, uncommitted: false, collect, stuck: false };

        // Some versions succeed without a server. The process then has a name of the library's
        // making, or a job of which nothing is known.
        let namespace = CStr::from_bytes_until_nul(&me.nspace).unwrap_or_default();
        if namespace.to_bytes() != identity.namespace.as_bytes() || me.rank != identity.rank {
            return Err(no_server(format!(
                "it made this process rank {} of {namespace:?}",
                me.rank
            )));
        }
        session.size = match session.fetch(abi::RANK_WILDCARD, abi::JOB_SIZE.into())? {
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
        let library = self.library;
        let Some(patience) = patience else { return Ok(call(library)) };
        let result = within(patience, action, move || call(library));
        self.stuck |= matches!(result, Err(PmiError::Silent { .. }));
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

    fn fetch(&mut self, rank: u32, key: CString) -> Result<Result<Got, Status>, PmiError> {
        let owner = Proc { rank, ..self.me };
        self.call("fetch a value", Some(PATIENCE), move |library| {
            library.get(&owner, &key, GET_SECONDS)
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
        let collect = self.collect;
        self.perform("pass the launcher's barrier", None, move |library| library.fence(collect))
    }

    fn get(&mut self, rank: u32, key: &str) -> Result<Vec<u8>, PmiError> {
        let reason = match self.fetch(rank, name(key)?)? {
            Ok(Got::Bytes(bytes)) if bytes.first() == Some(&PREFIX) => return Ok(bytes[1..].into()),
            Ok(_) => "another program wrote it".into(),
            Err(status) => self.library.describe(status),
        };
        Err(PmiError::MissingKey { rank, key: key.into(), reason })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.stuck {
            return;
        }
        // On failure the launcher reports an unclean exit, which is all that we could do.
        let _ = self.perform("leave the job", Some(PARTING), Library::finalize);
    }
}

/// Keeps clear of the reserved keys, and of those of an MPI library in the same process.
fn name(key: &str) -> Result<CString, PmiError> {
    CString::new(format!("rma.{key}")).map_err(|_| PmiError::BadKey { key: key.into() })
}

/// Runs `call` on a thread that can be abandoned: PMIx leaves timeouts to the server, and
/// Open MPI 4 never answers a get from a node whose ranks have all exited. The threads that
/// PMIx starts in `call` inherit that thread's signal mask.
fn within<T: Send + 'static>(
    patience: Duration,
    action: &'static str,
    call: impl FnOnce() -> T + Send + 'static,
) -> Result<T, PmiError> {
    let (sender, result) = mpsc::channel();
    rma_os::thread::spawn("rma-pmix", move || drop(sender.send(call())))
        .map_err(|cause| PmiError::System { action, cause: cause.to_string() })?;
    result
        .recv_timeout(patience)
        .map_err(|_| PmiError::Silent { action, seconds: patience.as_secs() })
}
