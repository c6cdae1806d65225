//! Guarantees 1 to 3: mutual exclusion, increasing tokens and the grace period.

use hallpass::{Held, Mode};

use super::{common_names, cycles, modes_conflict};
use crate::history::{Grant, History, RequestRecord};
use crate::plan::RunKind;

pub fn check_grant(history: &mut History, id: usize, held: &Held) {
    if history.run_kind == RunKind::NoTimeouts {
        cycles::record_graph_before_grant(history);
    }
    let time = history.now();
    let requested_locks = history.requests[id].requested_locks.iter();
    let tokens =
        requested_locks.map(|(name, mode)| (*name, (*mode, held.token_for(name).unwrap_or(0))));
    let grant = Grant {
        time,
        index: history
            .requests
            .iter()
            .filter(|it| it.grant.is_some())
            .count(),
        tokens: tokens.collect(),
        last_seen_held: time,
        seen_lost: false,
        superseded: false,
    };
    history.trace(|| format!("r{id} holds {:?}", grant.tokens));
    history.coverage.increment("grant");
    sample_holders(history);
    let conflicting_holders: Vec<_> =
        find_conflicting_holders(history, &history.requests[id]).collect();
    let violation = (conflicting_holders
        .iter()
        .find_map(|conflicting| find_overlap(history, id, conflicting)))
    .or_else(|| find_excess_permits(history, id))
    .or_else(|| find_stale_token(history, id, &grant))
    .or_else(|| {
        (!held.is_held()).then(|| format!("guarantee 8: r{id} is granted, but is_held() is false"))
    });
    for conflicting in conflicting_holders
        .iter()
        .map(|it| it.id)
        .collect::<Vec<_>>()
    {
        let grant = history.requests[conflicting].grant.as_mut();
        grant.expect("a holder has a grant").superseded = true;
    }
    violation
        .into_iter()
        .for_each(|it| history.record_violation(it));
    (history.requests[id].grant, history.requests[id].held) = (Some(grant), Some(held.clone()));
}

/// Samples `is_held` of every guard, and checks that no lost guard is held again.
pub fn sample_holders(history: &mut History) {
    let now = history.now();
    let mut held_again = None;
    for record in &mut history.requests {
        if let (Some(held), Some(grant)) = (&record.held, &mut record.grant) {
            match held.is_held() {
                true if grant.seen_lost => held_again = Some(record.id),
                true => grant.last_seen_held = now,
                false => grant.seen_lost = true,
            }
        }
    }
    if let Some(id) = held_again {
        history.record_violation(format!("guarantee 3: r{id} was lost, and now holds again"));
    }
}

/// Records that the store executes an `open` or `renew` of a process. First checks that none of its
/// holders has a deadline after the expiry that would apply had this call been lost.
pub fn record_lease_extension(history: &mut History, process_index: usize) {
    let now = history.now();
    let Some(previous) = history.lease_extension_times.insert(process_index, now) else {
        return;
    };
    let time_to_expiry = (previous + history.lease_length).saturating_sub(now);
    let outlasts_lease = |record: &&RequestRecord| {
        let held = record.held.as_ref();
        record.process_index == process_index
            && held.is_some_and(|it| it.grace_left() > time_to_expiry)
    };
    if let Some(record) = history.requests.iter().find(outlasts_lease) {
        history.record_violation(format!(
            "guarantee 3: {record} may work after its lease's expiry"
        ));
    }
}

/// Checks that a closure under `with` does not resume after a conflicting grant.
pub fn check_not_superseded(history: &mut History, id: usize) {
    if history.requests[id]
        .grant
        .as_ref()
        .is_some_and(|it| it.superseded)
    {
        history.record_violation(format!(
            "guarantee 3: r{id} continues after a conflicting grant"
        ));
    }
}

