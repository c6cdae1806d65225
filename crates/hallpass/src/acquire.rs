//! The path from a [`Request`] to a [`Guard`].

use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use hallpass_core::{AcquireParams, Failure, Invalid, LockSet, Mode, MonotonicTime, Name};
use hallpass_core::{Validity, WaitPolicy};
use smallvec::SmallVec;

use crate::driver::{Completion, EntryAcquisition, EntryAcquisitionOutcome, Handle, HoldValidity};
use crate::driver::{PendingRequest, RequestFailure, to_error};
use crate::error::{Error, Loss, Timeout};
use crate::request::{RequestOptions, Wait};
use crate::store::{StoreError, StoreErrorKind};
use crate::telemetry::RequestMetrics;
use crate::{Guard, Held, Request, reentry, scope};

const DEFAULT_WAIT: Duration = Duration::from_secs(30);
/// How often a fixed lease may expire before its grant arrives, before the request fails.
const MAX_EXPIRED_GRANTS: u32 = 3;

impl Request {
    #[inline]
    pub(crate) fn acquire(self) -> impl Future<Output = Result<Guard, Error>> {
        self.run(OnBusy::Fail, |guard| {
            guard.expect("a busy name is an error")
        })
    }

    pub(crate) fn acquire_if_free(self) -> impl Future<Output = Result<Option<Guard>, Error>> {
        self.wait(Duration::ZERO)
            .run(OnBusy::ReturnNone, |guard| guard)
    }

    /// Runs the acquisition, and reports its outcome in the metrics.
    #[inline]
    #[expect(clippy::manual_async_fn, reason = "an async fn stores `self` twice")]
    fn run<T>(
        mut self,
        on_busy: OnBusy,
        to_output: impl FnOnce(Option<Guard>) -> T,
    ) -> impl Future<Output = Result<T, Error>> {
        async move {
            self.client.check_process()?;
            let (client, options) = (&self.client, &self.options);
            let mut metrics = {
                let requested = self.locks.as_deref().unwrap_or_default();
                RequestMetrics::start(client.clock(), client.owner(), requested, options.category)
            };
            let fail = |metrics: &mut RequestMetrics, error: Error| {
                metrics.record_error(&error);
                Err(error.with_probe(client.outage_probe()))
            };
            let locks = match validate(client, &mut self.parent, &mut self.locks) {
                Ok(locks) => locks,
                Err(error) => return fail(&mut metrics, error),
            };
            let mut acquisition = Acquisition {
                client,
                locks: &locks,
                parent: self.parent.as_ref(),
                options,
                site: self.site,
                metrics: &mut metrics,
                started_at: None,
                expired_grant_count: 0,
            };
            let timeout_error = match acquisition.run().await {
                Ok(guard) => return Ok(to_output(Some(guard))),
                Err(AcquireError::Failed(error)) => return fail(&mut metrics, error),
                Err(AcquireError::Busy { .. }) if on_busy == OnBusy::ReturnNone => {
                    metrics.record_busy();
                    return Ok(to_output(None));
                }
                Err(AcquireError::Busy { name, by_redisson }) => {
                    Box::pin(acquisition.create_timeout_error(name, by_redisson))
                }
            };
            let error = timeout_error.await;
            fail(&mut metrics, error)
        }
    }
}

impl Wait {
    fn policy(self) -> WaitPolicy {
        match self {
            Self::Default => WaitPolicy::UntilOutage,
            Self::For(Duration::ZERO) => WaitPolicy::NoWait,
            Self::For(_) | Self::Forever => WaitPolicy::ThroughOutage,
        }
    }

