//! Clients that keep locking on any store while a test injects faults. Every call blocks.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use hallpass::Locks;
use hallpass_test_support::{History, TEST_TIMEOUT};
use tokio::runtime::Runtime;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::recorder::{LockSpec, Recorder};

const CLIENTS_PER_URL: usize = 2;
const PROBE_INTERVAL: Duration = Duration::from_millis(200);

/// Each client takes short exclusive and shared holds on contended names. It also probes a name of
/// its own, which shows when locking is available to it.
pub struct Workload {
    runtime: Runtime,
    recorder: Arc<Recorder>,
    lease: Duration,
    clients: Vec<Client>,
    new_client_count: AtomicUsize,
    should_stop: Arc<AtomicBool>,
    tasks: Vec<JoinHandle<()>>,
}

#[derive(Clone)]
struct Client {
    number: usize,
    url: String,
    locks: Locks,
}

impl Client {
    fn build_spec(&self, name: String, is_shared: bool) -> LockSpec {
        LockSpec {
            client: self.number,
            locks: self.locks.clone(),
            name,
            is_shared,
        }
    }

    fn probe_name(&self) -> String {
        format!("probe {}", self.number)
    }

    fn long_name(&self) -> String {
        format!("long {}", self.number)
    }
}

impl Workload {
    /// Connects two clients to each URL, with `lease` as `max_lease`. All lead to one store.
    pub fn start(urls: &[&str], lease: Duration) -> Self {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let mut workload = Self {
            runtime: runtime.worker_threads(1).enable_all().build().unwrap(),
            recorder: Arc::new(Recorder::new()),
            lease,
            clients: Vec::new(),
            new_client_count: AtomicUsize::new(0),
            should_stop: Arc::default(),
            tasks: Vec::new(),
        };
        let urls = urls.iter().flat_map(|&url| [url; CLIENTS_PER_URL]);
        let clients = urls.enumerate().map(|(number, url)| async move {
            let locks = Locks::builder(url).max_lease(lease).connect().await;
            let (url, locks) = (url.into(), locks.unwrap());
            Client { number, url, locks }
        });
        workload.clients = workload.wait("the clients connect", join_all(clients));
        for client in workload.clients.clone() {
            let probe = client.build_spec(client.probe_name(), false);
            workload.repeat(move || (probe.clone(), Duration::ZERO, PROBE_INTERVAL));
            workload.repeat(move || {
                let name = format!("short {}", fastrand::u8(..2));
                let [hold, pause] = [100, 300].map(|it| Duration::from_millis(fastrand::u64(..it)));
                (client.build_spec(name, fastrand::bool()), hold, pause)
            });
        }
        workload
    }

    /// `next` returns a lock to request, how long to hold it, and how long to pause afterwards.
    fn repeat(&mut self, next: impl Fn() -> (LockSpec, Duration, Duration) + Send + 'static) {
        let (recorder, should_stop) = (self.recorder.clone(), self.should_stop.clone());
        self.tasks.push(self.runtime.spawn(async move {
            while !should_stop.load(SeqCst) {
                let (spec, hold, pause) = next();
                recorder.hold(&spec, || sleep(hold)).await;
                sleep(pause).await;
            }
        }));
    }

    /// Blocks on `future`. A timeout reports the first violation, which is the likely cause.
    #[track_caller]
    fn wait<T>(&self, description: &str, future: impl Future<Output = T>) -> T {
        let timeout = TEST_TIMEOUT + 4 * self.lease;
        let bounded = async { tokio::time::timeout(timeout, future).await };
        let Ok(output) = self.runtime.block_on(bounded) else {
            let violation = self.history().find_violations().into_iter().next();
            let errors = self.recorder.unexpected_errors.lock().unwrap().pop();
            panic!(
                "timed out waiting until {description}; violation: {violation:?}; error: {errors:?}"
            );
        };
        output
    }

    fn history(&self) -> History {
        self.recorder.history.lock().unwrap().clone()
    }

