//! Runs each scenario in `data/` on the pure core over the memory store, and compares the actual
//! output with the file. `UPDATE_SCENARIOS=1` writes the actual output to the files.
//!
//! A line that begins with `>` is a step, and the lines after it are its expected output. Clients are
//! capital letters and requests are lower-case words.
//!
//! | Step | Meaning |
//! |---|---|
//! | `p = P acquires X:a S:b 3:c` | A request of client P: exclusive, shared, one of 3 permits |
//! | `q = p tries X:a` | A try that is nested in `p` |
//! | `... wait=1s`, `... fixed=1s` | With a timeout, or a fixed lease |
//! | `release p`, `downgrade p` | Releases or downgrades `p` |
//! | `revoke a` | The holders of `a` receive a revocation with their next renewal, every 200 ms |
//! | `sleep 10ms` | Advances the clock |
//! | `stall P`, `resume P` | P's batches stay in its outbox |
//! | `delay-move P`, `deliver-move P` | P stalls with its next `MoveToHead` in flight |
//! | `send P` | P sends its next batch, which stays in flight |
//! | `disconnect P` | P's connection fails, and its in-flight batch is lost |
//! | `drop-notifications P` | P's grant notifications are dropped from now on |
//! | `drop-response P` | The response to P's next batch is lost |
//! | `crash P` | P stops, and no longer renews |
//! | `calls P`, `records` | Prints P's batch count since the last `calls P`, or the store's record count |
//!
//! Steps joined by `;` happen before any batch is sent.

mod context;
mod steps;

use std::path::Path;

#[test]
fn scenarios_match_expected_output() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/scenarios/data");
    let (mut scenario_count, mut mismatches) = (0, String::new());
    for file in std::fs::read_dir(directory).unwrap() {
        let path = file.unwrap().path();
        let scenario = std::fs::read_to_string(&path).unwrap();
        let actual = steps::run_scenario(&scenario);
        if std::env::var_os("UPDATE_SCENARIOS").is_some() {
            std::fs::write(&path, actual).unwrap();
        } else if scenario != actual {
            mismatches += &format!("{path:?} differs; actual output:\n{actual}");
        }
        scenario_count += 1;
    }
    assert!(scenario_count > 0);
    assert!(mismatches.is_empty(), "{mismatches}");
}
