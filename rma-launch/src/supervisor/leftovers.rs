//! Finds the processes that outlast the ranks.

use std::collections::HashSet;

use super::group::Group;
use super::patience::Activity;
use crate::procfs::{self, PipeEnd, Process};
use crate::stdio::Output;

const MOST_NAMED: usize = 4;

/// The processes that are in one of the job's groups, or can write to its output.
pub struct Leftovers {
    processes: Vec<Process>,
    /// `None` if there are none.
    pub activity: Option<Activity>,
}

impl Leftovers {
    pub fn find(group: &Group, output: &Output) -> Self {
        let open = output.open_pipes();
        // Without `/proc`, an open pipe is the only sign of a process.
        let unseen = (!open.is_empty()).then(Activity::default);
        let Some((launcher, mut processes)) = procfs::processes() else {
            return Self { processes: vec![], activity: unseen };
        };
        let writes_output = |process: &Process| {
            process.pipe_ends().iter().any(|end| end.can_write && open.contains(&end.pipe))
        };
        processes.retain(|it| {
            it.started >= launcher.started
                && (group.holds(it) || (!open.is_empty() && writes_output(it)))
        });
        if processes.is_empty() {
            return Self { processes, activity: unseen };
        }
        let has_filter = has_filter(&processes, &launcher);
        // A filter that waits for a slow reader of the launcher's output is not stuck.
        let is_busy = processes.iter().any(Process::is_busy) || (has_filter && output.is_writing());
        Self { processes, activity: Some(Activity { has_filter, is_busy }) }
    }

    pub fn names(&self) -> String {
        let names: Vec<_> =
            self.processes.iter().take(MOST_NAMED).map(Process::to_string).collect();
        match self.processes.len() {
            0 => "a process that holds a rank's output".into(),
            1..=MOST_NAMED => names.join(", "),
            all => format!("{} and {} more", names.join(", "), all - MOST_NAMED),
        }
    }
}

/// A filter reads a pipe whose writers have all ended, so it has a finite amount left to do.
/// The pipes that came from the launcher, such as its input, do not count.
fn has_filter(processes: &[Process], launcher: &Process) -> bool {
    let ends: Vec<PipeEnd> = processes.iter().flat_map(Process::pipe_ends).collect();
    let mut others: HashSet<_> = launcher.pipe_ends().iter().map(|end| end.pipe).collect();
    others.extend(ends.iter().filter(|end| end.can_write).map(|end| end.pipe));
    ends.iter().any(|end| !others.contains(&end.pipe))
}
