//! Clients in separate processes that contend, are killed and are suspended.

use std::time::Instant;

use tokio::time::sleep;

use crate::support::*;
use crate::{LeaseLength, TestContext};

pub(crate) async fn eight_processes_lose_no_update(context: &TestContext) {
    let _cpu_permit = reserve_cpu().await;
    let file = tempfile::NamedTempFile::new().unwrap();
    let command = format!("append {}", file.path().display());
    let mut workers = [(); 8].map(|()| context.worker());
    for worker in &mut workers {
        (0..25).for_each(|_| worker.send_command(&command));
    }
    let mut tokens: Vec<u64> = Vec::new();
    for worker in &mut workers {
        tokens.extend((0..25).map(|_| worker.read_response::<u64>()));
    }
    tokens.sort_unstable();
    tokens.dedup();

    let text = std::fs::read_to_string(file).unwrap();
    let written: Vec<u64> = text.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(written.len(), 200);
    assert_eq!(written, tokens);
}

pub(crate) async fn a_killed_holder_frees_its_lock(context: &TestContext) {
    let locks = context.client().await;
    let mut holder = context.worker();
    let token: u64 = holder.run_command("lock a");
    let waiter = enqueue(&locks, locks.lock("a")).await;
    let holders = locks.holders("a").await.unwrap();
    assert_eq!(holders[0].owner.pid, holder.process.child().id());
    assert!(holders[0].lease_left <= LEASE);

    holder.process.kill();
    assert!(expect_grant(waiter).await.token() > token);
}

pub(crate) async fn a_killed_waiter_does_not_block_the_queue(context: &TestContext) {
    let [holder, next_client] = context.clients().await;
    let guard = holder.lock("a").await.unwrap();
    let mut killed_worker = context.worker();
    killed_worker.run_command::<bool>("queue a");
    let waiter = enqueue(&next_client, next_client.lock("a")).await;
    killed_worker.process.kill();
    drop(guard);
    assert!(expect_grant(waiter).await.is_held());
}

pub(crate) async fn a_dead_reader_does_not_end_the_hold_of_another(context: &TestContext) {
    let [reader, writer] = context.clients().await;
    let guard = reader.read("a").await.unwrap();
    let mut killed_worker = context.worker();
    killed_worker.run_command::<u64>("read a");
    killed_worker.process.kill();
    let waiter = enqueue(&writer, writer.lock("a")).await;
    sleep(2 * LEASE).await;
    assert!(guard.is_held() && !waiter.is_finished());
    drop(guard);
    assert!(expect_grant(waiter).await.is_held());
}

pub(crate) async fn a_frozen_holder_detects_the_loss_on_resuming(context: &TestContext) {
    let [locks, observer] = context.clients().await;
    let mut holder = context.worker();
    let token: u64 = holder.run_command("lock a");
    let last_held = Instant::now();
    assert!(holder.run_command::<bool>("is_held"));
    holder.process.freeze();
    let guard = locks.lock("a").await.unwrap();
    assert!(last_held.elapsed() >= locks.grace());
    assert!(guard.token() > token);

    holder.send_command("is_held");
    holder.process.thaw();
    assert!(!holder.read_response::<bool>());
    assert!(!holder.run_command::<bool>("release"));
    assert_busy(&observer, "a").await;
    let token = guard.token();
    drop(guard);
    assert!(holder.run_command::<u64>("lock a") > token);
}

pub(crate) async fn kills_during_calls_leave_the_store_consistent(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let kept = locks.lock("kept").await.unwrap();
    let mut highest = 0;
    let core = reserve_cpu().await;
    for round in 0..20 {
        let mut worker = context.start_worker(WorkerRole::Server(LeaseLength::Short));
        let token = worker.run_command(&format!("lock round:{round}"));
        highest = highest.max(token);
        worker.run_command::<bool>("churn a");
        sleep(SHORT_DELAY / 20 + SHORT_DELAY / 200 * round).await;
        worker.process.kill();
    }
    drop(core);
    assert_freed(&other_client, "a").await;
    assert!(other_client.lock("round:19").await.unwrap().token() > highest);
    assert_busy(&other_client, "kept").await;
    kept.release().await.unwrap();
}
