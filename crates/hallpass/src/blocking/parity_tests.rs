//! Compares the public method names of the async and blocking APIs, as read from the source.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

const WRAPPED_TYPES: [&str; 7] = [
    "Locks",
    "Builder",
    "Request",
    "FailOpen",
    "Guard",
    "Held",
    "Inspector",
];

/// `acquire` replaces `.await` on a request. `lost_within` replaces a timeout around `lost()`.
const BLOCKING_ONLY_METHODS: [&str; 3] = [
    "Guard::lost_within",
    "Held::lost_within",
    "Request::acquire",
];

/// Directories that are not part of the async API under comparison. The PostgreSQL helpers take
/// sqlx types, which are async only. The stores have internal types with the same names.
const EXCLUDED_DIRECTORIES: [&str; 3] = ["blocking", "postgres", "store"];

fn get_source_directory() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// Returns `Type::method` for each public method of a wrapped type in `source`, except those marked
/// `#[doc(hidden)]`. A macro call that generates methods is listed as `Type::macro_name!`.
///
/// `source` must be formatted by rustfmt, because items are recognised by their indentation.
fn parse_public_methods(source: &str) -> Vec<String> {
    let mut methods = Vec::new();
    let mut current_type = None;
    let mut is_hidden = false;
    for line in source.lines() {
        if let Some(header) = line.strip_prefix("impl ") {
            let type_name = header.trim_start_matches("crate::").strip_suffix(" {");
            current_type = type_name.filter(|name| WRAPPED_TYPES.contains(name));
        } else if line == "}" {
            current_type = None;
        }
        let (Some(type_name), Some(item)) = (current_type, line.strip_prefix("    ")) else {
            continue;
        };
        if item.starts_with([' ', '#', '/']) {
            is_hidden |= item == "#[doc(hidden)]";
            continue;
        }
        let signature = item.split(['(', '<']).next().unwrap_or_default();
        let name = match signature.split_once("fn ") {
            Some((qualifiers, name)) => qualifiers.starts_with("pub ").then_some(name),
            None => signature.ends_with('!').then_some(signature),
        };
        if let Some(name) = name.filter(|_| !is_hidden) {
            methods.push(format!("{type_name}::{name}"));
        }
        is_hidden = false;
    }
    methods
}

fn collect_public_methods(directory: &Path) -> BTreeSet<String> {
    let mut methods = BTreeSet::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|extension| extension == "rs") {
            methods.extend(parse_public_methods(&fs::read_to_string(path).unwrap()));
        } else if path.is_dir() && !EXCLUDED_DIRECTORIES.iter().any(|name| path.ends_with(name)) {
            methods.extend(collect_public_methods(&path));
        }
    }
    methods
}

#[test]
fn blocking_and_async_types_have_the_same_public_methods() {
    let async_methods = collect_public_methods(&get_source_directory());
    let blocking_methods = collect_public_methods(&get_source_directory().join("blocking"));

    for type_name in WRAPPED_TYPES {
        let prefix = format!("{type_name}::");
        let is_found = async_methods.iter().any(|name| name.starts_with(&prefix));
        assert!(is_found, "found no public method of the async {type_name}");
    }
    let async_only = Vec::from_iter(async_methods.difference(&blocking_methods));
    assert!(
        async_only.is_empty(),
        "missing from the blocking API: {async_only:?}"
    );
    let blocking_only = Vec::from_iter(blocking_methods.difference(&async_methods));
    assert_eq!(
        blocking_only, BLOCKING_ONLY_METHODS,
        "methods that the async API lacks"
    );
}
