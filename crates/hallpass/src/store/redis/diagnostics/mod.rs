//! The Redis store's diagnostics. They write no key and start no lease.

mod fields;
mod permissions;
mod replication;

use std::sync::LazyLock;

use redis::{InfoDict, cmd};

use super::script::Script;
use super::{BEST_EFFORT_RISK, RedisConnection, RedisStore};
use crate::store::State;
use crate::store::diagnostics::{Diagnostics, run_check};
use crate::store::{Finding, Guarantee, Level};
use crate::store::{InspectQuery, InspectResult, QuarantineCause, StoreError};

/// A server rejects a script with this first line whenever it would reject a write.
static WRITE_PROBE: LazyLock<Script> = LazyLock::new(|| Script::new("#!lua\nreturn 1"));

pub(super) async fn run(store: &RedisStore, diagnostics: &mut Diagnostics) -> Result<(), Finding> {
    let best_effort = store.0.best_effort;
    if best_effort {
        let remediation = "if a second holder would do harm, drop it and move to a new namespace";
        let finding = Finding::problem("guarantee", Level::Warning, BEST_EFFORT_RISK, remediation);
        diagnostics.record(finding.with_risks(Guarantee::VIOLATED_BY_DOUBLE_GRANT));
    }
    let connection = run_check(
        "reachability",
        RedisConnection::connect(store.0.clone(), None),
    )
    .await?;
    let info = run_check("reachability", fetch_info(&connection)).await?;
    let message = format!("{} responds", connection.context.server);
    diagnostics.record(Finding::ok("reachability", &message));
    if let Some(info) = &info {
        diagnostics.record(check_version(info)?);
        replication::require_primary(&connection, info)?;
        diagnostics.record(check_eviction(info));
    }
    permissions::require_for_scripts(&connection, info.is_some()).await?;
    let info = info.unwrap_or_else(|| InfoDict::new(""));

    let (result, replica_status) =
        run_check("namespace", connection.run_query(&InspectQuery::State)).await?;
    if replica_status.required_acks() > 0 {
        permissions::require_wait(&connection).await?;
    }
    diagnostics.record(Finding::ok(
        "rights",
        "this user has all required permissions",
    ));
    if !best_effort {
        replication::check_replicas(&connection, &info, replica_status, diagnostics);
    }
    diagnostics.record(run_check("writes", check_writes(&connection, &info)).await?);
    report_namespace(&result, diagnostics);
    fields::check_fields(&connection, diagnostics).await?;
    diagnostics
        .check_latency(|| connection.run_query(&InspectQuery::State))
        .await
}

/// `None` if this user may not run `INFO`.
async fn fetch_info(connection: &RedisConnection) -> Result<Option<InfoDict>, StoreError> {
    match connection.connection.query(&cmd("INFO")).await {
        Ok(info) => Ok(Some(info)),
        Err(error) if matches!(error.code(), Some("NOPERM" | "ERR")) => Ok(None),
        Err(error) => Err(connection.context.to_store_error(&error)),
    }
}

fn get_text_field(info: &InfoDict, name: &str) -> String {
    info.get(name).unwrap_or_default()
}

fn get_number_field(info: &InfoDict, name: &str) -> u64 {
    info.get(name).unwrap_or_default()
}

fn check_version(info: &InfoDict) -> Result<Finding, Finding> {
    if let Some(version) = info.get::<String>("valkey_version") {
        return Ok(Finding::ok("version", &format!("Valkey {version}")));
    }
    let version = get_text_field(info, "redis_version");
    let message = format!("Redis {version}");
    match version.split('.').next().map(str::parse::<u32>) {
        Some(Ok(7..)) => Ok(Finding::ok("version", &message)),
        _ => {
            let (message, remediation) =
                (message + " is too old", "use Redis 7 or later, or Valkey");
            Err(Finding::problem(
                "version",
                Level::Fault,
                &message,
                remediation,
            ))
        }
    }
}

fn check_eviction(info: &InfoDict) -> Finding {
    let policy = get_text_field(info, "maxmemory_policy");
    let message = if get_number_field(info, "maxmemory") == 0 {
        format!("{policy}, with no maxmemory")
    } else if policy.starts_with("allkeys") {
        let message = format!(
            "{policy} can evict the namespace: that is safe, but all holders lose their locks and \
             a quarantine follows"
        );
        let remediation = "set maxmemory-policy to noeviction or a volatile-* policy";
        return Finding::problem("eviction", Level::Warning, &message, remediation);
    } else {
        format!("{policy} never evicts the namespace")
    };
    Finding::ok("eviction", &message)
}

async fn check_writes(
    connection: &RedisConnection,
    info: &InfoDict,
) -> Result<Finding, StoreError> {
    let response = connection.connection.invoke(&WRITE_PROBE, 0).await;
    let problem = |level, message: &str, remediation| {
        Ok(Finding::problem("writes", level, message, remediation))
    };
    let (used, max_memory) = (
        get_number_field(info, "used_memory"),
        get_number_field(info, "maxmemory"),
    );
    let evicts = get_text_field(info, "maxmemory_policy") != "noeviction";
    match response {
        Ok(()) if !evicts && max_memory > 0 && used > max_memory / 10 * 9 => problem(
            Level::Warning,
            &format!(
                "{used} of {max_memory} bytes are used, and a full server rejects new requests"
            ),
            "free some memory or raise maxmemory",
        ),
        Ok(()) => Ok(Finding::ok("writes", "the server accepts writes")),
        Err(error) => match error.code() {
            Some("MISCONF") => problem(
                Level::Outage,
                "the server rejects writes because it cannot save to its disk",
                "repair the disk, or turn persistence off: locks do not need it",
            ),
            Some("NOREPLICAS") => problem(
                Level::Outage,
                "the server rejects writes until it has more replicas",
                "restore the replicas, or lower min-replicas-to-write: locks do not need it",
            ),
            Some("OOM") => Ok(Finding::from_error(
                "writes",
                &connection.context.to_store_error(&error),
            )),
            _ => Err(connection.context.to_store_error(&error)),
        },
    }
}

fn report_namespace(result: &InspectResult, diagnostics: &mut Diagnostics) {
    let name = diagnostics.settings.namespace.clone();
    let wait = humantime::format_duration(diagnostics.settings.max_lease);
    let first_wait = format!("the next client waits for a quarantine of {wait}");
    let (quarantine, event) = match result.state {
        State::Open => (None, None),
        State::Quarantined(quarantine) => (Some(quarantine), None),
        State::Unopened(QuarantineCause::ReplicaReturned) => {
            (None, Some("a replica has resynchronized"))
        }
        State::Unopened(_) => (None, Some("the server has restarted or failed over")),
    };
    let Some(max_lease) = result.max_lease else {
        let consequence = event.map_or(String::new(), |_| format!(", so {first_wait}"));
        let message = format!("{name} is new or was lost{consequence}");
        return diagnostics.record(Finding::ok("namespace", &message));
    };
    diagnostics.check_namespace(max_lease, quarantine);
    if let Some(event) = event {
        let message = format!("{event}, so {first_wait}");
        diagnostics.record(Finding::ok("quarantine", &message));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_compared_as_numbers() {
        let get_version = |text| check_version(&InfoDict::new(text)).map(|finding| finding.message);
        assert!(get_version("redis_version:6.2.14").is_err());
        assert_eq!(get_version("redis_version:10.0.1").unwrap(), "Redis 10.0.1");
        let valkey = "redis_version:7.2.4\r\nvalkey_version:8.1.0";
        assert_eq!(get_version(valkey).unwrap(), "Valkey 8.1.0");
    }
}
