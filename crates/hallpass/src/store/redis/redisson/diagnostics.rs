//! Checks a deployment for `redisson=true`.

use std::sync::LazyLock;

use redis::{InfoDict, Script};

use super::NO_SLOT;
use super::commands::CommandConnection;
use crate::store::StoreError;
use crate::store::diagnostics::{Diagnostics, run_check};
use crate::store::{Finding, Level};

const CHECK: &str = "redisson";

static PERMISSIONS: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("permissions.lua")));

impl CommandConnection {
    /// Fails if a command is denied. Returns the rules for keys and channels that seem to be
    /// missing, which the user may have in a narrower form.
    pub(super) async fn check_permissions(&self) -> Result<Vec<String>, StoreError> {
        let mut call = PERMISSIONS.key(&self.config.namespace_key);
        let call = &*call.arg(self.config.in_cluster);
        let query = |mut it| async move { call.invoke_async(&mut it).await };
        let missing: Vec<String> = self.nodes.run(NO_SLOT, query).await?;
        if !missing.iter().any(|rule| rule.starts_with('+')) {
            return Ok(missing);
        }
        let missing = missing.join(" ");
        Err(StoreError::misconfigured(
            "permission_denied",
            format!("this user lacks {missing} for redisson=true"),
        )
        .with_remediation(format!(
            "as an administrator, run: ACL SETUSER USER {missing}"
        )))
    }

    /// The policy, if the server reports that it evicts.
    async fn get_eviction_policy(&self) -> Option<String> {
        let query =
            |mut it| async move { redis::cmd("INFO").arg("memory").query_async(&mut it).await };
        let info: InfoDict = self.nodes.run(NO_SLOT, query).await.ok()?;
        let policy: String = info.get("maxmemory_policy")?;
        (info.get::<u64>("maxmemory")? > 0 && policy != "noeviction").then_some(policy)
    }
}

pub(super) async fn run(
    connection: &CommandConnection,
    diagnostics: &mut Diagnostics,
) -> Result<(), Finding> {
    let warning = |message: &str, remediation: &str| {
        Finding::problem(CHECK, Level::Warning, message, remediation)
    };
    let patterns = run_check(CHECK, connection.check_permissions())
        .await?
        .join(" ");
    diagnostics.record(Finding::ok(
        CHECK,
        "locks are shared with Redisson. The guarantees are for hallpass clients: against a JVM, a \
         restart, flush, failover or forceUnlock can give a lock two holders",
    ));
    if !patterns.is_empty() {
        diagnostics.record(warning(
            &format!(
                "this user lacks {patterns}, so it can lock only names with rules of their own"
            ),
            &format!("as an administrator, run: ACL SETUSER USER {patterns}"),
        ));
    }
    if let Some(policy) = connection.get_eviction_policy().await {
        diagnostics.record(warning(
            &format!("{policy} can evict a lock's Redisson entry, and let a JVM take a held lock"),
            "set maxmemory-policy to noeviction",
        ));
    }
    Ok(())
}
