use std::ffi::OsString;

use super::{Directory, EtcdCluster, Links, Member};
use crate::Certificates;

/// The settings of an [`EtcdCluster`].
#[derive(Debug, Default)]
#[must_use]
pub struct EtcdClusterBuilder {
    args: Vec<OsString>,
    three_members: bool,
    partitionable: bool,
    durable: bool,
    tls: bool,
    client_certificates: bool,
    authentication: bool,
}

impl EtcdClusterBuilder {
    /// Adds command-line arguments for every member, such as `["--auth-token-ttl=1"]`.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Starts three members instead of one.
    pub fn three_members(mut self) -> Self {
        self.three_members = true;
        self
    }

    /// Three members that connect through relays, so that one can be
    /// [partitioned](EtcdCluster::partition_member).
    pub fn partitionable(mut self) -> Self {
        self.partitionable = true;
        self.three_members()
    }

    /// Calls `fsync` at every commit, as etcd does by default. Data survives SIGKILL without it
    /// too.
    pub fn durable(mut self) -> Self {
        self.durable = true;
        self
    }

    /// Serves clients only over TLS.
    pub fn tls(mut self) -> Self {
        self.tls = true;
        self
    }

    /// Serves clients only over TLS, and requires a client certificate.
    pub fn client_certificates(mut self) -> Self {
        self.client_certificates = true;
        self.tls()
    }

    /// Serves only users that [`EtcdCluster::add_user`] adds.
    pub fn authentication(mut self) -> Self {
        self.authentication = true;
        self
    }

    /// Starts the members and waits until they all serve.
    pub fn start(self) -> EtcdCluster {
        let dir = Directory::new();
        let certificates = self.tls.then(|| Certificates::generate(dir.path()));
        let count = if self.three_members { 3 } else { 1 };
        let new_member = |number| Member::new(number, dir.path(), self.tls);
        let mut members: Vec<_> = (0..count).map(new_member).collect();
        let links = self.partitionable.then(|| Links::between(&mut members));

        let peers: Vec<_> = members.iter().map(Member::as_peer).collect();
        let args = self.member_args(certificates.as_ref());
        for member in &mut members {
            member.join(&peers.join(","), &args);
        }
        let mut cluster = EtcdCluster {
            members,
            links,
            certificates,
            authenticates: false,
            dir,
        };
        cluster.restart_all();
        if self.authentication {
            cluster.enable_authentication();
        }
        cluster
    }

    fn member_args(&self, certificates: Option<&Certificates>) -> Vec<OsString> {
        let mut args: Vec<OsString> = vec!["--bcrypt-cost=4".into()];
        if !self.durable {
            args.push("--unsafe-no-fsync".into());
        }
        if let Some(files) = certificates {
            args.extend(["--cert-file".into(), files.cert_file.clone().into()]);
            args.extend(["--key-file".into(), files.key_file.clone().into()]);
            // Setting a trusted CA is enough to make etcd require client certificates.
            if self.client_certificates {
                args.push("--client-cert-auth".into());
                args.extend(["--trusted-ca-file".into(), files.ca_file.clone().into()]);
            }
        }
        [args, self.args.clone()].concat()
    }
}
