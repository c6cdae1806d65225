//! Checks that no layer imports one above it.

use std::fs;
use std::path::Path;

const API_MODULES: [&str; 8] = [
    "acquire", "blocking", "builder", "doctor", "guard", "held", "locks", "request",
];

/// Returns the lines of code under `path` that refer to one of `modules`.
fn find_references(path: &Path, modules: &[&str]) -> Vec<String> {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        let paths = entries.map(|entry| entry.unwrap().path());
        return paths.flat_map(|it| find_references(&it, modules)).collect();
    }
    let source = fs::read_to_string(path).unwrap();
    let code = source.lines().filter(|it| !it.trim().starts_with("//"));
    code.filter(|line| (modules.iter()).any(|it| line.contains(&format!("crate::{it}::"))))
        .map(|line| format!("{}: {line}", path.display()))
        .collect()
}

#[test]
fn no_layer_imports_a_higher_one() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../hallpass/src");
    let mut references = find_references(&source.join("driver"), &API_MODULES);
    references.extend(find_references(&source.join("store"), &API_MODULES));
    references.extend(find_references(&source.join("store"), &["driver"]));
    assert!(references.is_empty(), "{references:#?}");
}
