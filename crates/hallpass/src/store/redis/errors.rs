//! Converts Redis errors into store errors.

use std::error::Error;
use std::io;
use std::sync::Arc;

use hallpass_core::Name;
use redis::{ErrorKind, RedisError};

use super::limit::ResponseTooLarge;
use super::server::Server;
use crate::store::error::is_local_resource_error;
use crate::store::{StoreError, StoreErrorKind};

pub(super) const BEST_EFFORT_REMEDIATION: &str =
    "set best_effort=true in the URL, which gives up the exclusion guarantee";

/// The target of a call, for error messages. No field contains a password.
pub(super) struct ErrorContext {
    pub server: String,
    pub key: String,
    pub role: Role,
}

/// The role that the client expects the server to have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Primary,
    ClusterNode,
    Sentinel,
}

impl ErrorContext {
    pub fn for_sentinel(server: &Server) -> Self {
        Self::new(server, "", Role::Sentinel)
    }

    pub fn for_cluster_node(server: &Server) -> Self {
        Self::new(server, "", Role::ClusterNode)
    }

    pub fn new(server: &Server, key: &str, role: Role) -> Self {
        let (server, key) = (server.format_address(), key.into());
        Self { server, key, role }
    }

    pub fn replica_error(&self) -> StoreError {
        let server = &self.server;
        StoreError::new(
            StoreErrorKind::Replica,
            "replica",
            format!("Redis at {server} is a replica"),
        )
        .with_remediation("give the URL of its primary")
    }

    pub fn info_unavailable_error(&self, detail: &str) -> StoreError {
        let server = &self.server;
        StoreError::misconfigured(
            "info_unavailable",
            format!(
                "Redis at {server} cannot prove that it kept its data without INFO \
                 ({detail})"
            ),
        )
        .with_remediation(format!("allow INFO, or {BEST_EFFORT_REMEDIATION}"))
    }

    /// The hash has a `field` whose value hallpass did not write.
    pub fn damaged_field_error(&self, field: &[u8]) -> StoreError {
        let (server, key, escaped_field) = (&self.server, &self.key, field.escape_ascii());
        let cause = StoreError::misconfigured(
            "damaged_data",
            format!(
                "Redis at {server} has a malformed field \"{escaped_field}\" in the hash {key}"
            ),
        )
        .with_remediation(format!("delete it with: HDEL {key} \"{escaped_field}\""));
        let name = match field {
            [b'K' | b'N', name @ ..] => str::from_utf8(name).ok().and_then(|it| Name::new(it).ok()),
            _ => None,
        };
        match name {
            Some(name) => cause.for_name(name),
            None => cause,
        }
    }

