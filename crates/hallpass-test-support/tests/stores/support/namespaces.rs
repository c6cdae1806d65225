//! A namespace for each test on a store that many tests share.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use hallpass::blocking::Locks;

use super::with_parameter;

/// The number of namespaces whose initial quarantine starts before a test needs them.
const PREPARED_NAMESPACE_COUNT: usize = 48;

/// The default of `max_lease`.
pub const DEFAULT_LEASE: Duration = Duration::from_secs(10);

/// Sets `max_lease` to its default explicitly, so that [`connect`](super::connect) does not shorten
/// it.
pub fn with_default_lease(url: &str) -> String {
    with_parameter(url, &format!("max_lease={DEFAULT_LEASE:?}"))
}

pub struct Namespaces {
    /// The store's URL, without query parameters.
    pub url: String,
    used: AtomicUsize,
}

impl Namespaces {
    pub fn on(url: String) -> Self {
        let used = AtomicUsize::new(0);
        let namespaces = Self { url, used };
        (0..PREPARED_NAMESPACE_COUNT).for_each(|number| namespaces.start_quarantine(number));
        namespaces
    }

    /// The URL of a namespace that no other test has.
    pub fn fresh_url(&self) -> String {
        let number = self.used.fetch_add(1, SeqCst);
        self.start_quarantine(number + PREPARED_NAMESPACE_COUNT);
        self.url_of(number)
    }

    fn url_of(&self, number: usize) -> String {
        with_default_lease(&format!("{}?namespace=suite{number}", self.url))
    }

    fn start_quarantine(&self, number: usize) {
        let builder = Locks::builder(self.url_of(number));
        let result = builder.quarantine_wait(Duration::ZERO).connect();
        super::assert_mentions(&result.unwrap_err(), &["quarantine"]);
    }
}
