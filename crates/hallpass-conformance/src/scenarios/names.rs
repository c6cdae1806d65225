//! Names and namespaces are compared byte for byte.

use hallpass::Error;

use crate::TestContext;
use crate::support::*;

/// Names that a faulty encoding could confuse with each other, a path, a pattern or one of the
/// store's internal keys.
fn list_unusual_names() -> Vec<String> {
    let plain = "a A a: :a a:b a/b a\\b a%2Fb a* a? [a] {a} }{ . .. ../a / 0 00 1 1.0 -1 nil \
                 format epoch hallpass 'a' \"a\" %s \u{e9} e\u{301} 锁 🔒 \u{feff}a";
    let blank = [" ", "a ", " a", "a\n", "a\r\n", "\0", "a\0", "a\0b", "\x01"];
    let long = ["x".repeat(511), "x".repeat(512), "🔒".repeat(128)];
    let short = plain.split(' ').chain(blank).map(String::from);
    short.chain(long).collect()
}

pub(crate) async fn unusual_names_never_interact(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let mut guards = Vec::new();
    for name in list_unusual_names() {
        let guard = locks.lock(&name).try_acquire().await.unwrap();
        guards.push(guard.unwrap_or_else(|| panic!("{name:?} is busy")));
    }
    for (name, guard) in list_unusual_names().iter().zip(guards) {
        assert_busy(&other_client, name).await;
        let waiter = enqueue(&other_client, other_client.lock(name)).await;
        guard.release().await.unwrap();
        expect_grant(waiter).await.release().await.unwrap();
    }
}

pub(crate) async fn an_empty_or_oversized_name_is_invalid(context: &TestContext) {
    let locks = context.client().await;
    for (name, expected_text) in [
        (String::new(), "empty"),
        ("x".repeat(513), "512"),
        ("🔒".repeat(129), "512"),
    ] {
        for error in [
            locks.lock(&name).await.unwrap_err(),
            locks.read(&name).try_acquire().await.unwrap_err(),
            locks.holders(&name).await.unwrap_err(),
        ] {
            assert_matches!(error, Error::Invalid(_));
            assert_mentions(&error, &[expected_text]);
        }
    }
}

pub(crate) async fn control_characters_in_a_name_are_escaped(context: &TestContext) {
    let locks = context.client().await;
    let name = "a\x1b[2J\nforged line";
    let _guard = locks.lock(name).await.unwrap();
    let error = locks.lock(name).wait(SHORT_DELAY).await.unwrap_err();
    assert_mentions(&error, &["forged line"]);
    assert!(!error.to_string().contains(char::is_control), "{error:?}");
}

pub(crate) async fn namespaces_never_interact(context: &TestContext) {
    let connect = |namespace| context.connect_to_namespace(namespace);
    let (one, also_one, two) = tokio::join!(connect("one"), connect("one"), connect("two"));
    let _guard = one.lock("a").await.unwrap();
    assert_busy(&also_one, "a").await;
    assert_matches!(two.lock("a").try_acquire().await, Ok(Some(_)));
}