    pub fn to_store_error(&self, error: &RedisError) -> StoreError {
        let Self { server, key, role } = self;
        let detail = error.detail().unwrap_or_default().escape_debug();
        let detail = detail.to_string().replace("\\'", "'");
        let text = error.to_string();
        let contains_any = |fragments: &[&str]| fragments.iter().any(|it| text.contains(it));
        let new_error = |kind, code, problem: &str| {
            StoreError::new(kind, code, format!("Redis at {server} {problem}"))
        };
        let misconfigured =
            |code, problem: &str| new_error(StoreErrorKind::Misconfigured, code, problem);
        let denied = |code, problem: &str| new_error(StoreErrorKind::Denied, code, problem);
        let transient = |code, problem: &str| new_error(StoreErrorKind::Transient, code, problem);
        let io_error = find_io_error(error);
        match error.code().unwrap_or_default() {
            "HP_EPOCH" => StoreError::epoch_ended(),
            "HP_LEASE" => StoreError::lease_ended(),
            "HP_ORDER" => StoreError::out_of_order(),
            "HP_FORMAT" => StoreError::unknown_format(detail),
            "HP_DAMAGED" => {
                let field = detail.split(' ').next().unwrap_or_default();
                self.damaged_field_error(&Vec::from_iter(percent_encoding::percent_decode_str(
                    field,
                )))
            }
            "HP_FOREIGN" | "WRONGTYPE" => misconfigured(
                "foreign_key",
                &format!("has a foreign value under the key {key}"),
            )
            .with_remediation("use another namespace, or delete the key"),
            "HP_REPLICA" | "READONLY" | "MASTERDOWN" | "UNBLOCKED" => StoreError::new(
                StoreErrorKind::NotPrimary,
                "not_primary",
                format!("Redis at {server} is no longer the primary"),
            )
            .with_remediation("wait for the failover to end"),
            // Until a move ends, the old shard can still fail over and forget that it began.
            "MOVED" | "ASK" | "TRYAGAIN" if *role == Role::ClusterNode => transient(
                "slot_moving",
                "has handed the namespace's slot to another node, or is doing so",
            )
            .with_remediation("wait for the migration to end"),
            "HP_CLUSTER" | "MOVED" | "ASK" => misconfigured("wrong_topology", "is in cluster mode")
                .with_remediation("use a redis+cluster:// URL"),
            "HP_EFFORT" => misconfigured(
                "best_effort_mismatch",
                "has this namespace with the other value of best_effort",
            )
            .with_remediation("all clients must agree, so change it or use another namespace"),
            "HP_OLD" => misconfigured("unsupported_version", "is too old")
                .with_remediation("use Redis 7 or later, or Valkey"),
            "HP_DENIED" | "NOPERM" if detail == "+info" || contains_any(&["'info'", "'wait'"]) => {
                denied(
                    "permission_denied",
                    &format!("denies this user a permission that hallpass needs ({detail})"),
                )
                .with_remediation(format!(
                    "grant it with ACL SETUSER, or {BEST_EFFORT_REMEDIATION}"
                ))
            }
            "HP_DENIED" | "NOPERM" if !key.is_empty() => denied(
                "permission_denied",
                &format!("denies this user a permission that hallpass needs ({detail})"),
            )
            .with_remediation(format!(
                "grant it with ACL SETUSER, along with the key ~{key} and the channels \
                 &{key}:*"
            )),
            "MISCONF" | "NOREPLICAS" => StoreError::new(
                StoreErrorKind::ReadOnly,
                "writes_rejected",
                format!(
                    "Redis at {server} rejects all writes ({})",
                    text.escape_debug()
                ),
            )
            .with_remediation("`hallpass doctor` shows the remediation"),
            "OOM" => StoreError::new(
                StoreErrorKind::Full,
                "out_of_memory",
                format!("Redis at {server} is full (out of memory)"),
            )
            .with_remediation("free some or raise maxmemory"),
            code if matches!(code, "NOAUTH" | "WRONGPASS")
                || error.kind() == ErrorKind::AuthenticationFailed =>
            {
                denied("wrong_password", "rejected the user name or password").with_remediation(
                    match role {
                        Role::Sentinel => {
                            "give those of the Sentinels as sentinel_user and sentinel_pass"
                        }
                        _ => "set them in the URL, as redis://USER:PASSWORD@HOST",
                    },
                )
            }
            _ if text.contains("max number of clients") => transient(
                "too_many_clients",
                "has reached maxclients, and serves only established connections",
            )
            .with_remediation("close some or raise maxclients"),
            _ if text.contains(&ResponseTooLarge.to_string()) => {
                misconfigured("response_too_large", &format!("sent {ResponseTooLarge}"))
                    .with_remediation("check that this port belongs to Redis")
            }
            _ if io_error.is_some_and(is_local_resource_error) => StoreError::transient(
                "local_resource_limit",
                format!("cannot open a connection to Redis at {server}: {text}"),
            )
            .with_remediation("raise this host's limits"),
            _ if text.contains("No such master") => {
                misconfigured("unknown_primary_name", "watches no primary of that name")
                    .with_remediation("check the /NAME in the URL")
            }
            _ if text.contains("cluster support disabled") => {
                misconfigured("wrong_topology", "is not in cluster mode")
                    .with_remediation("use a redis:// URL")
            }
            _ if text.contains("DB index") => {
                misconfigured("invalid_database", "has no database of that number")
                    .with_remediation("lower the one in the URL")
            }
            _ if text.contains("cluster mode") => {
                misconfigured("wrong_topology", "is in cluster mode")
                    .with_remediation("use a redis+cluster:// URL")
            }
            _ if error.code() == Some("NOPERM") || contains_any(DENIAL_MESSAGES) => {
                let rules = match role {
                    _ if !key.is_empty() => "",
                    Role::Sentinel => " USER +sentinel|master +sentinel|get-master-addr-by-name",
                    _ => " USER +cluster|nodes",
                };
                denied(
                    "permission_denied",
                    &format!("denies this user a permission that hallpass needs ({detail})"),
                )
                .with_remediation(format!("grant it with ACL SETUSER{rules}"))
            }
            _ if text.contains("certificate") || text.contains("Certificate") => denied(
                "tls_handshake",
                &format!("failed the TLS handshake ({text})"),
            )
            .with_remediation("check ca_file, cert_file and the host name"),
            // The error for an unknown HELLO quotes its arguments, including the password.
            _ if error.kind() == ErrorKind::RESP3NotSupported || text.contains("HELLO") => {
                misconfigured("unsupported_version", "does not speak RESP3")
                    .with_remediation("use Redis 7 or later, or Valkey")
            }
            _ if text.contains("unknown command") && *role == Role::Sentinel => {
                misconfigured("wrong_topology", "is not a Sentinel")
                    .with_remediation("list the Sentinels in the URL, or use redis://")
            }
            _ if contains_any(SENTINEL_MESSAGES) => {
                misconfigured("wrong_topology", "is not a data node")
                    .with_remediation("if it is a Sentinel, use redis+sentinel://HOSTS/NAME")
            }
            _ if contains_any(MISSING_COMMAND_MESSAGES) => misconfigured(
                "missing_command",
                &format!("lacks a command that hallpass needs ({detail})"),
            )
            .with_remediation(format!(
                "allow it, or for INFO and WAIT, {BEST_EFFORT_REMEDIATION}"
            )),
            // With any other error code the server is running, and may be serving other clients.
            code if !code.is_empty() && !OUTAGE_CODES.contains(&code) => transient(
                "call_rejected",
                &format!("rejected the call ({})", text.escape_debug()),
            )
            .with_remediation("see its log and its load"),
            _ => StoreError::unreachable(
                "connection_failed",
                format!(
                    "Redis at {server} cannot be reached or cannot serve ({})",
                    text.escape_debug()
                ),
            )
            .with_remediation("check that it runs there"),
        }
    }
}

fn find_io_error(error: &RedisError) -> Option<&io::Error> {
    let source: &Arc<dyn Error + Send + Sync> = error.source()?.downcast_ref()?;
    source.downcast_ref()
}

/// The error codes of a server that serves no client.
const OUTAGE_CODES: &[&str] = &["LOADING", "CLUSTERDOWN"];
/// The messages of a denial during a handshake or a script.
const DENIAL_MESSAGES: &[&str] = &["NOPERM", "no permissions", "can't run this command"];
const MISSING_COMMAND_MESSAGES: &[&str] = &[
    "unknown command",
    "Unknown Redis command",
    "Unknown command",
    "not allowed from script",
];
/// The error for an unknown command quotes its arguments, and a script's are not UTF-8.
const SENTINEL_MESSAGES: &[&str] = &[
    "command 'EVALSHA'",
    "command 'CLUSTER'",
    "command 'SELECT'",
    "invalid utf-8",
];
