//! Tests that a hallpass store provides the guarantees of the built-in stores.
//!
//! Implement [`Fixture`] and call [`test_stores!`] in an integration test. The macro defines one
//! `#[test]` named `TOPIC::SCENARIO::STORE` for each scenario and store.
//!
//! ```
//! use hallpass::{Builder, Locks};
//! use hallpass_conformance::Fixture;
//!
//! struct LocalFixture(tempfile::TempDir);
//!
//! impl LocalFixture {
//!     fn create() -> Self {
//!         Self(tempfile::tempdir().unwrap())
//!     }
//!
//!     fn url(&self) -> String {
//!         format!("local:{}", self.0.path().display())
//!     }
//! }
//!
//! impl Fixture for LocalFixture {
//!     fn builder(&self) -> Builder {
//!         Locks::builder(self.url())
//!     }
//!
//!     fn worker_address(&self) -> Option<String> {
//!         Some(self.url())
//!     }
//! }
//!
//! hallpass_conformance::test_stores! {
//!     single_process: [],
//!     multi_process: [local: LocalFixture::create],
//! }
//! # fn main() {}
//! ```
//!
//! The scenarios use the public client API and real time. They need Linux, because they read
//! `/proc` and send signals. Most of them mainly wait, so `RUST_TEST_THREADS` can exceed the
//! number of cores.
//!
//! [`differential`] tests one level lower: it compares the responses of a store with those of the
//! queue engine. [`support`] has the helpers for writing more scenarios.

#[macro_use]
pub mod support;

mod context;
pub mod differential;
mod fixture;
#[doc(hidden)]
pub mod registry;
mod runner;
mod scenarios;

pub use context::TestContext;
pub use fixture::Fixture;
pub use runner::{LeaseLength, Scenario};
