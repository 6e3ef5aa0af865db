//! Reads a table of targets.

use clap::ValueEnum;

use crate::args::parse_some_bytes;
use crate::row::{Limits, OURS, Part, Row, Transport};
use crate::{Result, peers};

pub const BUILT_IN: &str = include_str!("../targets.tsv");

/// The columns are separated by tabs, and named by the first line.
pub fn parse(table: &str) -> Result<Vec<Row>> {
    let mut lines = (1..).zip(table.lines()).filter(|(_, line)| !line.trim().is_empty());
    let (_, header) = lines.next().ok_or("it is empty")?;
    let parse = |(number, line)| {
        row(header, line).map_err(|error| format!("line {number}: {error}").into())
    };
    lines.map(parse).collect()
}

fn row(header: &str, line: &str) -> Result<Row> {
    let cell = |name: &str| {
        let found =
            header.split('\t').zip(line.split('\t')).find(|(heading, _)| heading.trim() == name);
        found.map(|(_, cell)| cell.trim()).ok_or(format!("it has no {name}"))
    };
    let number = |name| {
        let number = cell(name)?.parse::<f64>().ok().filter(|number| number.is_finite());
        number.ok_or(format!("its {name} is not a number"))
    };
    let transport = Transport::from_str(cell("transport")?, true)
        .or(Err("its transport is neither shm nor tcp"))?;
    let contestants: Vec<_> =
        [OURS].into_iter().chain(cell("peers")?.split(',').map(str::trim)).collect();
    if let Some(who) = contestants[1..].iter().find(|who| peers::setup(who).is_none()) {
        let known: Vec<_> = peers::SETUPS.iter().map(|setup| setup.name).collect();
        return Err(format!("the peer `{who}` is not one of {}", known.join(", ")).into());
    }
    Ok(Row {
        group: Some(cell("group")?.into()),
        size: Some(parse_some_bytes(cell("size")?)?),
        limits: Some(Limits { floor: number("floor")?, goal: number("goal")? }),
        ..Row::new(Part::Targets, transport, cell("kernel")?, &contestants)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_of_the_table_is_a_row() {
        let rows = parse(BUILT_IN).unwrap();
        assert_eq!(rows.len(), BUILT_IN.lines().count() - 1);
        assert_eq!(rows[7].name(), "shm notify 8");
        assert_eq!(rows[7].contestants, ["rma", "openmpi-sm", "openmpi-ucx:pingpong"]);
    }

    #[test]
    fn a_bad_line_is_named_with_its_fault() {
        for (line, fault) in [
            ("core udp put-lat 8 mpich 1 2", "neither shm nor tcp"),
            ("core shm put-lat 0 mpich 1 2", "at least 1"),
            ("core shm put-lat 8 mpich,lam 1 2", "`lam` is not one of openmpi-sm"),
            ("core shm put-lat 8 mpich NaN 2", "its floor is not a number"),
            ("core shm put-lat 8 mpich 1", "it has no goal"),
        ] {
            let table = format!("group transport kernel size peers floor goal\r\n\n{line}");
            let error = parse(&table.replace(' ', "\t")).unwrap_err().to_string();
            assert!(error.starts_with("line 3: ") && error.contains(fault), "{error}");
        }
    }
}
