use hallpass_core::Name;
use hallpass_core::protocol::{Key, Op};

use super::api::messages::KeyValue;
use super::liveness::{CheckPurpose, LeaseStates};
use super::records::{KeyLayout, StoredHeader, StoredLease, StoredQueue};
use super::working_set::{CachedQueue, WorkingSet};
use crate::fuzz::round_trip;
use crate::store::{GrantNotification, InspectQuery, Revocation, StoreError};

/// Decodes `bytes` as a key, as each record type and as notifications. A valid queue is also run
/// through the queue engine.
pub fn etcd(bytes: &[u8]) {
    let keys = KeyLayout::new("a");
    let key = [keys.prefix.as_bytes(), bytes].concat();
    let _ = (keys.parse_lease_key(&key), keys.parse_queue_key(&key));
    round_trip::<StoredLease>(bytes);
    round_trip::<Revocation>(bytes);
    round_trip::<Vec<GrantNotification>>(bytes);
    round_trip::<StoredQueue>(bytes);
    let record = KeyValue {
        value: bytes.into(),
        ..KeyValue::default()
    };
    let _ = StoredHeader::decode(&record);
    let _ = drain_queue(&record);
}

/// Removes the tickets one by one.
fn drain_queue(record: &KeyValue) -> Result<(), StoreError> {
    let (mut cached, lease_states) = (CachedQueue::default(), LeaseStates::new());
    cached.refresh(Some(record))?;
    let name = Name::new("a").expect("a name");
    let key = Key::Lock(name.clone());
    while let Some(first) = cached.contents.tickets.first() {
        let mut working_set = WorkingSet::new(&lease_states, CheckPurpose::Apply);
        working_set.load_queue(&key, &cached)?;
        let (name, from) = (name.clone(), None);
        working_set.inspect(&InspectQuery::Name { name, from })?;
        let remove = Op::Remove {
            key: key.clone(),
            id: first.ticket.id,
        };
        let output =
            working_set.apply(first.ticket.lease, &[remove], cached.contents.last_token)?;
        let (last_token, tickets) = (output.last_token, working_set.export_tickets(&key)?);
        assert!(tickets.len() < cached.contents.tickets.len());
        cached.replace(
            0,
            StoredQueue {
                last_token,
                tickets,
            },
        );
    }
    Ok(())
}
