//! Exactly one request in a wait-for cycle fails, and its error lists the edges.

use futures_util::future::join_all;
use hallpass::{Error, Guard, Locks, Mode, Owner, Request};
use tokio::time::sleep;

use crate::TestContext;
use crate::support::*;

const LENGTHS: [usize; 3] = [2, 3, 8];

fn build_owner(pid: u32) -> Owner {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let host = host.trim().into();
    Owner { host, pid }
}

/// Makes a request that is nested in `parent`, and releases both whatever the result.
async fn acquire_nested(
    parent: Guard,
    nested: impl FnOnce(&Guard) -> Request,
) -> Result<(), Error> {
    let outcome = nested(&parent).await.map(drop);
    parent.release().await.unwrap();
    outcome
}

/// The client at each index of `cycle_members` holds the name `index`, and requests the next name.
async fn assert_one_victim(cycle_members: &[&Locks]) {
    let after = |index: usize| ((index + 1) % cycle_members.len()).to_string();
    let mut waits = Vec::new();
    for (index, locks) in cycle_members.iter().enumerate() {
        let guard = locks.lock(index.to_string()).await.unwrap();
        waits.push(acquire_nested(guard, move |guard| guard.lock(after(index))));
    }
    let outcomes = with_timeout(join_all(waits)).await;
    let victim = outcomes.iter().position(Result::is_err);
    let edges = expect_one_deadlock(outcomes).edges;
    let names: Vec<_> = edges.iter().map(|edge| edge.name.as_str()).collect();
    let from_victim = (victim.unwrap()..).take(cycle_members.len());
    assert_eq!(names, Vec::from_iter(from_victim.map(after)));
}

pub(crate) async fn cycles_between_clients_have_one_victim(context: &TestContext) {
    let _cpu_permit = reserve_cpu().await;
    let clients: [Locks; 8] = context.clients().await;
    for length in LENGTHS.repeat(5) {
        assert_one_victim(&clients.each_ref()[..length]).await;
    }
}

pub(crate) async fn cycles_within_one_client_have_one_victim(context: &TestContext) {
    let locks = context.client().await;
    for length in LENGTHS.repeat(5) {
        assert_one_victim(&vec![&locks; length]).await;
    }
}

pub(crate) async fn cycles_between_processes_have_one_victim(context: &TestContext) {
    let _cpu_permit = reserve_cpu().await;
    let mut workers = [(); 8].map(|()| context.worker());
    let owners = (workers.each_mut()).map(|worker| build_owner(worker.process.child().id()));
    for length in LENGTHS {
        let cycle_members = &mut workers[..length];
        for (index, worker) in cycle_members.iter_mut().enumerate() {
            worker.run_command::<u64>(&format!("lock {index}"));
        }
        for (index, worker) in cycle_members.iter_mut().enumerate() {
            worker.send_command(&format!("finish_with {}", (index + 1) % length));
        }
        let responses = cycle_members
            .iter_mut()
            .map(Worker::read_response::<String>)
            .enumerate();
        let failed: Vec<_> = responses
            .filter(|(_, response)| response != "granted")
            .collect();
        let [(victim, error)] = &failed[..] else {
            panic!("expected one victim, got {failed:?}");
        };

        let (waiter_site, holder_site) = (
            find_worker_call_site("parent.lock("),
            find_worker_call_site("(\"lock\", name)"),
        );
        let edges: Vec<_> = error.split('\t').skip(1).collect();
        assert_eq!(edges.len(), length, "{error}");
        for (index, edge) in (*victim..).zip(edges) {
            let next = (index + 1) % length;
            let (waiter, holder) = (&owners[index % length], &owners[next]);
            let wait = format!("{waiter} waits for \"{next}\" (exclusive) at {waiter_site}");
            let hold = format!("; {holder} took it (exclusive) at {holder_site}");
            assert!(edge.contains(&wait) && edge.contains(&hold), "{edge}");
        }
    }
}

