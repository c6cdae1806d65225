//! Each fault on each Redis topology.

use std::thread::sleep;
use std::time::{Duration, Instant};

use hallpass_test_support::{ReplicatedRedis, ReplicatedRedisBuilder, Topology, ViolationKind};

use super::redis_faults::{self as faults, Trial, partition_primary};
use super::workload::Workload;
use super::{Downtimes, get_lease, get_round_count};
use crate::support::with_parameter;

const FAILURE_TIMEOUT: Duration = Duration::from_secs(1);

type Fault = (&'static str, fn(&mut Trial) -> Duration);

/// Makes a test of each fault on each of its topologies, and lists them for `mixed`.
macro_rules! faults {
    ($($fault:ident on $($test:ident = $topology:ident),+;)+) => {
        $(mod $fault {
            $(#[test]
            fn $test() {
                let fault: super::Fault = (stringify!($fault), super::faults::$fault);
                let round_count = super::get_round_count(1);
                super::inject_fault(super::Topology::$topology, &[fault], round_count);
            })+
        })+

        const FAULTS: &[(Fault, &[Topology])] =
            &[$(((stringify!($fault), faults::$fault), &[$(Topology::$topology),+])),+];
    };
}

faults! {
    primary_killed on sentinel = Sentinel, cluster = Cluster, plain = Plain;
    primary_frozen on sentinel = Sentinel, cluster = Cluster, plain = Plain;
    primary_restarted_empty on sentinel = Sentinel, cluster = Cluster, plain = Plain;
    lagging_replica_promoted on sentinel = Sentinel, cluster = Cluster, plain = Plain;
    link_dropped_and_restored on sentinel = Sentinel, cluster = Cluster, plain = Plain;
    old_primary_still_reachable on sentinel = Sentinel, cluster = Cluster, plain = Plain;
    failover_and_back on sentinel = Sentinel, cluster = Cluster, plain = Plain;
    old_primary_restarted_alone on sentinel = Sentinel;
    replica_returns_to_old_primary on plain = Plain;
    slot_moved on cluster = Cluster;
}

macro_rules! on_every_topology {
    ($($scenario:ident),+) => {
        $(mod $scenario {
            #[test]
            fn sentinel() { super::$scenario(super::Topology::Sentinel) }
            #[test]
            fn cluster() { super::$scenario(super::Topology::Cluster) }
            #[test]
            fn plain() { super::$scenario(super::Topology::Plain) }
        })+
    };
}

on_every_topology!(mixed, replica_lost, two_nodes_split);

fn configure_deployment(topology: Topology) -> ReplicatedRedisBuilder {
    let builder = ReplicatedRedis::builder(topology);
    builder.faulty_links().failure_timeout(FAILURE_TIMEOUT)
}

/// For tests in which no hold may be lost. It outlasts a longer stall of the machine.
fn get_long_lease() -> Duration {
    get_lease().max(Duration::from_secs(4))
}

fn start_trial(
    deployment: ReplicatedRedisBuilder,
    lease: Duration,
    parameter: Option<&str>,
) -> Trial {
    let redis = deployment.start();
    let [url, stale_url] = [redis.url(), redis.stale_url()]
        .map(|url| parameter.map_or(url.clone(), |it| with_parameter(&url, it)));
    Trial {
        workload: Workload::start(&[&url, &stale_url], lease),
        redis,
        url,
        stale_url,
    }
}

/// Clears all faults, and waits until every client acquires locks again.
fn restore_deployment(trial: &mut Trial) {
    trial.redis.clear_faults();
    trial
        .workload
        .wait_until_resumed(Instant::now() - get_lease());
}

fn inject_fault(topology: Topology, faults: &[Fault], rounds: u32) {
    let mut trial = start_trial(configure_deployment(topology), get_lease(), None);
    let (mut downtimes, mut pending_faults) = (Downtimes::default(), Vec::new());
    for round in 1..=rounds {
        if pending_faults.is_empty() {
            pending_faults = faults.to_vec();
            fastrand::shuffle(&mut pending_faults);
        }
        let (name, fault) = pending_faults.pop().unwrap();
        let pause = fault(&mut trial);
        println!("{topology:?}, round {round}: {name} stopped locking for {pause:.1?}");
        downtimes.add(name, pause);
        restore_deployment(&mut trial);
    }
    let history = trial.workload.finish();
    history.assert_no_violations();
    downtimes.print(&format!("{topology:?}"));
    println!("{topology:?}: {} holds, no violation", history.holds.len());
}

/// One fault after another, so that each starts from the state that the previous one left.
fn mixed(topology: Topology) {
    let faults = FAULTS.iter().filter(|it| it.1.contains(&topology));
    let faults: Vec<_> = faults.map(|it| it.0).collect();
    inject_fault(topology, &faults, get_round_count(2));
}

/// Holders keep their locks while a replica dies, and while it restarts with no data.
fn replica_lost(topology: Topology) {
    let mut trial = start_trial(ReplicatedRedis::builder(topology), get_long_lease(), None);
    let mut downtimes = Downtimes::default();
    for _ in 0..get_round_count(1) {
        let long_holds = trial.workload.start_long_holds();
        let fault = Instant::now();
        let replica = fastrand::choice(trial.redis.replicas()).unwrap();
        trial.redis.kill(replica);
        trial.workload.wait_until_resumed(fault);
        trial.redis.clear_faults();
        downtimes.add("replica_lost", trial.workload.wait_until_resumed(fault));
        assert_eq!(long_holds.end(), 0, "holds were lost");
    }
    trial.workload.finish().assert_no_violations();
    downtimes.print(&format!("{topology:?}"));
}

/// The old primary keeps its majority, so its holders keep their locks and the other grants none.
#[test]
fn a_replica_that_is_promoted_alone_grants_nothing() {
    let mut trial = start_trial(
        configure_deployment(Topology::Plain),
        get_long_lease(),
        None,
    );
    let mut long_holds = trial.workload.start_long_holds_via(&trial.stale_url);
    let (redis, fault) = (&mut trial.redis, Instant::now());
    let (primary, [isolated_replica, other_replica]) =
        (redis.primary(), redis.replicas().try_into().unwrap());
    redis.isolate_primary();
    redis.pause_link(isolated_replica, primary);
    redis.pause_link(isolated_replica, other_replica);
    redis.promote(isolated_replica);
    long_holds.add_new_client(&trial.url);
    sleep(get_long_lease().mul_f64(1.5));
    (trial.workload).wait_until_resumed_through(&trial.stale_url, fault);
    redis.promote(primary);
    redis.clear_faults();
    assert_eq!(long_holds.end(), 0, "holds were lost");
    trial.workload.finish().assert_no_violations();
}

/// Each node is alone and takes writes. Locking may stop until they reconnect.
fn two_nodes_split(topology: Topology) {
    let mut trial = start_trial(configure_deployment(topology).nodes(2), get_lease(), None);
    let mut long_holds = trial.workload.start_long_holds();
    let new_primary = trial.redis.replicas()[0];
    let fault = partition_primary(&mut trial.redis, new_primary, ReplicatedRedis::drop_link);
    long_holds.add_new_client(&trial.url);
    sleep(2 * get_lease());
    trial.redis.clear_faults();
    trial.workload.wait_until_resumed(fault);
    long_holds.end();
    trial.workload.finish().assert_no_violations();
}

/// Behind a plain URL, only `replicas` tells a new client that the empty server is not the only
/// one.
#[test]
fn a_count_in_the_url_keeps_new_clients_from_an_old_primary_that_restarted_alone() {
    let redis = configure_deployment(Topology::Plain).start();
    let [url, stale_url] = [redis.url(), redis.stale_url()];
    let mut trial = Trial {
        workload: Workload::start(&[&url], get_lease()),
        redis,
        url,
        stale_url: with_parameter(&stale_url, "replicas=2"),
    };
    faults::old_primary_restarted_alone(&mut trial);
    trial.workload.finish().assert_no_violations();
}

#[test]
fn the_checker_catches_the_double_grant_under_best_effort() {
    let mut trial = start_trial(
        configure_deployment(Topology::Plain),
        get_long_lease(),
        Some("best_effort=true"),
    );
    faults::old_primary_still_reachable(&mut trial);
    let violations = trial.workload.finish().find_violations();
    let mut overlaps = violations
        .iter()
        .filter(|it| it.violation_kind == ViolationKind::Overlap);
    let overlap = overlaps.find(|it| it.earlier.name.starts_with("long"));
    println!("{}", overlap.expect("a long hold has a second holder"));
}
