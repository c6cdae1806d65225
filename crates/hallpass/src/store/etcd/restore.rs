//! Detects that the cluster was restored from a snapshot, without client state from before it.
//!
//! Each revision uses an entry in the Raft log. A restore keeps the revisions and starts a new log.
//! So if the Raft index has grown by less than the revision since the header was written, the
//! cluster was restored.

use std::sync::atomic::Ordering::Relaxed;

use super::Session;
use super::api::get;
use super::api::messages::{KeyValue, ResponseHeader, Status};
use super::records::StoredHeader;
use crate::store::StoreError;

impl Session {
    /// Whether the namespace header `record`, from the response with `response_header`, predates a
    /// restore. A restore closes every connection to a member, so one successful check covers this
    /// connection.
    pub async fn is_restored(
        &self,
        record: &KeyValue,
        response_header: &ResponseHeader,
    ) -> Result<bool, StoreError> {
        let stored_index = StoredHeader::decode(record)?.raft_index;
        let Some(stored_index) = stored_index.filter(|_| !self.is_restore_checked.load(Relaxed))
        else {
            return Ok(false);
        };
        let min_index =
            stored_index.saturating_add_signed(response_header.revision - record.mod_revision);
        let status = self.etcd.call_if_permitted(&Status {}).await?;
        // Behind a proxy, the status may come from another member, whose log can lag the read.
        let status = status.filter(|it| it.header.member_id == response_header.member_id);
        let restored = status.is_some_and(|it| it.raft_index < min_index);
        self.is_restore_checked.store(!restored, Relaxed);
        Ok(restored)
    }

    /// Fails with `EpochEnded` after a restore, so that a lease from before it is granted nothing.
    pub async fn reject_if_restored(&self) -> Result<(), StoreError> {
        if self.is_restore_checked.load(Relaxed) {
            return Ok(());
        }
        let mut response = self.etcd.read([get(self.keys().header())]).await?;
        let record = response.take_key().ok_or_else(StoreError::epoch_ended)?;
        match self.is_restored(&record, &response.header).await? {
            true => Err(self.end_epoch(record.value).await?),
            false => Ok(()),
        }
    }
}
