//! Holds the crate's imports to the layers that `docs/architecture.md` shows.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

const ARCHITECTURE: &str = include_str!("../../docs/architecture.md");
const CRATE_ROOT: &str = include_str!("lib.rs");

/// Each module in the page's table of layers, with the number of its layer.
fn documented_layers() -> BTreeMap<&'static str, usize> {
    let section = ARCHITECTURE.split("## The layers of `runtime`").nth(1).unwrap().split("\n## ").next().unwrap();
    let row = |line: &'static str| {
        let mut cells = line.split('|').skip(1).map(str::trim);
        let layer = cells.next()?.parse().ok()?;
        Some((cells.next()?.trim_matches('`'), layer))
    };
    section.lines().filter_map(row).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The module that a name at the crate's root is, or is exported from.
fn module_of(name: &str) -> &str {
    let exports = CRATE_ROOT.split("pub use ").skip(1).filter_map(|rest| rest.split(';').next()?.split_once("::"));
    let mut sources = exports.filter(|(_, names)| words(names).any(|word| word == name));
    sources.next().map_or(name, |(module, _)| module)
}

/// The names that a file takes from the crate's root, outside its comments and its tests.
fn imported_names(source: &str) -> Vec<String> {
    let product = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code = String::from_iter(product.lines().filter(|line| !line.trim_start().starts_with("//")));
    let mut names = Vec::new();
    for path in code.split("crate::").skip(1) {
        match path.strip_prefix('{') {
            Some(group) => names.extend(words(group.split(';').next().unwrap()).map(str::to_owned)),
            None => names.extend(words(path).next().map(str::to_owned)),
        }
    }
    names
}

fn source_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        _ if path.file_stem().unwrap() == "tests" => Vec::new(),
        Ok(entries) => entries.flat_map(|entry| source_files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

#[test]
fn a_module_imports_only_from_lower_layers() {
    let layers = documented_layers();
    let mut imports_seen = 0;
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if ["lib", "layers"].contains(&module) {
            continue;
        }
        let own_layer = layers.get(module).unwrap_or_else(|| panic!("docs/architecture.md lacks the module {module}"));
        for file in source_files(&path) {
            for name in imported_names(&fs::read_to_string(&file).unwrap().replace('\r', "")) {
                let source = module_of(&name);
                // Some names come from other crates.
                let Some(layer) = layers.get(source).filter(|_| source != module) else { continue };
                assert!(layer < own_layer, "{} imports {name} from {source}, which is not below it", file.display());
                imports_seen += 1;
            }
        }
    }
    assert!(imports_seen > 100, "only {imports_seen} imports were recognized");
}
