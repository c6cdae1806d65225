//! The arguments and the response of `batch.lua`, and the notifications that it publishes.

use foldhash::{HashMap, HashMapExt};
use hallpass_core::protocol::{Entry, Key, Op, QueueSnapshot, TicketId, TicketRef};
use hallpass_core::{AdmissionRule, Mode};

use super::{
    ConnectionParams, Reader, TICKET_REF_BYTES, Writer, decode_ticket_body, decode_ticket_ref,
};
use crate::store::{Batch, Epoch, GrantNotification, LeaseId, Outcome, StoreError};

/// The highest number that MessagePack writes as one byte.
const MAX_SERIES_LENGTH: u8 = 127;

/// The operation codes, as in `batch.lua`.
mod op_code {
    pub const ENQUEUE_SERIES: u64 = 1;
    pub const REMOVE_SERIES: u64 = 2;
    pub const TRY_GRANT: u64 = 3;
    pub const ENQUEUE: u64 = 4;
    pub const UPDATE: u64 = 5;
    pub const POLL: u64 = 6;
    pub const LIST: u64 = 7;
    pub const CHECK_EXISTS: u64 = 8;
    pub const MOVE_TO_HEAD: u64 = 9;
}

/// The outcome codes, as in `operations.lua`. Any higher number is a token.
mod outcome_code {
    pub const WAITING: u64 = 1;
    pub const REJECTED: u64 = 2;
    pub const NOT_FOUND: u64 = 3;
    pub const SNAPSHOT: u64 = 4;
    pub const EXISTS: u64 = 5;
    pub const ALL_GRANTED: u64 = 6;
}

/// Encodes the call, the fields and the operations. The call fails unless the server has applied
/// `last_applied_batch`.
pub fn encode_call(
    connection_params: ConnectionParams,
    epoch: Epoch,
    batch: &Batch,
    last_applied_batch: u64,
) -> [Vec<u8>; 3] {
    let mut encoder = BatchEncoder {
        lease: batch.lease,
        queue_indexes: HashMap::with_capacity(batch.ops.len()),
        fields: Writer::with_capacity(32 * batch.ops.len()),
        operations: Writer::with_capacity(32 * batch.ops.len()),
        series: None,
    };
    batch.ops.iter().for_each(|op| encoder.add(op));
    let call = Writer::begin_call("batch", connection_params, epoch, batch.lease)
        .write_number(batch.number)
        .write_number(batch.chained)
        .write_text(&[connection_params.address.as_bytes()])
        .write_number(last_applied_batch)
        .finish();
    [
        call,
        encoder.fields.finish_list(),
        encoder.operations.finish_list(),
    ]
}

/// An operation refers to a queue by its index in one list of hash fields, which the script
/// reads with one command.
struct BatchEncoder<'a> {
    lease: LeaseId,
    queue_indexes: HashMap<&'a Key, u32>,
    fields: Writer,
    operations: Writer,
    series: Option<Series<'a>>,
}

/// Removals, or enqueues that differ only in name and id, on consecutive queue indexes. They are
/// encoded as one operation that lists only their references.
struct Series<'a> {
    kind: SeriesKind<'a>,
    first_queue_index: u32,
    count: u8,
    /// The offset of the count in the output.
    count_offset: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum SeriesKind<'a> {
    /// The admission rule and the payload that its tickets share.
    Enqueue(AdmissionRule, Option<&'a [u8]>),
    Remove,
}

