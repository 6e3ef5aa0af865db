//! `rma doctor`.

mod advice;
mod deadline;
mod examine;
mod fabric;
mod host;
mod layout;
mod report;
mod self_test;
mod text;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

const KEYS: &str = "\
The keys of --json are always present. Null stands for absent or unlimited. A later release
may add keys, and may reword problems, advice, reasons, errors and a self-test's transport.
  healthy       true if the exit status is 0
  problems      [why it is not]
  advice        [what could be improved]
  libfabric     {file, version, error}
  providers     [{name, domain, address}]
  interfaces    [{name, address, default_route}]
  settings      [{name, value}]: the RMA_* and FI_* variables that are set
  launcher      {name, error}: the name is rma, pmi1 or pmix
  one_host      {transport, provider, domain, address, control_address, reason, error}:
                what a job on one host would use; the transport is shm, tcp or fabric
  across_hosts  the same, between the hosts of a larger job
  limits        {memlock_bytes, open_files_soft, open_files_hard, cgroup_memory_bytes, heap_bytes}
  self_test     {shm, tcp, fabric}, each {status, transport, error}: passed, failed or skipped";

/// Tell whether a job will work on this host, and why not
///
/// Shows the libfabric, providers and interfaces found, what a job would choose, and the limits
/// that matter. Then tests two ranks within this process, over shared memory, TCP and the fabric.
/// No other host is contacted, so run it where the job will run, as in `srun rma doctor`.
///
/// The exit status is 1 if a self-test fails, a setting is bad or cannot be honoured, or a launcher
/// cannot be used. Otherwise it is 0, even without libfabric, which only RDMA needs.
#[derive(clap::Args)]
#[command(after_long_help = KEYS)]
pub struct Doctor {
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub fn execute(self) -> ExitCode {
        let report = examine::examine();
        let output = if self.json {
            serde_json::to_string_pretty(&report).expect("a report is plain data") + "\n"
        } else {
            text::render(&report)
        };
        let mut status = u8::from(!report.healthy);
        let mut stdout = io::stdout();
        // A reader that has seen enough does not change the verdict.
        if let Err(error) = stdout.write_all(output.as_bytes()).and_then(|()| stdout.flush())
            && error.kind() != ErrorKind::BrokenPipe
        {
            status = 1;
            let _ = writeln!(io::stderr(), "rma: cannot write the report: {error}");
        }
        deadline::exit(status)
    }
}
