//! The driver's interface to the public API: starting, inspecting and ending requests.

use std::sync::Arc;
use std::time::Duration;

use hallpass_core::{AcquireParams, Failure, Invalid, MonotonicTime, Name};
use hallpass_core::{ReleaseOutcome, RequestId, WaitPolicy};

use super::redisson::{EntryAcquisition, PendingEntryReleases};
use super::state::Core;
use super::{Completion, Driver, Lease, RequestFailure, RequestSlot};
use crate::error::{Error, Loss};
use crate::holder::Holder;
use crate::store::StoreError;

/// The most tickets that a query for holders reads.
const MAX_LISTED_HOLDERS: u32 = 16;
/// How long a request that has timed out waits to learn who holds the name.
const HOLDER_QUERY_TIMEOUT: Duration = Duration::from_secs(1);

/// A request that has no guard yet. Dropping it cancels the request, or releases its grant.
pub(crate) struct PendingRequest<'a> {
    driver: &'a Driver,
    id: RequestId,
    /// `None` once a guard has taken over.
    slot: Option<Arc<RequestSlot>>,
}

impl PendingRequest<'_> {
    pub fn id(&self) -> RequestId {
        self.id
    }

    pub fn slot(&self) -> &RequestSlot {
        self.slot.as_ref().expect("the request is pending")
    }

    /// Makes the caller responsible for the release.
    pub fn into_parts(mut self) -> (RequestId, Arc<RequestSlot>) {
        (self.id, self.slot.take().expect("the request is pending"))
    }
}

impl Drop for PendingRequest<'_> {
    fn drop(&mut self) {
        if let Some(slot) = &self.slot
            && !self.driver.is_inherited()
        {
            slot.mark_released();
            self.driver.release(self.id, slot);
        }
    }
}