impl<'a> BatchEncoder<'a> {
    fn add(&mut self, op: &'a Op) {
        match op {
            Op::Enqueue {
                entry,
                fixed_lease: None,
            } if needs_one_token(entry) && !entry.at_head => {
                self.add_to_series(&entry.key, entry.id, Some(entry));
            }
            Op::Enqueue { entry, fixed_lease } => {
                self.write_code(op_code::ENQUEUE)
                    .write_key(&entry.key)
                    .write_ticket_body(entry);
                self.operations
                    .write_number(entry.at_head)
                    .write_time(fixed_lease.unwrap_or_default());
            }
            Op::TryGrant {
                entries,
                fixed_lease,
            } => {
                self.write_code(op_code::TRY_GRANT)
                    .operations
                    .write_time(fixed_lease.unwrap_or_default());
                self.operations.write_number(entries.len() as u64);
                for entry in entries {
                    self.write_key(&entry.key)
                        .write_ticket_body(entry)
                        .operations
                        .write_number(entry.at_head);
                }
            }
            Op::Remove { key, id } => self.add_to_series(key, *id, None),
            Op::Update {
                key,
                id,
                weight,
                request_count,
                token,
            } => {
                self.write_code(op_code::UPDATE)
                    .write_key(key)
                    .write_own_ticket(*id);
                self.operations
                    .write_number(*weight)
                    .write_number(*request_count)
                    .write_number(*token);
            }
            Op::Poll {
                key,
                id,
                fixed_lease,
            } => {
                self.write_code(op_code::POLL)
                    .write_key(key)
                    .write_own_ticket(*id);
                self.operations.write_time(fixed_lease.unwrap_or_default());
            }
            Op::List { key, limit } => {
                _ = self
                    .write_code(op_code::LIST)
                    .write_key(key)
                    .operations
                    .write_number(*limit)
            }
            Op::CheckExists { preconditions } => {
                _ = self
                    .write_code(op_code::CHECK_EXISTS)
                    .write_preconditions(preconditions)
            }
            Op::MoveToHead {
                preconditions,
                key,
                ticket,
                requeue,
            } => {
                self.write_code(op_code::MOVE_TO_HEAD)
                    .write_preconditions(preconditions)
                    .write_key(key)
                    .write_ticket(*ticket);
                self.operations.write_number(requeue.len() as u64);
                requeue
                    .iter()
                    .for_each(|ticket| _ = self.write_ticket(*ticket));
            }
        }
    }

    /// Adds the enqueue of `entry`, or with `None` the removal of the ticket `id`.
    fn add_to_series(&mut self, key: &'a Key, id: TicketId, entry: Option<&'a Entry>) {
        let queue_index = self.get_queue_index(key);
        let kind = entry.map_or(SeriesKind::Remove, |it| {
            SeriesKind::Enqueue(it.rule, it.payload.as_deref())
        });
        match &mut self.series {
            Some(series)
                if series.kind == kind
                    && series.first_queue_index + u32::from(series.count) == queue_index
                    && series.count < MAX_SERIES_LENGTH =>
            {
                series.count += 1;
                self.operations.buffer.as_mut_vec()[series.count_offset] = series.count;
            }
            _ => {
                self.write_code(entry.map_or(op_code::REMOVE_SERIES, |_| op_code::ENQUEUE_SERIES));
                let count_offset = self
                    .operations
                    .write_number(queue_index)
                    .buffer
                    .as_slice()
                    .len();
                self.operations.write_number(1_u8);
                if let Some(entry) = entry {
                    self.operations
                        .write_text(&[encode_numbers(entry).as_flattened(), get_payload(entry)]);
                }
                self.series = Some(Series {
                    kind,
                    first_queue_index: queue_index,
                    count: 1,
                    count_offset,
                });
            }
        }
        self.write_own_ticket(id);
    }

    fn write_code(&mut self, code: u64) -> &mut Self {
        self.series = None;
        self.operations.write_number(code);
        self
    }

    fn get_queue_index(&mut self, key: &'a Key) -> u32 {
        *self.queue_indexes.entry(key).or_insert_with(|| {
            let (prefix, name) = match key {
                Key::Lock(name) => (b"K", name),
                Key::WaitForEdges(name) => (b"N", name),
            };
            self.fields
                .write_text(&[prefix, name.as_str().as_bytes()])
                .value_count
        })
    }

    fn write_key(&mut self, key: &'a Key) -> &mut Self {
        let queue_index = self.get_queue_index(key);
        self.operations.write_number(queue_index);
        self
    }

