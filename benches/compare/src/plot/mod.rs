//! Draws the plots from the results alone.

mod axis;
mod draw;
mod sheets;

use std::fs;
use std::path::Path;

use crate::Result;
use crate::results::Results;
use sheets::Data;

/// Names every machine and commit that the results have, so that a mixture shows.
fn footer(results: &Results) -> String {
    let all = |fact: &str| {
        let mut facts: Vec<&str> =
            results.runs.iter().filter_map(|run| Some(&**run.machine.get(fact)?)).collect();
        facts.sort_unstable();
        facts.dedup();
        if facts.is_empty() { "unknown".into() } else { facts.join(" and ") }
    };
    format!("Two ranks on {} cores of {}, at commit {}", all("cores"), all("cpu"), all("commit"))
}

/// Writes each plot that has data, and gives their names.
pub fn draw_all(results: &Results, directory: &Path) -> Result<Vec<&'static str>> {
    let mut data = Data(results.runs.iter().flat_map(|run| &run.records).collect());
    data.0.sort_by_key(|record| (record.row.size, record.row.time_ns));
    let (footer, mut names) = (footer(results), Vec::new());
    for (name, sheet) in sheets::all(&data) {
        if let Some(svg) = sheet.svg(&footer)? {
            let file = directory.join(name);
            fs::write(&file, svg)
                .map_err(|error| format!("cannot write {}: {error}", file.display()))?;
            names.push(name);
        }
    }
    Ok(names)
}
