//! A request and its options.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use hallpass_core::{Invalid, Name};
use smallvec::SmallVec;

use crate::driver::Handle;
use crate::{Error, Guard, Held, Mode};

/// A request that has not been sent. Await it for a [`Guard`], or run work [`with`](Self::with) it.
///
/// Requests for a name are granted in the order in which they arrive. By default one waits 30 s
/// for the lock, but fails sooner once the store has been unreachable for 5 s.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), hallpass::Error> {
/// # let locks = hallpass::Locks::connect("memory:").await?;
/// use std::time::Duration;
///
/// let request = locks.lock("order:42").and_read("catalog").label("checkout");
/// let guard = request.wait(Duration::from_secs(2)).await?;
/// assert!(guard.token_for("catalog").is_some());
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// | Error | Cause |
/// |---|---|
/// | [`Timeout`](Error::Timeout) | Someone else held a name for the whole wait |
/// | [`Unavailable`](Error::Unavailable) | The store cannot tell whether the names are free |
/// | [`Deadlock`](Error::Deadlock) | The request is nested, and closed a cycle |
/// | [`Lost`](Error::Lost) | The hold that it is nested in was lost |
/// | [`Invalid`](Error::Invalid) | A name, mode or option is not valid |
/// | [`Config`](Error::Config) | The store rejects this client's settings or credentials |
/// | [`Closed`](Error::Closed) | The client was closed |
///
/// # Cancel safety
///
/// Dropping any future of a request removes it from the wait queue, and releases the lock if it
/// was granted meanwhile.
#[must_use = "a request does nothing until it is awaited"]
pub struct Request {
    pub(crate) client: Arc<Handle>,
    /// The hold that it was made through.
    pub(crate) parent: Option<Held>,
    pub(crate) locks: Result<SmallVec<(Name, Mode), 1>, Invalid>,
    pub(crate) options: RequestOptions,
    /// The source line that made it.
    pub(crate) site: &'static Location<'static>,
}

#[derive(Debug, Default)]
pub(crate) struct RequestOptions {
    pub wait: Wait,
    pub fixed_lease: Option<Duration>,
    pub label: Option<Box<str>>,
    pub category: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Wait {
    #[default]
    Default,
    For(Duration),
    Forever,
}

/// The methods that create a request, for a type that has `request`.
macro_rules! request_methods {
    ($request:ty) => {
        /// Requests `name` exclusively.
        #[track_caller]
        pub fn lock(&self, name: impl AsRef<str>) -> $request {
            self.request([(name, Mode::Exclusive)])
        }

        /// Requests `name` as a reader, shared with other readers.
        #[track_caller]
        pub fn read(&self, name: impl AsRef<str>) -> $request {
            self.request([(name, Mode::Shared)])
        }

        /// Requests one of `count` permits for `name`. All clients must give the same count.
        #[track_caller]
        pub fn permit(&self, name: impl AsRef<str>, count: u32) -> $request {
            self.request([(name, Mode::Permit(count))])
        }

        /// Requests all of `names` exclusively, all or none.
        #[track_caller]
        pub fn lock_all(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> $request {
            self.request(names.into_iter().map(|name| (name, Mode::Exclusive)))
        }

        /// Requests all of `names` as a reader, all or none.
        #[track_caller]
        pub fn read_all(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> $request {
            self.request(names.into_iter().map(|name| (name, Mode::Shared)))
        }
    };
}
pub(crate) use request_methods;

impl Request {
    #[track_caller]
    pub(crate) fn new(
        client: Arc<Handle>,
        parent: Option<Held>,
        locks: impl IntoIterator<Item = (impl AsRef<str>, Mode)>,
    ) -> Self {
        let mut validated = Ok(SmallVec::new());
        for (name, mode) in locks {
            push_lock(&mut validated, name.as_ref(), mode);
        }
        Self {
            client,
            parent,
            locks: validated,
            options: RequestOptions::default(),
            site: Location::caller(),
        }
    }

    /// Also requests `name` exclusively.
    pub fn and_lock(self, name: impl AsRef<str>) -> Self {
        self.add_lock(name.as_ref(), Mode::Exclusive)
    }

    /// Also requests `name` as a reader.
    pub fn and_read(self, name: impl AsRef<str>) -> Self {
        self.add_lock(name.as_ref(), Mode::Shared)
    }

    /// Also requests one of `count` permits for `name`.
    pub fn and_permit(self, name: impl AsRef<str>, count: u32) -> Self {
        self.add_lock(name.as_ref(), Mode::Permit(count))
    }

    fn add_lock(mut self, name: &str, mode: Mode) -> Self {
        push_lock(&mut self.locks, name, mode);
        self
    }

    /// Waits this long, through outages too. Then it fails with [`Error::Timeout`] if someone
    /// else has the lock, or with [`Error::Unavailable`] if the store cannot tell.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.options.wait = Wait::For(wait);
        self
    }

    /// Waits with no limit, through outages too.
    pub fn wait_forever(mut self) -> Self {
        self.options.wait = Wait::Forever;
        self
    }

    /// Ends the hold this long after the grant, whatever the holder does. The grace period is part
    /// of that time, so `is_held()` turns false up to a quarter of it earlier.
    pub fn fixed_lease(mut self, lease: Duration) -> Self {
        self.options.fixed_lease = Some(lease);
        self
    }

    /// Describes the hold to waiters and operators, in at most 256 bytes.
    pub fn label(mut self, label: impl AsRef<str>) -> Self {
        self.options.label = Some(label.as_ref().into());
        self
    }

    /// Names the kind of work in metrics and spans, in place of the
    /// [resource type](crate::declare_resource_types).
    pub fn category(mut self, category: &'static str) -> Self {
        self.options.category = Some(category);
        self
    }

    /// Takes the lock only if nobody holds it or waits for it. `None` means busy.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), hallpass::Error> {
    /// # let locks = hallpass::Locks::connect("memory:").await?;
    /// let _guard = locks.lock("order:42").await?;
    /// assert!(locks.lock("order:42").try_acquire().await?.is_none());
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of a [`Request`], except `Timeout`. A store that cannot tell is `Unavailable`, never
    /// `None`.
    pub async fn try_acquire(self) -> Result<Option<Guard>, Error> {
        self.acquire_if_free().await
    }
}

/// Appends to `locks`, or replaces it with the error of its first invalid name.
#[inline]
fn push_lock(locks: &mut Result<SmallVec<(Name, Mode), 1>, Invalid>, name: &str, mode: Mode) {
    if let Ok(valid_locks) = locks {
        match Name::new(name) {
            Ok(name) => valid_locks.push((name, mode)),
            Err(invalid) => *locks = Err(invalid),
        }
    }
}

impl IntoFuture for Request {
    type Output = Result<Guard, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.acquire())
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("locks", &self.locks)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}
