//! Creates the store that a URL names, if its cargo feature is enabled.

use std::sync::Arc;

use super::{StoreKind, StoreUrl, config_error};
use crate::Error;
use crate::store::Store;
use crate::store::redisson::EntryStore;

impl StoreUrl<'_> {
    /// Creates the store of Redisson entries, if the URL has `redisson=true`.
    pub fn build_entry_store(&self, namespace: &str) -> Result<Option<Arc<dyn EntryStore>>, Error> {
        #[cfg(feature = "redis")]
        if self.kind == StoreKind::Redis {
            let url = format!("{}:{}", self.scheme, self.rest);
            let entries = crate::store::redis::redisson::RedissonEntries::new(
                &url,
                &self.store_parameters,
                namespace,
            )?;
            return Ok(entries.map(|it| Arc::new(it) as _));
        }
        let _ = namespace;
        Ok(None)
    }

    /// Creates the store, without connecting to it.
    pub fn build_store(&self, namespace: &str) -> Result<Arc<dyn Store>, Error> {
        let Self { rest, scheme, .. } = self;
        match self.kind {
            StoreKind::Memory => Ok(crate::store::memory::get_or_create_for_runtime(namespace)),
            #[cfg(feature = "local")]
            StoreKind::Local => {
                let path = rest.strip_prefix("//").unwrap_or(rest);
                let path = (!path.is_empty()).then(|| path.into());
                Ok(Arc::new(crate::store::local::LocalStore::new(
                    path, namespace,
                )))
            }
            #[cfg(feature = "redis")]
            StoreKind::Redis => {
                let url = format!("{scheme}:{rest}");
                let store =
                    crate::store::redis::RedisStore::new(&url, &self.store_parameters, namespace)?;
                Ok(Arc::new(store))
            }
            #[cfg(feature = "etcd")]
            StoreKind::Etcd => {
                let tls = (scheme == "etcds").then_some(&self.store_parameters);
                let store = crate::store::etcd::EtcdStore::new(rest, tls, namespace)?;
                Ok(Arc::new(store))
            }
            #[allow(
                unreachable_patterns,
                reason = "which stores exist depends on features"
            )]
            kind => {
                let _ = (rest, &self.store_parameters);
                let feature = match kind {
                    StoreKind::Local => "local",
                    StoreKind::Etcd => "etcd",
                    _ => "redis",
                };
                config_error(format!(
                    "this build has no {scheme} store; turn on the cargo feature {feature:?}"
                ))
            }
        }
    }
}
