//! Prefill workers hand paged caches to a decode worker, while requests are aborted and workers are stopped and killed.
//!
//! For each request the decode worker exposes some pages of its pool, and calls a prefill worker, which puts its own
//! pages there. Whatever becomes of the call, the decode worker revokes the pages and uses them again at once.

mod chaos;
mod decode;
mod prefill;
mod protocol;

use std::process::ExitCode;

use clap::Parser;
use rma_async::Endpoint;

use protocol::Result;

/// Moves paged caches from prefill workers, which it starts, to a decode worker, and checks every page.
#[derive(Parser)]
struct Args {
    /// How many requests to make
    #[arg(long, default_value_t = 2000, default_value_if("small", "true", "160"))]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    requests: u64,
    /// How many prefill workers to run
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=64))]
    workers: u8,
    /// The size of a page in KiB
    #[arg(long, default_value_t = 32, default_value_if("small", "true", "8"))]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1024))]
    page_kib: u16,
    /// The most pages in a request
    #[arg(long, default_value_t = 128, default_value_if("small", "true", "16"))]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1024))]
    pages: u16,
    /// Make few and small requests, for a quick run
    #[arg(long)]
    small: bool,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    /// The words in a page.
    fn page_len(&self) -> usize {
        usize::from(self.page_kib) * 1024 / size_of::<u64>()
    }
}

async fn run(args: Args) -> Result<()> {
    let endpoint = Endpoint::new()?;
    if let Ok(address) = std::env::var(protocol::ADDRESS) {
        return prefill::run(&endpoint, &address.parse()?, &args).await;
    }
    let report = decode::run(&endpoint, &args).await?;
    if args.json {
        println!("{}", serde_json::to_string(&report)?);
    } else {
        println!("{report}");
    }
    if report.verified { Ok(()) } else { Err("a page was wrong or lost".into()) }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Args::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("kv-cache: {error}");
            ExitCode::FAILURE
        }
    }
}