/// Returns `file:line:` of the first source line of the worker that contains `code`.
fn find_worker_call_site(code: &str) -> String {
    let mut lines = include_str!("../support/worker.rs").lines();
    let line = lines.position(|line| line.contains(code)).unwrap() + 1;
    format!("{WORKER_SOURCE_FILE}:{line}:")
}

pub(crate) async fn an_edge_reports_owners_call_sites_and_modes(context: &TestContext) {
    let [one, two] = context.clients().await;
    let first_line = line!() + 1;
    let a = one.read("a").label("report").await.unwrap();
    let b = two.lock("b").await.unwrap();
    let request_b = acquire_nested(a, |a| a.read("b"));
    let request_a = acquire_nested(b, |b| b.lock("a").label("import"));

    let mut edges = expect_one_deadlock(<[_; 2]>::from(tokio::join!(request_b, request_a))).edges;
    edges.sort_by_key(|edge| edge.name.clone());
    let [a, b] = &edges[..] else {
        panic!("expected two edges, got {edges:?}");
    };
    assert_eq!((a.name.as_str(), b.name.as_str()), ("a", "b"));
    assert_eq!((a.mode, a.held_mode), (Mode::Exclusive, Mode::Shared));
    assert_eq!((b.mode, b.held_mode), (Mode::Shared, Mode::Exclusive));
    assert_eq!(a.holder_label.as_deref(), Some("report"));
    assert_eq!(a.waiter_label.as_deref(), Some("import"));
    for process in [&a.waiter, &a.holder, &b.waiter, &b.holder] {
        assert_eq!(*process, build_owner(std::process::id()));
    }
    let sites = [
        &a.holder_site,
        &b.holder_site,
        &b.waiter_site,
        &a.waiter_site,
    ];
    for (line, site) in (first_line..).zip(sites) {
        assert!(site.starts_with(&format!("{}:{line}:", file!())), "{site}");
    }
}

pub(crate) async fn a_cycle_that_closes_late_is_found(context: &TestContext) {
    let [one, two] = context.clients().await;
    let early = one.lock("a").with(async |_| {
        let late = two.lock("b").await.unwrap();
        let late = tokio::spawn(async move {
            sleep(LEASE + SHORT_DELAY).await;
            acquire_nested(late, |b| b.lock("a")).await
        });
        (one.lock("b").await.map(drop), late)
    });
    let (early, late) = with_timeout(early).await.unwrap();
    let deadlock = expect_one_deadlock([early, with_timeout(late).await.unwrap()]);
    assert_eq!(deadlock.edges.len(), 2);
}

pub(crate) async fn waiters_outside_a_cycle_are_granted(context: &TestContext) {
    let [one, two, other] = context.clients().await;
    let (a, b) = (one.lock("a").await.unwrap(), two.lock("b").await.unwrap());
    let c = other.lock("c").await.unwrap();
    let plain = enqueue(&other, acquire_and_release(other.lock("a"))).await;
    let nested = enqueue(&other, acquire_nested(c, |c| c.lock("b"))).await;

    let cycle = async {
        tokio::join!(
            acquire_nested(a, |a| a.lock("b")),
            acquire_nested(b, |b| b.lock("a"))
        )
    };
    let deadlock = expect_one_deadlock(<[_; 2]>::from(with_timeout(cycle).await));
    assert_eq!(deadlock.edges.len(), 2);
    with_timeout(plain).await.unwrap().unwrap();
    with_timeout(nested).await.unwrap().unwrap();
}

/// Acquires the lock and releases it.
async fn acquire_and_release(request: Request) -> Result<(), Error> {
    request.await?.release().await
}

pub(crate) async fn two_cycles_have_a_victim_each(context: &TestContext) {
    let [one, two] = &context.clients().await;
    let cycle = async |x: &str, y: &str| {
        let (first, second) = (one.lock(x).await.unwrap(), two.lock(y).await.unwrap());
        let outcomes = tokio::join!(
            acquire_nested(first, |it| it.lock(y)),
            acquire_nested(second, |it| it.lock(x))
        );
        expect_one_deadlock(<[_; 2]>::from(outcomes)).edges.len()
    };
    let lengths = with_timeout(async { tokio::join!(cycle("a", "b"), cycle("c", "d")) }).await;
    assert_eq!(lengths, (2, 2));
}

