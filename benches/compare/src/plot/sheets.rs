//! What each plot shows.

use super::axis::Scale;
use super::draw::{Panel, Series, Sheet, Stroke};
use crate::plan::{APPS, COLLECTIVES, OVERLAPS, PROBLEMS, TRANSFERS};
use crate::record::Record;
use crate::row::{OURS, Part, Transport};
use crate::units::{show_size, show_time};

const SIZE: (&str, Scale) = ("size", Scale::Bytes);
const RATIO: (&str, Scale) = ("its time / ours", Scale::Ratio);
const TRANSPORTS: [Transport; 2] = [Transport::Shm, Transport::Tcp];

/// Records in ascending order of size and time.
pub struct Data<'a>(pub Vec<&'a Record>);

/// Each with the name of its file.
pub fn all(data: &Data) -> [(&'static str, Sheet); 10] {
    [
        ("programs.svg", programs(data)),
        ("collectives.svg", collectives(data)),
        ("latency.svg", latency(data)),
        ("bandwidth.svg", bandwidth(data)),
        ("ratio.svg", ratio(data)),
        ("overlap.svg", overlap(data)),
        ("progress.svg", progress(data)),
        ("threads.svg", threads(data)),
        ("runtime.svg", runtime(data)),
        ("waiting.svg", waiting(data)),
    ]
}

fn name(word: &str) -> &str {
    match word {
        OURS => "rma-async",
        "openmpi-sm" | "openmpi-tcp" => "Open MPI",
        "openmpi-ucx" => "Open MPI with UCX",
        "mpich" => "MPICH",
        "put-lat" | "overlap-put" => "put",
        "get-lat" => "get",
        "pingpong" => "message",
        "overlap-recv" => "receive",
        "thread" => "background (thread)",
        "runtime" => "none (runtime)",
        "manual" => "none (manual)",
        "shm" => "shared memory",
        other => other,
    }
}

fn size(record: &Record) -> f64 {
    record.row.size.unwrap_or(0) as f64
}

impl<'a> Data<'a> {
    fn of(&self, part: Part, transport: Transport, kernel: &str) -> Self {
        let is_one = |record: &&Record| {
            (record.row.part, record.row.transport, &*record.row.kernel)
                == (part, transport, kernel)
        };
        Self(self.0.iter().copied().filter(is_one).collect())
    }

    fn series(&self, name: &str, stroke: Stroke, point: impl Fn(&Record) -> (f64, f64)) -> Series {
        Series {
            name: name.into(),
            stroke,
            points: self.0.iter().map(|record| point(record)).collect(),
        }
    }

    fn contestants(&self) -> impl Iterator<Item = &'a String> {
        self.0.first().copied().into_iter().flat_map(|record| &record.row.contestants)
    }

    fn each_contestant(&self, point: impl Fn(&Record, &str) -> (f64, f64)) -> Vec<Series> {
        self.contestants()
            .map(|who| self.series(name(who), Stroke::Solid, |record| point(record, who)))
            .collect()
    }

    /// A panel with our speed on each transport, as a multiple of the fastest MPI's.
    fn against_mpi(&self, kernel: &str) -> Panel {
        let of = |transport| self.of(Part::Programs, transport, kernel);
        let ours = TRANSPORTS.map(|transport| {
            of(transport).series(name(&transport.to_string()), Stroke::Solid, |record| {
                (size(record), record.speedup(OURS, "value"))
            })
        });
        let mpi = TRANSPORTS.map(|transport| {
            of(transport).series("the fastest MPI", Stroke::Reference, |record| (size(record), 1.0))
        });
        Panel { title: kernel.into(), series: ours.into_iter().chain(mpi).collect() }
    }

    /// A row for each transport, and a panel for each kernel.
    fn grid(
        &self,
        part: Part,
        kernels: &[&str],
        series: impl Fn(&Data) -> Vec<Series>,
    ) -> Vec<Vec<Panel>> {
        let panel = |transport: Transport, kernel: &str| Panel {
            title: format!("{}, {}", name(kernel), name(&transport.to_string())),
            series: series(&self.of(part, transport, kernel)),
        };
        TRANSPORTS
            .map(|transport| kernels.iter().map(|kernel| panel(transport, kernel)).collect())
            .into()
    }

    /// Every contestant, and on shared memory `memcpy`, with `y` of a size and a time.
    fn sweep(&self, y: fn(f64, f64) -> f64) -> Vec<Vec<Panel>> {
        let point = |record: &Record, who: &str| {
            (size(record), y(size(record), record.figure(who, "value")))
        };
        let memcpy = self.of(Part::Sweep, Transport::Shm, "memcpy");
        self.grid(Part::Sweep, &TRANSFERS, |data| {
            let mut series = data.each_contestant(point);
            if data.0.iter().all(|record| record.row.transport == Transport::Shm) {
                series
                    .push(memcpy.series("memcpy", Stroke::Reference, |record| point(record, OURS)));
            }
            series
        })
    }
}

fn programs(data: &Data) -> Sheet {
    Sheet {
        title: "Small programs against the fastest MPI (higher is better)",
        x: ("size in elements", Scale::Count),
        y: RATIO,
        rows: in_pairs(data, APPS.map(|(kernel, _)| kernel)),
    }
}

