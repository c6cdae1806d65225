//! The nested run's client. It requests its locks from the outermost run, and renews their
//! validity.

use std::fmt::Display;
use std::future::pending;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use hallpass::inspect::HoldIdentity;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::wire::{Channel, NestedRequest, NestedResponse};
use super::{Parent, socket};
use crate::acquire::{LockOptions, RELEASE_TIMEOUT, WaitPolicy};
use crate::clock::{MAX_SLEEP, now};
use crate::exit::{self, Failure};
use crate::stderr::log_line;
use crate::supervise::Hold;

/// How long after the wait deadline the outermost run may take to respond.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);
const RENEWALS_PER_GRACE: u32 = 4;

const NO_RESPONSE_MESSAGE: &str =
    "timed out waiting for a response from the outermost hallpass run";
const NOT_RENEWED_MESSAGE: &str =
    "the lease was not renewed in time: the store was unreachable, or a hallpass process paused";
const DISCONNECTED_MESSAGE: &str =
    "the outermost hallpass run was killed, or this one paused for too long";

/// A connection to the outermost run. The locks stay taken while any process has it open.
pub struct NestedClient {
    channel: Channel<NestedRequest, NestedResponse>,
    parent: Parent,
}

/// Locks that the outermost run holds for this one.
pub struct NestedGrant {
    /// This run's address, for runs nested in its command.
    pub as_parent: Parent,
    pub token: u64,
    pub grace: Duration,
    validity: watch::Sender<GrantValidity>,
}

/// How long a grant is valid. The times are readings of [`now`].
#[derive(Default)]
struct GrantValidity {
    held_until: Duration,
    stop_at: Duration,
    loss: Option<String>,
}

impl NestedClient {
    /// `None` if the outermost run has exited.
    pub async fn open(parent: Parent) -> io::Result<Option<Self>> {
        let channel = socket::connect(parent.socket).await?.map(Channel::new);
        Ok(channel.map(|channel| Self { channel, parent }))
    }

    /// A duplicate of the socket's descriptor, which keeps the locks held if this process dies.
    pub fn clone_keepalive_fd(&self) -> io::Result<OwnedFd> {
        self.channel.duplicate()
    }

    /// Identifies the outermost run's hold. `None` if that has ended.
    pub async fn fetch_identity(mut self) -> Option<HoldIdentity> {
        self.channel.send(NestedRequest::Identify).await;
        match self.channel.receive().await? {
            NestedResponse::Identity(identity) => identity,
            _ => None,
        }
    }

    /// Takes the locks. `None` if the parent ended first.
    pub async fn acquire(
        &mut self,
        options: &LockOptions,
        label: &str,
        wait_policy: WaitPolicy,
    ) -> Result<Option<NestedGrant>, Failure> {
        let request = NestedRequest::Acquire {
            parent: self.parent.hold,
            options: options.with_wait_policy(wait_policy),
            label: label.into(),
        };
        self.channel.send(request).await;
        let deadline = match wait_policy {
            WaitPolicy::NoWait => Instant::now().checked_add(RESPONSE_TIMEOUT),
            WaitPolicy::Until(deadline) => deadline.checked_add(RESPONSE_TIMEOUT),
            WaitPolicy::Forever => None,
        };
        match deadline {
            Some(deadline) => (timeout_at(deadline, self.wait_for_grant()).await)
                .map_err(|_| Failure::new(exit::UNAVAILABLE, NO_RESPONSE_MESSAGE))?,
            None => self.wait_for_grant().await,
        }
    }

    async fn wait_for_grant(&mut self) -> Result<Option<NestedGrant>, Failure> {
        loop {
            match self.channel.receive().await {
                Some(NestedResponse::Waiting(message)) => log_line!("{message}"),
                Some(NestedResponse::Rejected(failure)) => return Err(failure),
                Some(NestedResponse::Granted { hold, token, grace }) => {
                    let validity = self.renew().await;
                    return Ok(Some(NestedGrant {
                        as_parent: Parent {
                            hold,
                            ..self.parent
                        },
                        token,
                        grace,
                        validity: watch::Sender::new(validity),
                    }));
                }
                _ => return Ok(None),
            }
        }
    }

    /// Renews `grant` periodically, and applies a loss to it.
    pub async fn maintain(&mut self, grant: &NestedGrant) -> ! {
        while grant.is_held() {
            let latest = tokio::select! {
                biased;
                response = self.channel.receive() => GrantValidity::from_response(response, now()),
                () = sleep(grant.grace / RENEWALS_PER_GRACE) => self.renew().await,
            };
            grant.update(latest);
        }
        // If the outermost run exits, the grace period ends immediately.
        while self.channel.receive().await.is_some() {}
        grant.update(GrantValidity::from_response(None, now()));
        pending().await
    }

    async fn renew(&mut self) -> GrantValidity {
        let sent_at = now();
        self.channel.send(NestedRequest::Renew).await;
        GrantValidity::from_response(self.channel.receive().await, sent_at)
    }

    /// Releases the locks or cancels the request. The error is the reason that this is unconfirmed.
    pub async fn release(mut self) -> Result<(), String> {
        self.channel.send(NestedRequest::Release).await;
        let released = async {
            loop {
                match self.channel.receive().await {
                    Some(NestedResponse::Released(outcome)) => return outcome,
                    Some(_) => {}
                    None => return Err(DISCONNECTED_MESSAGE.into()),
                }
            }
        };
        let outcome = timeout(RELEASE_TIMEOUT, released).await;
        outcome.unwrap_or_else(|_| Err(NO_RESPONSE_MESSAGE.into()))
    }
}

impl GrantValidity {
    fn from_response(response: Option<NestedResponse>, since: Duration) -> Self {
        let (held_for, stop_within, loss) = match response {
            Some(NestedResponse::Renewed {
                held_for,
                stop_within,
            }) => (held_for, stop_within, None),
            Some(NestedResponse::Lost {
                reason,
                stop_within,
            }) => (Duration::ZERO, stop_within, Some(reason)),
            _ => (
                Duration::ZERO,
                Duration::ZERO,
                Some(DISCONNECTED_MESSAGE.into()),
            ),
        };
        Self {
            held_until: since.saturating_add(held_for),
            stop_at: since.saturating_add(stop_within),
            loss,
        }
    }

    fn is_held(&self) -> bool {
        self.loss.is_none() && now() < self.held_until
    }
}

impl NestedGrant {
    /// A loss can only move `stop_at` earlier. A renewal that arrives after `held_until` is
    /// ignored.
    fn update(&self, latest: GrantValidity) {
        self.validity.send_modify(|validity| match latest.loss {
            Some(reason) => {
                validity.stop_at = validity.stop_at.min(latest.stop_at);
                validity.loss.get_or_insert(reason);
            }
            None if validity.is_held() => *validity = latest,
            None => {}
        });
    }
}

impl Hold for NestedGrant {
    fn is_held(&self) -> bool {
        self.validity.borrow().is_held()
    }

    async fn lost(&self) -> impl Display {
        let mut changes = self.validity.subscribe();
        while self.is_held() {
            let remaining_time = changes.borrow().held_until.saturating_sub(now());
            let _ = timeout(remaining_time.min(MAX_SLEEP), changes.changed()).await;
        }
        let loss = changes.borrow().loss.clone();
        loss.unwrap_or_else(|| NOT_RENEWED_MESSAGE.into())
    }

    fn grace_left(&self) -> Duration {
        self.validity.borrow().stop_at.saturating_sub(now())
    }
}