/// Returns the requests that conflict with `new_request` and whose callers still own a guard.
fn find_conflicting_holders<'a>(
    history: &'a History,
    new_request: &'a RequestRecord,
) -> impl Iterator<Item = &'a RequestRecord> {
    history.requests.iter().filter(move |old_request| {
        let shares_ancestor = |name| {
            let mut ancestors = history.ancestors(new_request.id);
            ancestors.any(|it| {
                it.requested_locks.contains_key(name) && history.is_within(old_request.id, it.id)
            })
        };
        old_request.held.is_some()
            && !history.is_within(new_request.id, old_request.id)
            && common_names(new_request, old_request).any(|(name, first_mode, second_mode)| {
                modes_conflict(first_mode, second_mode)
                    || matches!(first_mode, Mode::Permit(_)) && shares_ancestor(name)
            })
    })
}

fn find_overlap(history: &History, id: usize, conflicting: &RequestRecord) -> Option<String> {
    let (new_request, held, grant) = (
        &history.requests[id],
        conflicting.held.as_ref()?,
        conflicting.grant.as_ref()?,
    );
    if held.is_held() {
        return Some(format!(
            "guarantee 1: {new_request} is granted while {conflicting} holds"
        ));
    }
    let fixed_leases = history
        .ancestors(conflicting.id)
        .filter_map(|it| it.fixed_lease);
    let grace = fixed_leases.fold(history.lease_length, Ord::min) / 5;
    let grace_elapsed =
        history.now() - grant.last_seen_held >= grace && held.grace_left().is_zero();
    (!grace_elapsed).then(|| {
        format!("guarantee 3: {new_request} is granted within the grace period of {conflicting}")
    })
}

fn find_excess_permits(history: &History, id: usize) -> Option<String> {
    let new_request = &history.requests[id];
    new_request.requested_locks.iter().find_map(|(name, mode)| {
        let Mode::Permit(count) = *mode else {
            return None;
        };
        let holds =
            |it: &&RequestRecord| it.id == id || it.held.as_ref().is_some_and(Held::is_held);
        let holders = history.requests.iter().filter(holds);
        let holders: Vec<_> = holders
            .filter(|it| it.requested_locks.contains_key(name))
            .collect();
        let has_holding_descendant = |it: &RequestRecord| {
            let mut others = holders.iter().filter(|other| other.id != it.id);
            others.any(|other| history.is_within(other.id, it.id))
        };
        let holder_count = holders
            .iter()
            .filter(|it| !has_holding_descendant(it))
            .count();
        (holder_count > count as usize).then(|| {
            format!("guarantee 1: {new_request} raises the holder count to {holder_count}")
        })
    })
}

fn find_stale_token(history: &History, id: usize, grant: &Grant) -> Option<String> {
    let new_request = &history.requests[id];
    grant.tokens.iter().find_map(|(name, &(mode, token))| {
        let holding_ancestors: Vec<_> = (history.ancestors(id).skip(1))
            .filter(|it| it.requested_locks.contains_key(name))
            .collect();
        let is_covered =
            |it: &&RequestRecord| mode != Mode::Exclusive || it.requested_locks[name] == mode;
        let reenters = holding_ancestors.iter().any(is_covered);
        let inherited = holding_ancestors
            .first()
            .and_then(|it| it.held.as_ref()?.token_for(name));
        if reenters && inherited.is_some_and(|inherited| inherited != token) {
            return Some(format!(
                "guarantee 2: {new_request} re-enters {name} with another token"
            ));
        }
        let earlier = history.requests.iter().find(|old_request| {
            let earlier = old_request
                .grant
                .as_ref()
                .and_then(|grant| grant.tokens.get(name));
            earlier.is_some_and(|&(old_mode, old_token)| {
                modes_conflict(mode, old_mode)
                    && (token < old_token || token == old_token && !reenters)
            })
        });
        let out_of_range = !(1..1 << 53).contains(&token);
        let earlier_request = earlier.or(out_of_range.then_some(new_request))?;
        Some(format!(
            "guarantee 2: {new_request} has {token} for {name}, after {earlier_request}"
        ))
    })
}
