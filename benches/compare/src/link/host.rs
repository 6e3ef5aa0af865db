//! A network namespace. It has no name, so it ends with the processes in it.

use std::fs::File;
use std::io::Read;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::thread;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::tun;
use crate::{Result, process};

const DEVICE: &str = "wire";
/// Few, large packets leave the cores to the ranks.
pub const MTU: usize = 65_000;

pub struct Host {
    /// Keeps the namespace until its input closes, which it does when this process ends.
    keeper: Child,
    pub address: Ipv4Addr,
}

impl Host {
    pub fn new(address: Ipv4Addr) -> Result<Self> {
        let mut command = Command::new("unshare");
        command
            .args(["--net", "sh", "-c", "echo; exec cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut host = Self { keeper: command.spawn()?, address };
        let ready = host.keeper.stdout.take().and_then(|mut out| out.read_exact(&mut [0]).ok());
        ready.map(|()| host).ok_or_else(|| "cannot make a network namespace".into())
    }

    pub fn namespace(&self) -> String {
        format!("/proc/{}/ns/net", self.keeper.id())
    }

    /// Runs `work` on a thread within it. The sockets and devices that it makes stay there.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let namespace = File::open(self.namespace())?;
        let enter = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            work()
        };
        thread::scope(|scope| scope.spawn(enter).join().map_err(|_| "a thread panicked")?)
    }

    /// Gives it a device with the default route, and returns the other side of that.
    pub fn plug_in(&self) -> Result<File> {
        let script = format!(
            "ip link set lo up
            ip address add {}/24 dev {DEVICE}
            ip link set {DEVICE} mtu {MTU} txqueuelen 10000 up
            ip route add default dev {DEVICE}",
            self.address
        );
        self.within(|| {
            let device = tun::create(DEVICE).map_err(|error| {
                format!("cannot make a TUN device, which needs access to {}: {error}", tun::FILE)
            })?;
            process::text(Command::new("sh").args(["-ec", &script]))?;
            Ok(device)
        })
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.keeper.wait();
    }
}
