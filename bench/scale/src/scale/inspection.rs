//! The latency of inspection with 1,000,000 held names, and 10,000 waiters on one of them.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hallpass::Locks;
use hallpass::inspect::Filter;
use tokio::task::JoinSet;

use super::held::{acquire_all, format_name};
use super::redis_stats::{start_slowlog_server, take_longest_call};
use crate::report::Row;

const WAITER_COUNT: u64 = 10_000;
const ENQUEUE_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn measure_inspection() -> Result<Vec<Row>> {
    let server = start_slowlog_server();
    let locks = Locks::connect(server.url()).await?;
    let inspector = locks.inspector();
    let guards = acquire_all(&locks).await?;
    let name = format_name(0);
    let mut waiters = JoinSet::new();
    for index in 0..WAITER_COUNT {
        // Requests with the same label would be coalesced into one ticket.
        let request = locks.lock(&name).label(index.to_string());
        waiters.spawn(request.wait_forever().into_future());
    }
    let start = Instant::now();
    while inspector.status(&name).await?.waiting() < WAITER_COUNT {
        ensure!(
            start.elapsed() < ENQUEUE_TIMEOUT,
            "fewer than {WAITER_COUNT} waiters are queued after {ENQUEUE_TIMEOUT:?}"
        );
    }

    server.run(&["SLOWLOG", "RESET"]);
    let start = Instant::now();
    inspector.status(&name).await?;
    let elapsed = format!("{:.0?}", start.elapsed());
    let mut rows = vec![
        Row::new("`status` of a name with 10,000 waiters", elapsed),
        take_longest_call(&server, "reading that status")?,
    ];
    for (selection, filter) in [("contended", Filter::CONTENDED), ("all", Filter::ALL)] {
        let (mut latencies, mut name_count, mut cursor) = (Vec::new(), 0, None);
        loop {
            let start = Instant::now();
            let page = inspector.page_where(filter, cursor).await?;
            latencies.push(start.elapsed());
            (name_count, cursor) = (name_count + page.names.len(), page.next);
            if cursor.is_none() {
                break;
            }
        }
        latencies.sort_unstable();
        let (page_count, total) = (latencies.len(), latencies.iter().sum::<Duration>());
        let [p50, p99] = [50, 99].map(|percent| latencies[page_count * percent / 100]);
        rows.push(Row::new(
            format!("Listing {selection} names, 1,000,000 held"),
            format!("{name_count} names in {page_count} pages, {total:.1?}; per page p50 {p50:.1?}, p99 {p99:.1?}"),
        ));
        rows.push(take_longest_call(
            &server,
            &format!("listing {selection} names"),
        )?);
    }
    waiters.shutdown().await;
    locks.close().await?;
    drop(guards);
    Ok(rows)
}
