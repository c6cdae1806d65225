//! The faults of a replicated Redis. Each is injected during long holds, waits until locking has
//! resumed, and returns the downtime. The caller repairs any remaining fault.

use std::thread::sleep;
use std::time::{Duration, Instant};

use hallpass_test_support::{ReplicatedRedis, Topology};

use super::get_lease;
use super::workload::{LongHolds, Workload};

/// A deployment and the workload that runs on it while faults are injected.
pub struct Trial {
    pub redis: ReplicatedRedis,
    pub workload: Workload,
    pub url: String,
    pub stale_url: String,
}

fn pick_replica(redis: &ReplicatedRedis) -> usize {
    fastrand::choice(redis.replicas()).unwrap()
}

/// Sleeps for a random part of `leases` leases, to vary the age of leases and quarantines.
fn sleep_up_to(leases: f64) {
    sleep(get_lease().mul_f64(leases * fastrand::f64()));
}

/// Promotes a replica behind a plain URL. Sentinel and Cluster fail over automatically.
fn simulate_provider_failover(redis: &mut ReplicatedRedis) {
    if redis.topology() == Topology::Plain {
        redis.promote(pick_replica(redis));
    }
}

impl Trial {
    /// `inject_fault` leaves a deployment on which all clients can continue.
    fn under_long_holds(&mut self, inject_fault: impl FnOnce(&mut ReplicatedRedis)) -> Duration {
        let mut long_holds = self.workload.start_long_holds();
        let fault = Instant::now();
        inject_fault(&mut self.redis);
        long_holds.add_new_client(&self.url);
        let downtime = self.workload.wait_until_resumed(fault);
        long_holds.end();
        downtime
    }
}

pub fn primary_killed(trial: &mut Trial) -> Duration {
    trial.under_long_holds(|redis| {
        redis.kill(redis.primary());
        simulate_provider_failover(redis);
    })
}

pub fn primary_frozen(trial: &mut Trial) -> Duration {
    trial.under_long_holds(|redis| {
        redis.freeze(redis.primary());
        simulate_provider_failover(redis);
    })
}

/// The primary restarts before failure detection, and its replicas resynchronize to its empty data.
pub fn primary_restarted_empty(trial: &mut Trial) -> Duration {
    trial.under_long_holds(|redis| redis.restart(redis.primary()))
}

/// The new primary has the namespace and the leases, and none of the long holds.
pub fn lagging_replica_promoted(trial: &mut Trial) -> Duration {
    let (primary, lagging) = (trial.redis.primary(), pick_replica(&trial.redis));
    trial.redis.pause_link(primary, lagging);
    trial.under_long_holds(|redis| {
        redis.freeze(primary);
        redis.promote(lagging);
        redis.kill(primary);
    })
}

/// The first primary returns in the same process, and its clients' connections may never break.
pub fn failover_and_back(trial: &mut Trial) -> Duration {
    trial.under_long_holds(|redis| {
        let first = redis.primary();
        redis.promote(pick_replica(redis));
        redis.clear_faults();
        sleep_up_to(1.5);
        redis.promote(first);
        redis.clear_faults();
    })
}

pub fn slot_moved(trial: &mut Trial) -> Duration {
    trial.under_long_holds(|redis| redis.move_slot(|| sleep_up_to(0.25)))
}

/// The old primary still considers its replicas connected, and continues to accept writes.
pub fn old_primary_still_reachable(trial: &mut Trial) -> Duration {
    let long_holds = trial.workload.start_long_holds();
    let redis = &mut trial.redis;
    let fault = partition_primary(redis, pick_replica(redis), ReplicatedRedis::pause_link);
    wait_through_partition(redis, &trial.workload, &trial.url, long_holds, fault)
}

/// The replica misses the long holds, and is promoted while it may still be catching up. The old
/// primary then knows that it has no replica left, as if it never had one.
pub fn link_dropped_and_restored(trial: &mut Trial) -> Duration {
    let redis = &mut trial.redis;
    let (primary, replica) = (redis.primary(), pick_replica(redis));
    redis.drop_link(primary, replica);
    let long_holds = trial.workload.start_long_holds();
    sleep_up_to(0.5);
    redis.restore_link(primary, replica);
    // A replica tries to connect once a second.
    sleep(Duration::from_millis(fastrand::u64(..1500)));
    let fault = partition_primary(redis, replica, ReplicatedRedis::drop_link);
    wait_through_partition(redis, &trial.workload, &trial.url, long_holds, fault)
}

/// Partitions the primary from everything but the clients, and promotes `new_primary`. Returns the
/// time at which the partition began.
pub fn partition_primary(
    redis: &mut ReplicatedRedis,
    new_primary: usize,
    break_link: fn(&ReplicatedRedis, usize, usize),
) -> Instant {
    let (fault, primary) = (Instant::now(), redis.primary());
    let replicas = redis.replicas();
    redis.isolate_primary();
    break_link(redis, primary, new_primary);
    // A Sentinel failover is slow, and the third node keeps confirming the old leases meanwhile. In
    // a Cluster that node would gossip the promotion to the old primary.
    let promotes_first = redis.topology() == Topology::Sentinel;
    if promotes_first {
        redis.promote(new_primary);
    }
    replicas
        .into_iter()
        .for_each(|it| break_link(redis, primary, it));
    if !promotes_first {
        redis.promote(new_primary);
    }
    fault
}

fn wait_through_partition(
    redis: &mut ReplicatedRedis,
    workload: &Workload,
    url: &str,
    mut long_holds: LongHolds,
    fault: Instant,
) -> Duration {
    long_holds.add_new_client(url).wait_until_granted();
    let downtime = workload.wait_until_resumed_through(url, fault);
    // Both primaries get requests for the short names meanwhile.
    sleep(get_lease() / 2);
    redis.clear_faults();
    long_holds.end();
    downtime
}

/// The old primary has no data and no replica, so it looks like a new standalone server.
pub fn old_primary_restarted_alone(trial: &mut Trial) -> Duration {
    let redis = &mut trial.redis;
    let old = redis.primary();
    let fault = partition_primary(redis, pick_replica(redis), ReplicatedRedis::drop_link);
    redis.restart(old);
    let downtime = trial.workload.wait_until_resumed_through(&trial.url, fault);

    let mut long_holds = trial.workload.start_long_holds_via(&trial.url);
    long_holds.add_new_client(&trial.stale_url);
    sleep(get_lease().mul_f64(1.5));
    redis.clear_faults();
    long_holds.end();
    downtime
}

/// The third node goes back to the old primary, which then has a majority again, and its own
/// epoch still. The holders on the new one have not detected that yet.
pub fn replica_returns_to_old_primary(trial: &mut Trial) -> Duration {
    let redis = &mut trial.redis;
    let (old, [new_primary, third]) = (redis.primary(), redis.replicas().try_into().unwrap());
    let fault = partition_primary(redis, new_primary, ReplicatedRedis::drop_link);
    trial.workload.wait_until_resumed_through(&trial.url, fault);

    let mut long_holds = trial.workload.start_long_holds_via(&trial.url);
    let fault = Instant::now();
    redis.restore_link(old, third);
    redis.follow(third, old);
    long_holds
        .add_new_client(&trial.stale_url)
        .wait_until_granted();
    let downtime = fault.elapsed();
    redis.clear_faults();
    long_holds.end();
    downtime
}
