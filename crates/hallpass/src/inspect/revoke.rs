//! Revokes holds. The store only forwards a revocation to the holder's client, and it can be lost,
//! so it is sent again until the hold has ended.

use std::collections::HashSet;
use std::time::Duration;

use hallpass_core::protocol::TicketInfo;
use tokio::time::{Instant, sleep};

use super::{Inspector, State};
use crate::store::{Revocation, StoreError};
use crate::{Error, Holder, Name};

const RESEND_INTERVAL: Duration = Duration::from_millis(250);
/// Within one lease a holder receives the revocation or expires. One that ignores it expires after
/// a second lease.
const TIMEOUT_LEASES: u32 = 2;

/// The result of [`Inspector::revoke`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub enum Revoked {
    /// The revoked holds, which have all been released or have expired.
    Ended(Vec<Holder>),
    /// Nobody held the name. Nothing was changed.
    NotHeld,
    /// None of these holders has the token. Nothing was changed.
    WrongToken(Vec<Holder>),
    /// These holds were revoked, and were still listed after two leases. A request for several
    /// names is listed as a holder of some while it waits for the rest, and has no hold to revoke
    /// yet.
    StillHeld(Vec<Holder>),
}

/// The granted tickets of a queue.
struct GrantedTickets {
    tickets: Vec<TicketInfo>,
    /// False if concurrent changes prevented a complete read.
    is_complete: bool,
    state: State,
    max_lease: Duration,
}

impl Inspector {
    /// Ends the hold on `name` that has `token`, or with `None` all that it has now, and waits
    /// until they are gone, for twice `max_lease` or to the end of a quarantine.
    ///
    /// A holder gets [`Loss::Revoked`](crate::Loss::Revoked). The name is granted again only when
    /// the holder releases it, or after a lease. Later holders are not affected.
    ///
    /// # Cancel safety
    ///
    /// After a dropped future or an error, the revocation may or may not have been delivered.
    pub async fn revoke(
        &self,
        name: impl AsRef<str>,
        token: Option<u64>,
    ) -> Result<Revoked, Error> {
        let name = Name::new(name.as_ref())?;
        let granted = self.read_granted(&name).await?;
        let matches = |info: &TicketInfo| token.is_none_or(|token| token == info.token);
        let (targets, others): (Vec<_>, Vec<_>) = granted.tickets.into_iter().partition(matches);
        if targets.is_empty() {
            return Ok(match others.is_empty() {
                true => Revoked::NotHeld,
                false => Revoked::WrongToken(to_holders(others)),
            });
        }
        let deadline = Instant::now() + TIMEOUT_LEASES * granted.max_lease;
        let mut remaining = targets.clone();
        loop {
            let round = self.revoke_and_poll(&name, &mut remaining).await;
            let is_past_deadline = Instant::now() >= deadline;
            match round {
                Ok(state) if remaining.is_empty() => {
                    // After data loss, holders that the store no longer lists may still be running.
                    match state {
                        State::Open => {}
                        State::Quarantined(quarantine) => sleep(quarantine.left).await,
                        State::Unopened(_) => sleep(granted.max_lease).await,
                    }
                    return Ok(Revoked::Ended(to_holders(targets)));
                }
                Ok(_) if is_past_deadline => return Ok(Revoked::StillHeld(to_holders(remaining))),
                Ok(_) => {}
                Err(error) if error.is_retryable() && !is_past_deadline => {
                    sleep(RESEND_INTERVAL).await
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Sends the revocations, waits, and keeps in `remaining` the holds that still exist.
    async fn revoke_and_poll(
        &self,
        name: &Name,
        remaining: &mut Vec<TicketInfo>,
    ) -> Result<State, StoreError> {
        for info in remaining.iter() {
            let (lease, ticket, token) = (info.ticket.lease, info.ticket.id, info.token);
            let revocation = Revocation { ticket, token };
            self.call(|connection| async move { connection.revoke(lease, revocation).await })
                .await?;
        }
        sleep(RESEND_INTERVAL).await;
        let granted = self.read_granted(name).await?;
        if granted.is_complete {
            let hold = |info: &TicketInfo| (info.ticket, info.token);
            let revoked: HashSet<_> = remaining.iter().map(hold).collect();
            *remaining = granted.tickets;
            remaining.retain(|info| revoked.contains(&hold(info)));
        }
        Ok(granted.state)
    }

    async fn read_granted(&self, name: &Name) -> Result<GrantedTickets, StoreError> {
        let has_reached_waiters =
            |read: &[TicketInfo]| read.last().is_some_and(|info| info.token == 0);
        let (mut queue, result) = self.read_queue(name, has_reached_waiters).await?;
        let is_complete = queue.rest.is_none() || has_reached_waiters(&queue.tickets);
        queue.tickets.retain(|info| info.token != 0);
        Ok(GrantedTickets {
            tickets: queue.tickets,
            is_complete,
            state: result.state,
            max_lease: result.max_lease.unwrap_or(self.0.max_lease),
        })
    }
}

fn to_holders(tickets: Vec<TicketInfo>) -> Vec<Holder> {
    tickets.into_iter().filter_map(Holder::of).collect()
}
