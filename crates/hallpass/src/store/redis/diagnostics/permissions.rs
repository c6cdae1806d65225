//! The ACL rules that a user lacks.

use std::sync::LazyLock;

use redis::{RedisResult, cmd};

use crate::store::StoreError;
use crate::store::diagnostics::run_check;
use crate::store::redis::errors::BEST_EFFORT_REMEDIATION;
use crate::store::redis::script::Script;
use crate::store::redis::{RedisConnection, SCRIPT};
use crate::store::{Finding, Level};

/// The check that precedes a client's first write.
static CHECK_SERVER: LazyLock<Script> = LazyLock::new(|| {
    Script::new(concat!(
        "local function lease_module(...)\n",
        include_str!("../lua/lease.lua"),
        "end\nreturn lease_module({ key = KEYS[1] }).check_server(ARGV[1] == '1', ARGV[2] == '1')",
    ))
});

pub(super) async fn require_for_scripts(
    connection: &RedisConnection,
    has_info: bool,
) -> Result<(), Finding> {
    let mut missing = Vec::new();
    let script_error =
        run_check("rights", probe_script_permissions(connection, &mut missing)).await?;
    match script_error.as_deref().and_then(|it| it.split_once(' ')) {
        Some(("HP_DENIED", rules)) => {
            // Without the channels, publishing is denied whether the command is or not.
            let lacks_channels = missing.iter().any(|rule| rule.starts_with('&'));
            let certain = |rule: &&str| !lacks_channels || !rule.ends_with("publish");
            missing.extend(rules.split(' ').filter(certain).map(String::from));
        }
        Some(("HP_BLIND", _)) => _ = run_check("rights", connection.start_relay()).await?,
        None if !missing.is_empty() && !has_info && !connection.namespace.best_effort => {
            missing.push("+info".into());
        }
        _ => {}
    }
    match missing.is_empty() {
        true => Ok(()),
        false => Err(build_denied_finding(&missing.join(" "))),
    }
}

pub(super) async fn require_wait(connection: &RedisConnection) -> Result<(), Finding> {
    let request = async {
        let reply = connection
            .connection
            .query::<u32>(cmd("WAIT").arg(0).arg(1))
            .await;
        to_missing_rule(connection, reply, "+wait")
    };
    let response = run_check("rights", request).await?;
    response
        .map(drop)
        .map_err(|rule| build_denied_finding(&rule))
}

fn build_denied_finding(missing: &str) -> Finding {
    let message = format!("this user lacks {missing}");
    let remediation = format!("as an administrator, run: ACL SETUSER USER {missing}");
    let remediation = match missing {
        "+info" | "+wait" => format!("{remediation} (or {BEST_EFFORT_REMEDIATION})"),
        _ => remediation,
    };
    Finding::problem("rights", Level::Fault, &message, &remediation)
}

/// Adds the rules that running a script lacks to `missing`. If the script runs, returns its error.
async fn probe_script_permissions(
    connection: &RedisConnection,
    missing: &mut Vec<String>,
) -> Result<Option<String>, StoreError> {
    let connection_params = connection.connection_params();
    let subscribe = match connection_params.in_cluster {
        true => "+ssubscribe",
        false => "+subscribe",
    };
    missing.extend(
        to_missing_rule(
            connection,
            ignore_oom(connection.subscribe().await),
            subscribe,
        )?
        .err(),
    );
    // Loading tests this permission even if the server has cached the script.
    let loading = connection
        .connection
        .run(|connection| SCRIPT.load(connection));
    if let Err(rule) = to_missing_rule(connection, ignore_oom(loading.await), "+script|load")? {
        missing.push(rule);
        return Ok(None);
    }
    let arguments = (
        1,
        &connection.context.key,
        connection_params.best_effort,
        connection_params.in_cluster,
    );
    let check = connection.connection.invoke(&CHECK_SERVER, arguments);
    let response = to_missing_rule(connection, check.await, "+evalsha")?;
    Ok(response.unwrap_or_else(|rule| {
        missing.push(rule);
        None
    }))
}

/// A server checks the ACL before its memory, so OOM shows that the command is permitted.
fn ignore_oom(response: RedisResult<()>) -> RedisResult<()> {
    match response {
        Err(error) if error.code() == Some("OOM") => Ok(()),
        response => response,
    }
}

/// Maps a denial to the missing ACL rule: `command`, or the one for the key or the channels.
fn to_missing_rule<T>(
    connection: &RedisConnection,
    reply: RedisResult<T>,
    command: &str,
) -> Result<Result<T, String>, StoreError> {
    let error = match reply {
        Ok(value) => return Ok(Ok(value)),
        Err(error) if error.code() == Some("NOPERM") => error,
        Err(error) => return Err(connection.context.to_store_error(&error)),
    };
    let key = &connection.context.key;
    let is_for_command = error.detail().is_some_and(|it| it.contains("to run the"));
    Ok(Err(match command {
        _ if is_for_command => command.into(),
        "+subscribe" | "+ssubscribe" => format!("&{key}:*"),
        _ => format!("~{key}"),
    }))
}
