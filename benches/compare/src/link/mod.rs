//! Two hosts with a slow link between them, which needs no netem.
//!
//! Each host is a network namespace with a TUN device and no other way out. A thread for each
//! direction reads packets from one device, holds them, and writes them to the other.

mod host;
mod ping;
mod relay;
mod tun;

use std::process::Command;
use std::time::Duration;

use crate::row::Transport;
use crate::{Result, build, measure, process, say};
use host::Host;

/// Runs `program` with a rank on each host, and adds the link's round trip to the JSON that it prints.
pub fn run(delay: Duration, program: &[String]) -> Result<()> {
    let hosts = [Host::new([198, 51, 100, 1].into())?, Host::new([198, 51, 100, 2].into())?];
    let [near, far] = [hosts[0].plug_in()?, hosts[1].plug_in()?];
    relay::start(near.try_clone()?, far.try_clone()?, delay)?;
    relay::start(far, near, delay)?;
    let round_trip = ping::round_trip(&hosts)?;

    let enter =
        r#"shift "$RMA_RANK"; host=$1; shift $((2 - RMA_RANK)); exec nsenter --net="$host" "$@""#;
    let mut job = Command::new(build::release("rma"));
    job.args(build::launcher_args(Transport::Tcp)).args(["sh", "-c", enter, "sh"]);
    job.args(hosts.iter().map(Host::namespace)).args(program);
    for mut line in measure::json_lines(process::text(&mut job)?.as_bytes())? {
        line["round_trip_ns"] = (round_trip.as_nanos() as u64).into();
        say(line)?;
    }
    Ok(())
}
