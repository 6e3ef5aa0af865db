//! What the contestants of a row have answered, turn by turn.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::row::Row;

/// For each contestant, the lines of JSON that it printed.
pub type Turn = BTreeMap<String, Vec<Value>>;

/// A figure that it lacks is NaN.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    #[serde(flatten)]
    pub row: Row,
    pub turns: Vec<Turn>,
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    if values.is_empty() || values.iter().any(|value| value.is_nan()) {
        return f64::NAN;
    }
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

fn figure(turn: &Turn, who: &str, key: &str) -> f64 {
    turn.get(who).and_then(|lines| lines.last()?[key].as_f64()).unwrap_or(f64::NAN)
}

impl Record {
    /// The median over the turns.
    pub fn figure(&self, who: &str, key: &str) -> f64 {
        median(self.turns.iter().map(|turn| figure(turn, who, key)))
    }

    /// Taken within each turn, so that a drift in the machine's speed reaches both sides.
    pub fn ratio(&self, over: &str, under: &str, key: &str) -> f64 {
        median(self.turns.iter().map(|turn| figure(turn, over, key) / figure(turn, under, key)))
    }

    /// How many times as fast `who` is as the fastest MPI.
    pub fn speedup(&self, who: &str, key: &str) -> f64 {
        let ratios = self.row.peers().map(|peer| self.ratio(peer, who, key));
        ratios
            .reduce(|least, ratio| if ratio < least || ratio.is_nan() { ratio } else { least })
            .unwrap_or(f64::NAN)
    }

    /// From the `threads` kernel: each policy, with the median rate for each number of threads.
    pub fn rates(&self) -> Vec<(&str, Vec<(f64, f64)>)> {
        let lines = self.turns.iter().flat_map(Turn::values).flatten();
        let case = |line| {
            let line: &Value = line;
            Some((line["policy"].as_str()?, line["threads"].as_u64()?, line["value"].as_f64()?))
        };
        let mut policies = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        for (policy, threads, rate) in lines.filter_map(case) {
            policies.entry(policy).or_default().entry(threads).or_default().push(rate);
        }
        let point = |(threads, rates): (u64, Vec<f64>)| (threads as f64, median(rates.into_iter()));
        policies
            .into_iter()
            .map(|(policy, rates)| (policy, rates.into_iter().map(point).collect()))
            .collect()
    }
}
