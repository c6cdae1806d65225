//! Jobs under several database roles, and through transient errors.

use hallpass_test_support::{PostgresServer, Proxy, RedisServer, wait_until};
use sqlx::{Connection, Executor, PgConnection};

use crate::context::{Process, TestContext};
use crate::jobs::{ONCE, start, start_script};

#[tokio::main(flavor = "current_thread")]
async fn execute_sql(server: &PostgresServer, sql: &'static str) {
    let mut connection = PgConnection::connect(&server.url()).await.unwrap();
    connection.execute(sql).await.unwrap();
}

fn build_url(role: &str, port: u16) -> String {
    format!("postgres://{role}@127.0.0.1:{port}/postgres")
}

fn start_cron(context: &TestContext, db: &str) -> Process {
    let last = ["* * * * * *", "--", "sh", "-c", "echo >> log"];
    let cron = start(context, db, "cron report", &last);
    wait_for_two_runs(context);
    cron
}

/// The first of two may have been started before the call.
#[track_caller]
fn wait_for_two_runs(context: &TestContext) {
    let expected_count = context.read("log").len() + 2;
    wait_until("the job has run twice", || {
        context.read("log").len() >= expected_count
    });
}

#[test]
fn two_roles_with_their_own_schemas_run_a_job_once() {
    let (context, server) = (TestContext::local(), PostgresServer::start());
    let create_roles = "CREATE USER alice; CREATE SCHEMA AUTHORIZATION alice;
        CREATE USER bob; CREATE SCHEMA AUTHORIZATION bob";
    execute_sql(&server, create_roles);
    let [alice, bob] = ["alice", "bob"].map(|role| build_url(role, server.port()));
    start_script(&context, &alice, ONCE, "echo alice >> log").expect_exit_code(0);
    let rejected = start_script(&context, &bob, ONCE, "echo bob >> log");
    rejected
        .expect_exit_code(64)
        .expect_stderr("schema \"alice\"");
    assert_eq!(context.read("log"), "alice\n");

    let in_other_namespace = format!("{ONCE} --store {}&namespace=other", context.url);
    for arguments in [&in_other_namespace, "once cleanup --every 1d"] {
        start_script(&context, &bob, arguments, "true").expect_exit_code(0);
    }
    execute_sql(&server, "DELETE FROM alice.hallpass_jobs");
    start_script(&context, &bob, ONCE, "true").expect_exit_code(0);
}

#[test]
fn cron_reports_a_rejected_login_and_continues() {
    let (context, server) = (TestContext::local(), PostgresServer::start());
    execute_sql(&server, "CREATE USER app SUPERUSER");
    let cron = start_cron(&context, &build_url("app", server.port()));
    execute_sql(&server, "ALTER ROLE app NOLOGIN");
    let disconnect = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'";
    wait_until("the cause is reported", || {
        execute_sql(&server, disconnect);
        cron.stderr().contains("not permitted to log in")
    });
    execute_sql(&server, "ALTER ROLE app LOGIN");
    wait_for_two_runs(&context);
}

#[test]
fn cron_leaves_a_read_only_server_when_the_endpoint_is_writable_again() {
    let (context, server) = (TestContext::local(), PostgresServer::start());
    let replica = PostgresServer::start();
    start(&context, &replica.url(), "migrate", &[]).expect_exit_code(0);
    execute_sql(
        &replica,
        "ALTER ROLE postgres SET default_transaction_read_only = on",
    );
    let proxy = Proxy::start(server.port());
    let cron = start_cron(&context, &build_url("postgres", proxy.port()));
    proxy.set_server_port(replica.port());
    proxy.close_connections();
    let _cron = cron.expect_stderr("read-only");
    proxy.set_server_port(server.port());
    wait_for_two_runs(&context);
}

#[test]
fn cron_survives_a_database_outage_and_reports_its_cause() {
    let (context, server) = (TestContext::local(), PostgresServer::start());
    let proxy = Proxy::start(server.port());
    let cron = start_cron(&context, &build_url("postgres", proxy.port()));
    proxy.reject_connections();
    let cron = cron.expect_stderr("warning: ");
    proxy.clear_faults();
    wait_for_two_runs(&context);
    drop(proxy);
    cron.expect_stderr("Connection refused");
}

#[test]
fn cron_reports_a_rejected_store_password_and_continues() {
    let (redis, server) = (RedisServer::start(), PostgresServer::start());
    let context = TestContext::redis(&redis, "3s");
    let cron = start_cron(&context, &server.url());
    redis.run(&["ACL", "SETUSER", "default", "resetpass", ">other"]);
    redis.run(&["CLIENT", "KILL", "USER", "default"]);
    wait_until("the cause is reported", || {
        cron.stderr().contains("password")
    });
    redis.run(&["ACL", "SETUSER", "default", "nopass"]);
    wait_for_two_runs(&context);
}
