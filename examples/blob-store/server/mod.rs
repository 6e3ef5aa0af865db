//! Starts the server, and ends it.

mod blob;
mod loan;
mod room;
mod store;
mod upload;

use std::io::Write;
use std::time::Duration;

use rma_async::Endpoint;
use rma_async::service::Server;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::time::sleep;

use crate::protocol::Result;
use crate::signals::Signals;
use crate::{address, units};
use store::Store;

/// The heap that is kept for requests and replies.
const MARGIN: usize = 256 << 20;

#[derive(clap::Args)]
pub struct Options {
    /// Where to listen; port 0 picks a free one [default: BLOB_STORE_ADDRESS, with its secret]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// The most that the blobs may add up to, such as 64MiB or 1.5G [default: RMA_HEAP_LIMIT, less a margin]
    #[arg(long, value_name = "SIZE", value_parser = units::size, allow_hyphen_values = true)]
    capacity: Option<usize>,
    /// How long transfers may go on once their blob is replaced or deleted, or the server is told to end
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = units::seconds)]
    grace: Duration,
}

/// The endpoint, and the capacity that its heap has room for.
fn open(capacity: Option<usize>) -> Result<(Endpoint, usize)> {
    // Clients have no business allocating here.
    let mut builder = Endpoint::builder().peer_quota(0);
    if let Some(capacity) = capacity {
        // The heap grows in steps of 64 KiB, so blobs of just over half that take twice their size.
        // A limit costs nothing until it is used.
        builder = builder.heap_limit(capacity.saturating_mul(2).saturating_add(MARGIN));
    }
    let endpoint = builder.endpoint()?;
    let limit = endpoint.stats().heap_limit();
    Ok((endpoint, capacity.unwrap_or(limit - MARGIN.min(limit / 4))))
}

/// Each client costs several, so the usual soft limit of 1,024 would allow few.
fn allow_all_descriptors() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // If this fails, the clients that do not fit are told the remedy.
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

pub async fn run(options: Options, mut signals: Signals) -> Result<()> {
    allow_all_descriptors();
    let place = match options.listen {
        Some(place) => place,
        None => {
            address::from_env().map_err(|why| format!("there is no --listen: {why}"))?.to_string()
        }
    };
    let (endpoint, capacity) = open(options.capacity)?;
    let listener = endpoint.listen(&place)?;
    let mut out = std::io::stdout();
    writeln!(out, "{}", listener.address())
        .and_then(|()| out.flush())
        .map_err(|error| format!("cannot print the address: {error}"))?;

    let server = Server::new(Store::new(capacity as u64, options.grace));
    let out_of_patience = async {
        signals.next().await;
        server.drain();
        tokio::select! {
            () = sleep(options.grace) => {}
            () = signals.next() => {}
        }
    };
    tokio::select! {
        biased;
        served = server.serve(listener) => served?,
        () = out_of_patience => {
            eprintln!("blob-store: ending without the clients that have not finished");
            return Ok(());
        }
    }
    Ok(endpoint.close().await?)
}
