//! hallpass through its public API, on real stores. One binary, because linking is slow.

#[macro_use(assert_matches)]
extern crate hallpass_conformance;

#[macro_use]
mod support;

mod bridge;
mod configuration;
mod etcd_faults;
mod failover;
mod idle_connections;
mod paused_clock;
mod redis_faults;
mod suite;
