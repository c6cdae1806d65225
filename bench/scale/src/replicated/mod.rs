//! Throughput on replicated stores, each compared with a baseline.

mod lock_service;
mod trial;

use std::time::Duration;

use anyhow::{Result, ensure};
use hallpass::Locks;
use hallpass_test_support::{EtcdCluster, RedisServer, ReplicatedRedis};
use tokio::runtime::Runtime;

use self::lock_service::Session;
use self::trial::{Contender, Names, TASKS};
use crate::report::{Report, Row, format_number, format_results, format_table, format_targets};

const TRIAL_DURATION: Duration = Duration::from_millis(1500);
const ROUNDS: usize = 7;
const WORKLOADS: [(&str, Names); 2] = [
    ("distinct names", Names::Distinct),
    ("one name", Names::One),
];

const PLAIN: &str = "Redis, plain URL";
const SENTINEL: &str = "Redis, Sentinel";
const CLUSTER: &str = "Redis Cluster";
const ETCD: &str = "etcd";
const LOCK_SERVICE: &str = "etcd's lock service";

/// A contender, its baseline, and the minimum ratio of their rates.
const TARGETS: [(&str, &str, f64); 3] = [
    (SENTINEL, PLAIN, 0.8),
    (CLUSTER, PLAIN, 0.8),
    (ETCD, LOCK_SERVICE, 2.0),
];

type Part = fn(&Runtime) -> Result<Vec<Throughput>>;

const PARTS: [(&str, Part); 2] = [("Redis", measure_redis), ("etcd", measure_etcd)];

struct Throughput {
    contender: &'static str,
    /// For each workload, the rates of the rounds, in ascending order.
    rates: [Vec<f64>; 2],
}

impl Throughput {
    fn median(&self, workload: usize) -> f64 {
        self.rates[workload][ROUNDS / 2]
    }

    fn cells(&self) -> Vec<String> {
        let cell = |rates: &Vec<f64>| {
            let [min, median, max] =
                [0, ROUNDS / 2, ROUNDS - 1].map(|index| format_number(rates[index]));
            format!("{median} ({min} to {max})")
        };
        let cells = self.rates.iter().map(cell);
        std::iter::once(self.contender.into())
            .chain(cells)
            .collect()
    }
}

pub fn run(runtime: &Runtime, only: &str) -> Result<Report> {
    let mut results = Vec::new();
    for (_, part) in PARTS.iter().filter(|(name, _)| name.contains(only)) {
        results.extend(part(runtime)?);
    }
    ensure!(!results.is_empty(), "{only:?} is not in Redis or etcd");

    let find = |name| results.iter().find(|it| it.contender == name);
    let mut rows = Vec::new();
    for (name, baseline, min) in TARGETS {
        let Some((subject, reference)) = find(name).zip(find(baseline)) else {
            continue;
        };
        for (workload, (names, _)) in WORKLOADS.iter().enumerate() {
            let ratio = subject.median(workload) / reference.median(workload);
            let row = Row::new(
                format!("{name} against {baseline}, {names}"),
                format!("{ratio:.2}x"),
            );
            rows.push(row.target(format!("{min}x {baseline}"), ratio >= min));
        }
    }
    let header = ["Store", "Distinct names, ops/s", "One name, ops/s"];
    let rates = format_table(&header, results.iter().map(Throughput::cells));
    Ok(Report {
        markdown: format!("{rates}\n{}", format_results(&rows)),
        targets: format_targets(&rows),
        failures: Vec::new(),
    })
}

fn measure_redis(runtime: &Runtime) -> Result<Vec<Throughput>> {
    let (standalone, plain) = (RedisServer::start(), ReplicatedRedis::plain());
    let (sentinel, cluster) = (ReplicatedRedis::sentinel(), ReplicatedRedis::cluster());
    runtime.block_on(async {
        // The endpoint is a proxy, which would slow the baseline.
        let primary = plain.server(plain.primary()).url();
        // Connect concurrently, so that the stores' quarantines overlap.
        let (standalone, plain, sentinel, cluster) = tokio::try_join!(
            connect_clients(standalone.url(), 1),
            connect_clients(primary, 1),
            connect_clients(sentinel.url(), 1),
            connect_clients(cluster.url(), 1),
        )?;
        run_interleaved_trials(vec![
            ("Redis, no replicas", standalone),
            (PLAIN, plain),
            (SENTINEL, sentinel),
            (CLUSTER, cluster),
        ])
        .await
    })
}

fn measure_etcd(runtime: &Runtime) -> Result<Vec<Throughput>> {
    let etcd = EtcdCluster::builder().three_members().durable().start();
    let leader = etcd.port(etcd.leader());
    runtime.block_on(async {
        let (one, eight) = tokio::try_join!(
            connect_clients(etcd.url(), 1),
            connect_clients(etcd.url() + "?namespace=eight", 8),
        )?;
        let service = Contender::LockService(Session::open(leader, TASKS).await?);
        run_interleaved_trials(vec![
            (ETCD, one),
            ("etcd, 8 clients", eight),
            (LOCK_SERVICE, service),
        ])
        .await
    })
}

async fn connect_clients(url: String, count: usize) -> Result<Contender> {
    let mut clients = Vec::new();
    for _ in 0..count {
        clients.push(Locks::connect(&url).await?);
    }
    Ok(Contender::Hallpass(clients))
}

async fn run_interleaved_trials(
    contenders: Vec<(&'static str, Contender)>,
) -> Result<Vec<Throughput>> {
    let mut results = Vec::new();
    for &(contender, ref instance) in &contenders {
        instance
            .run_trial(Names::Distinct, TRIAL_DURATION / 3)
            .await?;
        let rates = Default::default();
        results.push(Throughput { contender, rates });
    }
    for _ in 0..ROUNDS {
        for (workload, (_, names)) in WORKLOADS.into_iter().enumerate() {
            for (results, (_, contender)) in results.iter_mut().zip(&contenders) {
                let rates = &mut results.rates[workload];
                rates.push(contender.run_trial(names, TRIAL_DURATION).await?);
                rates.sort_by(f64::total_cmp);
            }
        }
    }
    Ok(results)
}
