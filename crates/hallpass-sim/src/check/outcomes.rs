//! Guarantee 8: each outcome is consistent with the simulated events.

use hallpass::{Error, Invalid, Loss};

use super::cycles;
use crate::history::History;
use crate::plan::RunKind;

/// Checks the outcome of request `id`. `was_unreachable` is true if one network partition
/// made the store unreachable from its process for the whole request.
pub fn check_outcome(
    history: &mut History,
    id: usize,
    outcome: &Result<Option<()>, Error>,
    was_unreachable: bool,
) {
    history.trace(|| format!("r{id} returns {outcome:?}"));
    let record = &history.requests[id];
    let fault_free = history.run_kind != RunKind::Faulty;
    let has_fixed_lease = history.ancestors(id).any(|it| it.fixed_lease.is_some());
    // A nested request can complete without a store call.
    let needed_store = record.parent.is_none();
    let (kind, has_cause) = match outcome {
        Ok(Some(())) => ("done", !(was_unreachable && needed_store)),
        Ok(None) => ("busy", !(was_unreachable && needed_store)),
        Err(Error::Timeout(_)) => ("timeout", !was_unreachable),
        Err(Error::Unavailable(_)) => ("unavailable", !fault_free),
        Err(Error::Lost(Loss::Revoked)) => ("revoked", !fault_free),
        Err(Error::Lost(_)) => ("lost", !fault_free || has_fixed_lease),
        Err(Error::Closed) => ("closed", !fault_free),
        Err(Error::Deadlock(_)) => ("deadlock", record.parent.is_some()),
        Err(Error::Invalid(Invalid::MixedModes { .. } | Invalid::ParentReleased)) => {
            ("invalid", true)
        }
        Err(_) => ("unexpected", false),
    };
    if !has_cause {
        history.record_violation(format!(
            "guarantee 8: {record} has no cause for {outcome:?}"
        ));
    }
    history.coverage.increment(kind);
    history.requests[id].rejected = matches!(kind, "busy" | "timeout");
    if kind == "deadlock" && history.run_kind == RunKind::NoTimeouts {
        cycles::check_victim(history, id);
    }
}
