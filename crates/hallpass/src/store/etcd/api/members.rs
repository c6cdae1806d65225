//! The cluster members that a URL lists, and the selection of a healthy one.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use percent_encoding::percent_decode_str;
use tokio::sync::watch;
use tokio_rustls::TlsConnector;
use url::Url;

use super::{KeyRange, MemberConnection};
use crate::store::host_list::HostList;
use crate::store::{StoreError, tls};

const DEFAULT_PORT: u16 = 2379;
/// The delay before the next member is tried concurrently. A frozen member accepts a connection and
/// never responds.
const FALLBACK_DELAY: Duration = Duration::from_millis(100);

pub struct Members {
    /// Hosts and ports. An IPv6 host includes its brackets.
    hosts: Vec<(String, u16)>,
    pub(super) credentials: Option<(String, String)>,
    pub(super) tls: Option<TlsConnector>,
    /// The key prefix of the namespace.
    pub(super) prefix: String,
    /// The index of the member that responded first to the last `connect`.
    preferred_member: watch::Sender<usize>,
}

impl Members {
    /// `rest` is the URL after the scheme's colon. `tls` has the URL parameters if TLS is enabled.
    pub fn new(
        rest: &str,
        tls: Option<&BTreeMap<String, String>>,
        prefix: &str,
    ) -> Result<Self, StoreError> {
        let url = HostList::split(rest).ok_or_else(|| build_url_error("it lacks the '//'"))?;
        Ok(Self {
            hosts: parse_hosts(&url)?,
            credentials: url.credentials.map(parse_credentials).transpose()?,
            tls: tls.map(tls::build_connector).transpose()?,
            prefix: prefix.into(),
            preferred_member: watch::Sender::new(0),
        })
    }

    pub fn count(&self) -> usize {
        self.hosts.len()
    }

    pub fn format_name(&self, member: usize) -> String {
        let (host, port) = &self.hosts[member];
        format!("etcd at {host}:{port}")
    }

    pub(super) fn get_address(&self, member: usize) -> (&str, u16) {
        let (host, port) = &self.hosts[member];
        (host.trim_matches(['[', ']']), *port)
    }

    pub(super) fn format_origin(&self, member: usize) -> String {
        let (host, port) = &self.hosts[member];
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        format!("{scheme}://{host}:{port}")
    }

    /// Connects to a member that can reach a quorum, starting with the preferred one.
    pub async fn connect(self: &Arc<Self>) -> Result<MemberConnection, StoreError> {
        let preferred_member = *self.preferred_member.borrow();
        let mut untried = (preferred_member..self.count()).chain(0..preferred_member);
        let (mut attempts, mut errors) = (FuturesUnordered::new(), Vec::new());
        while errors.len() < self.count() {
            attempts.extend(untried.next().map(|member| self.probe_member(member)));
            match tokio::time::timeout(FALLBACK_DELAY, attempts.next()).await {
                Ok(Some(Ok(connection))) => {
                    drop(attempts);
                    self.preferred_member.send_replace(connection.member);
                    return authenticate_connection(connection).await;
                }
                Ok(Some(Err(error))) => errors.push(error),
                _ => {}
            }
        }
        // Prefer a retryable error, so that one bad certificate does not make an outage permanent.
        let is_retryable = StoreError::is_retryable;
        Err(errors.swap_remove(errors.iter().rposition(is_retryable).unwrap_or(0)))
    }

    pub async fn connect_to(
        self: &Arc<Self>,
        member: usize,
    ) -> Result<MemberConnection, StoreError> {
        authenticate_connection(self.probe_member(member).await?).await
    }

    /// Resolves when a later `connect` prefers a member other than `member`.
    pub async fn wait_until_not_preferred(&self, member: usize) {
        let mut preferred_member = self.preferred_member.subscribe();
        while preferred_member.changed().await.is_ok() && *preferred_member.borrow() == member {}
    }

