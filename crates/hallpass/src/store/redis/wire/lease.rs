//! The arguments and the replies of `lease.lua` and `quorum.lua`.

use std::time::Duration;

use hallpass_core::protocol::TicketId;

use super::{ConnectionParams, Reader, ReplicaStatus, Writer};
use crate::store::{
    Epoch, LeaseId, LeaseParams, Quarantine, Renewal, Revocation, StoreError, Sweep,
};

pub fn encode_open(connection_params: ConnectionParams, params: &LeaseParams) -> Vec<u8> {
    Writer::begin_call(
        "open",
        connection_params,
        Epoch(params.lease.0),
        params.lease,
    )
    .write_time(params.length)
    .write_time(params.max_lease)
    .write_number(params.token_floor)
    .write_text(&[&params.owner])
    .write_text(&[connection_params.address.as_bytes()])
    .finish()
}

/// The call fails unless the server has applied `last_applied_batch`.
pub fn encode_renew(
    connection_params: ConnectionParams,
    epoch: Epoch,
    lease: LeaseId,
    length: Duration,
    last_applied_batch: u64,
) -> Vec<u8> {
    let mut call = Writer::begin_call("renew", connection_params, epoch, lease);
    call.write_time(length)
        .write_number(last_applied_batch)
        .finish()
}

pub fn encode_end(connection_params: ConnectionParams, epoch: Epoch, lease: LeaseId) -> Vec<u8> {
    Writer::begin_call("end", connection_params, epoch, lease).finish()
}

/// The last argument of the calls that run `quorum.lua`.
pub fn encode_quorum_state(
    node_count: u32,
    is_configured: bool,
    (epoch, server_time): (Epoch, u64),
) -> Vec<u8> {
    let mut writer = Writer::with_capacity(32);
    writer.write_number(node_count).write_number(is_configured);
    writer
        .write_text(&[&epoch.0.to_le_bytes()])
        .write_number(server_time)
        .finish()
}

pub fn encode_revoke(
    connection_params: ConnectionParams,
    lease: LeaseId,
    Revocation { ticket, token }: Revocation,
) -> Vec<u8> {
    let mut call = Writer::begin_call("revoke", connection_params, Epoch(0), lease);
    call.write_text(&[&ticket.0.to_le_bytes(), &token.to_le_bytes()])
        .finish()
}

pub struct OpenResponse {
    pub epoch: Epoch,
    /// If it has any time left, no lease was started.
    pub quarantine: Quarantine,
    /// Whether the quarantine's clock waits for a majority to confirm a write.
    pub is_unconfirmed: bool,
    pub replica_status: ReplicaStatus,
}

pub fn decode_open_response(
    reply: &[u8],
    params: &LeaseParams,
) -> Result<OpenResponse, StoreError> {
    let (max_lease, opened) = Reader::read(reply, |reader| {
        let epoch = Epoch(u64::from_le_bytes(reader.read_text()?.try_into().ok()?));
        let (max_lease, left) = (reader.read_time()?, reader.read_time()?);
        let cause = reader.read_cause()?;
        let opened = OpenResponse {
            epoch,
            quarantine: Quarantine { cause, left },
            is_unconfirmed: reader.read_number::<u8>()? == 1,
            replica_status: reader.read_replica_status()?,
        };
        Some((max_lease, opened))
    })?;
    if max_lease != params.max_lease {
        return Err(StoreError::max_lease_mismatch(max_lease, params.max_lease));
    }
    Ok(opened)
}

pub fn decode_renew_response(reply: &[u8]) -> Result<(Renewal, ReplicaStatus), StoreError> {
    Reader::read(reply, |reader| {
        Some((reader.read_renewal()?, reader.read_replica_status()?))
    })
}

impl Reader<'_> {
    fn read_renewal(&mut self) -> Option<Renewal> {
        let sweep = match self.read_number::<u32>()? {
            0 => Sweep::Complete,
            _ => Sweep::Incomplete,
        };
        let pairs = self.read_text()?.as_chunks().0.as_chunks().0.iter();
        let revocations = pairs.map(|&[ticket, token]| Revocation {
            ticket: TicketId(u64::from_le_bytes(ticket)),
            token: u64::from_le_bytes(token),
        });
        let revocations = revocations.collect();
        Some(Renewal { sweep, revocations })
    }
}
