//! `hallpass run`, tested through the real binary.

mod basics;
mod contention;
mod context;
mod descendants;
mod doctor;
mod fail_open;
mod job_attempts;
mod job_database;
mod jobs;
mod loss;
mod manual;
mod nested_loss;
mod nesting;
mod passwords;
mod revoke;
mod samples;
mod signals;
mod status;
mod terminal;
mod top;
mod usage;
