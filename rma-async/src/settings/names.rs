//! Points out variables that look like ours and are not.
//!
//! That is a warning and no error, because other programs may use the prefix too.

use std::ffi::OsString;
use std::sync::Once;

use rma_os::typed;

pub(super) const SETTINGS: [&str; 26] = [
    "RMA_ADVERTISE",
    "RMA_CALL_CONCURRENCY",
    "RMA_CALL_LIMIT",
    "RMA_COALESCING",
    "RMA_CONNECTION_LIMIT",
    "RMA_EAGER_LIMIT",
    "RMA_ENCRYPTION",
    "RMA_FIT",
    "RMA_HEAP_LIMIT",
    "RMA_HOST_ID",
    "RMA_INTERFACE",
    "RMA_LANE_LIMIT",
    "RMA_LANE_POLICY",
    "RMA_LIBFABRIC",
    "RMA_LIBPMIX",
    "RMA_OFFLOAD_THRESHOLD",
    "RMA_PEER_QUOTA",
    "RMA_PEER_TIMEOUT",
    "RMA_PORTS",
    "RMA_PROGRESS_MODE",
    "RMA_PROGRESS_PLACE",
    "RMA_PROVIDER",
    "RMA_QUEUE_LIMIT",
    "RMA_SPIN",
    "RMA_STALL_WARN",
    "RMA_TRANSPORT",
];

const OF_THE_LAUNCHER: [&str; 3] = ["RMA_LAUNCHER", "RMA_RANK", "RMA_SIZE"];

/// Warns once in each process.
pub(super) fn warn_of_unknown() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        std::env::vars_os().filter_map(warning).for_each(|text| rma_core::alert!("{text}"))
    });
}

/// The value is left out, since it may be another program's secret.
fn warning((name, value): (OsString, OsString)) -> Option<String> {
    let name = name.to_string_lossy();
    let is_known = SETTINGS.contains(&&*name) || OF_THE_LAUNCHER.contains(&&*name);
    let theirs = letters(&name);
    let looks_like_ours = typed::trim(&name).to_ascii_uppercase().starts_with("RMA_")
        || SETTINGS.iter().any(|setting| letters(setting) == theirs);
    if is_known || !looks_like_ours || value.is_empty() {
        return None;
    }
    let theirs = theirs.strip_prefix("RMA")?;
    let nearest = SETTINGS.into_iter().min_by_key(|setting| {
        let ours = &letters(setting)["RMA".len()..];
        (!ours.contains(theirs) && !theirs.contains(ours), strsim::osa_distance(ours, theirs))
    })?;
    Some(format!(
        "rma-async ignores the variable {name:?}, which is not one of its settings; the nearest is {nearest}"
    ))
}

fn letters(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).collect::<String>().to_ascii_uppercase()
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::collections::BTreeSet;

    use super::*;
    use crate::settings::Choices;

    fn warning_of(name: &str) -> Option<String> {
        warning((name.into(), "hunter2".into()))
    }

    #[test]
    fn a_misspelt_variable_is_named_with_the_nearest_setting_and_without_its_value() {
        for (name, nearest) in [
            ("RMA_HEAPLIMIT", "RMA_HEAP_LIMIT"),
            ("RMA_HEAP", "RMA_HEAP_LIMIT"),
            ("RMA_HAEP_LIMIT", "RMA_HEAP_LIMIT"),
            ("rma_heap_limit", "RMA_HEAP_LIMIT"),
            ("RMA-HEAP-LIMIT", "RMA_HEAP_LIMIT"),
            ("RMA_HEAP_LIMIT ", "RMA_HEAP_LIMIT"),
            ("\u{feff}RMA_HEAP_LIMIT", "RMA_HEAP_LIMIT"),
            ("RMA_TIMEOUT", "RMA_PEER_TIMEOUT"),
            ("RMA_ASYNC_TRANSPORT", "RMA_TRANSPORT"),
            ("RMA_SPIN_TIME", "RMA_SPIN"),
        ] {
            let text = warning_of(name).unwrap();
            assert!(text.contains(&format!("{name:?}")) && text.ends_with(nearest), "{text}");
            assert!(!text.contains("hunter2"), "{text}");
        }
    }

    #[test]
    fn our_own_variables_and_those_of_others_pass_in_silence() {
        for name in SETTINGS.into_iter().chain(OF_THE_LAUNCHER).chain(["RMAN_HOME", "PATH", ""]) {
            assert_eq!(warning_of(name), None);
        }
        assert_eq!(warning(("RMA_UNSET".into(), "".into())), None);
    }

    #[test]
    fn the_list_has_just_the_variables_that_are_read() {
        // The PMIx client reads this one itself.
        let read = RefCell::new(BTreeSet::from(["RMA_LIBPMIX".to_owned()]));
        let env = |name: &str| {
            read.borrow_mut().insert(name.into());
            None
        };
        Choices::default().resolve_in(&env).unwrap();
        assert_eq!(Vec::from_iter(read.take()), SETTINGS);
    }
}