    /// Makes each client acquire its long name and keep it, every second client in shared mode. All
    /// the other clients queue for that name.
    #[track_caller]
    pub fn start_long_holds(&self) -> LongHolds<'_> {
        self.start_long_holds_for(self.clients.iter())
    }

    /// Like [`Self::start_long_holds`], but only the clients of `url` hold. The other clients may
    /// be unable to lock.
    #[track_caller]
    pub fn start_long_holds_via(&self, url: &str) -> LongHolds<'_> {
        self.start_long_holds_for(self.clients.iter().filter(|client| client.url == url))
    }

    #[track_caller]
    fn start_long_holds_for<'a>(
        &'a self,
        holders: impl Iterator<Item = &'a Client>,
    ) -> LongHolds<'a> {
        let mut long_holds = LongHolds {
            workload: self,
            should_stop: watch::Sender::new(false),
            holders: Vec::new(),
            other_clients: Vec::new(),
        };
        for holder in holders {
            let (name, recorder) = (holder.long_name(), self.recorder.clone());
            let spec = holder.build_spec(name.clone(), holder.number % 2 == 1);
            let (granted_sender, granted_receiver) = oneshot::channel();
            let mut should_stop = long_holds.should_stop.subscribe();
            let task = self.runtime.spawn(async move {
                let work = || {
                    let _ = granted_sender.send(());
                    async move { drop(should_stop.wait_for(|&it| it).await) }
                };
                recorder.hold(&spec, work).await
            });
            self.wait("a client has its long hold", granted_receiver)
                .unwrap();
            for other_client in self.clients.iter().filter(|it| it.number != holder.number) {
                let request = acquire_once(
                    self.recorder.clone(),
                    other_client.build_spec(name.clone(), false),
                );
                long_holds.other_clients.push(self.runtime.spawn(request));
            }
            long_holds.holders.push((name, task));
        }
        long_holds
    }

    /// Waits until every client is granted a lock on a lease that was confirmed after `fault`.
    /// Returns the longest time since just before the fault in which a client got no grant.
    #[track_caller]
    pub fn wait_until_resumed(&self, fault: Instant) -> Duration {
        self.wait_for_grants(self.clients.iter(), fault)
    }

    /// Like [`wait_until_resumed`](Self::wait_until_resumed), for the clients of `url` alone.
    #[track_caller]
    pub fn wait_until_resumed_through(&self, url: &str, fault: Instant) -> Duration {
        self.wait_for_grants(self.clients.iter().filter(|it| it.url == url), fault)
    }

    #[track_caller]
    fn wait_for_grants<'a>(
        &self,
        clients: impl Iterator<Item = &'a Client> + Clone,
        fault: Instant,
    ) -> Duration {
        let fault = self.recorder.time_of(fault);
        let after = self.recorder.now().max(fault + self.lease);
        let get_downtime = |client: &Client| {
            let (name, history) = (client.probe_name(), self.recorder.history.lock().unwrap());
            let grants = history.holds.iter().rev().filter(|hold| hold.name == name);
            let mut grants = grants.map(|hold| hold.from);
            let mut later = grants.next().filter(|&last| last > after)?;
            let mut longest = Duration::ZERO;
            for grant in grants {
                longest = longest.max(later - grant);
                later = grant;
                if grant < fault {
                    break;
                }
            }
            Some(longest)
        };
        self.wait("the clients lock again", async {
            loop {
                let downtimes: Option<Vec<_>> = clients.clone().map(get_downtime).collect();
                match downtimes {
                    Some(downtimes) => return downtimes.into_iter().max().unwrap(),
                    None => sleep(PROBE_INTERVAL).await,
                }
            }
        })
    }

    /// Waits for every request to end. Panics if one failed with any error but `Unavailable`.
    #[track_caller]
    pub fn finish(mut self) -> History {
        self.should_stop.store(true, SeqCst);
        let tasks = join_all(std::mem::take(&mut self.tasks));
        for ended in self.wait("every request is granted", tasks) {
            ended.unwrap();
        }
        let errors = self.recorder.unexpected_errors.lock().unwrap().clone();
        assert!(errors.is_empty(), "unexpected errors: {errors:?}");
        self.history()
    }
}

async fn acquire_once(recorder: Arc<Recorder>, spec: LockSpec) {
    recorder.hold(&spec, || async {}).await;
}

/// Long holds, each with other clients in its wait queue.
#[must_use]
pub struct LongHolds<'a> {
    workload: &'a Workload,
    should_stop: watch::Sender<bool>,
    holders: Vec<(String, JoinHandle<bool>)>,
    other_clients: Vec<JoinHandle<()>>,
}

/// A client that has begun to connect.
pub struct NewClient<'a>(&'a Workload, oneshot::Receiver<()>);

impl<'a> LongHolds<'a> {
    /// Starts a client with no previous connection to the store, which requests all the long names.
    pub fn add_new_client(&mut self, url: &str) -> NewClient<'a> {
        let workload = self.workload;
        let number = workload.clients.len() + workload.new_client_count.fetch_add(1, SeqCst);
        let (url, recorder) = (url.to_owned(), workload.recorder.clone());
        let builder = Locks::builder(&url).max_lease(workload.lease);
        let names: Vec<_> = self.holders.iter().map(|it| it.0.clone()).collect();
        let (done_sender, done_receiver) = oneshot::channel();
        self.other_clients.push(workload.runtime.spawn(async move {
            let locks = loop {
                match builder.clone().connect().await {
                    Ok(locks) => break locks,
                    Err(_) => sleep(PROBE_INTERVAL).await,
                }
            };
            let client = Client { number, url, locks };
            let specs = names.into_iter().map(|name| client.build_spec(name, false));
            join_all(specs.map(|spec| acquire_once(recorder.clone(), spec))).await;
            let _ = done_sender.send(());
        }));
        NewClient(workload, done_receiver)
    }

    /// Releases the long holds, and waits until every waiter was granted. Returns the number of
    /// long holds that were lost.
    #[track_caller]
    pub fn end(self) -> usize {
        self.should_stop.send_replace(true);
        let holders = join_all(self.holders.into_iter().map(|it| it.1));
        let all = async { tokio::join!(holders, join_all(self.other_clients)) };
        let (kept, other_clients) = self.workload.wait("every waiter is granted", all);
        other_clients.into_iter().for_each(Result::unwrap);
        kept.into_iter().map(|it| usize::from(!it.unwrap())).sum()
    }
}

impl NewClient<'_> {
    /// Waits until it has held each long name, which requires that their holders have ended.
    #[track_caller]
    pub fn wait_until_granted(self) {
        self.0.wait("the new client is granted", self.1).unwrap();
    }
}