fn collectives(data: &Data) -> Sheet {
    let title = "Collectives against the fastest MPI (higher is better)";
    Sheet { title, x: SIZE, y: RATIO, rows: in_pairs(data, COLLECTIVES) }
}

fn in_pairs(data: &Data, kernels: [&str; 4]) -> Vec<Vec<Panel>> {
    let row = |pair: &[&str]| pair.iter().map(|kernel| data.against_mpi(kernel)).collect();
    kernels.chunks(2).map(row).collect()
}

fn latency(data: &Data) -> Sheet {
    let title = "Latency of one awaited operation (lower is better)";
    Sheet { title, x: SIZE, y: ("time", Scale::Time), rows: data.sweep(|_, ns| ns) }
}

fn bandwidth(data: &Data) -> Sheet {
    let title = "Bandwidth of one operation at a time (higher is better)";
    Sheet {
        title,
        x: SIZE,
        y: ("size / time", Scale::Bandwidth),
        rows: data.sweep(|size, ns| size / ns * 1e9),
    }
}

fn ratio(data: &Data) -> Sheet {
    let rows = data.grid(Part::Sweep, &TRANSFERS, |data| {
        let floor = |record: &Record| record.row.limits.map_or(f64::NAN, |limits| limits.floor);
        vec![
            data.series(name(OURS), Stroke::Solid, |record| {
                (size(record), record.speedup(OURS, "value"))
            }),
            data.series("limit", Stroke::Reference, |record| (size(record), floor(record))),
        ]
    });
    Sheet { title: "Speed against the fastest MPI (higher is better)", x: SIZE, y: RATIO, rows }
}

fn overlap(data: &Data) -> Sheet {
    let series = |data: &Data| {
        data.each_contestant(|record, who| (size(record), record.figure(who, "value")))
    };
    let title = "Share of a transfer hidden behind computation (higher is better)";
    Sheet {
        title,
        x: SIZE,
        y: ("hidden", Scale::Percent),
        rows: data.grid(Part::Overlap, &OVERLAPS, series),
    }
}

/// A panel for each pause, with a point for each mode.
fn progress(data: &Data) -> Sheet {
    let panel = |record: &Record| {
        let (pause, transport) =
            (show_time(record.row.time_ns.unwrap_or(0) as f64), record.row.transport.to_string());
        let series =
            percentiles(&Data(vec![record]), |record, who| record.figure(who, "cpu_percent"));
        Panel {
            title: format!("{} every {pause}, {}", show_size(size(record)), name(&transport)),
            series,
        }
    };
    let row =
        |transport| data.of(Part::Progress, transport, "paused").0.into_iter().map(panel).collect();
    Sheet {
        title: "Latency against CPU use by progress mode (lower left is better)",
        x: ("share of a core that the waiting rank uses", Scale::Percent),
        y: ("round trip", Scale::Time),
        rows: TRANSPORTS.map(row).into(),
    }
}

fn percentiles(data: &Data, x: impl Fn(&Record, &str) -> f64) -> Vec<Series> {
    let both = |who: &String| {
        [("p50", Stroke::Solid), ("p99", Stroke::Dashed)].map(|(which, stroke)| {
            let point =
                |record: &Record| (x(record, who), record.figure(who, &format!("{which}_ns")));
            data.series(&format!("{who} {which}"), stroke, point)
        })
    };
    data.contestants().flat_map(both).collect()
}

fn threads(data: &Data) -> Sheet {
    let panel = |record: &Record| {
        let series = |(policy, points): (&str, _)| Series {
            name: policy.into(),
            stroke: Stroke::Solid,
            points,
        };
        let title =
            format!("{}, {}", show_size(size(record)), name(&record.row.transport.to_string()));
        Panel { title, series: record.rates().into_iter().map(series).collect() }
    };
    let row =
        |transport| data.of(Part::Threads, transport, "threads").0.into_iter().map(panel).collect();
    Sheet {
        title: "Puts from many threads by policy for lanes (higher is better)",
        x: ("threads", Scale::Count),
        y: ("million puts a second", Scale::Millions),
        rows: TRANSPORTS.map(row).into(),
    }
}

fn runtime(data: &Data) -> Sheet {
    let rows =
        data.grid(Part::Runtime, &TRANSFERS, |data| percentiles(data, |record, _| size(record)));
    Sheet {
        title: "Single operations on tokio's runtimes (lower is better)",
        x: SIZE,
        y: ("time", Scale::Time),
        rows,
    }
}

/// A row for each class.
fn waiting(data: &Data) -> Sheet {
    let point = |record: &Record, who: &str| {
        (record.figure("thread", "round_trip_ns"), record.figure(who, "wait_seconds") * 1e9)
    };
    let panel = |class: &str, kernel: &str| {
        let mut data = data.of(Part::Waiting, Transport::Tcp, kernel);
        data.0.retain(|record| record.row.group.as_deref() == Some(class));
        Panel { title: format!("{kernel}, class {class}"), series: data.each_contestant(point) }
    };
    Sheet {
        title: "Waiting with and without background progress (lower is better)",
        x: ("round trip of the link", Scale::Time),
        y: ("time that a rank waits", Scale::Time),
        rows: ["S", "W", "A"]
            .map(|class| PROBLEMS.map(|kernel| panel(class, kernel)).into())
            .into(),
    }
}
