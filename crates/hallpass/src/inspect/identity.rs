//! Whether another process's hold is in this store and namespace, however their URLs are spelled.

use hallpass_core::protocol::{LeaseId, TicketInfo};
use serde::{Deserialize, Serialize};

use super::Inspector;
use crate::{Error, Held, Name};

/// A name and the lease that holds it. Lease ids are random 64-bit numbers, so the pair occurs in
/// one namespace of one store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HoldIdentity {
    name: Name,
    lease: LeaseId,
}

impl Held {
    /// `None` once the hold is over.
    #[doc(hidden)]
    pub fn identity(&self) -> Option<HoldIdentity> {
        let locks = self.client.read_core(|core| core.get_locks(self.id));
        let (name, _) = locks.into_iter().next()?;
        let lease = self.lease().id();
        Some(HoldIdentity { name, lease })
    }
}

impl Inspector {
    /// Whether `hold` is in this namespace. It takes no lease and starts no quarantine.
    #[doc(hidden)]
    pub async fn contains_hold(&self, hold: &HoldIdentity) -> Result<bool, Error> {
        let has_lease =
            |tickets: &[TicketInfo]| tickets.iter().any(|it| it.ticket.lease == hold.lease);
        // Holders come before waiters, whose token is 0.
        let has_waiter = |tickets: &[TicketInfo]| tickets.last().is_some_and(|it| it.token == 0);
        let should_stop = |tickets: &[TicketInfo]| has_lease(tickets) || has_waiter(tickets);
        let (queue, _) = self.read_queue(&hold.name, should_stop).await?;
        Ok(has_lease(&queue.tickets))
    }
}
