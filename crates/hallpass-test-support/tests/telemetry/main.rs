//! The metrics and span fields of each outcome. The recorder is shared, so each test has a
//! category of its own.

mod alerts;
mod holds;
mod outages;
mod postgres;
mod requests;
mod support;
