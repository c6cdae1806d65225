//! The shop keeps its invariants, and keeps working, while its parts fail.

mod audit;
mod customers;

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use hallpass_test_support::{
    PostgresServer, Process, RedisServer, ReservedPort, list_samples, wait_until,
};

use crate::audit::Auditor;
use crate::customers::{Customers, post};

const LEASE: Duration = Duration::from_secs(1);

fn get(address: &str, path: &str) -> (u16, String) {
    let request = ureq::get(format!("http://{address}{path}")).config();
    let request = request.proxy(None).http_status_as_error(false);
    let mut response = request.build().call().unwrap();
    let body = response.body_mut().read_to_string().unwrap();
    (response.status().as_u16(), body)
}

#[test]
fn invariants_hold_while_replicas_are_killed_and_frozen_and_redis_restarts() {
    let (mut redis, postgres) = (RedisServer::start(), PostgresServer::start());
    let store = format!("{}?max_lease={LEASE:?}", redis.url());
    let ports = [ReservedPort::any(), ReservedPort::any()];
    let addresses = ports
        .each_ref()
        .map(|it| format!("127.0.0.1:{}", it.number()));
    let start = |replica: usize| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shop"));
        command
            .env("HALLPASS_STORE", &store)
            .env("DATABASE_URL", postgres.url())
            .env("SHOP_ADDRESS", &addresses[replica])
            .env("SHOP_REPORT_SCHEDULE", "* * * * * *");
        Process::spawn(&mut command).unwrap()
    };
    let wait_for_replica = |replica: usize| {
        wait_until("the replica serves", || {
            post(&addresses[replica], "/stock", "", "{}").is_some_and(|(status, _)| status == 200)
        });
    };
    let mut replicas = [start(0), start(1)];
    (0..2).for_each(wait_for_replica);
    let auditor = Auditor::open(&postgres.url());
    let customers = Customers::start(addresses.clone());
    auditor.wait_for_progress("no fault is injected");

    wait_until("the replica is ready", || {
        get(&addresses[0], "/health").0 == 200
    });
    wait_until("the metrics show a lock on an order", || {
        let granted = r#"hallpass_attempts_total{category="order",outcome="granted"}"#;
        get(&addresses[0], "/metrics").1.contains(granted)
    });

    replicas[0].kill();
    auditor.wait_for_progress("a replica is dead");
    replicas[0] = start(0);
    wait_for_replica(0);

    for replica in &replicas {
        replica.freeze();
        sleep(LEASE * 3 / 2);
        auditor.wait_for_progress("a replica is frozen past its lease");
        replica.thaw();
    }

    redis.kill();
    auditor.wait_for_lockless_progress("Redis is down");
    assert_eq!(get(&addresses[0], "/health").0, 503);
    redis.restart();
    auditor.wait_for_progress("Redis has restarted");

    replicas[1].kill();
    auditor.wait_for_progress("the other replica is dead");

    auditor.audit(&customers.stop());
}

#[test]
fn the_readme_s_requests_work() {
    let (postgres, port) = (PostgresServer::start(), ReservedPort::any());
    let address = format!("127.0.0.1:{}", port.number());
    let mut shop = Command::new(env!("CARGO_BIN_EXE_shop"));
    shop.env("HALLPASS_STORE", "memory:")
        .env("DATABASE_URL", postgres.url());
    let _shop = Process::spawn(shop.env("SHOP_ADDRESS", &address)).unwrap();
    wait_until("the shop serves", || {
        post(&address, "/stock", "", "{}").is_some()
    });

    let (_, requests) = list_samples("sh")
        .into_iter()
        .find(|it| it.1.contains("curl"))
        .unwrap();
    let requests = requests
        .replace("localhost:3001", &address)
        .replace("localhost:3002", &address);
    let requests = requests.replace("curl", "curl --fail --silent --show-error --noproxy '*'");
    let output = Command::new("bash")
        .args(["-ec", &requests])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}
