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
    pub settings: Vec<Setting>,
    pub launcher: Launcher,
    pub one_host: Route,
    pub across_hosts: Route,
    pub limits: Limits,
    pub self_test: SelfTests,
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