    /// Connects and sends a linearizable read. etcd confirms the read with a quorum before it
    /// checks credentials, so an auth error also shows that the member is healthy.
    async fn probe_member(self: &Arc<Self>, member: usize) -> Result<MemberConnection, StoreError> {
        let connection = MemberConnection::open(self, member).await?;
        let read = KeyRange::from(self.prefix.clone().into_bytes()).into_request(1);
        match connection.call_once(&read).await {
            Err(error) if !error.is_auth_error() => Err(connection.to_store_error(error)),
            _ => Ok(connection),
        }
    }
}

async fn authenticate_connection(
    connection: MemberConnection,
) -> Result<MemberConnection, StoreError> {
    (connection.authenticate().await).map_err(|error| connection.to_store_error(error))?;
    Ok(connection)
}

/// Returns the members of a URL in a canonical form, independent of spelling and order. An invalid
/// URL yields no members here, and an error when the client connects.
pub(crate) fn canonicalize_address(rest: &str) -> String {
    let hosts = HostList::split(rest).and_then(|url| parse_hosts(&url).ok());
    let mut hosts = hosts.unwrap_or_default();
    hosts.sort();
    let hosts = hosts.iter().map(|(host, port)| format!("{host}:{port}"));
    format!("etcd:{}", Vec::from_iter(hosts).join(","))
}

fn parse_credentials(text: &str) -> Result<(String, String), StoreError> {
    let decode = |text| {
        percent_decode_str(text)
            .decode_utf8()
            .map_err(build_url_error)
    };
    match text.split_once(':') {
        Some((user, password)) if !user.is_empty() => {
            Ok((decode(user)?.into(), decode(password)?.into()))
        }
        _ => Err(build_url_error(
            "it needs both a user and a password, or neither",
        )),
    }
}

fn parse_hosts(list: &HostList) -> Result<Vec<(String, u16)>, StoreError> {
    if !list.path.is_empty() || list.hosts.iter().any(|host| host.contains('#')) {
        return Err(build_url_error(
            "it has a path, or a host with a scheme of its own (the keys' prefix is set with \
             ?namespace=NAME)",
        ));
    }
    let mut hosts = Vec::new();
    for host in &list.hosts {
        let url = Url::parse(&format!("etcd://{host}")).map_err(build_url_error)?;
        let name = url
            .host_str()
            .ok_or_else(|| build_url_error("a host is empty"))?;
        let host = (name.to_lowercase(), url.port().unwrap_or(DEFAULT_PORT));
        if !hosts.contains(&host) {
            hosts.push(host);
        }
    }
    Ok(hosts)
}

fn build_url_error(cause: impl Display) -> StoreError {
    StoreError::misconfigured(
        "invalid_url",
        format!("the store URL is not valid: {cause}"),
    )
    .with_remediation(
        "write it as etcd://[USER:PASSWORD@]HOST[:PORT],HOST[:PORT], and \
                 percent-encode special characters in the password",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_canonical_address_ignores_spelling_and_order() {
        let expected = "etcd:[::1]:2379,a:2379,b:2380";
        assert_eq!(canonicalize_address("//a,b:2380,[::1]"), expected);
        assert_eq!(
            canonicalize_address("//me:p@ss/@B:2380, [::1]:2379,A:2379,a/"),
            expected
        );
    }

    #[test]
    fn credentials_are_decoded() {
        let members = Members::new("//m%40e:a%3Fb:c@d@host", None, "").unwrap();
        assert_eq!(members.credentials, Some(("m@e".into(), "a?b:c@d".into())));
    }

    #[test]
    fn a_bad_url_is_rejected_without_its_password() {
        for rest in [
            "",
            "//",
            "//me:secret@",
            "//me:secret@a,,b",
            "//me:secret",
            "//secret@a",
            "//:secret@a",
            "//me:secret@a/prefix",
            "//http://a:2379,http://b:2379",
            "//a:99999",
        ] {
            let Err(error) = Members::new(rest, None, "") else {
                panic!("{rest:?} was accepted");
            };
            assert_eq!(*error.kind(), crate::store::StoreErrorKind::Misconfigured);
            let text = error.to_string();
            assert!(
                text.contains("etcd://") && !text.contains("secret"),
                "{text}"
            );
        }
    }
}
