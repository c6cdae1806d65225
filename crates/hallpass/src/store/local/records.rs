//! The queue engine's tables as the keys of one LMDB database.

use std::fs::Metadata;
use std::ops::Bound;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use hallpass_core::Name;
use hallpass_core::protocol::{Key, TicketRef};
use heed::types::Bytes;
use heed::{Env, MdbError, RwTxn};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::directory::{Directory, invalid_file_error, io_error};
use super::liveness;
use crate::store::engine::{
    HeaderRecord, LeaseRecord, QueueRecord, SweepTarget, Tables, TicketRecord,
};
use crate::store::{FORMAT_VERSION, LeaseId, StoreError, StoreErrorKind};

/// The first byte of a key. The sweep walks from the first lease to the last queue.
mod table {
    pub const SWEEP_CURSOR: u8 = b'c';
    pub const FORMAT: u8 = b'f';
    pub const NAME_COUNT: u8 = b'g';
    pub const HEADER: u8 = b'h';
    pub const ORIGIN: u8 = b'i';
    pub const LEASE: u8 = b'l';
    pub const QUEUE: u8 = b'q';
    pub const TICKET: u8 = b't';
}

/// The format record is this text and then the version, in every version.
const FORMAT_PREFIX: &str = "hallpass format ";

/// All the records of a data file.
pub(super) type LmdbDatabase = heed::Database<'static, Bytes, Bytes>;

/// Identifies a data file as it was created.
#[derive(Serialize, Deserialize)]
pub(super) struct FileOrigin {
    pub inode: u64,
    pub created: Option<SystemTime>,
    /// Every token is above this.
    pub token_floor: u64,
}

impl FileOrigin {
    /// Whether `file` is the original, and not a copy.
    pub fn matches_file(&self, file: &Metadata) -> bool {
        // The creation time is not available to every process.
        let times = self.created.zip(file.created().ok());
        self.inode == file.ino()
            && times.is_none_or(|(stored_time, actual_time)| stored_time == actual_time)
    }
}

/// One write transaction. Dropping it undoes its changes.
pub(super) struct LmdbTables<'a> {
    transaction: RwTxn<'a>,
    lmdb: LmdbDatabase,
    directory: &'a Directory,
    /// The net change in the number of names.
    name_count_change: i64,
}

impl<'a> LmdbTables<'a> {
    pub fn begin(
        env: &'a Env,
        lmdb: LmdbDatabase,
        directory: &'a Directory,
    ) -> Result<Self, StoreError> {
        let to_error = |error| lmdb_error(&directory.data_file(), error);
        let transaction = env.write_txn().map_err(to_error)?;
        Ok(Self {
            transaction,
            lmdb,
            directory,
            name_count_change: 0,
        })
    }

    pub fn commit(mut self) -> Result<(), StoreError> {
        if self.name_count_change != 0 {
            let count = self.name_count()?;
            self.put(&[table::NAME_COUNT], Some(count))?;
        }
        let committed = self.transaction.commit();
        committed.map_err(|error| lmdb_error(&self.directory.data_file(), error))
    }

    pub fn put_origin(&mut self, origin: FileOrigin) -> Result<(), StoreError> {
        let format = format!("{FORMAT_PREFIX}{FORMAT_VERSION}");
        self.put(&[table::FORMAT], Some(format))?;
        self.put(&[table::ORIGIN], Some(origin))
    }

    /// Rejects a file of another program or format version.
    pub fn read_origin(&self) -> Result<FileOrigin, StoreError> {
        let format: String = self.get(&[table::FORMAT])?.unwrap_or_default();
        match format.strip_prefix(FORMAT_PREFIX).map(str::parse::<u32>) {
            Some(Ok(FORMAT_VERSION)) => self
                .get(&[table::ORIGIN])?
                .ok_or_else(|| self.invalid_file_error()),
            Some(Ok(version)) => Err(StoreError::unknown_format(version)),
            _ => Err(self.invalid_file_error()),
        }
    }

    fn get<T: DeserializeOwned>(&self, key: &[u8]) -> Result<Option<T>, StoreError> {
        let bytes = self.convert_result(self.lmdb.get(&self.transaction, key))?;
        bytes.map(|bytes| self.decode(bytes)).transpose()
    }

    fn put(&mut self, key: &[u8], value: Option<impl Serialize>) -> Result<(), StoreError> {
        let result = match value {
            Some(value) => self.lmdb.put(&mut self.transaction, key, &encode(&value)),
            None => self.lmdb.delete(&mut self.transaction, key).map(drop),
        };
        self.convert_result(result)
    }

    fn decode<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T, StoreError> {
        postcard::from_bytes(bytes).map_err(|_| self.invalid_file_error())
    }

    fn convert_result<T>(&self, result: heed::Result<T>) -> Result<T, StoreError> {
        result.map_err(|error| lmdb_error(&self.directory.data_file(), error))
    }

    fn invalid_file_error(&self) -> StoreError {
        invalid_file_error(&self.directory.data_file())
    }
}

