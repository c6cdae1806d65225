//! Needs a process of its own: it stalls the timer thread, which all clients of a process share.

use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hallpass::{Error, Guard, Locks, Loss};
use hallpass_conformance::support::with_timeout;
use hallpass_test_support::{RedisServer, TEST_TIMEOUT};
use tokio::time::sleep;

const LEASE: Duration = Duration::from_secs(4);

/// Blocks the timer thread until it is dropped.
struct TimerStall {
    _resume: mpsc::Sender<()>,
    _request: BoxFuture<'static, Result<Guard, Error>>,
}

struct BlockingWaker {
    stalled: mpsc::Sender<()>,
    resume: Mutex<mpsc::Receiver<()>>,
}

impl Wake for BlockingWaker {
    fn wake(self: Arc<Self>) {
        if std::thread::current().name() == Some("hallpass") {
            _ = self.stalled.send(());
            _ = self.resume.lock().unwrap().recv();
        }
    }
}

impl TimerStall {
    /// The timeout of a request for `busy_name` runs a waker that blocks. This thread runs no task
    /// meanwhile, so only the timer thread can fire that timeout.
    fn start(locks: &Locks, busy_name: &str) -> Self {
        let ((stalled, is_stalled), (_resume, resume)) = (mpsc::channel(), mpsc::channel());
        let resume = Mutex::new(resume);
        let waker = Waker::from(Arc::new(BlockingWaker { stalled, resume }));
        let request = locks.lock(busy_name).wait(Duration::from_secs(1));
        let mut _request = request.into_future().boxed();
        let poll = _request.poll_unpin(&mut Context::from_waker(&waker));
        assert!(poll.is_pending());
        is_stalled.recv_timeout(TEST_TIMEOUT).unwrap();
        Self { _resume, _request }
    }
}

#[tokio::test]
async fn renewals_continue_until_a_revocation_cannot_be_applied() {
    let server = RedisServer::start();
    let builder = Locks::builder(server.url() + "?redisson=true").max_lease(LEASE);
    let locks = builder.connect().await.unwrap();
    let guard = locks.lock("job").await.unwrap();
    let _stall = TimerStall::start(&locks, "job");

    sleep(LEASE * 3 / 2).await;
    assert!(guard.is_held());
    assert!(server.query::<bool>(&["EXISTS", "job"]));

    // The holder cannot be notified, so its deadline must stop moving.
    let inspector = locks.inspector();
    tokio::spawn(async move { inspector.revoke("job", None).await });
    assert_eq!(with_timeout(guard.lost()).await, Loss::Unrenewed);
}
