//! The bindings agree with the installed headers.
//!
//! The compiler holds the Rust types to the numbers in `bindings.rs`. This hands the same numbers to
//! a C compiler.

use std::io::Write;
use std::process::{Command, Stdio};

const BINDINGS: &str = include_str!("../src/bindings.rs");

/// C conditions for one statement of the bindings, if it is a layout check or a constant.
fn condition(statement: &str) -> Option<String> {
    if let Some((_, constant)) = statement.split_once("pub const ") {
        let (name, value) = (constant.split_once(':')?.0, constant.rsplit_once('=')?.1.trim());
        // These came with an enum that we use, and differ between versions.
        let varies = name == "FI_ERRNO_MAX" || name.ends_with("_LAST") || name.contains("_SOCK_");
        return (!varies).then(|| format!("{name} == {value}ull"));
    }
    let label = statement.split_once("[\"")?.1.split_once('"')?.0;
    let number = statement.rsplit_once('-')?.1.trim().split_once("usize")?.0;
    if label.contains("__bindgen") {
        // C has no name for this union, whose place its parent's checks cover.
        return None;
    } else if let Some(name) = label.strip_prefix("Size of ") {
        // Later versions append fields.
        return Some(format!("sizeof(struct {name}) >= {number}"));
    }
    let (name, field) = label.strip_prefix("Offset of field: ")?.split_once("::")?;
    Some(format!("offsetof(struct {name}, {}) == {number}", field.trim_end_matches('_')))
}

fn compiles(conditions: &[String]) -> Result<(), String> {
    let headers = ["fabric", "fi_cm", "fi_domain", "fi_endpoint", "fi_errno", "fi_rma"];
    let includes = headers.iter().map(|name| format!("#include <rdma/{name}.h>\n"));
    let checks = conditions.iter().map(|check| format!("_Static_assert({check}, \"{check}\");\n"));
    let mut compiler = Command::new("timeout")
        .args(["60", "cc", "-fsyntax-only", "-w", "-xc", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let source: String = includes.chain(checks).collect();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    output.status.success().then_some(()).ok_or(String::from_utf8_lossy(&output.stderr).into())
}

#[test]
fn every_size_offset_and_constant_is_that_of_the_headers() {
    let conditions: Vec<String> = BINDINGS.split(';').filter_map(condition).collect();
    for wanted in ["offsetof(struct fi_info, nic) == 112", "FI_DELIVERY_COMPLETE == 268435456ull"] {
        assert!(conditions.iter().any(|condition| condition == wanted), "{wanted} is not checked");
    }
    assert_eq!(
        conditions.iter().filter(|condition| condition.starts_with("offsetof")).count(),
        BINDINGS.matches("Offset of field").count() - BINDINGS.matches("__bindgen_ty_1::").count()
    );
    compiles(&conditions).unwrap_or_else(|errors| panic!("is libfabric-dev installed?\n{errors}"));
    assert!(compiles(&["offsetof(struct fi_info, nic) == 104".into()]).is_err());
}
