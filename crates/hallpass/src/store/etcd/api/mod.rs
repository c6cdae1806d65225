//! A client for the subset of etcd's v3 API that the store uses.

mod connection;
mod members;
pub(super) mod messages;
mod transport;
mod txn;

pub(super) use connection::MemberConnection;
pub(super) use members::Members;
pub(crate) use members::canonicalize_address;
pub(super) use txn::{KeyRange, TxnResult, delete, get, get_range, put, run_if};
