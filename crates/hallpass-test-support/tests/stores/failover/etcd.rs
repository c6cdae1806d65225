//! Each fault on three etcd members with etcd's default timing.

use std::thread::sleep;
use std::time::{Duration, Instant};

use hallpass_test_support::{EtcdCluster, Proxy};

use super::workload::Workload;
use super::{Downtimes, get_round_count, read_env_number};
use crate::support::reserve_cpu_blocking;

type SelectMember = fn(&EtcdCluster) -> usize;
type Action = fn(&mut EtcdCluster, usize);

/// Defaults to hallpass's default lease, because a hold must outlast an election of one or two
/// seconds.
fn get_lease() -> Duration {
    let seconds = read_env_number("HALLPASS_FAILOVER_LEASE_SECONDS").unwrap_or(10);
    Duration::from_secs(seconds.into())
}

fn pick_follower(etcd: &EtcdCluster) -> usize {
    (etcd.leader() + fastrand::usize(1..3)) % 3
}

/// URLs of the whole cluster. Each member comes first in one of them.
fn build_rotated_urls(etcd: &EtcdCluster) -> [String; 3] {
    [0, 1, 2].map(|first| etcd.url_of([0, 1, 2].map(|step| (first + step) % 3)))
}

/// Randomizes the age of the leases at the fault. A lease is renewed five times per duration.
fn sleep_up_to_a_renewal() {
    sleep(get_lease().mul_f64(fastrand::f64() / 5.0));
}

/// Runs the rounds of one fault. `round` returns the time for which locking was unavailable.
fn run_rounds(
    fault: &'static str,
    workload: Workload,
    mut round: impl FnMut(&Workload) -> Duration,
) {
    let mut downtimes = Downtimes::default();
    for number in 1..=get_round_count(1) {
        let downtime = round(&workload);
        println!("etcd, round {number}: {fault} stopped locking for {downtime:.1?}");
        downtimes.add(fault, downtime);
    }
    let history = workload.finish();
    history.assert_no_violations();
    downtimes.print("etcd");
    println!("etcd, {fault}: {} holds, no violation", history.holds.len());
}

/// Holders keep their locks while a member is unavailable for a whole lease, and while it rejoins.
fn check_member_loss(
    fault: &'static str,
    select_member: SelectMember,
    inject_fault: Action,
    repair: Action,
) {
    let _cpu = reserve_cpu_blocking();
    let mut etcd = EtcdCluster::builder().three_members().start();
    let [a, b, c] = build_rotated_urls(&etcd);
    run_rounds(
        fault,
        Workload::start(&[&a, &b, &c], get_lease()),
        |workload| {
            let long_holds = workload.start_long_holds();
            sleep_up_to_a_renewal();
            let (member, fault_time) = (select_member(&etcd), Instant::now());
            inject_fault(&mut etcd, member);
            workload.wait_until_resumed(fault_time);
            repair(&mut etcd, member);
            etcd.wait_until_healthy();
            let downtime = workload.wait_until_resumed(fault_time);
            assert_eq!(long_holds.end(), 0, "holds were lost");
            downtime
        },
    );
}

#[test]
fn leader_killed() {
    let (kill, restart) = (EtcdCluster::kill, EtcdCluster::restart);
    check_member_loss("leader_killed", EtcdCluster::leader, kill, restart);
}

#[test]
fn leader_frozen() {
    let (freeze, thaw) = (EtcdCluster::freeze, EtcdCluster::thaw);
    check_member_loss("leader_frozen", EtcdCluster::leader, freeze, thaw);
}

#[test]
fn follower_killed() {
    let (kill, restart) = (EtcdCluster::kill, EtcdCluster::restart);
    check_member_loss("follower_killed", pick_follower, kill, restart);
}

#[test]
fn follower_frozen() {
    let (freeze, thaw) = (EtcdCluster::freeze, EtcdCluster::thaw);
    check_member_loss("follower_frozen", pick_follower, freeze, thaw);
}

/// Clients that reach only the minority lose their locks before the majority grants their names.
/// Clients that know all members keep their locks.
fn check_member_partition(fault: &'static str, select_member: SelectMember) {
    let _cpu = reserve_cpu_blocking();
    let mut etcd = EtcdCluster::builder().partitionable().start();
    let proxy = Proxy::start(etcd.port(0));
    let isolated_url = format!("etcd://127.0.0.1:{}", proxy.port());
    let urls @ [a, b, c] = &build_rotated_urls(&etcd);
    let workload = Workload::start(&[a, b, c, &isolated_url], get_lease());
    run_rounds(fault, workload, |workload| {
        let member = select_member(&etcd);
        proxy.set_server_port(etcd.port(member));
        proxy.close_connections();
        let mut isolated = workload.start_long_holds_via(&isolated_url);
        let others = urls
            .each_ref()
            .map(|url| workload.start_long_holds_via(url));
        sleep_up_to_a_renewal();

        let fault_time = Instant::now();
        etcd.partition_member(member);
        isolated.add_new_client(&urls[member]).wait_until_granted();
        let get_downtime = |url: &String| workload.wait_until_resumed_through(url, fault_time);
        let downtime = urls.iter().map(get_downtime).max().unwrap();

        etcd.end_partition();
        etcd.wait_until_healthy();
        workload.wait_until_resumed(fault_time);
        assert_eq!(isolated.end(), 2, "an isolated client kept its hold");
        assert_eq!(others.map(|it| it.end()), [0; 3], "holds were lost");
        downtime
    });
}

#[test]
fn leader_partitioned() {
    check_member_partition("leader_partitioned", EtcdCluster::leader);
}

#[test]
fn follower_partitioned() {
    check_member_partition("follower_partitioned", pick_follower);
}

/// The snapshot has long holds that were released since, and lacks those that are held now.
#[test]
fn snapshot_restored() {
    let _cpu = reserve_cpu_blocking();
    let mut etcd = EtcdCluster::builder().three_members().start();
    let [a, b, c] = build_rotated_urls(&etcd);
    let workload = Workload::start(&[&a, &b], get_lease());
    run_rounds("snapshot_restored", workload, |workload| {
        let released = workload.start_long_holds_via(&a);
        let snapshot = etcd.snapshot();
        released.end();

        let mut lost_by_restore = workload.start_long_holds_via(&b);
        let fault_time = Instant::now();
        etcd.restore(&snapshot);
        lost_by_restore.add_new_client(&c);
        let downtime = workload.wait_until_resumed(fault_time);
        lost_by_restore.end();
        // This hangs if a hold from the snapshot never ends.
        workload.start_long_holds_via(&a).end();
        downtime
    });
}
