//! Wakes a waiting request when a Redisson client releases its name.
//!
//! A waiter also polls, so a failed or lost subscription costs only time.

use std::sync::Arc;

use futures_util::StreamExt;
use hallpass_core::Name;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};

use crate::store::Epoch;
use crate::store::redisson::EntryStore;

enum Command {
    /// Keeps a clone of the subscription until it is done, so that `Unsubscribe` comes later.
    Subscribe(Subscription, oneshot::Sender<()>),
    /// Unsubscribes, unless another request still waits for the name.
    Unsubscribe(Epoch, Name),
}

pub(super) struct Subscriptions {
    store: Arc<dyn EntryStore>,
    commands: mpsc::UnboundedSender<Command>,
    /// Taken by [`run`](Self::run).
    receiver: Mutex<Option<mpsc::UnboundedReceiver<Command>>>,
}

/// One request's interest in one name.
#[derive(Clone)]
pub(super) struct Subscription {
    commands: mpsc::UnboundedSender<Command>,
    epoch: Epoch,
    name: Name,
    /// `None` only during the drop.
    signal: Option<watch::Receiver<()>>,
}

impl Subscriptions {
    pub fn new(store: Arc<dyn EntryStore>) -> Self {
        let (commands, receiver) = mpsc::unbounded_channel();
        Self {
            store,
            commands,
            receiver: Mutex::new(Some(receiver)),
        }
    }

    /// The server is told at [`Subscription::activate`].
    pub fn create(&self, epoch: Epoch, name: Name) -> Subscription {
        Subscription {
            commands: self.commands.clone(),
            signal: Some(self.store.release_signals().subscribe(&name)),
            epoch,
            name,
        }
    }

    pub fn run(&self) -> impl Future<Output = ()> + use<> {
        let mut receiver = self.receiver.lock().take().expect("the task starts once");
        let store = self.store.clone();
        let commands = futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx));
        commands.for_each_concurrent(None, move |command| execute(store.clone(), command))
    }
}

async fn execute(store: Arc<dyn EntryStore>, command: Command) {
    match &command {
        Command::Subscribe(subscription, _done) => {
            _ = (store.set_subscribed(subscription.epoch, &subscription.name, true)).await;
        }
        Command::Unsubscribe(epoch, name) if store.release_signals().remove_if_unused(name) => {
            _ = store.set_subscribed(*epoch, name, false).await;
        }
        Command::Unsubscribe(..) => {}
    }
}

impl Subscription {
    pub fn is_for(&self, epoch: Epoch, name: &Name) -> bool {
        self.epoch == epoch && self.name == *name
    }

    /// Subscribes on the server. It can be repeated, as after a lost connection.
    pub async fn activate(&self) {
        let (done, is_done) = oneshot::channel();
        _ = self.commands.send(Command::Subscribe(self.clone(), done));
        _ = is_done.await;
    }

    pub async fn wait_for_release(&mut self) {
        if let Some(signal) = &mut self.signal {
            _ = signal.changed().await;
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.signal = None;
        _ = (self.commands).send(Command::Unsubscribe(self.epoch, self.name.clone()));
    }
}
