//! The facts. The names of these fields are the keys of `--json`, which later releases must keep.

use std::net::IpAddr;

use serde::Serialize;

#[derive(Serialize)]
pub struct Report {
    pub healthy: bool,
    pub problems: Vec<String>,
    pub advice: Vec<String>,
    pub libfabric: Libfabric,
    pub providers: Vec<Provider>,
    pub interfaces: Vec<Interface>,
    pub nics: Vec<Nic>,
    pub settings: Vec<Setting>,
    pub launcher: Launcher,
    pub one_host: Route,
    pub across_hosts: Route,
    pub limits: Limits,
    pub self_test: SelfTests,
    pub job: Option<Job>,
}

#[derive(Default, Serialize)]
pub struct Libfabric {
    pub file: Option<String>,
    pub version: Option<String>,
    pub error: Option<String>,
}

#[derive(PartialEq, Serialize)]
pub struct Provider {
    pub name: String,
    pub domain: String,
    pub address: Option<IpAddr>,
}

#[derive(Serialize)]
pub struct Interface {
    pub name: String,
    pub address: IpAddr,
    pub default_route: bool,
}

#[derive(Serialize)]
pub struct Nic {
    pub name: String,
    /// Absent for an interface of the kernel's.
    pub provider: Option<String>,
    pub link: Option<String>,
    pub gbit_per_s: Option<f64>,
    pub numa_node: Option<u32>,
    pub used_by: Option<String>,
    pub flaw: Option<&'static str>,
}

#[derive(Serialize)]
pub struct Setting {
    pub name: String,
    pub value: String,
}

#[derive(Serialize)]
pub struct Launcher {
    pub name: Option<&'static str>,
    pub error: Option<String>,
}

/// How the ranks of a job would reach each other, or why they could not.
#[derive(Clone, Default, Serialize)]
pub struct Route {
    pub transport: Option<&'static str>,
    pub provider: Option<String>,
    pub domain: Option<String>,
    pub address: Option<IpAddr>,
    pub control_address: Option<IpAddr>,
    pub reason: Option<String>,
    pub error: Option<String>,
}

impl Route {
    pub fn impossible(why: impl ToString) -> Self {
        Self { error: Some(why.to_string()), ..Self::default() }
    }
}

#[derive(Serialize)]
pub struct Limits {
    pub memlock_bytes: Option<u64>,
    pub open_files_soft: Option<u64>,
    pub open_files_hard: Option<u64>,
    pub cgroup_memory_bytes: Option<u64>,
    /// Absent if a setting is bad.
    pub heap_bytes: Option<u64>,
}

#[derive(Serialize)]
pub struct SelfTests {
    pub shm: SelfTest,
    pub tcp: SelfTest,
    pub fabric: SelfTest,
}

#[derive(Serialize)]
pub struct SelfTest {
    pub status: Status,
    pub transport: Option<String>,
    pub error: Option<String>,
}

impl SelfTest {
    pub const SKIPPED: Self = Self { status: Status::Skipped, transport: None, error: None };
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Passed,
    Failed,
    Skipped,
}

#[derive(Serialize)]
pub struct Job {
    pub ranks: usize,
    pub failed_links: usize,
    pub timings: Vec<Timing>,
    pub hosts: Vec<Host>,
}

/// Of the links of one transport that have passed.
#[derive(Serialize)]
pub struct Timing {
    pub transport: String,
    pub links: usize,
    pub latency_us: Spread,
    pub gb_per_s: Spread,
}

#[derive(Serialize)]
pub struct Spread {
    pub min: f64,
    pub median: f64,
    pub max: f64,
}

/// The ranks of one host that use the same interfaces, and the best of their links to other hosts.
#[derive(Serialize)]
pub struct Host {
    pub name: String,
    pub transport: Option<String>,
    pub interfaces: Vec<String>,
    pub ranks: Vec<usize>,
    pub latency_us: Option<f64>,
    pub gb_per_s: Option<f64>,
    pub health: Health,
}

impl Host {
    pub fn label(&self) -> String {
        match (&self.transport, self.interfaces.join(", ")) {
            (Some(transport), interfaces) if !interfaces.is_empty() => {
                format!("{} ({transport} on {interfaces})", self.name)
            }
            _ => self.name.clone(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Good,
    Slow,
    Broken,
}
