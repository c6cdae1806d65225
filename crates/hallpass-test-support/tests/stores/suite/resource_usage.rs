//! Memory usage and the largest requests, on the stores where they can differ.

use hallpass::limits::{MAX_NAME_BYTES, MAX_NAMES};

use crate::support::*;

// A re-entry does not reach the store.
on_stores!([redis] memory_is_bounded_over_many_re_entries);

// The client keeps no additional state per name for a replicated Redis.
on_stores!([memory local redis etcd] memory_is_bounded_over_many_names);

on_stores!([redis] the_largest_request_can_reserve_every_queue);

async fn memory_is_bounded_over_many_re_entries(store: &Store) {
    let _cpu_permit = reserve_cpu().await;
    let mut worker = store.worker();
    worker.run_command::<u64>("lock a");
    let warm_kilobytes: u64 = worker.run_command("re_enter 5000");
    let kilobytes: u64 = worker.run_command("re_enter 50000");
    // A leak of 40 bytes per re-entry would exceed this bound.
    assert!(
        kilobytes < warm_kilobytes + 2000,
        "the resident set grew from {warm_kilobytes} kB to {kilobytes} kB"
    );
}

async fn memory_is_bounded_over_many_names(store: &Store) {
    let _cpu_permit = reserve_cpu().await;
    let mut worker = store.worker();
    let warm_kilobytes: u64 = worker.run_command("use_names 5000");
    let kilobytes: u64 = worker.run_command("use_names 30000");
    // Leaking only the names would take 15 MB.
    assert!(
        kilobytes < warm_kilobytes + 7000,
        "the resident set grew from {warm_kilobytes} kB to {kilobytes} kB"
    );
}

/// Produces the largest calls that the Redis script must accept.
async fn the_largest_request_can_reserve_every_queue(store: &Store) {
    let [locks, other_client] = store.clients().await;
    let names = (0..MAX_NAMES).map(|number| format!("{number:0>MAX_NAME_BYTES$}"));
    let names: Vec<_> = names.collect();
    let ends = [names[0].as_str(), names[names.len() - 1].as_str()];
    let (waiter, blocker) =
        force_queue_reservation(&locks, locks.lock_all(&names), &other_client, ends).await;
    assert_busy(&other_client, &names[names.len() / 2]).await;
    drop(blocker);
    expect_grant(waiter).await.release().await.unwrap();
    assert_free_now(&other_client, names).await;
}
