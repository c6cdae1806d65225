//! A workload whose requests are released, dropped, rejected, timed out and cancelled.

use std::time::Duration;

use futures_util::future::join_all;
use hallpass::{Error, Locks};

use super::poll_once;

const NAMES: usize = 16;

/// The names that [`churn`] requests.
pub fn churned_names() -> impl Iterator<Item = String> {
    (0..NAMES).map(|number| format!("churn:{number}"))
}

/// Makes 5,000 requests for the [`churned_names`], 50 at a time.
pub async fn churn(locks: Locks) {
    let names: Vec<_> = churned_names().collect();
    let (locks, names) = (&locks, &names);
    join_all((0..50).map(|seed| async move {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..100 {
            let name = &names[random.usize(..NAMES)];
            let request = match random.u8(..4) {
                0 => locks.read(name),
                1 => locks.lock(name).fixed_lease(Duration::from_secs(3600)),
                _ => locks.lock(name),
            };
            match random.u8(..5) {
                0 => request.await.unwrap().release().await.unwrap(),
                1 => drop(request.await.unwrap()),
                2 => drop(request.try_acquire().await.unwrap()),
                // On a loaded machine the store may not respond within 1 ms.
                3 => assert_matches!(
                    request.wait(Duration::from_millis(1)).await,
                    Ok(_) | Err(Error::Timeout(_) | Error::Unavailable(_))
                ),
                _ => {
                    let mut cancelled = Box::pin(request.into_future());
                    drop(poll_once(cancelled.as_mut()).await);
                    tokio::task::yield_now().await;
                }
            }
        }
    }))
    .await;
}
