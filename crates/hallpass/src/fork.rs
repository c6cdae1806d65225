//! Distinguishes state that this process created from state that it inherited through `fork`.
//!
//! A child process has none of its parent's threads, and shares its sockets and file locks. So it
//! must neither use nor drop an inherited client, connection or runtime.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Once, OnceLock};

use once_cell::race::OnceBox;

/// The number of forks between the first process and this one.
static FORK_COUNT: AtomicU32 = AtomicU32::new(0);

/// The value of [`FORK_COUNT`] when a value was created. It identifies the creating process among
/// its ancestors and descendants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ForkDepth(u32);

impl ForkDepth {
    #[allow(unsafe_code, reason = "the standard library has no fork handler")]
    pub fn current() -> Self {
        extern "C" fn count_fork() {
            FORK_COUNT.fetch_add(1, Relaxed);
        }
        static REGISTRATION: Once = Once::new();
        // SAFETY: the handler only increments an atomic, which is async-signal-safe.
        REGISTRATION
            .call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) });
        Self(FORK_COUNT.load(Relaxed))
    }

    /// Whether the value was created before a `fork` that started this process.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORK_COUNT.load(Relaxed)
    }
}

/// A lazily created value that each forked child creates again. Inherited values are never dropped.
pub(crate) struct ProcessLocal<T>(OnceBox<ProcessValue<T>>);

/// A linked list with one element for each ancestor that created a value. Its links need no lock,
/// which another thread could hold at the fork. A child never reads an inherited `value`.
struct ProcessValue<T> {
    fork_depth: ForkDepth,
    value: OnceLock<T>,
    descendants: ProcessLocal<T>,
}

impl<T> ProcessLocal<T> {
    pub const fn new() -> Self {
        Self(OnceBox::new())
    }

    pub fn get(&self) -> Option<&T> {
        let mut values = std::iter::successors(self.0.get(), |it| it.descendants.0.get());
        values.find(|it| !it.fork_depth.is_inherited())?.value.get()
    }

    pub fn get_or_init(&self, create: impl Fn() -> T) -> &T {
        let first = self.0.get_or_init(|| {
            Box::new(ProcessValue {
                fork_depth: ForkDepth::current(),
                value: OnceLock::new(),
                descendants: Self::new(),
            })
        });
        match first.fork_depth.is_inherited() {
            true => first.descendants.get_or_init(create),
            false => first.value.get_or_init(create),
        }
    }
}
