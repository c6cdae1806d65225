//! Repeated scans of the store, throttled to limit the load on it.

use std::time::{Duration, Instant};

use backon::{ConstantBuilder, Retryable};
use hallpass::inspect::{Filter, State, Status};
use hallpass::{Builder, Error, Inspector};
use tokio::sync::watch;
use tokio::time::sleep;

use super::ranking::{LockSummary, MAX_KEPT_WAITERS, Participant, TopLocks, Totals};

/// After each call, the scan sleeps for this multiple of the call's duration.
const THROTTLE_FACTOR: u32 = 3;
/// The longest sleep, so that one slow call does not freeze the view.
const MAX_THROTTLE_DELAY: Duration = Duration::from_millis(250);
/// The most queue entries that are read for one lock.
const MAX_QUEUE_ENTRIES: usize = 1000;

#[derive(Clone, Default)]
pub enum StoreStatus {
    #[default]
    Connecting,
    Responding(State),
    Failing(String),
}

/// The state that the view draws.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub top_locks: TopLocks,
    pub totals: Totals,
    pub store_status: StoreStatus,
    /// When the store last responded.
    pub updated_at: Option<Instant>,
    /// When the scan began, if it has taken longer than one interval.
    pub scan_started_at: Option<Instant>,
}

/// Sends a snapshot to `sender` after each scan. Returns only if the first connection fails with a
/// permanent error, such as a wrong password.
pub async fn scan_repeatedly(
    store: Builder,
    interval: Duration,
    sender: watch::Sender<Snapshot>,
) -> Result<!, Error> {
    let inspector = (|| store.clone().inspector())
        .retry(
            ConstantBuilder::new()
                .with_delay(interval)
                .without_max_times(),
        )
        .sleep(sleep)
        .when(|error| matches!(error, Error::Unavailable(_)))
        .notify(|error, _| {
            let store_status = StoreStatus::Failing(error.to_string());
            sender.send_modify(|snapshot| snapshot.store_status = store_status);
        })
        .await?;
    let mut scanner = Scanner {
        inspector,
        interval,
        snapshot: Snapshot::default(),
        has_completed_scan: false,
    };
    loop {
        if let Err(error) = scanner.scan_once(&sender).await {
            scanner.snapshot.store_status = StoreStatus::Failing(error.to_string());
        }
        scanner.snapshot.scan_started_at = None;
        sender.send_replace(scanner.snapshot.clone());
        sleep(interval).await;
    }
}

struct Scanner {
    inspector: Inspector,
    interval: Duration,
    snapshot: Snapshot,
    has_completed_scan: bool,
}

impl Scanner {
    /// Builds a new ranking, which replaces the displayed one at the end. Each page also updates
    /// the displayed ranking, which may still contain released locks.
    async fn scan_once(&mut self, sender: &watch::Sender<Snapshot>) -> Result<(), Error> {
        let (mut top_locks, mut totals, mut cursor) =
            (TopLocks::default(), Totals::default(), None);
        let start = Instant::now();
        let (mut shown_at, mut show_after) = (start, self.interval);
        loop {
            // Newer holds cannot enter the ranking, so the store need not send them.
            let filter = Filter::held_for(top_locks.min_ranked_hold_age()).or_contended();
            let (page, read_at) = call_throttled(self.inspector.page_where(filter, cursor)).await?;
            for status in page.names {
                let summary = self
                    .complete_summary(summarize_lock(&status, read_at))
                    .await?;
                totals.add(&summary);
                self.snapshot.top_locks.insert(summary.clone());
                top_locks.insert(summary);
            }
            totals.names = page.total;
            self.snapshot.store_status = StoreStatus::Responding(page.state);
            self.snapshot.updated_at = Some(Instant::now());
            cursor = page.next;
            if cursor.is_none() {
                (self.snapshot.top_locks, self.snapshot.totals) = (top_locks, totals);
                self.has_completed_scan = true;
                return Ok(());
            }
            totals.estimated = true;
            if shown_at.elapsed() >= show_after {
                let refresh_started_at = Instant::now();
                self.refresh_ranked_locks(&mut top_locks).await?;
                if !self.has_completed_scan {
                    self.snapshot.totals = totals;
                }
                self.snapshot.scan_started_at = Some(start);
                sender.send_replace(self.snapshot.clone());
                // On a slow connection, the scan still gets half of the time.
                (shown_at, show_after) = (
                    Instant::now(),
                    self.interval.max(refresh_started_at.elapsed()),
                );
            }
        }
    }

    /// Rereads the displayed locks during a long scan.
    async fn refresh_ranked_locks(&mut self, next: &mut TopLocks) -> Result<(), Error> {
        for name in self.snapshot.top_locks.ranked_names() {
            let summary = self.read_summary(&name).await?;
            self.snapshot.top_locks.insert(summary.clone());
            next.insert(summary);
        }
        self.snapshot.updated_at = Some(Instant::now());
        Ok(())
    }

    /// Rereads a lock whose wait queue the page truncated, because its rank depends on the length.
    async fn complete_summary(&self, summary: LockSummary) -> Result<LockSummary, Error> {
        match summary.complete {
            true => Ok(summary),
            false => self.read_summary(&summary.name).await,
        }
    }

    async fn read_summary(&self, name: &str) -> Result<LockSummary, Error> {
        let (status, read_at) =
            call_throttled(self.inspector.status_up_to(name, MAX_QUEUE_ENTRIES)).await?;
        Ok(summarize_lock(&status, read_at))
    }
}

/// Awaits `call`, then sleeps. Returns the response and the time at which it arrived.
async fn call_throttled<T>(
    call: impl Future<Output = Result<T, Error>>,
) -> Result<(T, Instant), Error> {
    let start = Instant::now();
    let response = call.await?;
    let responded_at = Instant::now();
    sleep(
        (responded_at - start)
            .saturating_mul(THROTTLE_FACTOR)
            .min(MAX_THROTTLE_DELAY),
    )
    .await;
    Ok((response, responded_at))
}

fn summarize_lock(status: &Status, read_at: Instant) -> LockSummary {
    let since = |age| read_at.checked_sub(age).unwrap_or(read_at);
    let oldest_holder = status.holders.iter().max_by_key(|it| it.age).map(|it| {
        let holder = Participant {
            mode: it.mode,
            owner: it.owner.clone(),
            label: it.label.clone(),
            since: since(it.age),
        };
        (holder, it.token)
    });
    let first_waiters = status
        .waiters
        .iter()
        .take(MAX_KEPT_WAITERS)
        .map(|it| Participant {
            mode: it.mode,
            owner: it.owner.clone(),
            label: it.label.clone(),
            since: since(it.age),
        });
    LockSummary {
        name: status.name.as_str().into(),
        holders: status.holders.iter().map(|it| u64::from(it.count)).sum(),
        waiters: status.waiting().max(status.contended.into()),
        complete: status.complete,
        oldest_holder,
        first_waiters: first_waiters.collect(),
    }
}
