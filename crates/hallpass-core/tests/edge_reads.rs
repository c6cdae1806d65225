//! The deadlock detector's reads of wait-for edges, whose responses can be very large.

use std::panic::Location;
use std::time::Duration;

use hallpass_core::protocol::{Batch, Key, LeaseId, Op, Outcome};
use hallpass_core::{
    AcquireParams, Client, LockSet, Mode, MonotonicTime, Name, RequestId, WaitPolicy,
};

const CHILD_COUNT: usize = 100;

fn start_request(client: &mut Client<()>, name: &str, parent: Option<RequestId>) -> RequestId {
    let params = AcquireParams {
        locks: &LockSet::new([(Name::new(name).unwrap(), Mode::Exclusive)]).unwrap(),
        parent,
        wait_policy: WaitPolicy::ThroughOutage,
        timeout: None,
        fixed_lease: None,
        label: None,
        site: Location::caller(),
    };
    client.acquire(params, ()).unwrap()
}

fn count_edge_reads(batch: &Batch) -> usize {
    let keys = batch.ops.iter().filter_map(|op| match op {
        Op::List { key, .. } => Some(key),
        _ => None,
    });
    keys.filter(|it| matches!(it, Key::WaitForEdges(_))).count()
}

/// Responds as a store in which other clients hold every name but `parent`.
fn respond(client: &mut Client<()>, batch: &Batch) {
    let outcomes = batch.ops.iter().filter_map(|op| match op {
        Op::Remove { .. } => None,
        Op::List { .. } => Some(Outcome::Snapshot(Box::default())),
        Op::Enqueue { entry, .. } if entry.key == Key::Lock(Name::new("parent").unwrap()) => {
            Some(Outcome::Granted { token: 1 })
        }
        _ => Some(Outcome::Waiting {
            class: 0,
            blocker_expires_in: Duration::from_secs(10),
        }),
    });
    client.on_response(outcomes.collect());
}

/// Returns the number of edge reads in each batch.
fn flush(client: &mut Client<()>) -> Vec<usize> {
    let mut read_counts = Vec::new();
    while let Some(batch) = client.next_batch() {
        read_counts.push(count_edge_reads(&batch));
        respond(client, &batch);
    }
    read_counts
}

/// Returns a client whose blocked children are due for a deadlock check, and their ids.
fn create_blocked_children() -> (Client<()>, Vec<RequestId>) {
    let mut client = Client::default();
    client.on_lease_opened(LeaseId(1));
    let parent = start_request(&mut client, "parent", None);
    flush(&mut client);
    let start_child = |index: usize| start_request(&mut client, &index.to_string(), Some(parent));
    let children = (0..CHILD_COUNT).map(start_child).collect();
    flush(&mut client);
    client.tick(MonotonicTime::default() + Duration::from_millis(5));
    (client, children)
}

#[test]
fn a_round_is_split_into_small_batches() {
    let read_counts = flush(&mut create_blocked_children().0);
    assert_eq!(read_counts.iter().sum::<usize>(), CHILD_COUNT);
    assert!(read_counts.iter().all(|it| *it <= 32), "{read_counts:?}");
}

#[test]
fn a_read_that_always_fails_blocks_no_release() {
    let (mut client, children) = create_blocked_children();
    children.into_iter().for_each(|id| client.release(id));
    let mut failure_count = 0;
    while let Some(batch) = client.next_batch() {
        if count_edge_reads(&batch) == 0 {
            respond(&mut client, &batch);
        } else {
            client.on_connection_lost();
            client.on_store_failed(WaitPolicy::NoWait);
            failure_count += 1;
            assert_eq!(failure_count, 1);
        }
    }
    assert_eq!(failure_count, 1);
    assert!(client.is_flushed());
}

#[test]
fn a_round_continues_on_a_new_connection() {
    let (mut client, _) = create_blocked_children();
    client.next_batch().unwrap();
    client.on_connection_lost();
    assert_eq!(flush(&mut client).iter().sum::<usize>(), CHILD_COUNT);
}
