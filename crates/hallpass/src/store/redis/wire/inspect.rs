//! The arguments and the response of `inspect.lua`.

use hallpass_core::Name;

use super::{ConnectionParams, Reader, ReplicaStatus, Writer, decode_ticket_ref};
use crate::store::State;
use crate::store::inspect::{RECORDS_PER_QUERY, TICKETS_PER_NAME, TICKETS_PER_QUERY};
use crate::store::{
    Epoch, InspectQuery, InspectResult, LeaseId, Quarantine, QueueSegment, StoreError,
};

/// The cursor at the start and at the end of a scan.
const INITIAL_CURSOR: &[u8] = b"0";
/// An age that no hold has, and that Lua still counts exactly.
const NEVER_MICROS: u64 = 1 << 53;

/// The call, and the arguments of its kind.
pub fn encode_call(connection_params: ConnectionParams, query: &InspectQuery) -> [Vec<u8>; 2] {
    let mut arguments = Writer::with_capacity(64);
    let kind: u8 = match query {
        InspectQuery::State => {
            arguments.write_number(0_u8);
            0
        }
        InspectQuery::Name { name, from } => {
            arguments.write_text(&[name.as_str().as_bytes()]);
            match from {
                Some(it) => {
                    arguments.write_text(&[b"T", &it.lease.0.to_le_bytes(), &it.id.0.to_le_bytes()])
                }
                None => arguments.write_text(&[]),
            };
            arguments.write_number(TICKETS_PER_QUERY);
            1
        }
        InspectQuery::Page { filter, cursor } => {
            let age = filter.min_age.as_micros().min(NEVER_MICROS.into());
            arguments
                .write_text(&[if cursor.is_empty() {
                    INITIAL_CURSOR
                } else {
                    cursor
                }])
                .write_number(filter.contended)
                .write_number(age as u64)
                .write_number(TICKETS_PER_NAME)
                .write_number(TICKETS_PER_QUERY)
                .write_number(RECORDS_PER_QUERY);
            2
        }
    };
    let mut call = Writer::begin_call("inspect", connection_params, Epoch(0), LeaseId(0));
    [call.write_number(kind).finish(), arguments.finish()]
}

pub fn decode_result(reply: &[u8]) -> Result<(InspectResult, ReplicaStatus), StoreError> {
    Reader::read(reply, |reader| {
        let state: u8 = reader.read_number()?;
        let cause = reader.read_cause()?;
        let left = reader.read_time()?;
        let state = match state {
            0 => State::Open,
            1 => State::Quarantined(Quarantine { cause, left }),
            _ => State::Unopened(cause),
        };
        let mut result =
            InspectResult::new(state, Some(reader.read_time()?).filter(|it| !it.is_zero()));
        result.cursor = Some(reader.read_text()?.to_vec()).filter(|it| it != INITIAL_CURSOR);
        result.names = reader.read_number()?;
        let replica_status = reader.read_replica_status()?;
        while !reader.0.is_empty() {
            result.segments.push(read_segment(reader)?);
        }
        Some((result, replica_status))
    })
}

fn read_segment(reader: &mut Reader<'_>) -> Option<QueueSegment> {
    Some(QueueSegment {
        name: Name::new(str::from_utf8(reader.read_text()?).ok()?).ok()?,
        has_waiters: reader.read_number::<u8>()? == 1,
        rest: decode_ticket_ref(reader.read_text()?),
        tickets: reader.read_tickets()?,
    })
}
