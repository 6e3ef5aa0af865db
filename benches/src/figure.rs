//! What a kernel has measured.

use std::fmt;

/// The times of single operations, in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Percentiles {
    pub p50: f64,
    pub p99: f64,
    /// What a reading of the clock costs. It has been taken off both.
    pub clock: f64,
}

impl Percentiles {
    /// Each of `times`, of which there must be some, includes one reading of the clock.
    pub fn new(mut times: Vec<f64>, clock: f64) -> Self {
        times.sort_by(f64::total_cmp);
        let at =
            |percent: usize| (times[(times.len() * percent).div_ceil(100) - 1] - clock).max(0.0);
        Self { p50: at(50), p99: at(99), clock }
    }
}

#[derive(Default)]
pub struct Figure {
    pub value: f64,
    pub unit: &'static str,
    pub transfer_ns: Option<f64>,
    pub cpu_percent: Option<f64>,
    pub percentiles: Option<Percentiles>,
}

impl Figure {
    pub fn ns(value: f64) -> Self {
        Self { value, unit: "ns", ..Self::default() }
    }

    pub fn percent(value: f64) -> Self {
        Self { value, unit: "%", ..Self::default() }
    }

    /// The time of one operation, if this is that of a step with `count` of them.
    pub fn per(self, count: usize) -> Self {
        let count = count as f64;
        let share =
            |all: Percentiles| Percentiles { p50: all.p50 / count, p99: all.p99 / count, ..all };
        Self { value: self.value / count, percentiles: self.percentiles.map(share), ..self }
    }
}

/// As members of a JSON object.
impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, r#""value":{:.2},"unit":"{}""#, self.value, self.unit)?;
        if let Some(ns) = self.transfer_ns {
            write!(f, r#","transfer_ns":{ns:.0}"#)?;
        }
        if let Some(percent) = self.cpu_percent {
            write!(f, r#","cpu_percent":{percent:.2}"#)?;
        }
        if let Some(Percentiles { p50, p99, clock }) = self.percentiles {
            write!(f, r#","p50_ns":{p50:.1},"p99_ns":{p99:.1},"clock_ns":{clock:.1}"#)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank_and_leave_out_the_clock() {
        let times = (1..=200).rev().map(|ns| f64::from(ns) + 30.0).collect();
        assert_eq!(
            Percentiles::new(times, 30.0),
            Percentiles { p50: 100.0, p99: 198.0, clock: 30.0 }
        );
        assert_eq!(Percentiles::new(vec![20.0], 30.0).p99, 0.0);
    }

    #[test]
    fn a_step_is_shared_among_its_operations_but_the_clock_is_not() {
        let percentiles = Some(Percentiles { p50: 8.0, p99: 20.0, clock: 30.0 });
        assert_eq!(
            Figure { percentiles, ..Figure::ns(9.0) }.per(2).to_string(),
            r#""value":4.50,"unit":"ns","p50_ns":4.0,"p99_ns":10.0,"clock_ns":30.0"#
        );
    }
}
