//! Nested runs: a `hallpass run` that the command of another run starts.
//!
//! The outermost run has the only store client, so that re-entry and deadlock detection cover all
//! the nested requests. It listens on a socket, and makes each nested run's request on its behalf.
//! The nested run supervises its own command, under a short lease from the outermost run.

mod ancestry;
mod client;
mod parents;
mod server;
mod socket;
mod wire;

pub use self::ancestry::{Ancestry, ENV_VAR, Parent};
pub use self::client::{NestedClient, NestedGrant};
pub use self::parents::ParentSearch;
pub use self::server::NestingServer;
