//! Finding the primary through Sentinels and in a Cluster.

use std::collections::HashSet;

use hallpass::Locks;
use hallpass_test_support::{RedisServer, RedisServerBuilder, ReservedPort, Topology, wait_until};

use super::access::{assert_handoff_works, assert_no_password, with_ca_file};
use crate::support::*;

fn format_address(server: &RedisServer) -> String {
    format!("127.0.0.1:{}", server.port())
}

fn build_sentinel(primary: &RedisServer, name: &str) -> RedisServerBuilder {
    let port = primary.port();
    RedisServer::builder().sentinel(format!("sentinel monitor {name} 127.0.0.1 {port} 1"))
}

/// A Cluster of one node, and the port of its bus.
fn start_single_node_cluster(builder: RedisServerBuilder) -> (RedisServer, ReservedPort) {
    let bus = ReservedPort::any();
    let builder = builder.args(["--cluster-enabled", "yes", "--cluster-port"]);
    let server = builder.args([bus.number().to_string()]).start();
    server.run(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
    wait_until("the cluster is up", || {
        let info: String = server.query(&["CLUSTER", "INFO"]);
        info.contains("cluster_state:ok")
    });
    (server, bus)
}

/// Asserts that all these URLs lead to the same locks.
async fn assert_same_locks(first: &str, others: &[String]) {
    let locks = connect(first).await;
    let _guard = locks.lock("a").await.unwrap();
    for url in others {
        println!("{url}");
        assert_busy(&connect(url).await, "a").await;
    }
}

#[tokio::test]
async fn sentinel_urls_accept_common_spellings_and_skip_dead_hosts() {
    let (primary, frozen) = (RedisServer::start(), RedisServer::start());
    let sentinel = build_sentinel(&primary, "my-app.1").start();
    let closed = ReservedPort::any();
    frozen.freeze();
    let (live, frozen, closed) = (
        format_address(&sentinel),
        format_address(&frozen),
        closed.number(),
    );
    let urls = [
        format!("redis+sentinel://{live}/my-app.1/3"),
        format!(" Valkey+Sentinel://{live},/my%2Dapp.1/3/ "),
        format!("redis+sentinel://127.0.0.1:{closed}, {frozen}, {live}/my-app.1/3"),
    ];
    assert_same_locks(&(primary.url() + "/3"), &urls).await;
}

#[tokio::test]
async fn cluster_urls_accept_common_spellings_and_skip_dead_hosts() {
    let (node, _bus) = start_single_node_cluster(RedisServer::builder());
    let (frozen, closed) = (RedisServer::start(), ReservedPort::any());
    frozen.freeze();
    let (live, frozen, closed) = (
        format_address(&node),
        format_address(&frozen),
        closed.number(),
    );
    let urls = [
        format!("valkey+cluster://{live}/"),
        format!("redis+cluster://127.0.0.1:{closed}, {frozen}, {live}/0"),
    ];
    assert_same_locks(&format!("redis+cluster://{live}"), &urls).await;
}

#[tokio::test]
async fn a_url_of_the_wrong_kind_fails_with_the_correct_scheme() {
    let plain = RedisServer::start();
    let sentinel = build_sentinel(&plain, "locks").start();
    let (node, _bus) = start_single_node_cluster(RedisServer::builder());
    let [plain, sentinel, node] = [&plain, &sentinel, &node].map(format_address);
    for (url, expected_text) in [
        (format!("redis://{node}"), "redis+cluster://"),
        (format!("redis://{node}/1"), "redis+cluster://"),
        (format!("redis://{sentinel}"), "redis+sentinel://"),
        (format!("redis+cluster://{plain}"), "redis://"),
        (format!("redis+cluster://{sentinel}"), "redis+sentinel://"),
        (format!("redis+sentinel://{plain}/locks"), "not a Sentinel"),
        (format!("redis+sentinel://{sentinel}/lock"), "/NAME"),
    ] {
        println!("{url}");
        assert_config_error(try_connect(&url).await, &[expected_text]);
    }
}

#[tokio::test]
async fn sentinels_and_data_nodes_have_logins_of_their_own() {
    let args = ["--requirepass", "hunter2,@"];
    let primary = RedisServer::builder().args(args).start();
    let sentinel = build_sentinel(&primary, "locks").start();
    let set_user = |rules: &str| {
        let command = ["ACL", "SETUSER"].into_iter().chain(rules.split(' '));
        sentinel.run(&command.collect::<Vec<_>>());
    };
    set_user("default off");
    set_user("app on >hunter2&");
    let url = |node_password: &str, sentinel_password: &str| {
        let sentinel = format_address(&sentinel);
        format!(
            "redis+sentinel://:{node_password}@{sentinel}/locks?sentinel_user=app&sentinel_pass={sentinel_password}"
        )
    };
    let assert_denied = async |url: &str, expected_text| {
        let result = try_connect(url).await;
        assert_no_password(&result);
        assert_config_error(result, &[expected_text]);
    };
    let (node_password, sentinel_password) = ("hunter2,%40", "hunter2%26");
    let rules = "+sentinel|master +sentinel|get-master-addr-by-name";
    assert_denied(&url(node_password, sentinel_password), rules).await;
    set_user(&format!("app {rules}"));
    assert_denied(&url(node_password, "hunter2"), "sentinel_pass").await;
    assert_denied(
        url(node_password, sentinel_password)
            .split('?')
            .next()
            .unwrap(),
        "sentinel_pass",
    )
    .await;
    assert_denied(&url("hunter2", sentinel_password), "USER:PASSWORD").await;
    assert_no_password(assert_handoff_works(&url(node_password, sentinel_password)).await);
}

#[tokio::test]
async fn a_cluster_supports_a_password_and_tls() {
    let args = ["--tls-cluster", "yes", "--requirepass", "hunter2"];
    let (node, _bus) = start_single_node_cluster(RedisServer::builder().tls().args(args));
    let url = |password: &str| format!("rediss+cluster://:{password}@{}", format_address(&node));
    assert_config_error(try_connect(&url("hunter2")).await, &["certificate"]);
    let result = try_connect(&with_ca_file(&url("hunter22"), node.certificates())).await;
    assert_no_password(&result);
    assert_config_error(result, &["password"]);
    assert_handoff_works(&with_ca_file(&url("hunter2"), node.certificates())).await;
}

#[tokio::test]
async fn sentinels_and_their_primary_support_tls() {
    let primary = RedisServer::builder().tls().start();
    let sentinel = build_sentinel(&primary, "locks").tls().start();
    let authorities = [&primary, &sentinel].map(|it| &it.certificates().ca_file);
    let both = authorities.map(|file| std::fs::read_to_string(file).unwrap());
    let file = primary.dir().join("both.pem");
    std::fs::write(&file, both.concat()).unwrap();
    let url = format!("rediss+sentinel://{}/locks", format_address(&sentinel));
    assert_handoff_works(&format!("{url}?ca_file={}", file.display())).await;
}

#[tokio::test]
async fn namespaces_spread_over_the_shards_and_names_do_not() {
    let cluster = Deployment::shared(Topology::Cluster);
    let use_namespace = |namespace| async move {
        let locks = connect(&format!("{}?namespace={namespace}", cluster.namespaces.url)).await;
        let guard = locks.lock_all(["a", "{b}", "c{d}"]).await.unwrap();
        guard.release().await.unwrap();
        let key = format!("hallpass:{{{namespace}}}");
        let mut nodes = cluster.redis.servers();
        nodes.position(|node| node.try_query::<bool>(&["EXISTS", &key]) == Ok(true))
    };
    let namespaces = ["billing", "mail", "orders", "reports"];
    let primaries = futures_util::future::join_all(namespaces.map(use_namespace)).await;
    assert_eq!(
        HashSet::from_iter(primaries),
        HashSet::from([0, 3].map(Some))
    );
}

#[test]
fn the_order_and_default_ports_of_hosts_do_not_change_the_store_identity() {
    let identify = |url: &str| Locks::builder(url).canonical_address().unwrap();
    let sentinel = identify("redis+sentinel://a,b/one");
    assert_eq!(sentinel, identify("valkey+sentinel://:x@B:26379, a,/one/0"));
    assert_ne!(sentinel, identify("redis+sentinel://a,b/one/1"));
    assert_ne!(sentinel, identify("redis+sentinel://a,b/two"));
    let cluster = identify("redis+cluster://a,b");
    assert_eq!(cluster, identify("redis+cluster://b:6379,a/0"));
}
