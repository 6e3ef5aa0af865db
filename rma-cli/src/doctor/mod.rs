//! `rma doctor`.

mod advice;
mod deadline;
mod examine;
mod exercise;
mod fabric;
mod host;
mod job;
mod layout;
mod nics;
mod report;
mod self_test;
mod text;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

const KEYS: &str = "\
The keys of --json are always present. Null stands for absent or unlimited. A later release
may add keys, and may reword problems, advice, reasons, errors, users, flaws and a self-test's transport.
  healthy       true if the exit status is 0
  problems      [why it is not]
  advice        [what could be improved]
  libfabric     {file, version, error}
  providers     [{name, domain, address}]
  interfaces    [{name, address, default_route}]
  nics          [{name, provider, link, gbit_per_s, numa_node, used_by, flaw}]
  settings      [{name, value}]: the RMA_* and FI_* variables that are set
  launcher      {name, error}: the name is rma, pmi1 or pmix
  one_host      {transport, provider, domain, address, control_address, reason, error}:
                what a job on one host would use; the transport is shm, tcp or fabric
  across_hosts  the same, between the hosts of a larger job
  limits        {memlock_bytes, open_files_soft, open_files_hard, cgroup_memory_bytes, heap_bytes}
  self_test     {shm, tcp, fabric}, each {status, transport, error}: passed, failed or skipped
  job           {ranks, failed_links, timings, hosts}, or null with no job of several ranks
    timings     [{transport, links, latency_us, gb_per_s}], each figure {min, median, max}
    hosts       [{name, transport, interfaces, ranks, latency_us, gb_per_s, health}]: the ranks of
                a host that share a NIC, and their best link; the health is good, slow or broken";

/// Tell whether a job will work here, and why not
///
/// Shows the libfabric, providers and NICs found, what a job would choose, and the limits that
/// matter. Then tests two ranks within this process, over shared memory, TCP and the fabric.
///
/// Under a launcher, as in `srun -N 4 -n 16 --mpi=pmix rma doctor`, it also checks the whole job, in
/// under a minute. Each rank does every kind of operation with up to four others, and checks the
/// data. Rank 0 alone prints: its own host, the latency and bandwidth, and the slow or broken hosts.
///
/// The exit status is 1 if a test fails, a setting is bad or cannot be honoured, or a launcher
/// cannot be used. Otherwise it is 0, even with slow hosts or without libfabric, which only RDMA needs.
#[derive(clap::Args)]
#[command(after_long_help = KEYS)]
pub struct Doctor {
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
    /// Check only this host, and leave the rank to another program
    #[arg(long)]
    host_only: bool,
}

impl Doctor {
    pub fn execute(self) -> ExitCode {
        let Some(report) = examine::examine(!self.host_only) else { return deadline::exit(0) };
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
