//! Scheduled jobs.

pub mod clock;
mod dialects;
mod periods;
mod records;
pub mod runners;
