use std::time::{Duration, Instant};

use hallpass::Locks;
use tokio::time::sleep;

use crate::context::TestContext;

const ROUNDS: usize = 11;
/// Time for a waiter to retry once after it subscribes, so that the release is what wakes it.
const RECHECK_DELAY: Duration = Duration::from_millis(15);
/// A hallpass waiter that is not woken polls again after 250 ms.
const MAX_WAKEUP_LATENCY: Duration = Duration::from_millis(125);

pub async fn each_side_wakes_the_other(context: &TestContext) {
    // A JVM that is not woken sleeps until this lease expires. Without a quarantine, it can be this
    // long.
    let url = format!(
        "{}&namespace=waking&max_lease=10m&best_effort=true",
        context.url
    );
    let (locks, jvm) = (Locks::connect(url).await.unwrap(), &context.jvm);
    for kind in ["plain", "fair", "write", "read"] {
        let name = format!("handoff-{kind}");
        let (mut to_jvm, mut to_rust) = (Vec::new(), Vec::new());
        let mut guard = locks.lock(&name).await.unwrap();
        for _ in 0..ROUNDS {
            context.wait_for_subscription(&name, false).await;
            jvm.send(&format!("lock {kind} {name}")).await;
            context.wait_for_subscription(&name, true).await;
            sleep(RECHECK_DELAY).await;
            let released = Instant::now();
            drop(guard);
            assert_eq!(jvm.read_response().await, "0");
            to_jvm.push(released.elapsed());

            context.wait_for_subscription(&name, false).await;
            let waiter = tokio::spawn(locks.lock(&name).into_future());
            context.wait_for_subscription(&name, true).await;
            sleep(RECHECK_DELAY).await;
            let released = Instant::now();
            jvm.send(&format!("unlock {kind} {name}")).await;
            guard = waiter.await.unwrap().unwrap();
            to_rust.push(released.elapsed());
            assert_eq!(jvm.read_response().await, "true");
        }
        to_jvm.sort();
        to_rust.sort();
        let [to_jvm_median, to_rust_median] = [to_jvm[ROUNDS / 2], to_rust[ROUNDS / 2]];
        let test_name = &context.test_name;
        println!(
            "{test_name}, {kind}: to the JVM {to_jvm_median:.1?}, to Rust {to_rust_median:.1?}"
        );
        // A fair lock notifies only its own queue of a release.
        assert!(
            kind == "fair" || to_rust_median < MAX_WAKEUP_LATENCY,
            "{kind}: {to_rust:?}"
        );
    }
}