    fn write_own_ticket(&mut self, id: TicketId) -> &mut Self {
        let lease = self.lease;
        self.write_ticket(TicketRef { lease, id })
    }

    fn write_ticket(&mut self, ticket: TicketRef) -> &mut Self {
        let [lease, id] = [ticket.lease.0, ticket.id.0].map(u64::to_le_bytes);
        self.operations.write_text(&[b"T", &lease, &id]);
        self
    }

    fn write_ticket_body(&mut self, entry: &Entry) -> &mut Self {
        let [lease, id] = [self.lease.0, entry.id.0].map(u64::to_le_bytes);
        (self.operations).write_text(&[
            b"T",
            &lease,
            &id,
            encode_numbers(entry).as_flattened(),
            get_payload(entry),
        ]);
        self
    }

    fn write_preconditions(&mut self, preconditions: &'a [(Key, TicketRef)]) -> &mut Self {
        self.operations.write_number(preconditions.len() as u64);
        for (key, ticket) in preconditions {
            self.write_key(key).write_ticket(*ticket);
        }
        self
    }
}

/// Coalesced readers share a token, and their weight is their request count.
fn needs_one_token(entry: &Entry) -> bool {
    entry.request_count == 1 || entry.rule.mode() == Mode::Shared
}

fn encode_numbers(
    Entry {
        rule,
        request_count,
        ..
    }: &Entry,
) -> [[u8; 4]; 4] {
    [rule.class, rule.weight, rule.limit, *request_count].map(u32::to_le_bytes)
}

fn get_payload(entry: &Entry) -> &[u8] {
    entry.payload.as_deref().unwrap_or_default()
}

impl Reader<'_> {
    /// An outcome, and the number of operations that have it.
    fn read_outcome(&mut self) -> Option<(Outcome, u16)> {
        let outcome = match self.read_number()? {
            outcome_code::ALL_GRANTED => {
                let token = self.read_number()?;
                return Some((Outcome::Granted { token }, self.read_number()?));
            }
            outcome_code::WAITING => Outcome::Waiting {
                class: self.read_number()?,
                blocker_expires_in: self.read_time()?,
            },
            outcome_code::REJECTED => Outcome::Rejected {
                index: self.read_number()?,
                class: self.read_number()?,
            },
            outcome_code::NOT_FOUND => Outcome::NotFound,
            outcome_code::SNAPSHOT => Outcome::Snapshot(Box::new(self.read_snapshot()?)),
            outcome_code::EXISTS => Outcome::Exists(self.read_number::<u8>()? == 1),
            0 => return None,
            token => Outcome::Granted { token },
        };
        Some((outcome, 1))
    }

    fn read_snapshot(&mut self) -> Option<QueueSnapshot> {
        let first_waiter_rule = decode_ticket_body(self.read_text()?).map(|(_, rule, ..)| rule);
        let tickets = self.read_tickets()?;
        Some(QueueSnapshot {
            first_waiter_rule,
            tickets,
        })
    }
}

pub fn decode_outcomes(reply: &[u8]) -> Result<Vec<Outcome>, StoreError> {
    Reader::read(reply, |reader| {
        let mut outcomes = Vec::new();
        while !reader.0.is_empty() {
            let (outcome, count) = reader.read_outcome()?;
            outcomes.extend(std::iter::repeat_n(outcome, count.into()));
        }
        Some(outcomes)
    })
}

/// Each notification is a reference and its token as a double.
pub fn decode_notifications(message: &[u8]) -> Vec<GrantNotification> {
    let (notifications, _) = message.as_chunks::<{ TICKET_REF_BYTES + 8 }>();
    let notifications = notifications.iter().filter_map(|notification| {
        Some(GrantNotification {
            ticket: decode_ticket_ref(notification)?,
            token: f64::from_le_bytes(*notification.last_chunk()?) as u64,
        })
    });
    notifications.collect()
}
