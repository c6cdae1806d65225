//! Diagnoses whether a cluster is suitable for locks. It writes no key and starts no lease.

use std::collections::BTreeSet;

use futures_util::future::join_all;

use super::api::messages::{Compare, MemberList, MemberStatus, Range, Status};
use super::api::{KeyRange, MemberConnection, delete, get, put};
use super::records::KeyLayout;
use super::{EtcdStore, Session};
use crate::store::InspectQuery;
use crate::store::State;
use crate::store::diagnostics::{Diagnostics, run_check};
use crate::store::{Finding, Guarantee, Level};

/// The first release of each minor version that neither ends a live lease nor renews a revoked one.
const MIN_FIXED_VERSIONS: [[u32; 3]; 3] = [[3, 4, 38], [3, 5, 23], [3, 6, 5]];
/// The quota that is assumed for a member that reports none.
const DEFAULT_QUOTA: i64 = 2 << 30;
/// A cluster with more revisions than this is old enough to have been compacted.
const COMPACTION_REVISION_THRESHOLD: i64 = 100_000;

pub(super) async fn diagnose_cluster(
    store: &EtcdStore,
    diagnostics: &mut Diagnostics,
) -> Result<(), Finding> {
    let mut connections = connect_to_members(store, diagnostics).await?;
    let keys = &store.namespace.keys;
    let revision = check_same_cluster(&connections, keys).await?;
    check_topology(&connections[0], diagnostics).await?;
    check_statuses(&connections, diagnostics).await?;

    let session = Session::new(connections.swap_remove(0), store);
    check_permissions(&session, diagnostics).await?;
    check_compaction(&session, revision, diagnostics).await?;

    let inspection = run_check("namespace", session.inspect(&InspectQuery::State)).await?;
    match (inspection.max_lease, inspection.state) {
        (Some(max_lease), State::Quarantined(it)) => {
            diagnostics.check_namespace(max_lease, Some(it))
        }
        (Some(max_lease), State::Open) => diagnostics.check_namespace(max_lease, None),
        (_, state) => diagnostics.record(Finding::ok("namespace", &state.to_string())),
    }
    // This write goes through the Raft log and to disk, as a renewal does.
    let noop_write = || {
        let always_false = Compare::at_revision(keys.header(), -1);
        session.etcd.commit([always_false], [delete(keys.header())])
    };
    diagnostics.check_latency(noop_write).await
}

async fn connect_to_members(
    store: &EtcdStore,
    diagnostics: &mut Diagnostics,
) -> Result<Vec<MemberConnection>, Finding> {
    let members = &store.members;
    let attempts = (0..members.count()).map(|it| run_check("reachability", members.connect_to(it)));
    let attempts = join_all(attempts).await;
    let any_reachable = attempts.iter().any(Result::is_ok);
    let mut connections = Vec::new();
    for (member, attempt) in attempts.into_iter().enumerate() {
        let name = members.format_name(member);
        match attempt {
            Ok(etcd) => {
                diagnostics.record(Finding::ok("reachability", &format!("{name} responds")));
                connections.push(etcd);
            }
            Err(mut finding) => {
                if !finding.message.contains(&name) {
                    finding.message = format!("{name}: {}", finding.message);
                }
                if any_reachable {
                    finding.level = Level::Warning;
                } else if member + 1 == members.count() {
                    return Err(finding);
                }
                diagnostics.record(finding);
            }
        }
    }
    Ok(connections)
}

/// Fails unless all members have the same cluster ID. Returns the cluster's revision.
async fn check_same_cluster(
    connections: &[MemberConnection],
    keys: &KeyLayout,
) -> Result<i64, Finding> {
    let read = KeyRange::from(keys.header()).into_request(1);
    let mut clusters = Vec::new();
    for etcd in connections {
        clusters.push(run_check("rights", etcd.call(&read)).await?.header);
    }
    if (clusters.iter()).any(|it| it.cluster_id != clusters[0].cluster_id) {
        let message = "the hosts of the URL belong to different clusters, which share no locks";
        let remediation = "name only the members of one cluster";
        return Err(
            Finding::problem("topology", Level::Fault, message, remediation)
                .with_risks(Guarantee::VIOLATED_BY_DOUBLE_GRANT),
        );
    }
    Ok(clusters[0].revision)
}

async fn check_permissions(
    session: &Session,
    diagnostics: &mut Diagnostics,
) -> Result<(), Finding> {
    let keys = session.keys();
    // etcd checks permissions and quota for a transaction's operations even if it does not run
    // them.
    let always_false = Compare::at_revision(keys.header(), -1);
    let write = [put(keys.header(), Vec::new())];
    run_check("writes", session.etcd.commit([always_false.clone()], write)).await?;
    let namespace_ops = [get(keys.all()), delete(keys.all())];
    run_check("rights", session.etcd.commit([always_false], namespace_ops)).await?;
    diagnostics.record(Finding::ok(
        "rights",
        "this user has all required permissions",
    ));
    Ok(())
}

