//! What ranks publish to each other as they start.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use bytemuck::{Pod, Zeroable};
use rma_core::error::{Error, Result};
use rma_core::{PROTOCOL_VERSION, Rank};
use sha2::{Digest, Sha256};

use super::{Store, failure};
use crate::settings::{Settings, Transport};

/// Stands where a record has its version.
const FAILED: &[u8] = b"FAIL";

/// What a rank that cannot start publishes in place of a record.
pub(super) fn encode_failure(error: &Error) -> Vec<u8> {
    FAILED.iter().copied().chain(error.to_string().bytes()).take(1024).collect()
}

pub(super) fn failure_of(rank: usize, text: &[u8]) -> Error {
    failure(format!("rank {rank} has failed: {}", String::from_utf8_lossy(text)))
}

/// A record travels behind the protocol's version.
pub(super) trait Record: Pod {
    const KEY: &str;

    fn encode(&self) -> Vec<u8> {
        [&PROTOCOL_VERSION.to_le_bytes(), bytemuck::bytes_of(self)].concat()
    }

    fn fetch(store: &dyn Store, rank: Rank) -> Result<Self> {
        let bytes = store.get(rank, Self::KEY)?;
        if let Some(text) = bytes.strip_prefix(FAILED) {
            return Err(failure_of(rank as usize, text));
        }
        let record = bytes.strip_prefix(&PROTOCOL_VERSION.to_le_bytes());
        record.and_then(|record| bytemuck::try_pod_read_unaligned(record).ok()).ok_or_else(|| {
            failure(format!("rank {rank} runs another version of this library; build all ranks with the same release"))
        })
    }
}

/// The same for ranks that can share memory.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct HostId([u8; 32]);

impl HostId {
    /// Sharing takes one kernel, one user, and one network namespace for the sockets' names.
    pub(crate) fn ours(settings: &Settings) -> Self {
        let name = settings.host_name();
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        let namespace = std::fs::read_link("/proc/thread-self/ns/net").ok();
        let user = rustix::process::geteuid().as_raw();
        Self(Sha256::digest(format!("{:?}", (name, boot, namespace, user))).into())
    }
}

/// What each rank publishes first.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Arrival {
    pub(super) host: HostId,
    /// Random. That of rank 0 names the job's [census](super::census).
    pub(super) census: [u8; 16],
}

impl Record for Arrival {
    const KEY: &str = "rma-host";
}

impl Arrival {
    pub(super) fn new(settings: &Settings) -> Result<Self> {
        Ok(Self { host: HostId::ours(settings), census: random()? })
    }
}

fn random<T: Pod>() -> Result<T> {
    let mut value = T::zeroed();
    getrandom::fill(bytemuck::bytes_of_mut(&mut value))
        .map_err(|error| failure(format!("no randomness: {error}")))?;
    Ok(value)
}

/// What all the ranks of one job share, and nobody else knows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Job {
    pub(super) name: [u8; 16],
    pub(super) secret: [u8; 32],
    pub(super) incarnation: u64,
    pub(super) context: u64,
    /// Zero if all ranks share a host.
    per_host: Rank,
    /// Whether rank 0 uses TCP alone or the fabric alone, even within a host.
    is_tcp_only: u16,
    is_fabric_only: u16,
}

impl Record for Job {
    const KEY: &str = "rma-job";
}

impl Job {
    pub(super) fn new(settings: &Settings, per_host: Option<Rank>) -> Result<Self> {
        let job = random()?;
        let [is_tcp_only, is_fabric_only] =
            [Transport::Tcp, Transport::Fabric].map(|it| (settings.transport == it).into());
        Ok(Self { per_host: per_host.unwrap_or(0), is_tcp_only, is_fabric_only, ..job })
    }

    pub(super) fn spans_hosts(&self) -> bool {
        self.per_host != 0
    }

    /// If the job spans hosts, how many consecutive ranks share the first.
    pub(super) fn per_host(&self) -> Option<Rank> {
        self.spans_hosts().then_some(self.per_host)
    }

    /// The transport that all ranks use even within a host, unless they share memory there.
    pub(super) fn only(&self) -> Option<Transport> {
        let is_only =
            [(self.is_tcp_only, Transport::Tcp), (self.is_fabric_only, Transport::Fabric)];
        is_only.into_iter().find(|&(flag, _)| flag != 0).map(|(_, transport)| transport)
    }
}

/// Where a rank is, in a job that uses a network.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Card {
    pub(super) host: HostId,
    pub(super) host_name: Text<64>,
    pub(super) fabric: Door,
    pub(super) tcp: Door,
    pub(super) dialect: Dialect,
}

/// What two ranks must have in common to use the fabric.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Dialect {
    pub(super) provider: Text<32>,
    /// The provider's protocol, its version, and the kind of its addresses.
    pub(super) protocol: [u32; 3],
}

/// Text that is cut off at `N` bytes, or padded with zeros.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Text<const N: usize>([u8; N]);

impl<const N: usize> Text<N> {
    pub(super) fn new(text: &str) -> Self {
        Self(std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0)))
    }
}

impl<const N: usize> fmt::Display for Text<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(String::from_utf8_lossy(&self.0).trim_end_matches('\0'))
    }
}

impl Record for Card {
    const KEY: &str = "rma-card";
}

/// Where a transport listens. The port is zero if the rank has not opened that transport.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Door {
    ip: [u8; 16],
    port: u16,
}

impl Door {
    pub(super) fn new(address: Option<SocketAddr>) -> Self {
        let Some(address) = address else { return Self::zeroed() };
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self { ip: ip.octets(), port: address.port() }
    }

    pub(super) fn address(&self) -> Option<SocketAddr> {
        (self.port != 0).then(|| SocketAddr::new(Ipv6Addr::from(self.ip).to_canonical(), self.port))
    }
}
