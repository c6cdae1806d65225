//! A URL with several hosts, which the `url` crate cannot parse.

/// The parts of `//[CREDENTIALS@]HOST,HOST[/PATH]`, neither decoded nor checked.
pub(crate) struct HostList<'a> {
    /// Everything before the last `@`, so that no part of a password is parsed as a host.
    #[cfg_attr(not(any(feature = "etcd", feature = "redis")), allow(dead_code))]
    pub credentials: Option<&'a str>,
    /// Each `HOST[:PORT]`. An element may be an empty string.
    pub hosts: Vec<&'a str>,
    /// The path, without its leading slash and any trailing slashes.
    pub path: &'a str,
}

impl<'a> HostList<'a> {
    /// `rest` is what follows the scheme's colon, up to the parameters. `None` if it has no `//`.
    pub fn split(rest: &'a str) -> Option<Self> {
        let rest = rest.strip_prefix("//")?;
        let (credentials, rest) = match rest.rsplit_once('@') {
            Some((credentials, rest)) => (Some(credentials), rest),
            None => (None, rest),
        };
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
        Some(Self {
            credentials,
            hosts: hosts.split(',').map(str::trim).collect(),
            path: path.trim_end_matches('/'),
        })
    }
}
