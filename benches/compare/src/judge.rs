//! Holds a row against its limit, and words the result.

use crate::args::Against;
use crate::record::Record;
use crate::row::{OURS, Part, Row};
use crate::units::{show_number, show_time};

/// A slow transfer is easy to hide, so it must not count.
const MAX_OVERLAP_SLOWDOWN: f64 = 1.25;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Holds,
    Short,
    Error,
    /// It has no limit.
    Measured,
}

impl Status {
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Short | Self::Error)
    }
}

pub fn line(row: &Row, status: Status, report: &str) -> String {
    let status = match status {
        Status::Holds => "ok",
        Status::Short => "SHORT",
        Status::Error => "ERROR",
        Status::Measured => "-",
    };
    format!("{status:5} {:28} {report}", row.name())
}

pub fn summary(rows: &[(&Row, Status)]) -> String {
    let failed: Vec<_> =
        rows.iter().filter(|(_, status)| status.is_failure()).map(|(row, _)| row.name()).collect();
    let judged = rows.iter().filter(|(_, status)| *status != Status::Measured).count();
    match (judged, &failed[..]) {
        (0, _) => format!("{} measured", rows.len()),
        (_, []) => format!("{judged} of {judged} hold"),
        _ => format!("{} of {judged} hold; not: {}", judged - failed.len(), failed.join(", ")),
    }
}

pub fn verdict(record: &Record, against: Against) -> (Status, String) {
    let row = &record.row;
    let each = |cell: &dyn Fn(&str) -> String| {
        let cells: Vec<_> =
            row.contestants.iter().map(|who| format!("{who}={}", cell(who))).collect();
        cells.join(" ")
    };
    let time = |who: &str, key| show_time(record.figure(who, key)).replace(' ', "");
    let report = match row.part {
        Part::Targets | Part::Programs | Part::Sweep | Part::Overlap => {
            let figures = each(&|who| format!("{:.1}", record.figure(who, "value")));
            return match row.peers().count() {
                peers if peers == row.contestants.len() => (Status::Holds, figures),
                0 => (Status::Measured, figures),
                _ => {
                    let (status, verdict) = beside_mpi(record, against);
                    (status, format!("{verdict}  {figures}"))
                }
            };
        }
        Part::Progress => {
            let cell = |who: &str| {
                format!(
                    "{}/{}/{:.1}%",
                    time(who, "p50_ns"),
                    time(who, "p99_ns"),
                    record.figure(who, "cpu_percent")
                )
            };
            format!("p50/p99/CPU  {}", each(&cell))
        }
        Part::Runtime => {
            let cell =
                |who: &str| ["value", "p50_ns", "p99_ns"].map(|key| time(who, key)).join("/");
            format!(
                "multi {:.2}x single  mean/p50/p99  {}",
                record.ratio("single", "multi", "value"),
                each(&cell)
            )
        }
        Part::Encryption => {
            format!(
                "{:.2}x the time  {}",
                record.ratio("on", "off", "value"),
                each(&|who| time(who, "value"))
            )
        }
        Part::Threads => threads(record),
        Part::Waiting => {
            let change = |place| 100.0 * (record.ratio("thread", place, "wait_seconds") - 1.0);
            let cell = |who: &str| {
                format!(
                    "{:.3}/{:.3}",
                    record.figure(who, "wait_seconds"),
                    record.figure(who, "seconds")
                )
            };
            format!(
                "round trip {}  thread waits {:+.0}% on runtime, {:+.0}% on manual  waited/all s  {}",
                time("thread", "round_trip_ns"),
                change("runtime"),
                change("manual"),
                each(&cell)
            )
        }
    };
    (Status::Measured, report)
}

fn beside_mpi(record: &Record, against: Against) -> (Status, String) {
    let limit = record.row.limits.map(|limits| match against {
        Against::Floor => limits.floor,
        Against::Goal => limits.goal,
    });
    let bound = |side| limit.map(|limit| format!(" (at {side} {limit})")).unwrap_or_default();
    let ours = record.figure(OURS, "value");
    let (holds, verdict) = if record.row.kernel == "idle-cpu" {
        (limit.map(|limit| ours <= limit), format!("{ours:.1}%{}", bound("most")))
    } else if record.row.kernel.starts_with("overlap") {
        let slowdown = 1.0 / record.speedup(OURS, "transfer_ns");
        let holds = limit.map(|limit| ours >= limit && slowdown <= MAX_OVERLAP_SLOWDOWN);
        (holds, format!("{ours:.0}%{} in {slowdown:.2}x the peer's time", bound("least")))
    } else {
        let speedup = record.speedup(OURS, "value");
        (limit.map(|limit| speedup >= limit), format!("{speedup:.2}x{}", bound("least")))
    };
    (
        holds.map_or(Status::Measured, |holds| if holds { Status::Holds } else { Status::Short }),
        verdict,
    )
}

fn threads(record: &Record) -> String {
    let list = |points: &[(f64, f64)], pick: fn(&(f64, f64)) -> f64| {
        points.iter().map(|point| show_number(pick(point))).collect::<Vec<_>>().join("/")
    };
    let rates = record.rates();
    let counts = rates.first().map(|(_, points)| list(points, |point| point.0)).unwrap_or_default();
    let cells: Vec<_> = rates
        .iter()
        .map(|(policy, points)| format!("{policy}={}", list(points, |point| point.1 / 1e6)))
        .collect();
    format!("million puts/s by {counts} threads  {}", cells.join(" "))
}

#[cfg(test)]
mod tests;
