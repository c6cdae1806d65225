//! Guarantees 5 and 6: grants are in FIFO order, and a request that waits for one name does not
//! block requests for its other names.

use hallpass::Mode;

use super::{common_names, may_block, modes_conflict};
use crate::history::{History, RequestRecord};

pub fn find_overtaken_waiter(history: &History) -> Option<String> {
    let granted = || {
        history
            .requests
            .iter()
            .filter_map(|it| Some((it, it.grant.as_ref()?)))
    };
    granted().find_map(|(later, later_grant)| {
        let (earlier, _) = granted().find(|(earlier, earlier_grant)| {
            let overtook = later_grant.tokens.iter().any(|(name, (mode, token))| {
                earlier_grant.tokens.get(name).is_some_and(|it| match mode {
                    // Two grants that do not conflict can be seen in either order.
                    Mode::Permit(_) => it.1 > *token,
                    _ => modes_conflict(*mode, it.0) && earlier_grant.index > later_grant.index,
                })
            });
            overtook && earlier.start_time + history.max_propagation_delay < later.start_time
        })?;
        Some(format!("guarantee 5: {later} overtook {earlier}"))
    })
}

pub fn find_spurious_rejection(history: &History) -> Option<String> {
    let mut rejected = history.requests.iter().filter(|it| it.rejected);
    let rejected = rejected.find(|rejected| {
        !history.requests.iter().any(|other| {
            !history.is_within(rejected.id, other.id)
                && (may_block(rejected, other) || has_downgraded(other, rejected))
                && may_overlap(history, rejected, other)
                && !(rejected.is_try && is_blocked_on_other_name(history, other, rejected))
        })
    })?;
    Some(format!(
        "guarantee 6: {rejected} was rejected without a conflicting request"
    ))
}

/// Whether `holder` was granted one of `requester`'s names and has since downgraded it.
fn has_downgraded(holder: &RequestRecord, requester: &RequestRecord) -> bool {
    let mut granted = holder.grant.iter().flat_map(|grant| &grant.tokens);
    granted.any(|(name, (mode, _))| {
        requester.requested_locks.contains_key(name) && holder.requested_locks[name] != *mode
    })
}

/// Whether `other` may have had a ticket in the store while `record` was pending.
fn may_overlap(history: &History, record: &RequestRecord, other: &RequestRecord) -> bool {
    let other_end_time = history.subtree_end_time(other.id);
    record
        .end_time
        .is_none_or(|end_time| other.start_time <= end_time)
        && other_end_time
            .is_none_or(|end_time| end_time + history.max_propagation_delay >= record.start_time)
}

/// Whether `waiter` requests two names and is blocked only on the one that `try_request` does not
/// include, so that it must not occupy the other.
fn is_blocked_on_other_name(
    history: &History,
    waiter: &RequestRecord,
    try_request: &RequestRecord,
) -> bool {
    let others = history
        .requests
        .iter()
        .filter(|it| it.id != waiter.id && it.id != try_request.id);
    let others: Vec<_> = others
        .filter(|it| may_overlap(history, waiter, it))
        .collect();
    let is_disjoint = |other: &&RequestRecord| common_names(try_request, other).next().is_none();
    let blocks_waiter = |holder: &&RequestRecord| {
        holder
            .grant
            .as_ref()
            .is_some_and(|it| it.time < waiter.start_time)
            && holder.end_time > try_request.end_time
            && holder.fixed_lease.is_none()
            && holder.parent.is_none()
            && may_block(waiter, holder)
            && common_names(waiter, holder)
                .all(|(_, first_mode, second_mode)| modes_conflict(first_mode, second_mode))
    };
    (waiter.requested_locks.len(), waiter.parent) == (2, None)
        && others.iter().all(is_disjoint)
        && others.iter().any(blocks_waiter)
}
