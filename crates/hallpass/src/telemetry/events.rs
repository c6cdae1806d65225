//! The metrics that belong to no single request or hold.

use std::time::{Duration, Instant};

use hallpass_core::Name;
use metrics::{counter, gauge, histogram};

use super::category::{Category, find_resource_type};
use super::names;
use crate::store::{QuarantineCause, StoreError, StoreErrorKind};

/// Times one call to the store.
pub struct StoreCall(Instant);

impl StoreCall {
    #[inline]
    pub fn start() -> Self {
        Self(Instant::now())
    }

    /// Returns the call's duration, unless it got no response.
    #[inline]
    pub fn finish<T>(self, result: &Result<T, StoreError>) -> Option<Duration> {
        match result.as_ref().map_err(StoreError::kind) {
            Err(StoreErrorKind::Unreachable | StoreErrorKind::TimedOut) => None,
            _ => Some(self.0.elapsed()),
        }
    }
}

/// Registers the help texts and `hallpass_info`. It is repeated for recorders that come later.
pub fn describe_metrics() {
    names::describe();
    gauge!(names::INFO, "version" => env!("CARGO_PKG_VERSION")).set(1);
}

#[inline]
pub fn record_batch(duration: Duration) {
    histogram!(names::STORE_CALL, "call" => "batch").record(duration);
}

pub fn record_open(duration: Duration) {
    histogram!(names::STORE_CALL, "call" => "open").record(duration);
}

pub fn record_renewal(duration: Duration) {
    histogram!(names::STORE_CALL, "call" => "renew").record(duration);
    describe_metrics();
}

pub fn count_connect_failure() {
    counter!(names::CONNECTION_FAILURES, "kind" => "connect").increment(1);
}

pub fn count_broken_connection() {
    counter!(names::CONNECTION_FAILURES, "kind" => "broken").increment(1);
}

pub fn count_renewal_failure() {
    counter!(names::RENEWAL_FAILURES).increment(1);
}

pub fn count_quarantine(cause: QuarantineCause) {
    let cause = match cause {
        QuarantineCause::Missing => "missing",
        QuarantineCause::Restarted => "restarted",
        QuarantineCause::ReplicaReturned => "replica_returned",
    };
    counter!(names::QUARANTINES, "cause" => cause).increment(1);
}

pub fn count_fail_open(category: Option<&'static str>, name: &Name) {
    let category = Category::get(category.or_else(|| find_resource_type(name))).name;
    counter!(names::FAIL_OPEN, "category" => category).increment(1);
}

#[cfg(feature = "postgres")]
pub fn count_fence_rejection(name: &Name, reason: &'static str) {
    let category = Category::get(find_resource_type(name)).name;
    counter!(names::FENCE_REJECTIONS, "category" => category, "reason" => reason).increment(1);
}

/// Counts an attempt at a job when it is dropped. Prometheus reserves the label `job`.
#[cfg(feature = "postgres")]
#[derive(Debug)]
pub struct JobRun {
    name: &'static str,
    pub result: &'static str,
}

#[cfg(feature = "postgres")]
impl JobRun {
    pub fn begin(name: &str) -> Self {
        Self {
            name: super::category::get_job_label(name),
            result: "abandoned",
        }
    }
}

#[cfg(feature = "postgres")]
impl Drop for JobRun {
    fn drop(&mut self) {
        counter!(names::JOB_RUNS, "name" => self.name, "result" => self.result).increment(1);
    }
}
