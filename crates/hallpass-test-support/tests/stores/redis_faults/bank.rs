//! Four processes move money between accounts, while they and the server are killed.

use std::collections::HashMap;

use tempfile::NamedTempFile;

use crate::support::*;

on_stores!([own_redis] the_total_survives_kills_and_a_restart, the_total_drifts_with_no_locks);

fn start_transfer_worker(store: &Store, bank: &Bank, command: &str) -> Worker {
    let mut worker = store.worker();
    worker.run_command::<bool>(&format!("{command} {}", bank.0.display()));
    worker
}

async fn assert_progress(bank: &Bank) {
    let expected_count = bank.transfers() + 100;
    wait_until(async || bank.transfers() >= expected_count).await;
}

async fn the_total_survives_kills_and_a_restart(store: &Store) {
    let journal = NamedTempFile::new().unwrap();
    let bank = &Bank(journal.path().into());
    let slow_transfer = format!("begin_slow_transfer {}", bank.0.display());
    let mut workers = [(); 4].map(|()| start_transfer_worker(store, bank, "transfer"));
    assert_progress(bank).await;

    // Kill one worker at an arbitrary point, and one between its read and its write.
    workers[0].process.kill();
    workers[0] = start_transfer_worker(store, bank, "transfer");
    assert_progress(bank).await;
    workers[1].run_command::<bool>(&slow_transfer);
    workers[1].process.kill();
    workers[1] = start_transfer_worker(store, bank, "transfer");
    assert_progress(bank).await;

    // The server loses the ticket of a holder that has not written yet.
    workers[2].run_command::<bool>(&slow_transfer);
    store.redis_server().restart();
    workers[3].process.kill();
    workers[3] = start_transfer_worker(store, bank, "transfer");
    assert_progress(bank).await;

    for mut worker in workers {
        assert_matches!(worker.process.child().try_wait(), Ok(None));
        worker.process.kill();
    }
    let mut latest = HashMap::new();
    for entry in &bank.entries() {
        if let Some(last) = latest.insert(entry.account, entry) {
            let follows = entry.before == last.after && entry.token > last.token;
            assert!(follows, "{entry:?} does not follow {last:?}");
        }
    }
    assert_eq!(bank.balances().iter().sum::<i64>(), Bank::TOTAL);
}

/// The control case: without locks, concurrent transfers change the total.
async fn the_total_drifts_with_no_locks(store: &Store) {
    let journal = NamedTempFile::new().unwrap();
    let bank = &Bank(journal.path().into());
    let _workers = [(); 4].map(|()| start_transfer_worker(store, bank, "transfer_with_no_locks"));
    wait_until(async || bank.balances().iter().sum::<i64>() != Bank::TOTAL).await;
}