impl Tables for LmdbTables<'_> {
    fn get_header(&mut self) -> Result<Option<HeaderRecord>, StoreError> {
        self.get(&[table::HEADER])
    }

    fn put_header(&mut self, header: HeaderRecord) -> Result<(), StoreError> {
        self.put(&[table::HEADER], Some(header))
    }

    fn get_lease(&mut self, id: LeaseId) -> Result<Option<LeaseRecord>, StoreError> {
        self.get(&encode(&(table::LEASE, id)))
    }

    fn put_lease(&mut self, id: LeaseId, lease: Option<LeaseRecord>) -> Result<(), StoreError> {
        self.put(&encode(&(table::LEASE, id)), lease)
    }

    fn get_queue(&mut self, key: &Key) -> Result<Option<QueueRecord>, StoreError> {
        self.get(&encode(&(table::QUEUE, key)))
    }

    fn put_queue(&mut self, key: &Key, queue: Option<QueueRecord>) -> Result<(), StoreError> {
        let before = self.convert_result(self.lmdb.len(&self.transaction))?;
        self.put(&encode(&(table::QUEUE, key)), queue)?;
        if matches!(key, Key::Lock(_)) {
            let after = self.convert_result(self.lmdb.len(&self.transaction))?;
            self.name_count_change += after as i64 - before as i64;
        }
        Ok(())
    }

    fn name_count(&mut self) -> Result<u64, StoreError> {
        let committed: u64 = self.get(&[table::NAME_COUNT])?.unwrap_or_default();
        Ok(committed.saturating_add_signed(self.name_count_change))
    }

    fn queues_after(
        &mut self,
        name: Option<&Name>,
        count: usize,
    ) -> Result<Vec<(Name, QueueRecord)>, StoreError> {
        let from = name.map(|name| encode(&(table::QUEUE, Key::Lock(name.clone()))));
        let range = (
            Bound::Excluded(from.as_deref().unwrap_or(&[table::QUEUE])),
            Bound::Excluded(&[table::QUEUE + 1][..]),
        );
        let mut queues = Vec::new();
        for entry in self
            .convert_result(self.lmdb.range(&self.transaction, &range))?
            .take(count)
        {
            let (key, queue) = self.convert_result(entry)?;
            match self.decode(&key[1..])? {
                Key::Lock(name) => queues.push((name, self.decode(queue)?)),
                Key::WaitForEdges(_) => break,
            }
        }
        Ok(queues)
    }

    fn get_ticket(&mut self, id: TicketRef) -> Result<Option<TicketRecord>, StoreError> {
        self.get(&encode_ticket_key(id))
    }

    fn put_ticket(
        &mut self,
        id: TicketRef,
        ticket: Option<TicketRecord>,
    ) -> Result<(), StoreError> {
        self.put(&encode_ticket_key(id), ticket)
    }

    fn next_to_sweep(&mut self, count: usize) -> Result<Vec<SweepTarget>, StoreError> {
        let cursor: Option<Vec<u8>> = self.get(&[table::SWEEP_CURSOR])?;
        let range = (
            Bound::Excluded(cursor.as_deref().unwrap_or(&[table::LEASE])),
            Bound::Excluded(&[table::QUEUE + 1][..]),
        );
        let (mut records, mut last) = (Vec::new(), None);
        let entries = self.convert_result(self.lmdb.range(&self.transaction, &range))?;
        for entry in entries.take(count) {
            let (key, _) = self.convert_result(entry)?;
            records.push(match key {
                [table::LEASE, id @ ..] => SweepTarget::Lease(self.decode(id)?),
                [table::QUEUE, key @ ..] => SweepTarget::Queue(self.decode(key)?),
                _ => return Err(self.invalid_file_error()),
            });
            last = Some(key);
        }
        let cursor = last.filter(|_| records.len() == count).map(<[u8]>::to_vec);
        self.put(&[table::SWEEP_CURSOR], cursor)?;
        Ok(records)
    }

    fn may_have_lost_data(&mut self) -> Result<bool, StoreError> {
        liveness::is_held(self.directory)
    }
}

/// Big-endian, so that the tickets of one batch share a page.
fn encode_ticket_key(ticket: TicketRef) -> Vec<u8> {
    let numbers = [ticket.lease.0, ticket.id.0].map(u64::to_be_bytes);
    encode(&(table::TICKET, numbers))
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(64);
    postcard::to_extend(value, &mut bytes).expect("records are plain data");
    bytes
}

pub(super) fn lmdb_error(path: &Path, error: heed::Error) -> StoreError {
    match error {
        heed::Error::Io(error) => io_error(path, error),
        heed::Error::Mdb(MdbError::MapFull) => database_full_error(path),
        heed::Error::Mdb(MdbError::Invalid | MdbError::Corrupted | MdbError::VersionMismatch) => {
            invalid_file_error(path)
        }
        error => StoreError::misconfigured(
            "io_error",
            format!("the local store cannot use {path:?}: {error}"),
        )
        .with_remediation("remove that file to reset the namespace"),
    }
}

pub(super) fn database_full_error(path: &Path) -> StoreError {
    StoreError::new(
        StoreErrorKind::Full,
        "database_full",
        format!("the local store {path:?} has reached its largest size"),
    )
    .with_remediation("release some locks, or spread them over several namespaces")
}
