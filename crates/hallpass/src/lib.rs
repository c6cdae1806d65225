//! Safe, fair, fenced distributed locks on Redis, Valkey, etcd or no server at all.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), hallpass::Error> {
//! // Or "redis://127.0.0.1", "etcd://127.0.0.1" or "local".
//! let locks = hallpass::Locks::connect("memory:").await?;
//!
//! // `with` releases the lock afterwards, and stops the work if the lock is lost.
//! let token = locks.lock("order:42").with(async |held| held.token()).await?;
//!
//! // A guard releases the lock when it is dropped.
//! let guard = locks.lock("order:42").await?;
//! assert!(guard.is_held() && guard.token() > token);
//! guard.release().await?;
//! # Ok(())
//! # }
//! ```
//!
//! # Where to start
//!
//! | To | Use |
//! |---|---|
//! | Connect | [`Locks::connect`], or [`Locks::builder`] for settings |
//! | Take a lock, a read lock, a permit or several names | [`Locks::lock`], [`Locks::read`], [`Locks::permit`], [`Locks::lock_all`] |
//! | Set a timeout, a fixed lease or a label | [`Request`] |
//! | Run work under a lock | [`Request::with`], or await the request for a [`Guard`] |
//! | Get the fencing token, or learn of a loss | [`Held`] |
//! | Lock without an async runtime | [`blocking`] |
//! | Run a fenced transaction or a scheduled job | The `postgres` module |
//! | List holders, revoke a lock or check a deployment | [`inspect`], [`doctor`] |
//! | Implement a store | [`store`] |
//!
//! # Guarantees
//!
//! - **Exclusion.** Two conflicting guards never both report [`is_held`](Held::is_held), through
//!   crashes, pauses, partitions and a store that loses its data.
//! - **Fencing.** Each grant has a [token](Held::token) above that of every earlier conflicting one.
//! - **Timely loss.** A holder learns of a loss a grace period before anyone else is granted.
//! - **Fairness.** Requests are granted in order of arrival, and deadlocks among nested ones end.
//! - **Clear errors.** [`Error::Timeout`] means that someone else holds the name, and
//!   [`Error::Unavailable`] that the store cannot tell.
//!
//! A process can be paused between a check and a write, so send the token with the write. After a
//! store may have lost data, it is in *quarantine*: it grants nothing until every earlier lease
//! has ended. `docs/promises.md` in the repository lists all guarantees with their assumptions.
//!
//! # Cargo features
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `redis` | Yes | Redis 7+ and Valkey, with Sentinel and Cluster |
//! | `tls` | Yes | `rediss://` |
//! | `local` | Yes | A store for the processes of one Linux host |
//! | `etcd` | No | etcd, with TLS |
//! | `postgres` | No | Fenced transactions, idempotency keys and scheduled jobs |

#![cfg_attr(docsrs, feature(doc_cfg))]

mod acquire;
mod address;
pub mod blocking;
mod builder;
mod clock;
pub mod doctor;
mod driver;
mod error;
mod fail_open;
mod fork;
#[cfg(any(fuzzing, all(test, feature = "etcd", feature = "redis")))]
#[doc(hidden)]
pub mod fuzz;
mod guard;
mod held;
mod holder;
pub mod inspect;
mod locks;
mod outage;
#[cfg(feature = "postgres")]
pub mod postgres;
mod reentry;
mod request;
mod scope;
mod settings;
pub mod store;
mod telemetry;

pub use builder::Builder;
#[doc(hidden)]
pub use driver::{Simulated, TaskGroup};
pub use error::{Error, Loss, Timeout, Unavailable};
pub use fail_open::FailOpen;
pub use guard::Guard;
pub use hallpass_core::{Deadlock, Edge, Invalid, Mode, Name, Owner, limits};
pub use held::Held;
pub use holder::Holder;
pub use inspect::Inspector;
pub use locks::Locks;
pub use request::Request;
pub use scope::Outcome;
pub use store::{Quarantine, QuarantineCause};
pub use telemetry::declare_resource_types;
