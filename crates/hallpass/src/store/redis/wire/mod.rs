//! The script's arguments and replies: flat MessagePack, which Redis decodes in C.
//! All times are microseconds.

pub(super) mod batch;
pub(super) mod inspect;
pub(super) mod lease;

use std::time::Duration;

use hallpass_core::AdmissionRule;
use hallpass_core::protocol::{TicketId, TicketInfo, TicketRef};
use rmp::encode::ByteBuf;

use crate::store::{Epoch, FORMAT_VERSION, LeaseId, QuarantineCause, StoreError};

/// The length of a ticket reference: `T`, the lease id and the ticket id.
const TICKET_REF_BYTES: usize = 17;
/// The length of a ticket body without its payload: a reference, the admission rule and the request
/// count.
const TICKET_BODY_BYTES: usize = TICKET_REF_BYTES + 16;

/// The connection's parameters, which every call includes.
#[derive(Clone, Copy)]
pub(super) struct ConnectionParams<'a> {
    pub best_effort: bool,
    pub in_cluster: bool,
    /// The suffix of its notification channel.
    pub address: &'a str,
}

/// The state of the replicas, as their primary reports it.
#[derive(Clone, Copy)]
pub(super) struct ReplicaStatus {
    /// The primary and all replicas that are known.
    pub node_count: u32,
    /// The number of replicas that have acknowledged recently.
    pub responsive_replicas: u32,
    /// The number of replica synchronizations, full or partial.
    pub sync_count: u64,
    /// The server's time of the call.
    pub server_time: u64,
}

struct Writer {
    buffer: ByteBuf,
    value_count: u32,
}

impl Writer {
    fn with_capacity(bytes: usize) -> Self {
        let buffer = ByteBuf::with_capacity(bytes);
        Self {
            buffer,
            value_count: 0,
        }
    }

    fn begin_call(
        name: &str,
        connection_params: ConnectionParams,
        epoch: Epoch,
        lease: LeaseId,
    ) -> Self {
        let mut writer = Self::with_capacity(64);
        writer
            .write_text(&[name.as_bytes()])
            .write_number(FORMAT_VERSION);
        writer
            .write_number(connection_params.best_effort)
            .write_number(connection_params.in_cluster);
        writer.write_text(&[&epoch.0.to_le_bytes()]);
        writer.write_text(&[&lease.0.to_le_bytes()]);
        writer
    }

    fn write_number(&mut self, number: impl Into<u64>) -> &mut Self {
        _ = rmp::encode::write_uint(&mut self.buffer, number.into());
        self.value_count += 1;
        self
    }

    fn write_time(&mut self, time: Duration) -> &mut Self {
        self.write_number(time.as_micros() as u64)
    }

    /// Writes the concatenated `parts` as a `str`. Redis's decoder lacks `bin`, and accepts any
    /// bytes.
    fn write_text(&mut self, parts: &[&[u8]]) -> &mut Self {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        _ = rmp::encode::write_str_len(&mut self.buffer, length as u32);
        let buffer = self.buffer.as_mut_vec();
        parts.iter().for_each(|part| buffer.extend_from_slice(part));
        self.value_count += 1;
        self
    }

    /// Lua decodes unwrapped values fastest, but can unpack fewer than 8000 at once.
    fn finish_list(&mut self) -> Vec<u8> {
        if self.value_count < 7000 {
            return self.finish();
        }
        let mut list = ByteBuf::new();
        _ = rmp::encode::write_array_len(&mut list, self.value_count);
        [list.as_slice(), self.buffer.as_slice()].concat()
    }

    fn finish(&mut self) -> Vec<u8> {
        std::mem::take(self.buffer.as_mut_vec())
    }
}

/// Reads the values of one array.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn read<T>(
        mut reply: &'a [u8],
        read: impl FnOnce(&mut Self) -> Option<T>,
    ) -> Result<T, StoreError> {
        let array_length = rmp::decode::read_array_len(&mut reply).ok();
        array_length
            .and_then(|_| read(&mut Self(reply)))
            .ok_or_else(|| {
                StoreError::misconfigured("damaged_data", "the namespace in Redis is damaged")
                    .with_remediation("use another namespace")
            })
    }

    fn read_number<T: TryFrom<u64>>(&mut self) -> Option<T> {
        let number: u64 = rmp::decode::read_int(&mut self.0).ok()?;
        number.try_into().ok()
    }

    fn read_time(&mut self) -> Option<Duration> {
        self.read_number().map(Duration::from_micros)
    }

    fn read_text(&mut self) -> Option<&'a [u8]> {
        let length = rmp::decode::read_str_len(&mut self.0).ok()?;
        self.0.split_off(..length as usize)
    }

    fn read_replica_status(&mut self) -> Option<ReplicaStatus> {
        Some(ReplicaStatus {
            node_count: self.read_number()?,
            responsive_replicas: self.read_number()?,
            sync_count: self.read_number()?,
            server_time: self.read_number()?,
        })
    }

    fn read_cause(&mut self) -> Option<QuarantineCause> {
        Some(match self.read_number::<u8>()? {
            0 => QuarantineCause::Missing,
            1 => QuarantineCause::Restarted,
            _ => QuarantineCause::ReplicaReturned,
        })
    }

    fn read_tickets(&mut self) -> Option<Vec<TicketInfo>> {
        let tickets = (0..self.read_number::<u32>()?).map(|_| {
            let (ticket, rule, request_count, payload) = decode_ticket_body(self.read_text()?)?;
            Some(TicketInfo {
                ticket,
                rule,
                request_count,
                payload: payload.to_vec(),
                token: self.read_number()?,
                age: self.read_time()?,
                time_left: self.read_time()?,
                owner: self.read_text()?.to_vec(),
            })
        });
        tickets.collect()
    }
}

fn decode_ticket_ref(bytes: &[u8]) -> Option<TicketRef> {
    let ([lease, id], _) = bytes.get(1..TICKET_REF_BYTES)?.as_chunks() else {
        return None;
    };
    Some(TicketRef {
        lease: LeaseId(u64::from_le_bytes(*lease)),
        id: TicketId(u64::from_le_bytes(*id)),
    })
}

fn decode_ticket_body(bytes: &[u8]) -> Option<(TicketRef, AdmissionRule, u32, &[u8])> {
    let numbers: &[[u8; 4]; 4] = (bytes
        .get(TICKET_REF_BYTES..TICKET_BODY_BYTES)?
        .as_chunks()
        .0)
        .try_into()
        .ok()?;
    let [class, weight, limit, request_count] = numbers.map(u32::from_le_bytes);
    let rule = AdmissionRule {
        class,
        weight,
        limit,
    };
    Some((
        decode_ticket_ref(bytes)?,
        rule,
        request_count,
        &bytes[TICKET_BODY_BYTES..],
    ))
}
