//! Every predecessor mode against every successor mode, at every isolation level.

use std::pin::pin;
use std::time::Duration;

use hallpass::postgres::{Error, Fence, prune_fences};
use hallpass::{Guard, Locks};
use hallpass_test_support::TEST_TIMEOUT;
use sqlx::{AssertSqlSafe, Executor, PgConnection, PgPool, PgTransaction};

use crate::support::{TestContext, increment};

const ISOLATION_LEVELS: [&str; 3] = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"];

/// How a name is held. In the `Under` variants it is held by the parent of the fenced request.
#[derive(Clone, Copy, Debug, PartialEq)]
enum HoldKind {
    Exclusive,
    Shared,
    Permit(u32),
    Upgrade,
    Downgrade,
    SeveralNames,
    UnderExclusive,
    UnderShared,
}
use HoldKind::*;

const HOLD_KINDS: [HoldKind; 10] = [
    Exclusive,
    Shared,
    Permit(1),
    Permit(2),
    Permit(3),
    Upgrade,
    Downgrade,
    SeveralNames,
    UnderExclusive,
    UnderShared,
];

fn is_conflict(first: HoldKind, second: HoldKind) -> bool {
    match (first, second) {
        (Shared | Downgrade | UnderShared, Shared | Downgrade | UnderShared) => false,
        (Permit(first), Permit(second)) => first != second || first == 1,
        _ => true,
    }
}

/// Acquires `name`, and returns the fence of a holder that has since lost it.
async fn create_fence(locks: &Locks, name: &str, kind: HoldKind) -> Fence {
    let unique_name = format!("other:{}", fastrand::u64(..));
    let request = match kind {
        Exclusive | Downgrade | UnderExclusive => locks.lock(name),
        Shared | Upgrade | UnderShared => locks.read(name),
        Permit(count) => locks.permit(name, count),
        SeveralNames => locks.read(&unique_name).and_lock(name),
    };
    let mut guard = request.await.unwrap();
    let child = match kind {
        Upgrade => Some(guard.upgrade().await.unwrap()),
        UnderExclusive | UnderShared => Some(guard.lock(unique_name).await.unwrap()),
        _ => None,
    };
    if kind == Downgrade {
        guard.downgrade().unwrap();
    }
    Fence::of(child.as_ref().unwrap_or(&guard).held()).unwrap()
}

async fn begin_fenced(
    pool: &PgPool,
    level: &str,
    fence: &Fence,
) -> Result<PgTransaction<'static>, Error> {
    let begin = AssertSqlSafe(format!("BEGIN ISOLATION LEVEL {level}"));
    let mut tx = pool.begin_with(begin).await?;
    fence.apply(&mut tx).await?;
    Ok(tx)
}

async fn commit_fenced(pool: &PgPool, level: &str, fence: &Fence) -> Result<(), Error> {
    Ok(begin_fenced(pool, level, fence).await?.commit().await?)
}

async fn has_payment(tx: &mut PgConnection, name: &str) -> Result<bool, Error> {
    let select = sqlx::query("SELECT FROM payments WHERE name = $1").bind(name);
    Ok(select.fetch_optional(tx).await?.is_some())
}

fn is_serialization_failure<T>(result: &Result<T, Error>) -> bool {
    matches!(result, Err(Error::Database(sqlx::Error::Database(error)))
        if error.code().as_deref() == Some("40001"))
}

/// Runs `successor`, and commits `predecessor` once `successor` waits for it or has finished.
async fn commit_late<T>(
    context: &TestContext,
    predecessor: PgTransaction<'static>,
    successor: impl Future<Output = T>,
) -> T {
    let mut successor = pin!(successor);
    let waiting = "wait_event_type = 'Lock' OR wait_event = 'PgSleep'";
    let early_result = tokio::select! {
        result = &mut successor => Some(result),
        () = context.wait_for_session(waiting) => None,
    };
    predecessor.commit().await.unwrap();
    match early_result {
        Some(result) => result,
        None => successor.await,
    }
}

