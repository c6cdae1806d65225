//! Generates random operations that respect the protocol's preconditions.

use std::time::Duration;

use fastrand::Rng;
use hallpass_core::protocol::{Entry, Key, LeaseId, Op, Revocation};
use hallpass_core::protocol::{TicketId, TicketInfo, TicketRef};
use hallpass_core::{AdmissionRule, Mode, Name};

use super::{Queues, list_tickets};

/// The weight of an exclusive ticket, and the limit of a shared one.
const EXCLUSIVE_WEIGHT: u32 = 1 << 31;

/// The queues of a run. One name has both kinds of queue.
pub(super) fn list_keys() -> Vec<Key> {
    let [a, b, c] = ["a", "b", "c"].map(|name| Name::new(name).unwrap());
    vec![
        Key::Lock(a.clone()),
        Key::Lock(b),
        Key::Lock(c),
        Key::WaitForEdges(a),
    ]
}

pub(super) struct Generator {
    pub rng: Rng,
    pub fixed_lease: Duration,
    keys: Vec<Key>,
    last_ticket_id: u64,
}

impl Generator {
    pub fn new(seed: u64, fixed_lease: Duration) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            fixed_lease,
            keys: list_keys(),
            last_ticket_id: 0,
        }
    }

    /// Generates the operations of one batch, which uses each existing ticket of `lease` at most
    /// once. The `token` of an `Op::Update` is an offset from the ticket's current token.
    pub fn generate_ops(&mut self, lease: LeaseId, queues: &Queues) -> Vec<Op> {
        let mut own_tickets: Vec<_> = list_tickets(queues)
            .filter(|(_, info)| info.ticket.lease == lease)
            .collect();
        self.rng.shuffle(&mut own_tickets);
        let op_count = self.rng.usize(1..5);
        let generate = |_| {
            // This probability keeps the queues short enough that they are often empty.
            if self.rng.usize(..5) < own_tickets.len().min(4)
                && let Some((key, info)) = own_tickets.pop()
            {
                self.generate_ticket_op(key.clone(), info)
            } else {
                self.generate_queue_op(queues)
            }
        };
        (0..op_count).map(generate).collect()
    }

    /// Generates revocations for distinct tickets, and sometimes repeats the first.
    pub fn generate_revocations(&mut self) -> Vec<Revocation> {
        let mut revocations = Vec::new();
        for _ in 0..self.rng.usize(..3) {
            let (ticket, token) = (self.allocate_ticket_id(), self.rng.u64(1..1 << 52));
            revocations.push(Revocation { ticket, token });
        }
        revocations.extend(revocations.first().copied().filter(|_| self.rng.bool()));
        revocations
    }

    fn generate_ticket_op(&mut self, key: Key, info: &TicketInfo) -> Op {
        let (id, fixed_lease) = (info.ticket.id, self.choose_fixed_lease());
        match self.rng.u8(..10) {
            0 => Op::Poll {
                key,
                id,
                fixed_lease,
            },
            1 => {
                let entry = Entry {
                    key,
                    id,
                    rule: info.rule,
                    request_count: info.request_count,
                    at_head: self.rng.bool(),
                    payload: (!info.payload.is_empty()).then(|| info.payload.as_slice().into()),
                };
                Op::Enqueue { entry, fixed_lease }
            }
            2..4 => {
                let request_count = self.rng.u32(1..=info.request_count);
                let finished_count = u64::from(info.request_count - request_count);
                let (weight, token) = match info.rule.mode() {
                    // A downgrade.
                    Mode::Exclusive if request_count == 1 && self.rng.bool() => (1, 0),
                    Mode::Exclusive => (EXCLUSIVE_WEIGHT, finished_count),
                    _ => (request_count, 0),
                };
                Op::Update {
                    key,
                    id,
                    weight,
                    request_count,
                    token,
                }
            }
            _ => Op::Remove { key, id },
        }
    }

    fn generate_queue_op(&mut self, queues: &Queues) -> Op {
        self.rng.shuffle(&mut self.keys);
        let (key, fixed_lease) = (self.keys[0].clone(), self.choose_fixed_lease());
        let tickets = &queues[&key].tickets;
        let waiting = Vec::from_iter(tickets.iter().filter(|info| info.token == 0));
        match (self.rng.u8(..20), self.rng.choice(waiting)) {
            (0, _) => Op::List {
                key,
                limit: self.rng.u32(..5),
            },
            (1, _) => Op::CheckExists {
                preconditions: self.choose_preconditions(queues),
            },
            (2, _) => Op::Poll {
                key,
                id: self.allocate_ticket_id(),
                fixed_lease,
            },
            (3, _) => Op::Remove {
                key,
                id: self.allocate_ticket_id(),
            },
            (4..8, Some(waiter)) => Op::MoveToHead {
                preconditions: self.choose_preconditions(queues),
                key,
                ticket: waiter.ticket,
                requeue: (tickets.iter())
                    .filter(|info| info.token != 0 && self.rng.bool())
                    .map(|info| info.ticket)
                    .collect(),
            },
            (8..12, _) => {
                let keys = self.keys[..self.rng.usize(1..4)].to_vec();
                let entries = keys
                    .into_iter()
                    .map(|key| self.generate_entry(key, 1))
                    .collect();
                Op::TryGrant {
                    entries,
                    fixed_lease,
                }
            }
            _ => Op::Enqueue {
                entry: self.generate_entry(key, 4),
                fixed_lease,
            },
        }
    }

    fn generate_entry(&mut self, key: Key, max_request_count: u32) -> Entry {
        let group_size = self.rng.u32(1..=max_request_count);
        let (class, weight, limit, request_count) = match self.rng.u8(..8) {
            0..2 => (0, EXCLUSIVE_WEIGHT, 1, group_size),
            2..5 => (0, group_size, EXCLUSIVE_WEIGHT, group_size),
            // An upgrade.
            5 => (0, EXCLUSIVE_WEIGHT, 2, 1),
            _ => {
                let permit_count = self.rng.u32(1..4);
                (permit_count, 1, permit_count, 1)
            }
        };
        Entry {
            key,
            id: self.allocate_ticket_id(),
            rule: AdmissionRule {
                class,
                weight,
                limit,
            },
            request_count,
            at_head: self.rng.u8(..5) == 0,
            payload: self
                .rng
                .bool()
                .then(|| self.rng.u32(..).to_le_bytes().into()),
        }
    }

    /// Chooses up to two existing tickets, and sometimes replaces one with an unknown ticket.
    fn choose_preconditions(&mut self, queues: &Queues) -> Vec<(Key, TicketRef)> {
        let mut tickets: Vec<_> = list_tickets(queues)
            .map(|(key, info)| (key.clone(), info.ticket))
            .collect();
        self.rng.shuffle(&mut tickets);
        tickets.truncate(self.rng.usize(..3));
        if let Some((_, ticket)) = tickets.last_mut()
            && self.rng.u8(..4) == 0
        {
            ticket.id = self.allocate_ticket_id();
        }
        tickets
    }

    fn choose_fixed_lease(&mut self) -> Option<Duration> {
        (self.rng.u8(..4) == 0).then_some(self.fixed_lease)
    }

    fn allocate_ticket_id(&mut self) -> TicketId {
        self.last_ticket_id += 1;
        TicketId(self.last_ticket_id)
    }
}
