//! Queries the Sentinels for the primary.

use std::collections::HashMap;

use percent_encoding::percent_decode_str;
use redis::AsyncConnectionConfig;

use super::{MultiHostUrl, Parameters, PrimaryInfo, Server, build_url_error, select_newest};
use crate::store::StoreError;
use crate::store::redis::errors::ErrorContext;

const DEFAULT_PORT: u16 = 26379;

pub(crate) struct Sentinels {
    sentinels: Vec<Server>,
    name: String,
    /// The settings of the data nodes.
    template: Server,
}

impl Sentinels {
    pub(super) fn new(url: &MultiHostUrl, parameters: &Parameters) -> Result<Self, StoreError> {
        let (name, db) = url.path.split_once('/').unwrap_or((url.path, ""));
        if name.is_empty() {
            return Err(build_url_error(
                "it lacks the /NAME that the Sentinels know the primary by",
            ));
        }
        let sentinel = |host: &&str| {
            let has_port = host.rsplit_once(':').is_some_and(|it| !it.1.contains(']'));
            let address = match has_port {
                true => format!("{}://{host}", url.scheme),
                false => format!("{}://{host}:{DEFAULT_PORT}", url.scheme),
            };
            let [user, password] = ["sentinel_user", "sentinel_pass"].map(|it| parameters.get(it));
            Ok(Server::new(&address, parameters)?.with_credentials(user, password))
        };
        Ok(Self {
            sentinels: url
                .hosts
                .iter()
                .map(sentinel)
                .collect::<Result<_, StoreError>>()?,
            name: percent_decode_str(name).decode_utf8_lossy().into(),
            template: url.build_data_node(url.hosts[0], db, parameters)?,
        })
    }

    pub async fn find_primary(&self) -> Result<PrimaryInfo, StoreError> {
        select_newest(self.sentinels.iter().map(|it| self.query(it))).await
    }

    async fn query(&self, sentinel: &Server) -> Result<PrimaryInfo, StoreError> {
        let request = async {
            let connection = sentinel.connect(AsyncConnectionConfig::new()).await?;
            let command = |subcommand| {
                redis::cmd("SENTINEL")
                    .arg(subcommand)
                    .arg(&self.name)
                    .clone()
            };
            let fields = connection.query(&command("MASTER")).await?;
            // During a failover, MASTER still gives the old address.
            let address = connection
                .query(&command("GET-MASTER-ADDR-BY-NAME"))
                .await?;
            Ok((fields, address))
        };
        let context = ErrorContext::for_sentinel(sentinel);
        let (fields, (host, port)): (HashMap<String, String>, (String, u16)) = request
            .await
            .map_err(|error| context.to_store_error(&error))?;
        let primary_info = || {
            let replicas: u32 = fields.get("num-slaves")?.parse().ok()?;
            Some(PrimaryInfo {
                primary: self.template.with_address(&host, port),
                node_count: replicas.saturating_add(1),
                config_epoch: fields.get("config-epoch")?.parse().ok()?,
            })
        };
        let message = || format!("the Sentinel at {} names no primary", context.server);
        primary_info().ok_or_else(|| StoreError::unreachable("no_primary", message()))
    }
}