/// Returns the violation, if `successor` misses the row of `predecessor` or does not fence it out.
async fn check_handover(
    context: &TestContext,
    level: &str,
    (predecessor, successor): (HoldKind, HoldKind),
    is_first_use: bool,
) -> Option<String> {
    let TestContext { locks, pool, .. } = context;
    let name = &format!("{predecessor:?} then {successor:?}, first use: {is_first_use}");
    if !is_first_use {
        for kind in [Exclusive, predecessor] {
            let earlier = create_fence(locks, name, kind).await;
            commit_fenced(pool, level, &earlier).await.unwrap();
        }
    }
    let old_fence = create_fence(locks, name, predecessor).await;
    let new_fence = create_fence(locks, name, successor).await;
    let mut late = begin_fenced(pool, "READ COMMITTED", &old_fence)
        .await
        .unwrap();
    let insert = sqlx::query("INSERT INTO payments VALUES ($1)").bind(name);
    insert.execute(&mut *late).await.unwrap();

    let read_payment = async || {
        let mut tx = begin_fenced(pool, level, &new_fence).await?;
        let is_visible = has_payment(&mut tx, name).await?;
        tx.commit().await?;
        Ok::<_, Error>(is_visible)
    };
    if !is_conflict(predecessor, successor) {
        assert!(!read_payment().await.expect(name));
        late.commit().await.unwrap();
        commit_fenced(pool, level, &old_fence).await.expect(name);
        return None;
    }
    let mut result = commit_late(context, late, read_payment()).await;
    if level != "READ COMMITTED" && is_serialization_failure(&result) {
        result = read_payment().await;
    }
    if !result.expect(name) {
        return Some(format!("stale read: {name}"));
    }
    match commit_fenced(pool, level, &old_fence).await {
        Err(Error::Stale { .. }) => None,
        other => Some(format!("stale token gave {other:?}: {name}")),
    }
}

async fn check_all_handovers(level: &str) {
    let context = TestContext::start().await;
    let create = "CREATE TABLE payments (name text)";
    context.pool.execute(create).await.unwrap();
    let mut violations = Vec::new();
    for predecessor in HOLD_KINDS {
        for successor in HOLD_KINDS {
            for is_first_use in [true, false] {
                let kinds = (predecessor, successor);
                violations.extend(check_handover(&context, level, kinds, is_first_use).await);
            }
        }
    }
    let count = violations.len();
    assert!(violations.is_empty(), "{count} violations: {violations:#?}");
}

#[tokio::test]
async fn a_successor_sees_a_late_commit_at_read_committed() {
    check_all_handovers("READ COMMITTED").await;
}

#[tokio::test]
async fn a_successor_sees_a_late_commit_or_fails_at_repeatable_read() {
    check_all_handovers("REPEATABLE READ").await;
}

#[tokio::test]
async fn a_successor_sees_a_late_commit_or_fails_at_serializable() {
    check_all_handovers("SERIALIZABLE").await;
}

#[tokio::test]
async fn transaction_fences_at_the_default_isolation_level_of_the_database() {
    let context = TestContext::start().await;
    let url = context.server.url() + "?options[default_transaction_isolation]=serializable";
    let pool = hallpass::postgres::connect(&url).await.unwrap();
    let fence = create_fence(&context.locks, "a", Exclusive).await;
    let late = begin_fenced(&context.pool, "READ COMMITTED", &fence).await;
    let reader = (context.locks.read("a")).transaction(&pool, async |_| Ok::<_, Error>(()));
    let result = commit_late(&context, late.unwrap(), reader).await;
    assert!(is_serialization_failure(&result), "{result:?}");
}

#[tokio::test]
async fn open_transactions_never_exceed_the_permit_count() {
    let context = TestContext::start().await;
    let TestContext { locks, pool, .. } = &context;
    for level in ISOLATION_LEVELS {
        let mut open = Vec::new();
        for _ in 0..2 {
            let fence = create_fence(locks, level, Permit(2)).await;
            open.push(begin_fenced(pool, "READ COMMITTED", &fence).await.unwrap());
        }
        let third = create_fence(locks, level, Permit(2)).await;
        let blocked = commit_fenced(pool, level, &third.clone().wait(Duration::ZERO)).await;
        assert!(matches!(blocked, Err(Error::Blocked(_))), "{blocked:?}");
        let successor = commit_fenced(pool, level, &third);
        let result = commit_late(&context, open.remove(0), successor).await;
        assert!(result.is_ok() || is_serialization_failure(&result));
        commit_fenced(pool, level, &third).await.unwrap();
    }
}

#[tokio::test]
async fn transactions_under_one_ancestor_do_not_wait_for_each_other() {
    let TestContext { locks, pool, .. } = &TestContext::start().await;
    for level in ISOLATION_LEVELS {
        let parent = locks.lock("parent").await.unwrap();
        let first = parent.lock("first").await.unwrap();
        let second = parent.lock("second").await.unwrap();
        let orders: [[&Guard; 3]; 2] = [[&parent, &first, &second], [&first, &second, &parent]];
        for guards in orders {
            let mut open = Vec::new();
            for guard in guards {
                let fence = Fence::of(guard.held()).unwrap().wait(TEST_TIMEOUT);
                open.push(begin_fenced(pool, level, &fence).await.unwrap());
            }
            for tx in open {
                tx.rollback().await.unwrap();
            }
        }
    }
}

