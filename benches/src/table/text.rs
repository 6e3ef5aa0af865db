//! Lays the table out. Every line but those of the sizes is a comment, for programs that plot it.

use super::model::Model;
use crate::units::{show_bandwidth, show_size, show_time};

pub struct Column {
    pub name: &'static str,
    /// Bytes and nanoseconds. The first column has every size.
    pub points: Vec<(f64, f64)>,
}

pub fn lines(transport: &str, columns: &[Column], small: &[(String, f64)]) -> Vec<String> {
    let across = |cell: &dyn Fn(&Column) -> String| -> String {
        columns.iter().map(|column| format!("{:>21}", cell(column))).collect()
    };
    let mut lines = vec![
        format!("# rma-bench {}, two ranks over {transport}", env!("CARGO_PKG_VERSION")),
        "# One operation at a time, awaited. Notify and message are half a round trip.".into(),
        format!("{:10}{}", "#", across(&|column| column.name.into())),
        format!("{:10}{}", "# bytes", across(&|_| format!("{} {:>9}", "us", "MB/s"))),
    ];
    for &(size, _) in columns.iter().take(1).flat_map(|column| &column.points) {
        let cell = |column: &Column| match column.points.iter().find(|point| point.0 == size) {
            Some((_, ns)) => format!("{:.3} {:9.1}", ns / 1e3, size / ns * 1e3),
            None => format!("- {:>9}", "-"),
        };
        lines.push(format!("{size:<10}{}", across(&cell)));
    }
    lines.extend(["#", "# Models, fitted by relative error"].map(String::from));
    lines.extend(columns.iter().filter_map(model));
    lines.extend(small.iter().map(|(name, ns)| format!("# {name:11} {}", show_time(*ns))));
    lines
}

fn model(Column { name, points }: &Column) -> Option<String> {
    let model = Model::fit(points)?;
    let (size, error) = model.worst(points)?;
    let mut formula = show_time(model.latency_ns);
    if model.ns_per_byte > 0.0 {
        formula += &format!(" + size / {}", show_bandwidth(1e9 / model.ns_per_byte));
    }
    Some(format!(
        "# {name:11} {formula:28} at worst {:+.0}%, at {}",
        100.0 * error,
        show_size(size)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_has_a_line_for_each_size_and_each_model() {
        let put = Column { name: "put", points: vec![(1000.0, 200.0), (4000.0, 500.0)] };
        let sum = Column { name: "accumulate", points: vec![(4000.0, 2000.0)] };
        let lines = lines("shm", &[put, sum], &[("fence".into(), 1500.0)]);
        let words = |at: usize| lines[at].split_whitespace().collect::<Vec<_>>().join(" ");
        assert_eq!(words(4), "1000 0.200 5000.0 - -");
        assert_eq!(words(5), "4000 0.500 8000.0 2.000 2000.0");
        assert!(words(8).starts_with("# put 100 ns + size / 10 GB/s at worst"), "{lines:?}");
        assert_eq!(words(9), "# fence 1.5 µs");
    }
}
