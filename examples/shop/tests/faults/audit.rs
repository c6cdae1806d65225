//! Checks the database against the invariants and the responses.

use std::collections::HashSet;

use hallpass_test_support::wait_until;
use serde_json::Value;
use sqlx::PgPool;
use tokio::runtime::Runtime;

use crate::customers::{Response, build_initial_stock};

/// Each query counts the violations of one rule.
const RULES: [(&str, &str); 4] = [
    (
        "one charge per payment key",
        "SELECT count(*) - count(DISTINCT payment_key) FROM charges",
    ),
    (
        "no stock below zero",
        "SELECT count(*) FROM stock WHERE count < 0",
    ),
    (
        "an order's state is where its transitions lead",
        "SELECT count(*) FROM orders WHERE NOT (state, ARRAY(
             SELECT to_state FROM transitions WHERE order_id = id ORDER BY from_state DESC)::text)
         IN (('placed', '{}'), ('packed', '{packed}'), ('shipped', '{packed,shipped}'),
             ('cancelled', '{cancelled}'), ('cancelled', '{packed,cancelled}'))",
    ),
    (
        "one report per period",
        "SELECT count(*) - count(DISTINCT period) FROM reports",
    ),
];

pub struct Auditor {
    pool: PgPool,
    runtime: Runtime,
}

impl Auditor {
    pub fn open(url: &str) -> Self {
        let runtime = Runtime::new().unwrap();
        let pool = runtime.block_on(PgPool::connect(url)).unwrap();
        Self { pool, runtime }
    }

    fn count(&self, sql: &'static str) -> i64 {
        let query = sqlx::query_scalar(sql).fetch_one(&self.pool);
        self.runtime.block_on(query).unwrap()
    }

    /// Waits until more of every kind of work has been committed.
    pub fn wait_for_progress(&self, phase: &str) {
        let reports = self.count("SELECT count(*) FROM reports");
        self.wait_for_rows(phase, "SELECT count(*) FROM transitions");
        self.wait_for_lockless_progress(phase);
        wait_until(&format!("a report is written while {phase}"), || {
            self.count("SELECT count(*) FROM reports") > reports
        });
    }

    pub fn wait_for_lockless_progress(&self, phase: &str) {
        self.wait_for_rows(phase, "SELECT count(*) FROM charges");
        self.wait_for_rows(phase, "SELECT count(*) FROM orders");
    }

    /// Waits for more new rows than could have been in flight when the phase began.
    fn wait_for_rows(&self, phase: &str, sql: &'static str) {
        let expected_count = self.count(sql) + 7;
        wait_until(&format!("`{sql}` rises while {phase}"), || {
            self.count(sql) >= expected_count
        });
    }

    pub fn audit(&self, responses: &[Response]) {
        for (rule, sql) in RULES {
            assert_eq!(self.count(sql), 0, "{rule}");
        }
        let total_stock = self.json(
            "SELECT jsonb_object_agg(sku, count + (
                 SELECT coalesce(sum(item.count), 0) FROM order_items item JOIN orders ON id = order_id
                 WHERE item.sku = stock.sku AND state <> 'cancelled'))
             FROM stock",
        );
        assert_eq!(
            total_stock,
            build_initial_stock(),
            "goods are in stock or in a live order"
        );
        assert_eq!(self.count("SELECT count FROM stock WHERE sku = 'rare'"), 0);

        let charges = self.json("SELECT jsonb_object_agg(payment_key, id) FROM charges");
        let steps = self
            .json("SELECT jsonb_object_agg(order_id || ' ' || to_state, true) FROM transitions");
        let (mut applied, mut paid, mut repeats) = (HashSet::new(), HashSet::new(), 0);
        for response in responses {
            // A 500 would mean that a constraint had to stop what the locks let through.
            assert!(matches!(response.status, 200 | 409 | 503), "{response:?}");
            if response.status != 200 {
                continue;
            }
            let body: Value = serde_json::from_str(&response.body).unwrap();
            if response.path == "/charges" {
                assert_eq!(body["id"], charges[&response.key], "{response:?}");
                repeats += usize::from(!paid.insert(&response.key));
            } else if let Some(state) = body["state"].as_str() {
                let step = format!("{} {state}", body["id"]);
                assert_eq!(steps[&step], true, "confirmed but not stored: {response:?}");
                assert!(applied.insert(step), "applied twice: {response:?}");
            }
        }
        let rejected = |it: &&Response| it.status == 409 && it.body.starts_with("cannot");
        let rejected = responses.iter().filter(rejected).count();
        println!(
            "{} responses, {} charges, {repeats} repeats, {} transitions, {rejected} rejected",
            responses.len(),
            paid.len(),
            applied.len()
        );
        assert!(repeats > 0 && rejected > 0, "no requests conflicted");
    }

    fn json(&self, sql: &'static str) -> Value {
        let query = sqlx::query_scalar(sql).fetch_one(&self.pool);
        self.runtime.block_on(query).unwrap()
    }
}