impl Driver {
    /// Starts the request that `create_params` returns for the current time. Its grant or failure
    /// is delivered to its slot.
    pub fn start_request<'p>(
        &self,
        create_params: impl FnOnce(MonotonicTime) -> AcquireParams<'p>,
    ) -> Result<PendingRequest<'_>, Box<RequestFailure>> {
        let slot = Arc::<RequestSlot>::default();
        let id = self.update(|state| {
            let params = create_params(state.now());
            if params.wait_policy == WaitPolicy::NoWait {
                state.require_lease()?;
            }
            let started = state.core().acquire(params, slot.clone());
            started.map_err(|failure| RequestFailure::new(failure, None))
        })?;
        Ok(PendingRequest {
            driver: self,
            id,
            slot: Some(slot),
        })
    }

    /// With `redisson=true`, the step that one request needs after each grant.
    #[inline]
    pub fn create_entry_acquisition(
        &self,
        wait_policy: WaitPolicy,
        parent_lease: Option<&Arc<Lease>>,
    ) -> Option<Box<EntryAcquisition<'_>>> {
        let bridge = self.redisson.as_ref()?;
        Some(Box::new(EntryAcquisition::new(
            self,
            bridge,
            wait_policy,
            parent_lease.cloned(),
        )))
    }

    /// Reports the end of the hold's fixed lease, if it has one, when that is due.
    #[inline]
    pub fn watch_fixed_lease(&self, id: RequestId, slot: &Arc<RequestSlot>) {
        if slot.get_fixed_lease_end().is_some() {
            self.update(|state| state.add_fixed_lease_end(id, slot));
        }
    }

    /// Queries the core. In a forked child the result is the default, as for an unknown request.
    pub fn read_core<R: Default>(&self, read: impl FnOnce(&Core) -> R) -> R {
        match self.is_inherited() {
            true => R::default(),
            false => self.update(|state| read(state.core())),
        }
    }

    pub fn downgrade(&self, id: RequestId) -> Result<(), Failure> {
        self.update(|state| {
            state.core().downgrade(id)?;
            if self.redisson.is_some() {
                state.entry_outbox().share(id);
            }
            Ok(())
        })
    }

    /// Releases without waiting for the store, and returns the current time. `slot` must be marked
    /// as released.
    pub fn release(&self, id: RequestId, slot: &RequestSlot) -> MonotonicTime {
        self.update(|state| {
            state.remove_fixed_lease_end(id, slot);
            state.core().release(id);
            state.now()
        })
    }

    /// Releases at once, and returns a future for the store's confirmation. `slot` must be marked
    /// as released, and `now` is a recent reading of the clock.
    pub fn release_and_confirm(
        &self,
        id: RequestId,
        slot: &RequestSlot,
        now: MonotonicTime,
    ) -> impl Future<Output = Result<(), Error>> {
        let (was_held, entry_releases) = self.update_at(
            || now,
            |state| {
                state.remove_fixed_lease_end(id, slot);
                let was_held = state.core().release_and_confirm(id);
                // With nested requests, the entries stay until those have ended.
                let has_entries = self.redisson.is_some() && !state.core().contains(id);
                let entry_releases =
                    has_entries.then(|| Box::new(state.entry_outbox().release_and_confirm(id)));
                (was_held, entry_releases)
            },
        );
        self.wait_for_release(slot, was_held, entry_releases)
    }

    async fn wait_for_release(
        &self,
        slot: &RequestSlot,
        was_held: bool,
        entry_releases: Option<Box<PendingEntryReleases>>,
    ) -> Result<(), Error> {
        let completion = match was_held {
            true => slot.wait_for_completion().await,
            false => Completion::Released(ReleaseOutcome::Expired, None),
        };
        let result = match completion {
            Completion::Released(ReleaseOutcome::Confirmed, _) => Ok(()),
            completion => Err(self.to_release_error(slot, completion)),
        };
        match entry_releases {
            None => result,
            Some(entry_releases) => match Box::pin(entry_releases.check()).await {
                lost @ Err(Error::Lost(_)) => lost,
                entries_result => result.and(entries_result),
            },
        }
    }

    #[cold]
    fn to_release_error(&self, slot: &RequestSlot, completion: Completion) -> Error {
        let (outcome, store_error) = match completion {
            Completion::Released(outcome, store_error) => (outcome, store_error),
            _ => (ReleaseOutcome::Unconfirmed, None),
        };
        let loss = slot.validity().lease.get_loss(self.now());
        if outcome == ReleaseOutcome::Unconfirmed || loss.is_some_and(Loss::is_expiry) {
            // The hold lasted until the release. Only the confirmation is missing.
            return to_error(Failure::NoResponse, store_error, None);
        }
        Error::Lost(loss.unwrap_or(Loss::FixedLeaseEnded))
    }

    /// Reads the holders of `name`, after all earlier work of this client has been applied.
    pub async fn list_holders(&self, name: Name) -> Result<Vec<Holder>, Error> {
        self.check_process()?;
        let slot = Arc::<RequestSlot>::default();
        self.start_listing(&slot, |core, slot| {
            core.list_tickets(slot, name, MAX_LISTED_HOLDERS);
        });
        wait_for_holders(&slot).await
    }

    /// As [`list_holders`](Self::list_holders), but ahead of other work, and shared among callers.
    pub async fn list_holders_after_timeout(&self, name: &Name) -> Result<Vec<Holder>, Error> {
        let (query, new_slot) = self.holder_queries.join(name);
        if let Some(slot) = new_slot {
            self.start_listing(&slot, |core, slot| {
                core.list_tickets_first(slot, name.clone(), MAX_LISTED_HOLDERS);
            });
        }
        let holders = tokio::time::timeout(HOLDER_QUERY_TIMEOUT, query).await;
        holders.unwrap_or_else(|_| Err(StoreError::timed_out(HOLDER_QUERY_TIMEOUT).into()))
    }

    fn start_listing(
        &self,
        slot: &Arc<RequestSlot>,
        list: impl FnOnce(&mut Core, Arc<RequestSlot>),
    ) {
        let started = self.update(|state| {
            state
                .require_lease()
                .map(|()| list(state.core(), slot.clone()))
        });
        if let Some(waker) = started
            .err()
            .and_then(|it| slot.complete(Completion::Failed(it)))
        {
            waker.wake();
        }
    }

    /// Fails in a forked child.
    #[inline]
    pub fn check_process(&self) -> Result<(), Error> {
        match self.is_inherited() {
            true => Err(Error::Config(
                "the client was connected before this process was forked; connect a new one".into(),
            )),
            false => Ok(()),
        }
    }
}

pub(super) async fn wait_for_holders(slot: &RequestSlot) -> Result<Vec<Holder>, Error> {
    match slot.wait_for_completion().await {
        Completion::Listed(snapshot) => Ok(snapshot
            .tickets
            .into_iter()
            .filter_map(Holder::of)
            .collect()),
        completion => {
            let failure = completion.into_failure();
            Err(to_error(failure.failure, failure.store_error, None))
        }
    }
}

/// The error for a failure other than a busy name. `parent_loss` is that of the request's parent.
pub(crate) fn to_error(
    failure: Failure,
    store_error: Option<StoreError>,
    parent_loss: Option<Loss>,
) -> Error {
    let unavailable = || Error::from(store_error.unwrap_or_else(StoreError::no_response));
    match failure {
        Failure::Deadlock(deadlock) => Error::Deadlock(deadlock),
        Failure::Invalid(invalid) => Error::Invalid(invalid),
        Failure::Closed => Error::Closed,
        Failure::ParentLost => match parent_loss {
            Some(Loss::Released) => Error::Invalid(Invalid::ParentReleased),
            loss => Error::Lost(loss.unwrap_or(Loss::FixedLeaseEnded)),
        },
        Failure::NoResponse if parent_loss.is_none() => unavailable(),
        Failure::NoResponse
        | Failure::NoResponseWhileQueued
        | Failure::Rejected
        | Failure::Busy(_)
        | Failure::TimedOut(_) => unavailable().forbid_fail_open(),
    }
}
