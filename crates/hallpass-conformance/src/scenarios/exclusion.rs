//! Mutual exclusion, sharing and fencing tokens.

use std::sync::{Arc, Mutex};

use futures_util::future::{join_all, try_join_all};
use hallpass::{Locks, Mode};

use crate::TestContext;
use crate::support::*;

pub(crate) async fn a_writer_excludes_everyone(context: &TestContext) {
    let [holder, other_client] = context.clients().await;
    let guard = holder.lock("a").await.unwrap();
    assert!(guard.is_held());
    for locks in [&holder, &other_client] {
        assert_busy(locks, "a").await;
        assert_matches!(locks.read("a").try_acquire().await, Ok(None));
    }

    let held = guard.held().clone();
    guard.release().await.unwrap();
    assert!(!held.is_held());
    let next = other_client.lock("a").try_acquire().await.unwrap().unwrap();
    assert!(next.token() > held.token());
    assert_eq!(next.token_for("a"), Some(next.token()));
    assert_eq!(next.token_for("b"), None);
}

pub(crate) async fn readers_share_and_exclude_writers(context: &TestContext) {
    let [one, two, writer] = context.clients().await;
    let mut highest = 0;
    let mut readers = Vec::new();
    for locks in [&one, &one, &two] {
        readers.push(locks.read("a").await.unwrap());
    }
    for reader in readers {
        assert_busy(&writer, "a").await;
        assert!(reader.is_held());
        highest = highest.max(reader.token());
        reader.release().await.unwrap();
    }
    let guard = writer.lock("a").try_acquire().await.unwrap().unwrap();
    assert!(guard.token() > highest);
}

/// The current holders of one name, and the highest tokens so far.
#[derive(Default)]
struct Occupancy {
    readers: u32,
    writers: u32,
    highest_token: u64,
    highest_writer_token: u64,
    hold_count: u32,
}

impl Occupancy {
    fn record_grant(&mut self, is_writer: bool, token: u64) {
        assert_eq!(self.writers, 0);
        assert!(self.highest_writer_token < token && token < 1 << 53);
        if is_writer {
            assert_eq!(self.readers, 0);
            assert!(token > self.highest_token);
            self.highest_writer_token = token;
        }
        self.highest_token = self.highest_token.max(token);
        self.hold_count += 1;
        *self.select_count(is_writer) += 1;
    }

    fn select_count(&mut self, is_writer: bool) -> &mut u32 {
        match is_writer {
            true => &mut self.writers,
            false => &mut self.readers,
        }
    }
}

async fn run_contender(locks: Locks, occupancy: Arc<Mutex<Occupancy>>, task: usize) {
    for round in 0..50 {
        let is_writer = !(task + round).is_multiple_of(3);
        let request = if is_writer {
            locks.lock("a")
        } else {
            locks.read("a")
        };
        let guard = request.await.unwrap();
        occupancy
            .lock()
            .unwrap()
            .record_grant(is_writer, guard.token());
        tokio::task::yield_now().await;
        *occupancy.lock().unwrap().select_count(is_writer) -= 1;
        if round.is_multiple_of(2) {
            guard.release().await.unwrap();
        }
    }
}

pub(crate) async fn contenders_never_overlap_and_tokens_rise(context: &TestContext) {
    let _cpu_permit = reserve_cpu().await;
    let clients: [_; 3] = context.clients().await;
    let occupancy = Arc::<Mutex<Occupancy>>::default();
    let tasks =
        (0..24).map(|task| run_contender(clients[task / 8].clone(), occupancy.clone(), task));
    try_join_all(tasks.map(tokio::spawn)).await.unwrap();
    assert_eq!(occupancy.lock().unwrap().hold_count, 24 * 50);
}

pub(crate) async fn two_requests_of_one_task_exclude_each_other(context: &TestContext) {
    let locks = context.client().await;
    let _first = locks.lock("a").await.unwrap();
    let second = locks.lock("a").wait(SHORT_DELAY).await;
    assert_matches!(second, Err(hallpass::Error::Timeout(_)));
}

pub(crate) async fn a_rejected_try_leaves_no_ticket(context: &TestContext) {
    let [holder, try_client, third] = context.clients().await;
    let guard = holder.lock("a").await.unwrap();
    assert_busy(&try_client, "a").await;
    guard.release().await.unwrap();
    assert_matches!(third.lock("a").try_acquire().await, Ok(Some(_)));
}

/// Calls `try_acquire` on one name from 32 tasks, and returns the number of grants.
async fn count_grants(clients: &[Locks], mode: Mode) -> usize {
    let contenders = clients.iter().cycle().take(32);
    let tries = contenders.map(|locks| tokio::spawn(locks.request([("a", mode)]).try_acquire()));
    let results = try_join_all(tries).await.unwrap();
    let guards = results.into_iter().filter_map(Result::unwrap);
    let releases = join_all(guards.map(|guard| guard.release())).await;
    releases.into_iter().map(Result::unwrap).count()
}

pub(crate) async fn one_of_many_concurrent_tries_is_granted(context: &TestContext) {
    let clients: [_; 4] = context.clients().await;
    for _ in 0..20 {
        assert_eq!(count_grants(&clients, Mode::Exclusive).await, 1);
    }
}

pub(crate) async fn concurrent_shared_tries_are_all_granted(context: &TestContext) {
    let clients: [_; 4] = context.clients().await;
    assert_eq!(count_grants(&clients, Mode::Shared).await, 32);
}

pub(crate) async fn holders_describes_the_holder(context: &TestContext) {
    let [holder, observer] = context.clients().await;
    assert_eq!(observer.holders("a").await.unwrap().len(), 0);
    let label = "export \x1b[2J\nnow";
    let guard = holder.lock("a").label(label).await.unwrap();
    let _waiter = enqueue(&observer, observer.lock("a")).await;

    let [reported] = &observer.holders("a").await.unwrap()[..] else {
        panic!("expected one holder");
    };
    assert_eq!(reported.mode, Mode::Exclusive);
    assert_eq!(reported.token, guard.token());
    assert_eq!(reported.owner.pid, std::process::id());
    assert_eq!(reported.label.as_deref(), Some(label));
    assert!(
        !reported.to_string().contains(char::is_control),
        "{reported:?}"
    );
}
