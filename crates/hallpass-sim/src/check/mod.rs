//! Checks the guarantees against what the callers observed. It shares no code with the core.

mod cycles;
mod fairness;
mod grants;
mod outcomes;

pub use cycles::{Victim, WaitForGraph};
pub use grants::{check_grant, check_not_superseded, record_lease_extension, sample_holders};
use hallpass::Mode;
pub use outcomes::check_outcome;

use crate::history::{History, RequestRecord};
use crate::plan::RunKind;

/// Runs the checks that need the complete history.
pub fn check_history(history: &mut History) {
    let violation = match history.run_kind {
        RunKind::Fifo => fairness::find_overtaken_waiter(history)
            .or_else(|| fairness::find_spurious_rejection(history)),
        RunKind::FaultFree => fairness::find_spurious_rejection(history),
        _ => None,
    };
    violation
        .into_iter()
        .for_each(|it| history.record_violation(it));
}

pub fn report_no_progress(history: &mut History) {
    let unfinished = history.requests.iter().filter(|it| it.end_time.is_none());
    let describe =
        |it: &RequestRecord| format!("{it} {}", if it.is_waiting() { "waits" } else { "holds" });
    let unfinished: Vec<_> = unfinished.map(describe).collect();
    history.record_violation(format!(
        "progress: requests are unfinished at the time limit: {}",
        unfinished.join("; ")
    ));
}

/// Whether the two modes are mutually exclusive. Permit counts are checked separately.
fn modes_conflict(first: Mode, second: Mode) -> bool {
    first != second || first == Mode::Exclusive
}

/// Returns the names that both requests include, with the mode of each.
fn common_names<'a>(
    first: &'a RequestRecord,
    second: &'a RequestRecord,
) -> impl Iterator<Item = (&'static str, Mode, Mode)> + 'a {
    let requested_locks = first.requested_locks.iter();
    requested_locks
        .filter_map(|(name, mode)| Some((*name, *mode, *second.requested_locks.get(name)?)))
}

/// Whether `first` may have to wait for `second`.
fn may_block(first: &RequestRecord, second: &RequestRecord) -> bool {
    common_names(first, second).any(|(_, first_mode, second_mode)| {
        (first_mode, second_mode) != (Mode::Shared, Mode::Shared)
    })
}
