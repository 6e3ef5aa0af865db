//! Finds out who started this process, or starts the ranks itself.

use std::sync::Arc;

use rma_core::Rank;
use rma_core::error::{Error, Result, system};
use rma_launch::{Job, Member};
use rma_pmi::{Client, Detected};

use super::{Bootstrap, Store, blocking, failure, records};

/// Our own launcher comes first, since it may itself have been started by another.
pub(super) fn find() -> Result<Option<Box<dyn Bootstrap>>> {
    if let Some(member) = Member::from_env().map_err(failure)? {
        return Ok(Some(Box::new(Arc::new(member))));
    }
    Ok(Client::from_env().map_err(failure)?.map(|client| Box::new(Arc::new(client)) as _))
}

/// Has the children of a rank refused, when the rank itself does not join through its launcher.
pub(super) fn reserve() {
    Member::reserve();
    Client::reserve();
}

/// Returns only if this process is a rank, or if the ranks cannot be started.
pub(crate) async fn spawn_unless_launched(ranks: Rank) -> Result<()> {
    if Member::is_launched() || !matches!(Client::detect(), Detected::None) {
        return Ok(());
    }
    let program =
        std::env::current_exe().map_err(|error| system("find this program's executable", error))?;
    // A program may go by the name that it was started with, as Python does to find its virtual environment.
    let job =
        Job::new(program, ranks).name(std::env::args_os().next()).args(std::env::args_os().skip(1));
    blocking(|| job.run().map_err(failure)).await?.end_process()
}

impl Bootstrap for Arc<Member> {
    fn rank(&self) -> Rank {
        Member::rank(self)
    }

    fn size(&self) -> Rank {
        Member::size(self)
    }

    fn exchange(&mut self, key: &'static str, value: &[u8]) -> Result<()> {
        if !value.is_empty() {
            self.put(&format!("{key}-{}", Member::rank(self)), value).map_err(failure)?;
        }
        self.barrier().map_err(failure)
    }

    fn store(&self) -> Arc<dyn Store> {
        self.clone()
    }

    fn member(&self) -> Option<Arc<Member>> {
        Some(self.clone())
    }
}

impl Store for Member {
    fn get(&self, rank: Rank, key: &'static str) -> Result<Vec<u8>> {
        self.get(&format!("{key}-{rank}")).map_err(failure)
    }
}

impl Bootstrap for Arc<Client> {
    fn rank(&self) -> Rank {
        Client::rank(self)
    }

    fn size(&self) -> Rank {
        Client::size(self)
    }

    fn exchange(&mut self, key: &'static str, value: &[u8]) -> Result<()> {
        if !value.is_empty() {
            self.put(key, value).map_err(failure)?;
        }
        self.barrier().map_err(failure)
    }

    /// Not every launcher ends a barrier that a rank has left. So this one passes them all, and
    /// whoever then looks it up finds its error.
    fn give_up(&mut self, keys: &[&'static str], error: &Error) {
        let _ = keys.iter().try_for_each(|key| self.exchange(key, &records::encode_failure(error)));
    }

    fn store(&self) -> Arc<dyn Store> {
        self.clone()
    }
}

impl Store for Client {
    fn get(&self, rank: Rank, key: &'static str) -> Result<Vec<u8>> {
        self.get(rank, key).map_err(failure)
    }
}
