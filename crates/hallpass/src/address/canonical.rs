//! A normal form of a store URL, with which a nested `hallpass run` recognizes its parent's store
//! without a store call.

use super::{StoreKind, StoreUrl};
use crate::store::host_list::HostList;

impl StoreUrl<'_> {
    /// URLs with equal results name the same store. URLs with different results may too, because
    /// host names are not resolved.
    pub fn canonical_form(&self) -> String {
        match self.kind {
            StoreKind::Memory => "memory:".into(),
            StoreKind::Local => {
                let path = self.rest.strip_prefix("//").unwrap_or(self.rest);
                let path = std::fs::canonicalize(path).unwrap_or_else(|_| path.into());
                format!("local:{}", path.display())
            }
            #[cfg(feature = "etcd")]
            StoreKind::Etcd => crate::store::etcd::canonicalize_address(self.rest),
            #[cfg(not(feature = "etcd"))]
            StoreKind::Etcd => "etcd:".into(),
            StoreKind::Redis
                if self.scheme.ends_with("+sentinel") || self.scheme.ends_with("+cluster") =>
            {
                self.canonicalize_host_list()
            }
            StoreKind::Redis => {
                // An invalid URL is reported when the client connects.
                let Ok(url) = url::Url::parse(&format!("redis:{}", self.rest)) else {
                    return "redis:".into();
                };
                let host = url.host_str().unwrap_or_default().to_ascii_lowercase();
                let port = url.port().unwrap_or(6379);
                let path = Some(url.path().trim_matches('/')).filter(|path| !path.is_empty());
                let db = self.store_parameters.get("db").map_or("0", String::as_str);
                format!("redis:{host}:{port}/{}/{db}", path.unwrap_or("0"))
            }
        }
    }

    fn canonicalize_host_list(&self) -> String {
        let Some(HostList { hosts, path, .. }) = HostList::split(self.rest) else {
            return "redis:".into();
        };
        let (port, path) = match self.scheme.ends_with("+sentinel") {
            true => (":26379", path.strip_suffix("/0").unwrap_or(path)),
            false => (":6379", ""),
        };
        let hosts = hosts.into_iter().filter(|it| !it.is_empty());
        let hosts = hosts.map(|it| it.strip_suffix(port).unwrap_or(it).to_ascii_lowercase());
        let mut hosts: Vec<_> = hosts.collect();
        hosts.sort();
        format!("{}/{path}", hosts.join(","))
    }
}
