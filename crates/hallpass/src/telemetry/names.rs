//! Every metric, with its help text.

macro_rules! define_metrics {
    ($($describe:ident $constant:ident $name:literal $help:literal;)*) => {
        $(pub const $constant: &str = $name;)*

        pub fn describe() {
            $(metrics::$describe!($constant, $help);)*
        }
    };
}

define_metrics! {
    describe_gauge INFO "hallpass_info"
        "Always 1, with the library's version";
    describe_counter ATTEMPTS "hallpass_attempts_total"
        "Lock requests that have ended, by outcome";
    describe_counter CONTENDED "hallpass_contended_total"
        "Lock requests that had to wait for a holder";
    describe_gauge WAITERS "hallpass_waiters"
        "Lock requests that have no outcome yet";
    describe_gauge HOLDERS "hallpass_holders"
        "Guards that hold their lock";
    describe_histogram WAIT "hallpass_wait_seconds"
        "Time from a lock request to its outcome";
    describe_histogram HOLD "hallpass_hold_seconds"
        "Time from a grant to its release or loss";
    describe_counter LOST "hallpass_locks_lost_total"
        "Holds that ended before their release, by reason";
    describe_counter RELEASE_FAILURES "hallpass_release_failures_total"
        "Awaited releases that the store did not confirm";
    describe_counter RENEWAL_FAILURES "hallpass_renewal_failures_total"
        "Attempts to renew a lease that failed";
    describe_histogram STORE_CALL "hallpass_store_call_seconds"
        "Time that the store took to respond to a call";
    describe_counter CONNECTION_FAILURES "hallpass_connection_failures_total"
        "Connections to the store that could not be made, or broke";
    describe_counter QUARANTINES "hallpass_quarantines_total"
        "Quarantines that a client has encountered, by cause";
    describe_counter FENCE_REJECTIONS "hallpass_fence_rejections_total"
        "Transactions that a fence rejected, by reason";
    describe_counter FAIL_OPEN "hallpass_fail_open_total"
        "Work that ran without its lock in an outage";
    describe_counter JOB_RUNS "hallpass_job_runs_total"
        "Attempts at a scheduled job that have ended, by result";
}
