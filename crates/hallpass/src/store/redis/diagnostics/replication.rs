//! Checks that the URL matches the server's role, and how many nodes may fail.

use redis::InfoDict;

use super::{get_number_field, get_text_field};
use crate::store::diagnostics::Diagnostics;
use crate::store::redis::RedisConnection;
use crate::store::redis::quorum::{MISSING_REPLICAS_REMEDIATION, TWO_NODES_EXPLANATION};
use crate::store::redis::topology::Topology;
use crate::store::redis::wire::ReplicaStatus;
use crate::store::{Finding, Guarantee, Level};

pub(super) fn require_primary(
    connection: &RedisConnection,
    info: &InfoDict,
) -> Result<(), Finding> {
    let problem = |level, message, remediation| {
        Err(Finding::problem("topology", level, message, remediation))
    };
    // Valkey 8 renamed the field.
    let mode = info.get("server_mode");
    let mode = mode.unwrap_or_else(|| get_text_field(info, "redis_mode"));
    if mode == "cluster" && !connection.connection_params().in_cluster {
        let remediation = "use redis+cluster://HOST,HOST";
        problem(Level::Fault, "the server is in cluster mode", remediation)
    } else if mode == "sentinel" {
        let remediation = "use redis+sentinel://HOST,HOST/NAME";
        problem(Level::Fault, "the server is a Sentinel", remediation)
    } else if !matches!(&*get_text_field(info, "role"), "slave" | "replica") {
        Ok(())
    } else if let Topology::Fixed(_) = connection.namespace.topology {
        let remediation = "give the URL of its primary";
        problem(Level::Fault, "the server is a replica", remediation)
    } else {
        let remediation = "wait for the failover to end";
        problem(
            Level::Outage,
            "the server is no longer the primary",
            remediation,
        )
    }
}

pub(super) fn check_replicas(
    connection: &RedisConnection,
    info: &InfoDict,
    replica_status: ReplicaStatus,
    diagnostics: &mut Diagnostics,
) {
    let warning = |message: &str, remediation: &str| {
        Finding::problem("topology", Level::Warning, message, remediation)
    };
    let (replicas, responsive_replicas) = (
        replica_status.node_count - 1,
        replica_status.responsive_replicas,
    );
    let topology = &connection.namespace.topology;
    let kind = match topology {
        Topology::Fixed(_) if replicas == 0 => "standalone",
        Topology::Fixed(_) => "a primary",
        Topology::Sentinel(_) => "a primary under Sentinel",
        Topology::Cluster(_) => "a shard of a Cluster",
    };
    diagnostics.record(match replica_status.require_majority(&connection.context, responsive_replicas) {
        Err(error) => Finding::from_error("topology", &error),
        Ok(()) if responsive_replicas < replicas => warning(
            &format!("{kind}, with only {responsive_replicas} of its {replicas} known replicas"),
            MISSING_REPLICAS_REMEDIATION,
        ),
        Ok(()) if replicas == 1 => warning(
            &format!("{kind}, with one replica: {TWO_NODES_EXPLANATION}"),
            "add a second replica, or use best_effort=true where a second holder does no harm",
        ),
        Ok(()) if replicas == 0 => Finding::ok("topology", &format!("{kind}, with no replicas")),
        Ok(()) => {
            let tolerated_failures = replicas - replica_status.required_acks();
            let node_count = replica_status.node_count;
            let message =
                format!("{kind}, with {replicas} replicas: {tolerated_failures} of {node_count} nodes may fail");
            Finding::ok("topology", &message)
        }
    });
    // Only the server knows its replica count, and it loses the count in a restart.
    if matches!(topology, Topology::Fixed(_))
        && !connection.namespace.quorum.has_configured_node_count()
    {
        if replicas > 0 {
            diagnostics.record(warning(
                "to a new client, a primary that restarts empty looks standalone until a replica \
                 attaches",
                &format!("add replicas={replicas} to the URL"),
            ));
        } else if get_number_field(info, "repl_backlog_active") > 0 {
            let message = "the server has recently replicated, and a failover to a \
                         replica that no client knows of could grant a held lock again";
            let remediation = "set the replica count as replicas=N in the URL";
            diagnostics.record(
                warning(message, remediation).with_risks(Guarantee::VIOLATED_BY_DOUBLE_GRANT),
            );
        }
    }
}
