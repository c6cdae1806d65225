//! The bridge against the real Redisson. `scripts/test-redisson` builds the Java side.

mod context;
mod exclusion;
mod tokens;
mod wakeups;

use context::TestContext;

/// A JVM takes seconds to start, so one serves all the scenarios, each under its own name.
async fn run_scenarios(context: TestContext) {
    exclusion::a_lock_excludes_each_kind(&context).await;
    exclusion::readers_share_and_exclude_the_rest(&context).await;
    exclusion::an_upgrade_waits_for_redisson_readers(&context).await;
    exclusion::several_names_are_all_or_none(&context).await;
    exclusion::a_forced_unlock_is_a_loss(&context).await;
    exclusion::entries_outlast_their_first_lease(&context).await;
    wakeups::each_side_wakes_the_other(&context).await;
    tokens::mixed_workers_lose_no_update(&context).await;
    tokens::the_fence_accepts_both_sides_tokens(&context).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn redisson_4_standalone() {
    run_scenarios(TestContext::standalone(4).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn redisson_4_cluster() {
    run_scenarios(TestContext::cluster(4).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn redisson_3_standalone() {
    run_scenarios(TestContext::standalone(3).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn redisson_3_cluster() {
    run_scenarios(TestContext::cluster(3).await).await;
}

#[test]
fn the_manual_s_java_compiles() {
    let preamble = "import java.util.concurrent.*; import org.redisson.api.*; class Sample {
        RedissonClient redisson;
        interface Orders { void markPaid(long id); } Orders orders;
        static class BusyException extends RuntimeException {}";
    let dir = tempfile::tempdir().unwrap();
    for (page, code) in hallpass_test_support::list_samples("java") {
        let file = dir.path().join("Sample.java");
        std::fs::write(&file, format!("{preamble}\n{code}}}")).unwrap();
        let mut javac = std::process::Command::new("javac");
        let status = javac
            .args(["-cp", &context::read_classpath(4)])
            .arg(file)
            .status();
        assert!(status.unwrap().success(), "{page}");
    }
}