    /// `None` if the request needs no timer.
    fn timeout(self) -> Option<Duration> {
        match self {
            Self::Default => Some(DEFAULT_WAIT),
            Self::For(Duration::ZERO) | Self::Forever => None,
            Self::For(timeout) => Some(timeout),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum OnBusy {
    Fail,
    ReturnNone,
}

/// Takes and validates `locks`. `parent` is the hold that the request was made through, and is
/// replaced with the hold that the request is nested in.
fn validate(
    client: &Arc<Handle>,
    parent: &mut Option<Held>,
    locks: &mut Result<SmallVec<(Name, Mode), 1>, Invalid>,
) -> Result<LockSet, Error> {
    let locks = std::mem::replace(locks, Err(Invalid::NoNames));
    let locks = locks.and_then(|locks| LockSet::with_max_names(client.max_names(), locks));
    let explicit_parent_id = parent.as_ref().map(|parent| parent.id);
    *parent = scope::find_parent(client, parent.take(), locks.as_ref().ok());
    check_parent(parent.as_ref())?;
    let locks = locks?;
    if let Some(parent) = parent {
        reentry::check_reentry(parent, explicit_parent_id, locks.as_slice())?;
    }
    Ok(locks)
}

/// Fails if `parent` is lost. The core rejects one that was released.
fn check_parent(parent: Option<&Held>) -> Result<(), Error> {
    match parent.and_then(Held::get_loss) {
        None | Some(Loss::Released) => Ok(()),
        Some(loss) => Err(Error::Lost(loss)),
    }
}

enum AcquireError {
    /// Another request holds `name`.
    Busy {
        name: Name,
        by_redisson: bool,
    },
    Failed(Error),
}

impl From<Error> for AcquireError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// The store's grant of a request.
struct Grant<'a> {
    request: PendingRequest<'a>,
    validity: HoldValidity,
    /// When its own fixed lease makes `is_held()` false.
    fixed_lease_end: MonotonicTime,
    was_blocked: bool,
}

/// A valid request, from its first store call to its guard.
struct Acquisition<'a, 'c> {
    client: &'c Arc<Handle>,
    locks: &'a LockSet,
    parent: Option<&'a Held>,
    options: &'a RequestOptions,
    site: &'static Location<'static>,
    metrics: &'a mut RequestMetrics<'c>,
    started_at: Option<MonotonicTime>,
    expired_grant_count: u32,
}

impl<'a, 'c> Acquisition<'a, 'c> {
    /// Repeats only if a grant was released to wait for Redisson, or had expired on arrival.
    async fn run(&mut self) -> Result<Guard, AcquireError> {
        #[cfg(feature = "postgres")]
        let _blocked = crate::postgres::BlockedGuard::new(|| {
            let names = self.locks.as_slice().iter().map(|(name, _)| name.clone());
            names.collect()
        });
        let parent_lease = self.parent.map(Held::lease);
        let mut entry_acquisition =
            (self.client).create_entry_acquisition(self.options.wait.policy(), parent_lease);
        loop {
            let mut grant = self.wait_for_grant().await?;
            if let Some(entry_acquisition) = &mut entry_acquisition {
                match Box::pin(self.take_redisson_entries(entry_acquisition, grant)).await? {
                    Some(grant_with_entries) => grant = grant_with_entries,
                    None => continue,
                }
            }
            let now = self.client.now();
            if (grant.request.slot().get_loss_under(&grant.validity, now)).is_none() {
                return Ok(self.create_guard(grant, now));
            }
            self.check_retry(grant.fixed_lease_end <= now)?;
        }
    }

    async fn wait_for_grant(&mut self) -> Result<Grant<'c>, AcquireError> {
        let client = self.client;
        let request = client.start_request(|now| self.create_params(now));
        let request = request.map_err(|failure| self.to_acquire_error(*failure))?;
        let completion = request.slot().wait_for_completion();
        let completion = match reentry::is_rayon_thread() {
            false => completion.await,
            true => Box::pin(reentry::wait_on_worker(
                client,
                request.id(),
                self.locks,
                completion,
            ))
            .await
            .map_err(Error::from)?,
        };
        let Completion::Granted {
            lease,
            fixed_lease_start,
            was_blocked,
        } = completion
        else {
            // The core has ended the request, so there is nothing to release.
            request.into_parts();
            return Err(self.to_acquire_error(*completion.into_failure()));
        };
        let own = self
            .options
            .fixed_lease
            .map_or(Validity::UNLIMITED, |length| {
                client
                    .settings()
                    .timing
                    .fixed_lease_validity(fixed_lease_start, length)
            });
        let inherited = self.parent.map(|it| it.slot.validity().fixed);
        let fixed = inherited.map_or(own, |inherited| own.intersect(inherited));
        Ok(Grant {
            request,
            validity: HoldValidity { lease, fixed },
            fixed_lease_end: own.held_until,
            was_blocked,
        })
    }

    fn create_params(&mut self, now: MonotonicTime) -> AcquireParams<'a> {
        let started_at = *self.started_at.get_or_insert(now);
        self.metrics.set_started_at(started_at);
        AcquireParams {
            locks: self.locks,
            parent: self.parent.map(|parent| parent.id),
            wait_policy: self.options.wait.policy(),
            timeout: self
                .options
                .wait
                .timeout()
                .map(|wait| wait.saturating_sub(now - started_at)),
            fixed_lease: self.options.fixed_lease,
            label: self.options.label.as_deref(),
            site: self.site,
        }
    }

