//! A store URL. No error quotes a part of it that could be a password.

mod canonical;
mod stores;

use std::collections::BTreeMap;

use crate::Error;
use crate::settings::PartialSettings;

const URL_EXAMPLES: &str = "use redis://HOST, rediss://HOST, redis+unix:///PATH, \
                        redis+sentinel://HOSTS/NAME, redis+cluster://HOSTS, etcd://HOSTS, \
                        etcds://HOSTS, local, local:PATH or memory:";
const REDIS_PARAMETERS: &[&str] = &["replicas", "best_effort", "redisson", "redisson_tokens"];
const TLS_PARAMETERS: &[&str] = &["ca_file", "cert_file", "key_file"];

/// A parsed store URL.
pub(crate) struct StoreUrl<'a> {
    pub kind: StoreKind,
    /// What follows the scheme's colon, up to the parameters.
    rest: &'a str,
    scheme: String,
    /// The parameters that belong to this kind of store.
    store_parameters: BTreeMap<String, String>,
    /// The client settings that the URL's parameters give.
    pub url_settings: PartialSettings,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StoreKind {
    Memory,
    Local,
    Redis,
    Etcd,
}

impl<'a> StoreUrl<'a> {
    pub fn parse(url: &'a str) -> Result<Self, Error> {
        let url = url.trim();
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        let (scheme, rest) = base.split_once(':').unwrap_or((base, ""));
        let scheme = scheme.to_ascii_lowercase();
        let (protocol, variant) = scheme.split_once('+').unwrap_or((&scheme, ""));
        let variant_parameter_names: &[&str] = match variant {
            "unix" => &["db", "user", "pass"],
            "sentinel" => &["sentinel_user", "sentinel_pass"],
            _ => &[],
        };
        let (kind, store_parameter_names) = match (protocol, variant) {
            ("memory", "") if matches!(rest, "" | "//") => (StoreKind::Memory, vec![]),
            ("memory", "") => {
                return config_error("memory: takes no path; use memory:?namespace=NAME");
            }
            ("local", "") if rest.trim_start_matches("//").starts_with('~') => {
                return config_error(
                    "'~' is not expanded in local:PATH; write the home directory out",
                );
            }
            ("local", "") => (StoreKind::Local, vec![]),
            ("redis" | "valkey", "" | "unix" | "sentinel" | "cluster") => (
                StoreKind::Redis,
                [REDIS_PARAMETERS, variant_parameter_names].concat(),
            ),
            ("rediss" | "valkeys", "" | "sentinel" | "cluster") => (
                StoreKind::Redis,
                [REDIS_PARAMETERS, variant_parameter_names, TLS_PARAMETERS].concat(),
            ),
            ("etcd", "") => (StoreKind::Etcd, vec![]),
            ("etcds", "") => (StoreKind::Etcd, TLS_PARAMETERS.into()),
            ("", _) => return config_error(format!("the store URL is empty; {URL_EXAMPLES}")),
            _ if rest.starts_with("//") => {
                return config_error(format!(
                    "no store has the scheme {scheme:?}; {URL_EXAMPLES}"
                ));
            }
            _ => return config_error(format!("the store URL has no scheme; {URL_EXAMPLES}")),
        };
        // An unescaped '?' or '&' in a password makes its remainder look like a parameter.
        let may_be_password =
            |name: &str| name.contains('@') || query.contains('@') && !rest.contains('@');
        let (mut url_settings, mut store_parameters) =
            (PartialSettings::default(), BTreeMap::new());
        for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
            if store_parameter_names.contains(&&*name) || PartialSettings::NAMES.contains(&&*name) {
                if store_parameters
                    .insert(name.to_string(), value.to_string())
                    .is_some()
                {
                    return config_error(format!("the store URL gives {name} twice; keep one"));
                }
                continue;
            }
            let known = [&PartialSettings::NAMES, &store_parameter_names[..]]
                .concat()
                .join(", ");
            return config_error(
                match may_be_password(&name)
                    || store_parameters.keys().any(|it| it.ends_with("pass"))
                {
                    true => format!(
                        "the store URL has an unknown parameter; it takes {known}, and special \
                     characters in a password must be percent-encoded"
                    ),
                    false => {
                        format!(
                            "the store URL has the unknown parameter {name:?}; it takes {known}"
                        )
                    }
                },
            );
        }
        for name in PartialSettings::NAMES {
            if let Some(value) = store_parameters.remove(name) {
                url_settings.set(name, &value)?;
            }
        }
        Ok(Self {
            kind,
            rest,
            scheme,
            store_parameters,
            url_settings,
        })
    }
}

fn config_error<T>(message: impl Into<String>) -> Result<T, Error> {
    Err(Error::Config(message.into()))
}
