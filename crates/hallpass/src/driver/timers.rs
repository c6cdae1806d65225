//! The task that fires a client's timers, and then closes the client.

use std::sync::Arc;

use tokio::time::timeout;

use super::Driver;
use super::state::{Phase, State};
use crate::error::Error;
use crate::store::StoreError;
use crate::store::timeout::CALL_TIMEOUT;

pub(super) async fn run(driver: Arc<Driver>) {
    let fire_timers =
        |state: &mut State| (state.phase() == Phase::Open).then(|| state.fire_timers());
    while let Some(deadline) = driver.update(fire_timers) {
        tokio::select! {
            biased;
            () = driver.signals.timer_changed.notified() => {}
            () = driver.clock.sleep_until(deadline) => {}
        }
    }
    wait_for_holders(&driver).await;
    let result = wait_for_cleanup(&driver).await;
    driver.finish_closing(result);
}

/// Gives the holders their grace period.
async fn wait_for_holders(driver: &Driver) {
    if let Some(lease) = driver.update(|state| state.lease().cloned()) {
        let deadline = lease.stop_at() + driver.settings.timing.safety_margin();
        tokio::select! {
            biased;
            () = wait_until(driver, |state| (!state.core().has_requests()).then_some(())) => {}
            () = driver.clock.sleep_until(deadline) => {}
        }
    }
}

/// Waits until the store fails, or has nothing left of this client. With a valid lease, the sender
/// normally ends that and finishes closing first.
async fn wait_for_cleanup(driver: &Driver) -> Result<(), Error> {
    let started_at = driver.update(|state| {
        state.end_grace_period();
        state.now()
    });
    let get_result = |state: &mut State| match state.is_cleaned_up() {
        true => Some(Ok(())),
        false => state.get_store_error_since(started_at).map(Err),
    };
    let count_calls = || driver.update(|state| state.senders().completed_call_count());
    // Many releases can take longer than one call's timeout, so each response restarts it.
    let result = loop {
        let call_count = count_calls();
        match timeout(CALL_TIMEOUT, wait_until(driver, get_result)).await {
            Ok(result) => break result,
            Err(_) if count_calls() == call_count => {
                break Err(StoreError::timed_out(CALL_TIMEOUT));
            }
            Err(_) => {}
        }
    };
    match result {
        Err(error) if driver.update(|state| state.lease().is_some()) => Err(error.into()),
        // The holders of a lost lease have had their error.
        _ => Ok(()),
    }
}

async fn wait_until<T>(driver: &Driver, check: impl Fn(&mut State) -> Option<T>) -> T {
    loop {
        if let Some(output) = driver.update(&check) {
            return output;
        }
        driver.signals.timer_changed.notified().await;
    }
}