async fn check_topology(
    etcd: &MemberConnection,
    diagnostics: &mut Diagnostics,
) -> Result<(), Finding> {
    let Some(member_list) = run_check("topology", etcd.call_if_permitted(&MemberList {})).await?
    else {
        return Ok(());
    };
    let (member_count, listed_count) = (member_list.members.len(), etcd.members.count());
    let message = format!(
        "the URL names {listed_count} of the cluster's members, of which there are {member_count}"
    );
    diagnostics.record(match listed_count == 1 && member_count > 1 {
        true => {
            let remediation = "name them all, unless that host is a load balancer";
            Finding::problem("topology", Level::Warning, &message, remediation)
        }
        false => Finding::ok("topology", &message),
    });
    Ok(())
}

async fn check_statuses(
    connections: &[MemberConnection],
    diagnostics: &mut Diagnostics,
) -> Result<(), Finding> {
    let mut statuses = Vec::new();
    for etcd in connections {
        statuses.extend(run_check("version", etcd.call_if_permitted(&Status {})).await?);
    }
    let Some(fullest) = statuses
        .iter()
        .max_by_key(|it| (it.errors.len(), it.db_size))
    else {
        let message = "this user may not read the members' status, so a restore can go unnoticed";
        let remediation =
            "keep a restored cluster from its clients for max_lease after the old one stops";
        diagnostics.record(Finding::problem(
            "version",
            Level::Warning,
            message,
            remediation,
        ));
        return Ok(());
    };
    let versions = BTreeSet::from_iter(statuses.iter().map(|it| &it.version));
    versions
        .into_iter()
        .for_each(|it| diagnostics.record(check_version(it)));
    diagnostics.record(check_space(fullest));
    Ok(())
}

fn check_version(version: &str) -> Finding {
    let numbers = version.split(['.', '-']).map_while(|it| it.parse().ok());
    let numbers: Vec<u32> = numbers.take(3).collect();
    let minimum = MIN_FIXED_VERSIONS.iter().rfind(|it| it[..2] <= numbers[..]);
    if minimum.is_some_and(|fixed| fixed[..] <= numbers[..]) {
        return Finding::ok("version", &format!("etcd {version}"));
    }
    let message = format!(
        "etcd {version} can end a lease early, which is harmless only while the clients' wall \
         clocks agree"
    );
    let remediation = "upgrade to 3.4.38, 3.5.23, 3.6.5 or later";
    Finding::problem("version", Level::Warning, &message, remediation)
}

fn check_space(status: &MemberStatus) -> Finding {
    let quota = Some(status.db_size_quota).filter(|quota| *quota > 0);
    let message = format!("the largest database has {} MiB", status.db_size >> 20);
    if !status.errors.is_empty() {
        let message = format!("etcd reports: {}", status.errors.join(", "));
        let remediation = "remove the cause, and run: etcdctl alarm disarm";
        Finding::problem("space", Level::Outage, &message, remediation)
    } else if status.db_size > quota.unwrap_or(DEFAULT_QUOTA) / 5 * 4 {
        let message = message + ", and at its quota every holder loses its locks";
        let remediation =
            "compact and defragment it, or check that --quota-backend-bytes is well above that";
        Finding::problem("space", Level::Warning, &message, remediation)
    } else {
        Finding::ok("space", &message)
    }
}

async fn check_compaction(
    session: &Session,
    revision: i64,
    diagnostics: &mut Diagnostics,
) -> Result<(), Finding> {
    let first_revision_read = Range {
        revision: 1,
        ..KeyRange::from(session.keys().header()).into_request(1)
    };
    let read = async { Ok(session.etcd.try_call(&first_revision_read).await.is_ok()) };
    if revision > COMPACTION_REVISION_THRESHOLD && run_check("compaction", read).await? {
        let message =
            format!("etcd keeps all its {revision} revisions, and each lock adds to them");
        let remediation = "start the members with --auto-compaction-retention=5m";
        diagnostics.record(Finding::problem(
            "compaction",
            Level::Warning,
            &message,
            remediation,
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_with_lease_bugs_get_a_warning() {
        for fixed in ["3.4.38", "3.5.23", "3.6.5", "3.6.10", "3.7.0-rc.1", "4.0.0"] {
            assert_eq!(check_version(fixed).level, Level::Ok, "{fixed}");
        }
        for buggy in ["3.3.27", "3.4.23", "3.5.0", "3.5.22", "3.6.4", ""] {
            assert_eq!(check_version(buggy).level, Level::Warning, "{buggy}");
        }
    }
}
