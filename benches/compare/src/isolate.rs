//! Gives a command a network namespace that holds only loopback, a time limit, and default settings.

use std::env;
use std::process::Command;

use crate::{Result, process};

const SETTINGS: [&str; 3] = ["RMA_", "FI_", "UCX_"];

pub struct Isolation {
    options: &'static [&'static str],
}

impl Isolation {
    /// An ordinary user needs a user namespace as well.
    pub fn find() -> Result<Self> {
        let attempt = |options| {
            let isolation = Self { options };
            process::text(isolation.command(30).arg("true")).map(|_| isolation)
        };
        attempt(&["--net"]).or_else(|_| attempt(&["--net", "--map-root-user"])).map_err(|error| {
            format!("cannot make a network namespace, which needs `unshare`, `ip`, and root or user namespaces: {error}").into()
        })
    }

    /// The program to run is still to be appended.
    pub fn command(&self, seconds: u32) -> Command {
        let mut command = Command::new("unshare");
        let script = r#"PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && exec timeout -k 5 "$@""#;
        command.args(self.options).args(["sh", "-c", script, "sh", &seconds.to_string()]);
        for (name, _) in env::vars_os() {
            if SETTINGS.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
                command.env_remove(name);
            }
        }
        command
    }
}
