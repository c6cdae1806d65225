//! When a client removes the ticket of a hold that its caller does not release.

use std::panic::Location;
use std::time::Duration;

use hallpass_core::protocol::{Key, LeaseId, Op, Outcome, Revocation, TicketId};
use hallpass_core::{
    AcquireParams, Client, ClientEvent, LeaseTiming, LockSet, Mode, MonotonicTime, Name, RequestId,
    WaitPolicy,
};

const TIMING: LeaseTiming = LeaseTiming {
    lease_length: Duration::from_secs(1),
};
const TOKEN: u64 = 7;

/// A client with one held request.
struct HeldRequest {
    client: Client<()>,
    id: RequestId,
    ticket: TicketId,
}

fn time_from_millis(millis: u64) -> MonotonicTime {
    MonotonicTime::default() + Duration::from_millis(millis)
}

impl HeldRequest {
    fn acquire() -> Self {
        let mut client = Client::default();
        client.on_lease_opened(LeaseId(1));
        let params = AcquireParams {
            locks: &LockSet::new([(Name::new("a").unwrap(), Mode::Exclusive)]).unwrap(),
            parent: None,
            wait_policy: WaitPolicy::ThroughOutage,
            timeout: None,
            fixed_lease: None,
            label: None,
            site: Location::caller(),
        };
        let id = client.acquire(params, ()).unwrap();
        let batch = client.next_batch().unwrap();
        let [Op::Enqueue { entry, .. }] = batch.ops.as_slice() else {
            panic!("expected exactly one Enqueue: {batch:?}");
        };
        client.on_response(vec![Outcome::Granted { token: TOKEN }]);
        assert_eq!(client.drain_events().count(), 1);
        let ticket = entry.id;
        Self { client, id, ticket }
    }

    fn revoke_at(&mut self, now: MonotonicTime) {
        self.client.tick(now);
        let (ticket, token) = (self.ticket, TOKEN);
        assert!(self.client.revoke(Revocation { ticket, token }, TIMING));
    }

    fn expected_removal(&self) -> Vec<Op> {
        let key = Key::Lock(Name::new("a").unwrap());
        vec![Op::Remove {
            key,
            id: self.ticket,
        }]
    }

    #[track_caller]
    fn assert_removed_exactly_at(&mut self, expected: MonotonicTime) {
        self.client.tick(MonotonicTime(expected.0 - 1));
        assert_eq!(self.client.next_batch(), None);
        self.client.tick(expected);
        assert_eq!(
            self.client.next_batch().unwrap().ops,
            self.expected_removal()
        );
    }
}

/// The holder may have read the deadline of the renewal that returned the revocation.
#[test]
fn revoked_ticket_remains_after_the_deadline_of_the_latest_renewal() {
    let mut hold = HeldRequest::acquire();
    hold.revoke_at(time_from_millis(200));
    let stop_at = TIMING.renewal_validity(time_from_millis(200)).stop_at;
    hold.client.tick(stop_at);
    hold.assert_removed_exactly_at(stop_at + TIMING.safety_margin());
}

#[test]
fn safety_margin_of_a_revocation_starts_after_a_process_pause() {
    let mut hold = HeldRequest::acquire();
    hold.revoke_at(time_from_millis(200));
    hold.client.tick(time_from_millis(5000));
    hold.assert_removed_exactly_at(time_from_millis(5000) + TIMING.safety_margin());
}

#[test]
fn limit_hold_keeps_the_earliest_deadline_and_reports_the_end() {
    let mut hold = HeldRequest::acquire();
    hold.client.report_end(hold.id);
    hold.client.limit_hold(hold.id, time_from_millis(300));
    hold.client.limit_hold(hold.id, time_from_millis(400));
    hold.assert_removed_exactly_at(time_from_millis(300));
    let events: Vec<_> = hold.client.drain_events().collect();
    assert_eq!(events, [((), ClientEvent::Ended(hold.id))]);
}

#[test]
fn abandoned_lease_removes_held_tickets_and_unconfirmed_releases() {
    for is_released in [false, true] {
        let mut hold = HeldRequest::acquire();
        let mut last_batch_number = 1;
        if is_released {
            hold.client.release(hold.id);
            last_batch_number = hold.client.next_batch().unwrap().number;
        }
        let abandoned = hold.client.on_lease_lost();
        assert_eq!(abandoned.holders.len(), usize::from(!is_released));
        let [batch] = abandoned.batches.as_slice() else {
            panic!("expected exactly one batch: {abandoned:?}");
        };
        assert_eq!(batch.ops, hold.expected_removal());
        assert_eq!(
            (batch.number, batch.chained),
            (last_batch_number + 1, false)
        );
        assert!(hold.client.on_lease_lost().batches.is_empty());
    }
}
