//! The dependency requirements of the published crates.

use std::process::Command;

use serde_json::Value;

/// A lower requirement would admit releases that no test has run against, such as sqlx 0.9.0, which
/// returns an aborted transaction to the pool when a fence rejects a token.
#[test]
fn published_crates_require_the_locked_versions() {
    let output = Command::new(env!("CARGO"))
        .args(["metadata", "--no-deps", "--offline", "--format-version=1"])
        .output()
        .unwrap();
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let lock_file = include_str!("../../../Cargo.lock");

    let packages = metadata["packages"].as_array().unwrap().iter();
    let dependencies: Vec<_> = packages
        .filter(|package| package["publish"].is_null())
        .flat_map(|package| package["dependencies"].as_array().unwrap())
        .filter(|dependency| dependency["kind"] != "dev")
        .map(|dependency| ["name", "req"].map(|key| dependency[key].as_str().unwrap()))
        .collect();
    assert!(dependencies.iter().any(|[name, _]| *name == "sqlx"));

    let is_locked = |[name, requirement]: &[&str; 2]| {
        let minimum = requirement.trim_start_matches('^');
        let entry = format!("name = \"{name}\"\nversion = \"{minimum}");
        // A locked version may end in build metadata.
        (["\"", "+"].iter()).any(|suffix| lock_file.contains(&format!("{entry}{suffix}")))
    };
    let untested: Vec<_> = dependencies.iter().filter(|it| !is_locked(it)).collect();
    assert!(
        untested.is_empty(),
        "set these requirements to the full version in Cargo.lock: {untested:?}"
    );
}
