//! Temporary stores, all with default settings.

use std::any::Any;
use std::time::{Duration, Instant};

use anyhow::Result;
use hallpass_test_support::{EtcdCluster, Proxy, RedisServer};

/// The proxy's timer rounds this up to about a millisecond.
const DELAY: Duration = Duration::from_micros(500);

pub type StartStore = fn() -> Result<Store>;

pub struct Store {
    pub url: String,
    /// Text to print below the results.
    pub footnote: Option<String>,
    _owned: Box<dyn Any>,
}

impl Store {
    fn new(url: String, owned: impl Any) -> Self {
        Self {
            url,
            footnote: None,
            _owned: Box::new(owned),
        }
    }

    pub fn spans_processes(&self) -> bool {
        self.url != "memory:"
    }
}

pub fn memory() -> Result<Store> {
    Ok(Store::new("memory:".into(), ()))
}

/// On the same file system as bare `local`.
pub fn local() -> Result<Store> {
    let dir = tempfile::tempdir_in("/dev/shm")?;
    Ok(Store::new(format!("local:{}", dir.path().display()), dir))
}

pub fn redis() -> Result<Store> {
    let server = RedisServer::start();
    Ok(Store::new(server.url(), server))
}

pub fn redis_with_tls() -> Result<Store> {
    let server = RedisServer::builder().tls().start();
    let ca_file = server.certificates().ca_file.display();
    let url = format!("{}?ca_file={ca_file}", server.url());
    Ok(Store::new(url, server))
}

pub fn delayed_redis() -> Result<Store> {
    let server = RedisServer::start();
    let proxy = Proxy::start(server.port());
    proxy.delay_requests(DELAY);
    let mut connection = redis::Client::open(proxy.url())?.get_connection()?;
    let ping = measure_median(101, || Ok(redis::cmd("PING").exec(&mut connection)?))?;
    let mut store = Store::new(proxy.url(), (proxy, server));
    store.footnote = Some(format!("A `PING` to the delayed Redis takes {ping:.1?}."));
    Ok(store)
}

/// Three members with fsync enabled.
pub fn etcd() -> Result<Store> {
    let cluster = EtcdCluster::builder().three_members().durable().start();
    Ok(Store::new(cluster.url(), cluster))
}

pub fn measure_median(runs: usize, mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
    let mut times = Vec::new();
    for _ in 0..runs {
        let start = Instant::now();
        work()?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[runs / 2])
}