#[tokio::test]
async fn pruning_does_not_reject_the_children_of_a_long_hold() {
    let TestContext { locks, pool, .. } = &TestContext::start().await;
    let leader = locks.lock("leader").await.unwrap();
    for expected in [1, 2] {
        let child = (leader.lock("a")).transaction(pool, async |tx| increment(tx).await);
        assert_eq!(child.await.unwrap(), expected);
        prune_fences(pool, Duration::ZERO).await.unwrap();
    }
}

#[tokio::test]
async fn pruning_does_not_hide_a_commit_from_an_old_snapshot() {
    let TestContext { locks, pool, .. } = &TestContext::start().await;
    let stale = create_fence(locks, "a", Exclusive).await;
    let begin = pool.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    let mut tx = begin.await.unwrap();
    let later = create_fence(locks, "a", Exclusive).await;
    commit_fenced(pool, "READ COMMITTED", &later).await.unwrap();
    assert_eq!(prune_fences(pool, Duration::ZERO).await.unwrap(), 1);
    assert!(is_serialization_failure(&stale.apply(&mut tx).await));
}

/// Processes that run on schema 2 call the procedure with six arguments.
#[tokio::test]
async fn clients_of_schema_2_stay_fenced() {
    const STALE_SQLSTATE: &str = "HP001";
    const BLOCKED_SQLSTATE: &str = "HP002";
    let TestContext { locks, pool, .. } = &TestContext::start().await;
    for kind in [Exclusive, Permit(1), Permit(2), UnderExclusive] {
        let name = format!("{kind:?}");
        let token = locks.lock(&name).await.unwrap().token();
        let call = async |shared: bool, lock_timeout: Duration| {
            let wait_ms = lock_timeout.as_millis();
            let arguments = format!("'hallpass','{name}',{token},{shared},10000,{wait_ms}");
            let sql = AssertSqlSafe(format!("CALL hallpass_fence({arguments})"));
            let error = pool.execute(sql).await.err()?;
            Some(error.as_database_error()?.code()?.into_owned())
        };
        for shared in [false, true] {
            assert_eq!(call(shared, TEST_TIMEOUT).await, None, "{name}");
        }
        let fence = create_fence(locks, &name, kind).await;
        let open = begin_fenced(pool, "READ COMMITTED", &fence).await.unwrap();
        for shared in [false, true] {
            let sqlstate = call(shared, Duration::from_millis(1)).await;
            assert_eq!(sqlstate.as_deref(), Some(BLOCKED_SQLSTATE), "{name}");
        }
        open.commit().await.unwrap();
        // PostgreSQL sends an error before it releases the locks of the failed transaction, so each
        // call may have to wait for the previous one.
        for shared in [false, true] {
            let sqlstate = call(shared, TEST_TIMEOUT).await;
            assert_eq!(sqlstate.as_deref(), Some(STALE_SQLSTATE), "{name}");
        }
    }
}

#[tokio::test]
async fn a_child_with_an_old_snapshot_fails_while_its_ancestor_has_a_transaction_open() {
    let context = TestContext::start().await;
    let begin = async || {
        let mut tx = context.pool.begin().await.unwrap();
        let take_snapshot = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1";
        tx.execute(take_snapshot).await.unwrap();
        tx
    };
    // The name has no fence row in the first round, and one in the second.
    for _ in 0..2 {
        let mut old_tx = begin().await;
        let predecessor = context.locks.lock("z");
        let increment_once = predecessor.transaction(&context.pool, async |tx| increment(tx).await);
        increment_once.await.unwrap();

        let ancestor = context.locks.lock("z").await.unwrap();
        let mut ancestor_tx = context.pool.begin().await.unwrap();
        ancestor.fence(&mut ancestor_tx).await.unwrap();
        let child = ancestor.lock("a").await.unwrap();
        let error = child.fence(&mut old_tx).await.unwrap_err();
        assert!(error.to_string().contains("could not serialize"), "{error}");
        old_tx.rollback().await.unwrap();

        let mut new_tx = begin().await;
        child.fence(&mut new_tx).await.unwrap();
        new_tx.rollback().await.unwrap();
        ancestor_tx.rollback().await.unwrap();
    }
}

#[tokio::test]
async fn a_transaction_that_re_enters_a_permit_takes_a_slot() {
    let context = TestContext::start().await;
    let permit = context.locks.permit("a", 2).await.unwrap();
    let mut open_transactions = Vec::new();
    for _ in 0..2 {
        let mut tx = context.pool.begin().await.unwrap();
        permit.fence(&mut tx).await.unwrap();
        open_transactions.push(tx);
    }
    let child = permit.permit("a", 2).await.unwrap();
    let fence = Fence::of(child.held())
        .unwrap()
        .wait(Duration::from_millis(50));
    let result = fence.apply(&mut context.pool.begin().await.unwrap()).await;
    assert!(matches!(result, Err(Error::Blocked(_))), "{result:?}");
}
