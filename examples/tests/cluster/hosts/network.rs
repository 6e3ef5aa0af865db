//! Two hosts, each a network namespace, with a wire between them and no other way out.
//!
//! The namespaces have no names, so they end with the processes in them.

use std::env;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rma_async::{Result, World};

use crate::programs::watched;
use crate::support::processes::{Outcome, Processes, as_rank, number_from_env};
use crate::support::procfs;

/// For each host, the id of a process that is in it.
const HOSTS: [&str; 2] = ["TEST_HOST_0", "TEST_HOST_1"];
/// Set once a rank is on its host, to a value that only that rank has.
const SEAT: &str = "TEST_SEAT";

/// Where a host has an interface that leads nowhere, and that the kernel lists before the wire.
pub fn dead_end(host: usize) -> String {
    format!("203.0.113.{}", host + 1)
}

/// The transport between the ranks of different hosts.
pub fn between_hosts() -> &'static str {
    let is_set = |name| env::var(name).is_ok_and(|value| !value.is_empty());
    match (is_set("RMA_PROVIDER"), is_set("RMA_ENCRYPTION")) {
        (true, _) => "fabric:tcp",
        (false, true) => "tcp:tls",
        (false, false) => "tcp",
    }
}

/// Keeps a namespace until it is dropped or this process ends.
struct Keeper(Child);

impl Keeper {
    fn new() -> Self {
        let mut command = Command::new("unshare");
        command.args(["--net", "sh", "-c", "echo; exec cat"]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let started = child.stdout.take().unwrap().read_exact(&mut [0]);
        let keeper = Self(child);
        started.expect("making a network namespace needs root");
        keeper
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // Waiting closes its input first.
        self.0.wait().unwrap();
    }
}

#[derive(Clone, Copy)]
pub struct Network([usize; 2]);

impl Network {
    /// The network that this rank is on.
    pub fn current() -> Self {
        Self(HOSTS.map(number_from_env))
    }

    fn wire_up(self) {
        for host in 0..2 {
            let script = format!(
                "ip link set lo up
                ip link add name deadend type veth peer name nowhere
                ip address add {}/32 dev deadend
                ip link set deadend up
                ip link set nowhere up
                nft 'add table inet test; add chain inet test in {{ type filter hook input priority 0; }}'",
                dead_end(host)
            );
            self.shell(host, &script);
        }
        self.shell(
            0,
            &format!("ip link add name wire type veth peer name wire netns {}", self.0[1]),
        );
        for host in 0..2 {
            let address = format!("ip address add 198.51.100.{}/24 dev wire", host + 1);
            self.shell(
                host,
                &format!("{address}; ip link set wire up; ip route add default dev wire"),
            );
        }
        for host in 0..2 {
            // The kernel takes up to a second to see that all three ends have a carrier.
            self.shell(
                host,
                "until [ $(ip -brief link | grep -c ' UP ') = 3 ]; do sleep 0.02; done",
            );
        }
    }

    pub fn add_second_wire(self) {
        self.shell(
            0,
            &format!("ip link add name second type veth peer name second netns {}", self.0[1]),
        );
        for host in 0..2 {
            self.shell(
                host,
                &format!(
                    "ip address add 192.0.2.{}/24 dev second; ip link set second up",
                    host + 1
                ),
            );
        }
        (0..2).for_each(|host| {
            self.shell(
                host,
                "until ip -brief link show second | grep -q ' UP '; do sleep 0.02; done",
            )
        });
    }

    fn entrance(self, host: usize) -> String {
        format!("--net=/proc/{}/ns/net", self.0[host])
    }

    pub fn shell(self, host: usize, script: &str) {
        let output =
            watched("nsenter").args([&self.entrance(host), "sh", "-ec", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
    }

    /// Has both hosts apply a rule of nftables to what comes in from the wire.
    pub fn filter(self, rule: &str) {
        (0..2).for_each(|host| {
            self.shell(host, &format!("nft add rule inet test in iif wire {rule}"))
        });
    }

    fn seat(self, rank: usize) -> String {
        format!("{}/{rank}", self.0[0])
    }

    /// The process of a rank that has joined, found with no help from the library.
    pub fn process_of(self, rank: usize) -> u32 {
        procfs::processes_with(&format!("{SEAT}={}", self.seat(rank)))[0]
    }

    /// Starts this rank again on its host, unless it is there.
    fn move_in(self) {
        if env::var_os(SEAT).is_none() {
            let rank = number_from_env("RMA_RANK");
            let host = rank * 2 / number_from_env("RMA_SIZE");
            let mut command = Command::new("nsenter");
            command.arg(self.entrance(host)).arg(env::current_exe().unwrap());
            command.args(env::args_os().skip(1)).env(SEAT, self.seat(rank));
            panic!("cannot run nsenter: {}", command.env("RMA_HOST_ID", host.to_string()).exec());
        }
    }
}

/// Makes a network, lets `prepare` change it, and runs `body` in the ranks, half on each host.
pub fn across_hosts(
    mut ranks: Processes,
    prepare: impl FnOnce(Network),
    body: impl AsyncFnOnce(World) -> Result<()>,
) -> Outcome {
    let keepers = env::var_os(HOSTS[0]).is_none().then(|| [Keeper::new(), Keeper::new()]);
    if let Some(keepers) = &keepers {
        let network = Network(keepers.each_ref().map(|keeper| keeper.0.id() as usize));
        network.wire_up();
        prepare(network);
        ranks = ranks.env(HOSTS[0], network.0[0]).env(HOSTS[1], network.0[1]);
        for name in ["RMA_LIBFABRIC", "RMA_PROVIDER", "RMA_ENCRYPTION"] {
            ranks = ranks.env(name, env::var(name).unwrap_or_default());
        }
    }
    ranks.run(|| {
        Network::current().move_in();
        as_rank(body);
    })
}
