//! The load generator: customers that send each request to both replicas concurrently.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde_json::{Value, json};

const CUSTOMERS: usize = 6;
const SKUS: [&str; 5] = ["apple", "Bean", "corn", "Date", "egg"];
const COMMON_STOCK: i64 = 1_000_000;
/// The stock of the SKU `rare`, which sells out.
const RARE_STOCK: i64 = 3;

/// The stock that each SKU starts with.
pub fn build_initial_stock() -> Value {
    let common = SKUS.into_iter().map(|sku| (sku, COMMON_STOCK));
    common.chain([("rare", RARE_STOCK)]).collect()
}

/// The status and the body, unless the replica did not respond.
pub fn post(address: &str, path: &str, key: &str, body: &str) -> Option<(u16, String)> {
    let request = ureq::post(format!("http://{address}{path}"))
        .header("content-type", "application/json")
        .header("idempotency-key", key)
        .config()
        .proxy(None)
        .http_status_as_error(false)
        .timeout_global(Some(hallpass_test_support::TEST_TIMEOUT));
    let mut response = request.build().send(body).ok()?;
    Some((
        response.status().as_u16(),
        response.body_mut().read_to_string().ok()?,
    ))
}

/// A replica's response to one request.
#[derive(Debug)]
pub struct Response {
    pub path: String,
    pub key: String,
    pub status: u16,
    pub body: String,
}

pub struct Customers {
    shop: Arc<Shop>,
    threads: Vec<JoinHandle<()>>,
}

struct Shop {
    addresses: [String; 2],
    responses: Mutex<Vec<Response>>,
    calls: Mutex<Vec<JoinHandle<()>>>,
    closed: AtomicBool,
}

impl Customers {
    pub fn start(addresses: [String; 2]) -> Self {
        let delivered = post(
            &addresses[0],
            "/stock",
            "",
            &build_initial_stock().to_string(),
        );
        assert_eq!(delivered.unwrap().0, 200);
        let shop = Arc::new(Shop {
            addresses,
            responses: Mutex::default(),
            calls: Mutex::default(),
            closed: AtomicBool::new(false),
        });
        let spawn = |_| {
            let shop = shop.clone();
            thread::spawn(move || {
                while !shop.closed.load(Ordering::Relaxed) {
                    shop.run_session();
                }
            })
        };
        let threads = (0..CUSTOMERS).map(spawn).collect();
        Self { shop, threads }
    }

    /// Waits for every request to end, and returns all the responses.
    pub fn stop(self) -> Vec<Response> {
        self.shop.closed.store(true, Ordering::Relaxed);
        self.threads.into_iter().for_each(|it| it.join().unwrap());
        let mut calls = self.shop.calls.lock().unwrap();
        calls.drain(..).for_each(|it| it.join().unwrap());
        std::mem::take(&mut self.shop.responses.lock().unwrap())
    }
}

impl Shop {
    fn run_session(self: &Arc<Self>) {
        let key = format!("payment-{}", fastrand::u64(..));
        self.post_to_both(["/charges"; 2], &key, json!({ "cents": 250 }));
        self.post_to_both(["/orders"; 2], "", json!({ "rare": 1 }));
        let skus = fastrand::choose_multiple(SKUS, 2);
        let items = skus.into_iter().map(|sku| (sku, 2)).collect();
        let Some(order) = self.post_to_both(["/orders"; 2], "", items) else {
            return;
        };
        let path = |action| format!("/orders/{}/{action}", order["id"]);
        self.post_to_both([&path("pack"); 2].map(String::as_str), "", json!({}));
        self.post_to_both([&path("ship"), &path("cancel")], "", json!({}));
    }

    /// Sends one path to each replica, and returns the first success within 500 ms. Later responses
    /// are recorded too.
    fn post_to_both(
        self: &Arc<Self>,
        mut paths: [&str; 2],
        key: &str,
        body: Value,
    ) -> Option<Value> {
        fastrand::shuffle(&mut paths);
        let (success_sender, successes) = std::sync::mpsc::channel();
        for (replica, path) in paths.into_iter().enumerate() {
            let (shop, success_sender) = (self.clone(), success_sender.clone());
            let (path, key, body) = (path.to_owned(), key.to_owned(), body.to_string());
            let call = thread::spawn(move || {
                let Some((status, body)) = post(&shop.addresses[replica], &path, &key, &body)
                else {
                    return;
                };
                if status == 200 {
                    let _ = success_sender.send(serde_json::from_str(&body).unwrap());
                }
                shop.responses.lock().unwrap().push(Response {
                    path,
                    key,
                    status,
                    body,
                });
            });
            let mut calls = self.calls.lock().unwrap();
            let ended = calls.extract_if(.., |it| it.is_finished());
            ended.for_each(|it| it.join().unwrap());
            calls.push(call);
        }
        drop(success_sender);
        // Keeps the backlog of a frozen replica within what its socket queues.
        thread::sleep(Duration::from_millis(40));
        successes.recv_timeout(Duration::from_millis(500)).ok()
    }
}
