//! Seeded properties of the rules that need no store.

use std::collections::BTreeMap;
use std::panic::Location;
use std::time::Duration;

use fastrand::Rng;
use hallpass_core::protocol::{LeaseId, Op};
use hallpass_core::{
    AcquireParams, AdmissionRule, Client, GrantedSet, LeaseTiming, LockSet, Mode, MonotonicTime,
    Name, WaitPolicy,
};

fn for_each_seed(check: impl Fn(&mut Rng, u64)) {
    (0..2000).for_each(|seed| check(&mut Rng::with_seed(seed), seed));
}

fn start_request(client: &mut Client<()>, locks: LockSet, wait_policy: WaitPolicy) {
    let params = AcquireParams {
        locks: &locks,
        parent: None,
        wait_policy,
        timeout: Some(Duration::from_secs(1)),
        fixed_lease: None,
        label: None,
        site: Location::caller(),
    };
    client.acquire(params, ()).unwrap();
}

/// Returns the keys and admission rules that a try for `locks` sends to the store.
fn get_sent_entries(locks: impl IntoIterator<Item = (Name, Mode)>) -> Vec<(String, AdmissionRule)> {
    let mut client = Client::default();
    client.on_lease_opened(LeaseId(1));
    start_request(
        &mut client,
        LockSet::new(locks).unwrap(),
        WaitPolicy::NoWait,
    );
    let batch = client.next_batch().unwrap();
    let [Op::TryGrant { entries, .. }] = batch.ops.as_slice() else {
        panic!("expected exactly one TryGrant: {batch:?}");
    };
    let entries = entries.iter();
    entries
        .map(|it| (format!("{:?}", it.key), it.rule))
        .collect()
}

fn create_name(text: impl ToString) -> Name {
    Name::new(&text.to_string()).unwrap()
}

#[test]
fn admission_rules_admit_exactly_the_compatible_modes() {
    let modes = [
        Mode::Exclusive,
        Mode::Shared,
        Mode::Permit(1),
        Mode::Permit(3),
    ];
    let rules = modes.map(|mode| (mode, get_sent_entries([(create_name("a"), mode)])[0].1));
    for_each_seed(|rng, seed| {
        let (mut granted, mut holders) =
            (GrantedSet::default(), Vec::<(Mode, AdmissionRule)>::new());
        for _ in 0..30 {
            let (mode, rule) = rules[rng.usize(..rules.len())];
            let all_same_mode = holders.iter().all(|(other, _)| *other == mode);
            let is_admissible = match mode {
                Mode::Exclusive => holders.is_empty(),
                Mode::Shared => all_same_mode,
                Mode::Permit(count) => all_same_mode && holders.len() < count as usize,
            };
            assert_eq!(
                (rule.admits(granted), rule.mode()),
                (is_admissible, mode),
                "seed {seed}"
            );
            if is_admissible {
                granted.add(rule);
                holders.push((mode, rule));
            } else if rng.bool() {
                granted.remove(holders.swap_remove(rng.usize(..holders.len())).1);
            }
        }
    });
}

#[test]
fn duplicates_merge_into_the_strongest_mode_in_any_order() {
    for_each_seed(|rng, seed| {
        let select_mode = |exclusive| {
            if exclusive {
                Mode::Exclusive
            } else {
                Mode::Shared
            }
        };
        let inputs = (0..rng.usize(1..12)).map(|_| (rng.u8(..5), rng.bool()));
        let inputs: Vec<_> = inputs.collect();
        let mut strongest = BTreeMap::new();
        for (name, exclusive) in &inputs {
            *strongest.entry(name).or_insert(false) |= exclusive;
        }
        let expected = strongest
            .iter()
            .map(|(index, exclusive)| (create_name(index), select_mode(*exclusive)));
        let locks = inputs
            .iter()
            .map(|(index, exclusive)| (create_name(index), select_mode(*exclusive)));
        assert_eq!(
            get_sent_entries(locks.clone()),
            get_sent_entries(expected),
            "seed {seed}"
        );
        assert_eq!(
            LockSet::new(locks).unwrap().primary_name(),
            &create_name(inputs[0].0)
        );
    });
}

#[test]
fn grace_period_ends_before_the_store_expires_the_lease() {
    for_each_seed(|rng, seed| {
        let mut sample_length = |max_ms| Duration::from_millis(rng.u64(100..max_ms));
        let (lease, fixed_lease) = (sample_length(3_600_000), sample_length(100_000_000));
        let (timing, sent_at) = (
            LeaseTiming {
                lease_length: lease,
            },
            MonotonicTime(rng.u64(..1 << 60)),
        );
        for (validity, length) in [
            (timing.renewal_validity(sent_at), lease),
            (
                timing.fixed_lease_validity(sent_at, fixed_lease),
                fixed_lease,
            ),
        ] {
            // The lease's actual length on a store whose clock runs 0.4% fast.
            assert!(
                validity.stop_at < sent_at + length.div_f64(1.004),
                "seed {seed}"
            );
            assert_eq!(
                validity.stop_at - validity.held_until,
                lease.min(length) / 5
            );
            assert!(validity.held_until > sent_at + length / 2, "seed {seed}");
        }
    });
}

#[test]
fn requests_that_time_out_during_an_outage_leave_nothing_to_send() {
    for_each_seed(|rng, seed| {
        let mut client = Client::default();
        client.on_lease_opened(LeaseId(1));
        for _ in 0..rng.usize(1..20) {
            let locks = (0..rng.usize(1..3)).map(|_| (create_name(rng.u8(..4)), Mode::Exclusive));
            start_request(
                &mut client,
                LockSet::new(locks).unwrap(),
                WaitPolicy::ThroughOutage,
            );
        }
        client.tick(MonotonicTime::default() + Duration::from_secs(1));
        client.on_store_failed(WaitPolicy::NoWait);
        assert!(client.is_flushed() && !client.has_requests(), "seed {seed}");
    });
}
