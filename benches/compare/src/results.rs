//! The file of results. A row that is measured again replaces its earlier figures, and the rest stay.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::record::Record;

pub const FILE: &str = "results.json";

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Results {
    pub runs: Vec<Run>,
}

/// What is left of one call of this program.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    /// The hardware, the versions and the date.
    pub machine: BTreeMap<String, String>,
    pub records: Vec<Record>,
}

impl Results {
    pub fn load(directory: &Path) -> Result<Self> {
        let file = directory.join(FILE);
        let load = || -> Result<Self> { Ok(serde_json::from_slice(&fs::read(&file)?)?) };
        Ok(load().map_err(|error| format!("cannot read {}: {error}", file.display()))?)
    }

    pub fn load_or_default(directory: &Path) -> Result<Self> {
        fs::create_dir_all(directory)
            .map_err(|error| format!("cannot make {}: {error}", directory.display()))?;
        if directory.join(FILE).exists() { Self::load(directory) } else { Ok(Self::default()) }
    }

    /// By a rename, so that an interrupted run leaves a whole file.
    pub fn save(&self, directory: &Path) -> Result<()> {
        let (file, draft) = (directory.join(FILE), directory.join("results.json.part"));
        let saved = fs::write(&draft, serde_json::to_vec_pretty(self)?)
            .and_then(|()| fs::rename(&draft, &file));
        Ok(saved.map_err(|error| format!("cannot write {}: {error}", file.display()))?)
    }

    /// Adds to the last run.
    pub fn add(&mut self, record: Record) {
        for run in &mut self.runs {
            run.records.retain(|old| !record.row.replaces(&old.row));
        }
        if let Some(run) = self.runs.last_mut() {
            run.records.push(record);
        }
        self.runs.retain(|run| !run.records.is_empty());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIXED: &str = include_str!("../tests/invented/results.json");

    #[test]
    fn json_is_written_as_it_was_read() {
        let results: Results = serde_json::from_str(FIXED).unwrap();
        assert_eq!(
            serde_json::from_str::<Results>(&serde_json::to_string(&results).unwrap()).unwrap(),
            results
        );
    }

    #[test]
    fn a_row_that_runs_again_replaces_itself_alone() {
        let mut results: Results = serde_json::from_str(FIXED).unwrap();
        let old = results.runs[0].records.clone();
        let mut again = Record { turns: Vec::new(), ..old[0].clone() };
        again.row.limits = None;
        for _ in 0..2 {
            results.runs.push(Run { machine: BTreeMap::new(), records: Vec::new() });
            results.add(again.clone());
        }
        let records: Vec<_> = results.runs.iter().map(|run| &run.records[..]).collect();
        assert_eq!(records, [&old[1..], &[again]]);
    }
}
