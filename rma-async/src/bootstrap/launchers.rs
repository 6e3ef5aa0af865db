//! Finds out who started this process, or starts the ranks itself.

use std::sync::Arc;

use async_trait::async_trait;
use futures::channel::oneshot;
use rma_core::Rank;
use rma_core::error::{Result, system};
use rma_launch::{Job, LaunchError, Member};

use super::{Bootstrap, check_transport, failure};
use crate::settings::Settings;

/// Variables by which other launchers give the size of the job that they started.
const FOREIGN_SIZES: [&str; 3] = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];

/// Our launcher, if it started us. Under another, each process would be a world of one, so that is an error.
pub(super) fn find() -> Result<Option<Arc<Member>>> {
    match Member::from_env().map_err(failure)? {
        Some(member) => Ok(Some(Arc::new(member))),
        None => check_not_foreign().map(|()| None),
    }
}

fn check_not_foreign() -> Result<()> {
    let size_of = |name| {
        Some((name, std::env::var(name).ok()?.trim().parse::<u64>().ok().filter(|&size| size > 1)?))
    };
    FOREIGN_SIZES.into_iter().find_map(size_of).map_or(Ok(()), |(name, size)| {
        Err(failure(format!("{name}={size} is set by a launcher that this version cannot talk to; use `rma run -n {size}`")))
    })
}

/// Returns only if this process is a rank, or if the ranks cannot be started.
pub(crate) async fn spawn_unless_launched(settings: &Settings, ranks: Rank) -> Result<()> {
    if Member::is_launched() {
        return Ok(());
    }
    check_not_foreign()?;
    check_transport(settings)?;
    let program =
        std::env::current_exe().map_err(|error| system("find this program's executable", error))?;
    let job = Job::new(program, ranks).args(std::env::args_os().skip(1));
    std::process::exit(blocking(|| job.run()).await?.into())
}

/// Runs a blocking call on a thread of its own, so that the caller can be on any executor.
async fn blocking<T: Send + 'static>(
    call: impl FnOnce() -> std::result::Result<T, LaunchError> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = oneshot::channel();
    let thread = std::thread::Builder::new().name("rma-bootstrap".into());
    thread
        .spawn(move || sender.send(call()).is_ok())
        .map_err(|error| system("start a thread", error))?;
    receiver.await.map_err(failure)?.map_err(failure)
}

#[async_trait]
impl Bootstrap for Arc<Member> {
    fn rank(&self) -> Rank {
        Member::rank(self)
    }

    fn size(&self) -> Rank {
        Member::size(self)
    }

    async fn put(&self, key: &'static str, value: Vec<u8>) -> Result<()> {
        let member = self.clone();
        blocking(move || Member::put(&member, key, &value)).await
    }

    async fn get(&self, key: &'static str) -> Result<Vec<u8>> {
        let member = self.clone();
        blocking(move || Member::get(&member, key)).await
    }

    async fn barrier(&self) -> Result<()> {
        let member = self.clone();
        blocking(move || Member::barrier(&member)).await
    }
}
