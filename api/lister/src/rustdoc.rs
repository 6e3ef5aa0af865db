//! Edits rustdoc's JSON, so that it holds what users can rely on and nothing else.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use crate::Result;

/// Traits that the compiler implements and stable Rust cannot name.
const UNSTABLE: [&str; 4] = ["Freeze", "StructuralPartialEq", "TrivialClone", "UnsafeUnpin"];

/// An item of an internal crate that `rma-async` re-exports.
pub struct Export {
    /// Where it is defined.
    path: Value,
    /// What users call it, below `rma_async`.
    name: String,
}

pub struct Crate(Value);

impl Crate {
    pub fn read(directory: &Path, name: &str) -> Result<Self> {
        let file = directory.join(name).with_extension("json");
        let text = fs::read(&file).map_err(|error| {
            format!("cannot read {}: {error}; does api/rustdoc-json name {name}?", file.display())
        })?;
        Ok(Self(serde_json::from_slice(&text)?))
    }

    pub fn write(&self, directory: &Path) -> Result<PathBuf> {
        let file = directory.join("edited.json");
        fs::write(&file, self.0.to_string())?;
        Ok(file)
    }

    /// Removes the re-exports from internal crates, and gives them by crate.
    pub fn take_internal_exports(&mut self) -> BTreeMap<String, Vec<Export>> {
        let mut exports = BTreeMap::<_, Vec<_>>::new();
        let paths = self.0["paths"].clone();
        let modules = self.table("index").clone();
        self.table("index").retain(|_, item| {
            let import = &item["inner"]["use"];
            let path = &paths[import["id"].to_string()]["path"];
            let origin = text(&path[0]);
            if !origin.starts_with("rma_") || origin == "rma_async" {
                return true;
            }
            let holds =
                |module: &&Value| list(&module["inner"]["module"]["items"]).contains(&item["id"]);
            let module = modules.values().find(holds).map_or(&Value::Null, |module| &module["id"]);
            let parents = list(&paths[module.to_string()]["path"]).iter().skip(1);
            let name = parents.chain([&import["name"]]).map(text).collect::<Vec<_>>().join("::");
            exports.entry(origin.to_owned()).or_default().push(Export { path: path.clone(), name });
            false
        });
        exports
    }

    /// Makes this a crate named `rma_async` that holds only `exports`.
    pub fn keep_only(&mut self, exports: &[Export]) -> Result<()> {
        let mut items = Vec::new();
        for Export { path, name } in exports {
            let found = self.table("paths").iter().find(|(_, summary)| summary["path"] == *path);
            let id =
                found.ok_or_else(|| format!("cannot find {path}, which is re-exported"))?.0.clone();
            self.0["index"][&id]["name"] = json!(name);
            items.push(self.0["index"][&id]["id"].clone());
        }
        let root = self.0["root"].to_string();
        self.0["index"][&root]["name"] = json!("rma_async");
        self.0["index"][&root]["inner"]["module"]["items"] = json!(items);
        Ok(())
    }

    /// Drops hidden items, negative impls, impls of unstable traits, and the methods of trait impls.
    pub fn drop_what_is_no_promise(&mut self) {
        let index = self.table("index");
        let mut methods = Vec::new();
        index.retain(|_, item| {
            let block = &item["inner"]["impl"];
            if !block["trait"].is_null() {
                methods.extend(list(&block["items"]).iter().map(Value::to_string));
            }
            let name = text(&block["trait"]["path"]).rsplit("::").next().unwrap_or_default();
            let hidden = list(&item["attrs"]).contains(&json!({ "other": "#[doc(hidden)]" }));
            !(hidden || block["is_negative"] == true || UNSTABLE.contains(&name))
        });
        for id in methods {
            if index.get(&id).is_some_and(|item| !item["inner"]["function"].is_null()) {
                index.remove(&id);
            }
        }
    }

    /// Leaves private modules out of paths, for they change with files, dependencies and toolchains.
    pub fn shorten_paths(&mut self) {
        for summary in self.table("paths").values_mut() {
            let path: Vec<_> = list(&summary["path"]).iter().map(text).collect();
            summary["path"] = match path[..] {
                ["std" | "core" | "alloc", module, .., name] => json!(["std", module, name]),
                [krate, .., name] if krate.starts_with("rma_") => json!(["rma_async", name]),
                [krate, .., name] => json!([krate, name]),
                _ => continue,
            };
        }
    }

    fn table(&mut self, name: &str) -> &mut Map<String, Value> {
        self.0[name].as_object_mut().expect("rustdoc's JSON has this table")
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
