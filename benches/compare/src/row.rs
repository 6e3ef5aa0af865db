//! A row: one question, and who answers it.

use std::fmt;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::peers;
use crate::units::{parse_size, parse_time, show_time};

/// The contestant that is this project with its default settings.
pub const OURS: &str = "rma";

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    Targets,
    Programs,
    Sweep,
    Overlap,
    Progress,
    Threads,
    Runtime,
    Encryption,
    Waiting,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Shm,
    Tcp,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub floor: f64,
    pub goal: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub part: Part,
    /// A target's group, or a NAS problem's class.
    pub group: Option<String>,
    pub transport: Transport,
    pub kernel: String,
    pub size: Option<usize>,
    /// The pause between messages, or the delay of the link.
    pub time_ns: Option<u64>,
    /// In the order of a turn. The first is the one that is judged.
    pub contestants: Vec<String>,
    pub limits: Option<Limits>,
}

impl Row {
    pub fn new(part: Part, transport: Transport, kernel: &str, contestants: &[&str]) -> Self {
        let (kernel, contestants) =
            (kernel.into(), contestants.iter().map(|&who| who.into()).collect());
        Self {
            part,
            group: None,
            transport,
            kernel,
            size: None,
            time_ns: None,
            contestants,
            limits: None,
        }
    }

    pub fn with_size(self, size: usize) -> Self {
        Self { size: Some(size), ..self }
    }

    pub fn with_time(self, time: Duration) -> Self {
        Self { time_ns: Some(time.as_nanos() as u64), ..self }
    }

    pub fn name(&self) -> String {
        let size =
            self.size.map(|size| size.to_string()).or(self.group.clone()).unwrap_or_default();
        let time = self.time_ns.map(|ns| show_time(ns as f64).replace(' ', "").replace('µ', "u"));
        format!("{} {} {size} {}", self.transport, self.kernel, time.unwrap_or_default())
            .trim_end()
            .into()
    }

    /// Whether its kernel is a collective or a small program, and not a single operation.
    pub fn is_program(&self) -> bool {
        matches!(self.group.as_deref(), Some("collectives" | "apps"))
    }

    /// The contestants that are MPI.
    pub fn peers(&self) -> impl Iterator<Item = &str> {
        self.contestants.iter().map(String::as_str).filter(|who| peers::setup(who).is_some())
    }

    pub fn has_word(&self, word: &str) -> bool {
        let names = [&self.transport.to_string(), &self.kernel];
        names.into_iter().chain(&self.group).any(|name| name.eq_ignore_ascii_case(word))
            || parse_size(word).is_ok_and(|size| self.size == Some(size))
            || parse_time(word).is_ok_and(|time| self.time_ns == Some(time.as_nanos() as u64))
    }

    /// Whether its figures take the place of those of `other`.
    pub fn replaces(&self, other: &Self) -> bool {
        *self == Self { limits: self.limits, ..other.clone() }
    }
}

fn pad(f: &mut fmt::Formatter<'_>, value: &impl ValueEnum) -> fmt::Result {
    f.pad(value.to_possible_value().ok_or(fmt::Error)?.get_name())
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        pad(f, self)
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        pad(f, self)
    }
}
