//! Checks that the crate's source keeps its layers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// The modules that each module names. A module is a folder, a folder of the engine, or a file at the top.
type Graph = BTreeMap<String, BTreeSet<String>>;

/// The modules of the engine, lowest first.
const ENGINE: [&str; 10] = [
    "base",
    "region",
    "rma",
    "group",
    "message",
    "alloc",
    "pipe",
    "collective",
    "window",
    "driver",
];

/// The paths of the use tree, or of the single path, that `text` starts with.
fn paths(text: &str) -> Vec<String> {
    let (mut found, mut prefixes, mut path) = (Vec::new(), Vec::new(), String::new());
    for letter in text.chars() {
        match letter {
            '{' if path.is_empty() || path.ends_with(':') => prefixes.push(path.clone()),
            _ if letter.is_alphanumeric() || "_:".contains(letter) => path.push(letter),
            _ if prefixes.is_empty() => break,
            ',' | '}' => {
                found.push(path);
                if letter == '}' {
                    prefixes.pop();
                }
                path = prefixes.last().cloned().unwrap_or_default();
            }
            _ => {}
        }
    }
    found.push(path);
    found
}

fn module_of(path: &str) -> String {
    let depth = if path.starts_with("engine::") { 2 } else { 1 };
    path.split("::").take(depth).collect::<Vec<_>>().join("::")
}

/// Adds what the code in `file`, which is the module `path`, names from the top of the crate.
fn scan(file: &Path, path: &str, exports: &BTreeMap<String, String>, graph: &mut Graph) {
    if file.is_dir() {
        for entry in fs::read_dir(file).unwrap().map(|entry| entry.unwrap().path()) {
            let name = entry.file_stem().unwrap().to_str().unwrap();
            if !["tests", "fuzzing", "lib"].contains(&name) {
                let path = if name == "mod" { path.into() } else { format!("{path}::{name}") };
                scan(&entry, path.trim_start_matches(':'), exports, graph);
            }
        }
        return;
    }
    let text = fs::read_to_string(file).unwrap();
    let lines = text.lines().take_while(|&line| line != "mod tests {");
    let code: String = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
    let own = module_of(path);
    let depth = path.matches("::").count() - own.matches("::").count();
    let leaves_module = format!("\nuse {}", "super::".repeat(depth + 1));
    assert!(!text.contains(&leaves_module), "{path} must name other modules from `crate`");
    for named in code.split("crate::").skip(1).flat_map(paths).map(|named| module_of(&named)) {
        let named = exports.get(&named).cloned().unwrap_or(named);
        if !named.is_empty() && named != own {
            graph.entry(own.clone()).or_default().insert(named);
        }
    }
}

fn source() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src"))
}

fn graph() -> Graph {
    let lib = fs::read_to_string(source().join("lib.rs")).unwrap();
    let exported = lib.split("pub use ").skip(1).flat_map(paths);
    let exports =
        exported.filter_map(|path| Some((path.rsplit_once("::")?.1.into(), module_of(&path))));
    let mut graph = Graph::new();
    scan(source(), "", &exports.collect(), &mut graph);
    graph
}

/// A chain of imports from `from` to `to`, if there is one.
fn chain(graph: &Graph, from: &str, to: &str, seen: &mut BTreeSet<String>) -> Option<String> {
    graph.get(from)?.iter().find_map(|next| match next == to {
        true => Some(format!("{from} -> {to}")),
        false if seen.insert(next.clone()) => {
            Some(format!("{from} -> {}", chain(graph, next, to, seen)?))
        }
        false => None,
    })
}

#[test]
fn no_folder_imports_anything_that_imports_it() {
    let graph = graph();
    for module in graph.keys().filter(|module| source().join(module.replace("::", "/")).is_dir()) {
        assert_eq!(chain(&graph, module, module, &mut BTreeSet::new()), None);
    }
    // The scan does find cycles: the files of these two public types name each other.
    assert!(chain(&graph, "peer", "peer", &mut BTreeSet::new()).is_some());
}

#[test]
fn each_layer_of_the_engine_imports_only_those_below_it() {
    let graph = graph();
    assert_eq!(graph.keys().filter(|module| module.starts_with("engine::")).count(), ENGINE.len());
    for (height, layer) in ENGINE.iter().enumerate() {
        for named in &graph[&format!("engine::{layer}")] {
            let is_below = match named.strip_prefix("engine::") {
                Some(other) => ENGINE[..height].contains(&other),
                None => ["memory", "settings", "fds"].contains(&named.as_str()),
            };
            assert!(is_below, "engine::{layer} imports {named}");
        }
    }
}
