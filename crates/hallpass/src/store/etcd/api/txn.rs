//! Builders for the comparisons and operations of a transaction, and a reader for its response.

use super::MemberConnection;
use super::messages::{Compare, Delete, KeyValue, Put, Range, RangeResponse, RequestOp};
use super::messages::{ResponseHeader, ResponseOp, Txn};
use crate::store::StoreError;

const EQUAL: i32 = 0;
const GREATER: i32 = 1;
const LESS: i32 = 2;
const MOD_REVISION: i32 = 2;
const VALUE: i32 = 3;

/// An absent key has revision 0, and fails every comparison of its value.
impl Compare {
    pub fn at_revision(key: Vec<u8>, revision: i64) -> Self {
        Self::new(key, EQUAL, Some(revision), None)
    }

    /// `key` exists, and was last written at `revision` or later.
    pub fn written_since(key: Vec<u8>, revision: i64) -> Self {
        Self::new(key, GREATER, Some((revision - 1).max(0)), None)
    }

    pub fn none_written_after(range: KeyRange, revision: i64) -> Self {
        Self {
            range_end: range.end,
            ..Self::new(range.start, LESS, Some(revision + 1), None)
        }
    }

    pub fn value_equals(key: Vec<u8>, value: Vec<u8>) -> Self {
        Self::new(key, EQUAL, None, Some(value))
    }

    /// Values are compared as bytes, so numbers must be big-endian.
    pub fn value_below(key: Vec<u8>, value: Vec<u8>) -> Self {
        Self::new(key, LESS, None, Some(value))
    }

    fn new(key: Vec<u8>, result: i32, mod_revision: Option<i64>, value: Option<Vec<u8>>) -> Self {
        Self {
            result,
            target: if value.is_some() { VALUE } else { MOD_REVISION },
            key,
            mod_revision,
            value,
            range_end: Vec::new(),
        }
    }
}

/// The keys from `start` (inclusive) to `end` (exclusive).
pub struct KeyRange {
    pub start: Vec<u8>,
    pub end: Vec<u8>,
}

impl KeyRange {
    /// The keys that start with `prefix`, which must end with a slash.
    pub fn with_prefix(prefix: Vec<u8>) -> Self {
        let end = [&prefix[..prefix.len() - 1], &[b'/' + 1]].concat();
        let start = prefix;
        Self { start, end }
    }

    /// The subrange of keys greater than `key`.
    pub fn after(self, key: &[u8]) -> Self {
        let start = self.start.max([key, &[0]].concat());
        Self { start, ..self }
    }

    /// A request for the first `limit` keys. 0 means no limit.
    pub fn into_request(self, limit: usize) -> Range {
        Range {
            key: self.start,
            range_end: self.end,
            limit: limit as i64,
            ..Range::default()
        }
    }
}

impl From<Vec<u8>> for KeyRange {
    /// etcd treats a range with an empty end as a single key.
    fn from(start: Vec<u8>) -> Self {
        let end = Vec::new();
        Self { start, end }
    }
}

pub fn get(range: impl Into<KeyRange>) -> RequestOp {
    get_range(range.into().into_request(0))
}

pub fn get_range(range: Range) -> RequestOp {
    RequestOp {
        range: Some(range),
        ..RequestOp::default()
    }
}

pub fn put(key: Vec<u8>, value: Vec<u8>) -> RequestOp {
    RequestOp {
        put: Some(Put { key, value }),
        ..RequestOp::default()
    }
}

pub fn delete(range: impl Into<KeyRange>) -> RequestOp {
    let KeyRange { start, end } = range.into();
    RequestOp {
        delete: Some(Delete {
            key: start,
            range_end: end,
        }),
        ..RequestOp::default()
    }
}

/// A nested transaction that runs `operation` if `condition` holds. It cannot fail the outer one.
pub fn run_if(condition: Compare, operation: RequestOp) -> RequestOp {
    RequestOp {
        txn: Some(Txn {
            compare: vec![condition],
            success: vec![operation],
            failure: Vec::new(),
        }),
        ..RequestOp::default()
    }
}

/// The result of a transaction, with the reads of the executed branch in order.
pub struct TxnResult {
    pub succeeded: bool,
    pub header: ResponseHeader,
    responses: std::vec::IntoIter<ResponseOp>,
}

impl TxnResult {
    /// Returns the result of the next read.
    pub fn take_range(&mut self) -> RangeResponse {
        (self.responses.find_map(|it| it.range)).unwrap_or_default()
    }

    /// Returns the result of the next read, which must be of a single key.
    pub fn take_key(&mut self) -> Option<KeyValue> {
        self.take_range().kvs.pop()
    }
}

impl MemberConnection {
    pub async fn run_txn(&self, txn: &Txn) -> Result<TxnResult, StoreError> {
        let response = self.call(txn).await?;
        let branch = if response.succeeded {
            &txn.success
        } else {
            &txn.failure
        };
        // A missing response would be indistinguishable from an absent key.
        if response.responses.len() != branch.len() {
            return Err(self.build_protocol_error("its transaction response is incomplete"));
        }
        Ok(TxnResult {
            succeeded: response.succeeded,
            header: response.header,
            responses: response.responses.into_iter(),
        })
    }

    /// Runs the operations in `success` if every comparison in `compare` holds.
    pub async fn commit(
        &self,
        compare: impl Into<Vec<Compare>>,
        success: impl Into<Vec<RequestOp>>,
    ) -> Result<TxnResult, StoreError> {
        let txn = Txn {
            compare: compare.into(),
            success: success.into(),
            failure: Vec::new(),
        };
        self.run_txn(&txn).await
    }

    /// Runs `reads` at one revision, which is at least as recent as the start of this call.
    pub async fn read(&self, reads: impl Into<Vec<RequestOp>>) -> Result<TxnResult, StoreError> {
        self.commit([], reads).await
    }
}