pub(crate) async fn a_long_chain_is_no_deadlock(context: &TestContext) {
    let clients: [Locks; 3] = context.clients().await;
    let head = clients[0].lock("0").await.unwrap();
    let mut chain = Vec::new();
    for (index, locks) in (1..8).zip(clients.iter().cycle()) {
        let guard = locks.lock(index.to_string()).await.unwrap();
        let wait = acquire_nested(guard, move |guard| guard.lock((index - 1).to_string()));
        chain.push(enqueue(locks, wait).await);
    }
    sleep(5 * SHORT_DELAY).await;
    assert!(chain.iter().all(|wait| !wait.is_finished()));
    drop(head);
    for wait in chain {
        with_timeout(wait).await.unwrap().unwrap();
    }
}

pub(crate) async fn a_cycle_among_joined_children_is_found(context: &TestContext) {
    let locks = context.client().await;
    for parent in [locks.lock("a"), locks.lock_all(["a", "b"])] {
        let parent = parent.await.unwrap();
        let (a, b) = (parent.lock("a").await, parent.lock("b").await);
        let request_b = acquire_nested(a.unwrap(), |a| a.lock("b"));
        let request_a = acquire_nested(b.unwrap(), |b| b.lock("a"));
        let outcomes = with_timeout(async { tokio::join!(request_b, request_a) }).await;
        assert_eq!(expect_one_deadlock(<[_; 2]>::from(outcomes)).edges.len(), 2);
    }
}

pub(crate) async fn a_permit_wait_deadlocks_only_if_every_holder_is_blocked(context: &TestContext) {
    let [one, two, three] = context.clients().await;
    let a = one.lock("a").await.unwrap();
    let first = two.permit("pool", 2).await.unwrap();
    let second = three.permit("pool", 2).await.unwrap();
    let request_permit = enqueue(&one, acquire_nested(a, |a| a.permit("pool", 2))).await;
    let first = enqueue(&two, acquire_nested(first, |permit| permit.lock("a"))).await;
    sleep(5 * SHORT_DELAY).await;
    assert!(!request_permit.is_finished() && !first.is_finished());

    let second = tokio::spawn(acquire_nested(second, |permit| permit.lock("a")));
    let outcomes = with_timeout(join_all([request_permit, first, second])).await;
    expect_one_deadlock(outcomes.into_iter().map(Result::unwrap));
}

pub(crate) async fn a_cycle_through_a_waiting_writer_is_resolved_by_reordering(
    context: &TestContext,
) {
    let [one, two, writers] = context.clients().await;
    let (a, b) = (one.read("a").await.unwrap(), two.lock("b").await.unwrap());
    let writer = enqueue(&writers, writers.lock("a")).await;
    let request_a = acquire_nested(b, |b| b.read("a"));
    let outcomes =
        with_timeout(async { tokio::join!(request_a, acquire_nested(a, |a| a.lock("b"))) }).await;
    assert_matches!(outcomes, (Ok(()), Ok(())));
    assert!(expect_grant(writer).await.is_held());
}

pub(crate) async fn a_cycle_through_a_multi_name_waiter_is_resolved_by_reordering(
    context: &TestContext,
) {
    let [locks, other_client] = context.clients().await;
    let request = locks.lock_all(["a", "b"]);
    let (waiter, b) = force_queue_reservation(&locks, request, &other_client, ["a", "b"]).await;
    let a = with_timeout(b.lock("a")).await.unwrap();
    let token = a.token();
    drop(b);
    sleep(SHORT_DELAY).await;
    assert!(!waiter.is_finished());
    drop(a);
    assert!(expect_grant(waiter).await.token() > token);
}