    /// Returns `None` if the grant was released, to wait for a Redisson client.
    async fn take_redisson_entries(
        &mut self,
        entry_acquisition: &mut EntryAcquisition<'c>,
        grant: Grant<'c>,
    ) -> Result<Option<Grant<'c>>, AcquireError> {
        // Otherwise the wait would keep others from its other names, or use up its fixed lease.
        let keeps_grant = self.locks.count() == 1 && self.options.fixed_lease.is_none();
        let outcome = entry_acquisition.run(
            grant.request,
            grant.validity,
            keeps_grant,
            self.get_deadline(),
        );
        match outcome.await? {
            EntryAcquisitionOutcome::Taken(request, validity) => Ok(Some(Grant {
                request,
                validity,
                ..grant
            })),
            EntryAcquisitionOutcome::Retry => Ok(None),
            EntryAcquisitionOutcome::Busy(name) => Err(AcquireError::Busy {
                name,
                by_redisson: true,
            }),
        }
    }

    fn create_guard(&mut self, grant: Grant, now: MonotonicTime) -> Guard {
        grant.request.slot().set_validity(grant.validity);
        let (id, slot) = grant.request.into_parts();
        let client = self.client.clone();
        // First, so that the lock is released if a metrics recorder panics.
        let guard = Guard::new(Held { client, slot, id });
        let slot = &guard.held().slot;
        slot.set_metrics(
            self.metrics
                .record_grant(slot.token(), grant.was_blocked, now),
        );
        // The driver may have reported losses just before the metrics were set.
        slot.report_if_lost(now);
        self.client.watch_fixed_lease(id, slot);
        guard
    }

    /// Fails unless the request may try again after a grant that had ended on arrival.
    #[cold]
    fn check_retry(&mut self, has_fixed_lease_expired: bool) -> Result<(), Error> {
        check_parent(self.parent)?;
        self.expired_grant_count += u32::from(has_fixed_lease_expired);
        let error = if self.expired_grant_count == MAX_EXPIRED_GRANTS {
            let message = "the store responds too slowly for a fixed lease this short";
            StoreError::new(StoreErrorKind::Transient, "lease_too_short", message)
                .with_remediation("raise the fixed lease")
        } else if self.options.wait.policy() == WaitPolicy::NoWait
            || self.client.now() >= self.get_deadline()
        {
            StoreError::no_response()
        } else {
            return Ok(());
        };
        // The store did respond, so this is no outage.
        Err(Error::from(error).forbid_fail_open())
    }

    fn get_deadline(&self) -> MonotonicTime {
        let deadline = self
            .started_at
            .zip(self.options.wait.timeout())
            .map(|(at, wait)| at + wait);
        deadline.unwrap_or(MonotonicTime::NEVER)
    }

    #[cold]
    fn to_acquire_error(&self, failure: RequestFailure) -> AcquireError {
        match failure.failure {
            Failure::Busy(name) | Failure::TimedOut(name) => AcquireError::Busy {
                name,
                by_redisson: false,
            },
            other => {
                let parent_loss = self.parent.and_then(Held::get_loss);
                to_error(other, failure.store_error, parent_loss).into()
            }
        }
    }

    /// The query for the holders also shows that the store works, so that this is no outage.
    async fn create_timeout_error(&mut self, name: Name, by_redisson: bool) -> Error {
        let waited = self.client.now() - self.started_at.unwrap_or_default();
        match self.client.list_holders_after_timeout(&name).await {
            Ok(holders) => Error::Timeout(Timeout {
                name,
                waited,
                holders,
                by_redisson,
            }),
            Err(error) => error.forbid_fail_open(),
        }
    }
}
