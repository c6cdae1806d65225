//! The conformance crate's helpers, and the fixtures of the built-in stores.

mod deployments;
mod namespaces;
#[macro_use]
mod store;

pub use deployments::Deployment;
use hallpass::{Error, Locks};
pub use hallpass_conformance::support::*;
use namespaces::Namespaces;
pub use namespaces::{DEFAULT_LEASE, with_default_lease};
pub use store::{RedisServerAccess, Store, StoreFixture};

/// Appends a query parameter, given as `name=value`, to `url`.
pub fn with_parameter(url: &str, parameter: &str) -> String {
    let separator = if url.contains('?') { '&' } else { '?' };
    format!("{url}{separator}{parameter}")
}

/// Connects with [`LEASE`] as `max_lease`, unless `url` sets that parameter.
pub async fn try_connect(url: &str) -> Result<Locks, Error> {
    let builder = match url.contains("max_lease=") {
        true => Locks::builder(url),
        false => Locks::builder(url).max_lease(LEASE),
    };
    with_timeout(builder.connect()).await
}

/// Calls [`try_connect`], and panics on an error.
pub async fn connect(url: &str) -> Locks {
    try_connect(url).await.unwrap()
}
