//! Turns a crate's items into lines, each of which stands alone.

use std::collections::HashMap;
use std::path::Path;

use crate::Result;

pub fn render(json: &Path) -> Result<Vec<String>> {
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build();
    let api = api.map_err(|error| {
        format!("cannot read this toolchain's rustdoc JSON; update the public-api crate: {error}")
    })?;

    let items = || api.items().map(|item| (item, item.to_string()));
    let impls: HashMap<_, _> = items()
        .filter(|(_, line)| line.starts_with("impl"))
        .map(|(item, line)| (item.id(), line))
        .collect();

    let mut lines = Vec::new();
    for (item, line) in items() {
        // How members are spread over inherent impls is no part of the API, but their bounds are.
        let inherent = impls.contains_key(&item.id()) && !is_of_trait(&line);
        if inherent || line == "pub mod rma_async" {
            continue;
        }
        match item.parent_id().and_then(|parent| impls.get(&parent)) {
            Some(parent) if parent.starts_with("impl<") || is_of_trait(parent) => {
                lines.push(format!("{line} [in {parent}]"));
            }
            // `(_)` is a private field.
            _ if line.starts_with("pub struct ") => lines.push(line.replace("(_)", "")),
            _ => lines.push(line),
        }
    }
    Ok(lines)
}

fn is_of_trait(header: &str) -> bool {
    header.contains(" for ")
}
