//! The blocking API, for programs with no async runtime.
//!
//! ```
//! let locks = hallpass::blocking::Locks::connect("memory:?namespace=blocking-module")?;
//!
//! let token = locks.lock("order:42").with(|held| held.token())?;
//!
//! let guard = locks.lock("order:42").acquire()?;
//! assert!(guard.is_held() && guard.token() > token);
//! guard.release()?;
//! # Ok::<(), hallpass::Error>(())
//! ```
//!
//! Each type wraps the async type of the same name, and parks the calling thread until its futures
//! complete. The calls also work inside an async runtime, but block the calling thread.

mod builder;
mod fail_open;
mod guard;
mod held;
mod inspector;
mod locks;
#[cfg(test)]
mod parity_tests;
mod request;
mod runtime;
#[cfg(test)]
mod tests;

pub use builder::Builder;
pub use fail_open::{FailOpen, allows_fail_open};
pub use guard::Guard;
pub use held::Held;
pub use inspector::Inspector;
pub use locks::Locks;
pub use request::Request;
