//! Label values. No text of a lock's name ever becomes one, and their number is limited.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hallpass_core::Name;
use metrics::{Key, Label};
use parking_lot::RwLock;

use super::{events, names};

const MAX_VALUES: usize = 100;
const OVERFLOW: &str = "overflow";

static RESOURCE_TYPES: RwLock<BTreeSet<&'static str>> = RwLock::new(BTreeSet::new());
/// Lets a request skip the lock on [`RESOURCE_TYPES`] while that is empty.
static HAS_RESOURCE_TYPES: AtomicBool = AtomicBool::new(false);

/// Declares the words in lock names that metrics and spans may show, for the whole process.
///
/// A name is split at `:`, `/` and `.`, and its first declared part is its resource type. That is
/// also its category, unless [`Request::category`](crate::Request::category) gives one. Names with
/// no such part count as `other`, since nothing else tells a word from someone's id.
///
/// ```
/// // Covers "order:42" and "acme/invoice/7".
/// hallpass::declare_resource_types(["order", "invoice"]);
/// ```
pub fn declare_resource_types(types: impl IntoIterator<Item = &'static str>) {
    let mut types = types.into_iter().collect();
    RESOURCE_TYPES.write().append(&mut types);
    HAS_RESOURCE_TYPES.store(true, Relaxed);
}

#[inline]
pub(super) fn find_resource_type(name: &Name) -> Option<&'static str> {
    if name.as_str().starts_with("hallpass:job:") {
        return Some("job");
    }
    let types = HAS_RESOURCE_TYPES
        .load(Relaxed)
        .then(|| RESOURCE_TYPES.read())?;
    let mut parts = name.as_str().split([':', '/', '.']);
    parts.find_map(|part| types.get(part).copied())
}

/// The values of one label. They live as long as the process, as their series do.
struct LabelValues<T: 'static> {
    values: RwLock<BTreeMap<&'static str, &'static T>>,
    create: fn(&'static str) -> T,
}

impl<T> LabelValues<T> {
    const fn new(create: fn(&'static str) -> T) -> Self {
        let values = RwLock::new(BTreeMap::new());
        Self { values, create }
    }

    /// Returns `None` for a new value once there are [`MAX_VALUES`].
    fn get_or_insert(&self, value: &str) -> Option<&'static T> {
        let values = self.values.read();
        match values.get(value) {
            None if values.len() < MAX_VALUES => drop(values),
            found => return found.copied(),
        }
        let mut values = self.values.write();
        if values.len() < MAX_VALUES && !values.contains_key(value) {
            let value = String::from(value).leak();
            values.insert(value, Box::leak(Box::new((self.create)(value))));
        }
        let found = values.get(value).copied();
        drop(values);
        // A recorder may have been installed since the client connected.
        events::describe_metrics();
        found
    }
}

#[cfg(feature = "postgres")]
pub(super) fn get_job_label(name: &str) -> &'static str {
    static JOBS: LabelValues<&str> = LabelValues::new(|name| name);
    JOBS.get_or_insert(name).unwrap_or(&OVERFLOW)
}

/// A category, with the keys that every grant needs hashed in advance.
pub(super) struct Category {
    pub name: &'static str,
    pub waiters: Key,
    pub holders: Key,
    pub granted: Key,
    pub contended: Key,
    pub wait: Key,
    pub hold: Key,
}

impl Category {
    pub const DEFAULT_NAME: &str = "other";

    /// The category `name`, or the default one.
    #[inline]
    pub fn get(name: Option<&str>) -> &'static Self {
        static NAMED: LabelValues<Category> = LabelValues::new(Category::new);
        static DEFAULT: LazyLock<Category> =
            LazyLock::new(|| Category::new(Category::DEFAULT_NAME));
        static OVERFLOWING: LazyLock<Category> = LazyLock::new(|| Category::new(OVERFLOW));
        match name {
            Some(name) => NAMED.get_or_insert(name).unwrap_or_else(|| &OVERFLOWING),
            None => &DEFAULT,
        }
    }

    fn new(name: &'static str) -> Self {
        let category = Label::from_static_parts("category", name);
        let granted = Label::from_static_parts("outcome", "granted");
        let labels: &'static [Label] = vec![category, granted].leak();
        let create_key = |metric| Key::from_static_parts(metric, &labels[..1]);
        Self {
            name,
            waiters: create_key(names::WAITERS),
            holders: create_key(names::HOLDERS),
            granted: Key::from_static_parts(names::ATTEMPTS, labels),
            contended: create_key(names::CONTENDED),
            wait: create_key(names::WAIT),
            hold: create_key(names::HOLD),
        }
    }
}
