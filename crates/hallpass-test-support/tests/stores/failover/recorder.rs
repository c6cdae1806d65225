//! Acquires locks, and records the intervals in which they were held.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use hallpass::{Error, Guard, Locks};
use hallpass_test_support::{History, Hold};
use tokio::time::sleep;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);
const RETRY_DELAY: Duration = Duration::from_millis(50);

pub struct Recorder {
    start: Instant,
    pub history: Mutex<History>,
    /// The errors that no injected fault can explain.
    pub unexpected_errors: Mutex<Vec<Error>>,
}

/// The client, name and mode of a request.
#[derive(Clone)]
pub struct LockSpec {
    pub client: usize,
    pub locks: Locks,
    pub name: String,
    pub is_shared: bool,
}

impl Recorder {
    pub fn new() -> Self {
        Self {
            start: Instant::now(),
            history: Mutex::default(),
            unexpected_errors: Mutex::default(),
        }
    }

    pub fn now(&self) -> Duration {
        self.start.elapsed()
    }

    pub fn time_of(&self, instant: Instant) -> Duration {
        instant - self.start
    }

    /// Retries until the lock is granted, and holds it until `work` ends or the lock is lost.
    /// Returns whether it was held to the end. `work` starts only after `is_held` returned true.
    pub async fn hold<F>(&self, spec: &LockSpec, work: impl FnOnce() -> F) -> bool
    where
        F: Future<Output = ()>,
    {
        let (guard, from) = self.acquire(spec).await;
        let mut work = std::pin::pin!(work());
        let (mut until, mut is_done) = (from, false);
        let is_kept = loop {
            let now = self.now();
            if !guard.is_held() {
                break false;
            }
            until = now;
            if is_done {
                break true;
            }
            is_done = tokio::time::timeout(SAMPLE_INTERVAL, &mut work)
                .await
                .is_ok();
        };
        let grace = match is_kept {
            true => Duration::ZERO,
            false => spec.locks.grace(),
        };
        self.history.lock().unwrap().holds.push(Hold {
            client: spec.client,
            name: spec.name.clone(),
            is_shared: spec.is_shared,
            token: guard.token(),
            from,
            until,
            grace,
        });
        // Dropping the guard sooner would end the grace period early.
        sleep(grace).await;
        is_kept
    }

    async fn acquire(&self, spec: &LockSpec) -> (Guard, Duration) {
        loop {
            let request = match spec.is_shared {
                true => spec.locks.read(&spec.name),
                false => spec.locks.lock(&spec.name),
            };
            let granted = request.wait_forever().await;
            let now = self.now();
            match granted {
                Ok(guard) if guard.is_held() => return (guard, now),
                Ok(_) | Err(Error::Unavailable(_)) => {}
                Err(error) => self.unexpected_errors.lock().unwrap().push(error),
            }
            sleep(RETRY_DELAY).await;
        }
    }
}
