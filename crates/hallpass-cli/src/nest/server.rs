//! The outermost run's server. It acquires and holds the locks of nested runs.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::pin::pin;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hallpass::{Error, Guard, Held, Locks};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::Parent;
use super::socket::Listener;
use super::wire::{NestedRequest, NestedResponse};
use crate::acquire::{self, LockOptions};

type Channel = super::wire::Channel<NestedResponse, NestedRequest>;

const OUTERMOST_HOLD_ID: u64 = 0;

pub struct NestingServer(Listener);

impl NestingServer {
    pub fn bind() -> io::Result<Self> {
        Listener::bind().map(Self)
    }

    /// This run's address, for runs nested in its command.
    pub fn as_parent(&self) -> Parent {
        Parent {
            socket: self.0.id,
            hold: OUTERMOST_HOLD_ID,
        }
    }

    /// Serves the runs nested in `held` while `command` runs. Then it stops the remaining ones, and
    /// returns once their commands have exited.
    pub async fn serve<T>(self, locks: &Locks, held: &Held, command: impl Future<Output = T>) -> T {
        let outermost = RunHold {
            held: held.clone(),
            ended: CancellationToken::new(),
        };
        let nested_runs = NestedRuns {
            locks,
            holds: RefCell::new([(OUTERMOST_HOLD_ID, outermost.clone())].into()),
            last_id: Cell::new(OUTERMOST_HOLD_ID),
            ended: &outermost.ended,
        };
        let mut runs = FuturesUnordered::new();
        let mut command = pin!(command);
        let output = loop {
            tokio::select! {
                biased;
                output = &mut command => break output,
                Some(()) = runs.next() => {}
                stream = self.0.accept() => {
                    runs.push(nested_runs.handle_connection(Channel::new(stream)));
                }
            }
        };
        drop(self);
        outermost.ended.cancel();
        runs.collect::<()>().await;
        output
    }
}

/// The locks of one run.
#[derive(Clone)]
struct RunHold {
    held: Held,
    /// Cancelled when the command of this run or of an enclosing run has exited.
    ended: CancellationToken,
}

struct NestedRuns<'a> {
    locks: &'a Locks,
    holds: RefCell<HashMap<u64, RunHold>>,
    last_id: Cell<u64>,
    ended: &'a CancellationToken,
}

impl NestedRuns<'_> {
    /// Handles one nested run's connection, from its request to its release.
    async fn handle_connection(&self, mut channel: Channel) {
        let request = self.ended.run_until_cancelled(channel.receive()).await;
        if let Some(Some(NestedRequest::Identify)) = request {
            let identity = self.holds.borrow()[&OUTERMOST_HOLD_ID].held.identity();
            return channel.send(NestedResponse::Identity(identity)).await;
        }
        let Some(Some(NestedRequest::Acquire {
            parent,
            options,
            label,
        })) = request
        else {
            return;
        };
        let Some(parent) = self.holds.borrow().get(&parent).cloned() else {
            return channel.send(NestedResponse::Orphaned).await;
        };
        let guard = match self.acquire(&mut channel, &parent, &options, &label).await {
            Ok(guard) => guard,
            Err(response) => return channel.send(response).await,
        };

        let id = self.last_id.get() + 1;
        self.last_id.set(id);
        let hold = RunHold {
            held: guard.held().clone(),
            ended: parent.ended.child_token(),
        };
        self.holds.borrow_mut().insert(id, hold.clone());
        let granted = NestedResponse::Granted {
            hold: id,
            token: guard.token(),
            grace: self.locks.grace(),
        };
        channel.send(granted).await;
        self.serve_renewals(&mut channel, &hold).await;

        self.holds.borrow_mut().remove(&id);
        hold.ended.cancel();
        let released = acquire::release(guard).await;
        channel.send(NestedResponse::Released(released)).await;
    }

    async fn acquire(
        &self,
        channel: &mut Channel,
        parent: &RunHold,
        options: &LockOptions,
        label: &str,
    ) -> Result<Guard, NestedResponse> {
        let (message_sender, mut message_receiver) = mpsc::unbounded_channel();
        let on_wait = |message| drop(message_sender.send(message));
        let wait_policy = options.wait_policy(Instant::now());
        let acquiring =
            options.acquire(self.locks, Some(&parent.held), label, wait_policy, on_wait);
        let mut acquiring = pin!(acquiring);
        loop {
            tokio::select! {
                biased;
                () = parent.ended.cancelled() => return Err(NestedResponse::Orphaned),
                loss = parent.held.lost() => {
                    return Err(NestedResponse::Rejected(Error::Lost(loss).into()));
                }
                _ = channel.receive() => return Err(NestedResponse::Released(Ok(()))),
                outcome = &mut acquiring => return outcome.map_err(NestedResponse::Rejected),
                Some(message) = message_receiver.recv() => {
                    channel.send(NestedResponse::Waiting(message)).await;
                }
            }
        }
    }

    /// Responds to renewals and reports a loss. Returns once the nested command has exited: the run
    /// sends `Release`, or it and its helper processes close the socket, or its deadline passes.
    async fn serve_renewals(&self, channel: &mut Channel, RunHold { held, ended }: &RunHold) {
        let grace = self.locks.grace();
        // Time for the watchdog's SIGKILL to take effect. It equals the time between the end of a
        // store lease's grace period and its expiry.
        let kill_delay = grace / 4;
        let mut exit_deadline = Instant::now() + held.grace_left() + kill_delay;
        let mut lost = false;
        loop {
            let response = tokio::select! {
                biased;
                loss = held.lost(), if !lost => NestedResponse::Lost {
                    reason: loss.to_string(),
                    stop_within: held.grace_left(),
                },
                () = ended.cancelled(), if !lost => NestedResponse::Lost {
                    reason: "the run that it is nested in has ended".into(),
                    stop_within: held.grace_left().min(grace),
                },
                request = channel.receive() => match request {
                    Some(NestedRequest::Renew) if lost => continue,
                    Some(NestedRequest::Renew) => {
                        let (held_for, stop_within) = (held.time_left(), held.grace_left());
                        exit_deadline = exit_deadline.max(Instant::now() + stop_within + kill_delay);
                        NestedResponse::Renewed { held_for, stop_within }
                    }
                    _ => return,
                },
                () = sleep_until(exit_deadline) => return,
            };
            lost |= matches!(response, NestedResponse::Lost { .. });
            channel.send(response).await;
        }
    }
}
