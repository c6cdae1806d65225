//! The address and connection settings of one Redis server, parsed from a URL.

use std::collections::BTreeMap;

use redis::{AsyncConnectionConfig, ConnectionAddr, ConnectionInfo, IntoConnectionInfo};
use redis::{Cmd, FromRedisValue, ProtocolVersion, RedisResult};
use tokio::net::{TcpStream, UnixStream};
use url::Url;

use super::connection::ServerConnection;
use crate::store::StoreError;

type Parameters = BTreeMap<String, String>;

#[derive(Clone)]
pub(crate) struct Server {
    info: ConnectionInfo,
    #[cfg(feature = "tls")]
    tls: Option<tokio_rustls::TlsConnector>,
}

impl Server {
    pub fn new(url: &str, parameters: &Parameters) -> Result<Self, StoreError> {
        let (scheme, rest) = url.split_once(':').unwrap_or_default();
        let secure = matches!(scheme, "rediss" | "valkeys");
        if secure && cfg!(not(feature = "tls")) {
            return Err(
                StoreError::misconfigured("feature_disabled", "this build has no TLS")
                    .with_remediation("turn on the cargo feature \"tls\""),
            );
        }
        let scheme = if secure { "redis" } else { scheme };
        Ok(Self {
            info: parse_connection_info(&format!("{scheme}:{rest}"), parameters)?,
            #[cfg(feature = "tls")]
            tls: (secure.then(|| crate::store::tls::build_connector(parameters))).transpose()?,
        })
    }

    /// Returns the server's address for messages. It contains no password.
    pub fn format_address(&self) -> String {
        self.info.addr().to_string().escape_debug().to_string()
    }

    /// Returns a server at `host` and `port`, with the same settings.
    pub fn with_address(&self, host: &str, port: u16) -> Self {
        let mut other = self.clone();
        other.info = other.info.set_addr(ConnectionAddr::Tcp(host.into(), port));
        other
    }

    pub fn with_credentials(mut self, user: Option<&String>, password: Option<&String>) -> Self {
        let settings = self.info.redis_settings().clone();
        let settings = user
            .into_iter()
            .fold(settings, |it, user| it.set_username(user));
        let settings = password
            .into_iter()
            .fold(settings, |it, password| it.set_password(password));
        self.info = self.info.set_redis_settings(settings);
        self
    }

    /// Runs one command on a connection of its own.
    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        let connection = self.connect(AsyncConnectionConfig::new()).await?;
        connection.query(command).await
    }

    pub(super) async fn connect(
        &self,
        config: AsyncConnectionConfig,
    ) -> RedisResult<ServerConnection> {
        let config = config.set_response_timeout(None);
        let settings = self.info.redis_settings();
        let (host, port) = match self.info.addr() {
            ConnectionAddr::Unix(path) => {
                return ServerConnection::from_stream(
                    UnixStream::connect(path).await?,
                    settings,
                    config,
                )
                .await;
            }
            ConnectionAddr::Tcp(host, port) => (host, *port),
            _ => unreachable!("the scheme was made a plain one"),
        };
        let stream = TcpStream::connect((host.as_str(), port)).await?;
        stream.set_nodelay(true)?;
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.tls {
            let name = host.clone().try_into().map_err(std::io::Error::other)?;
            return ServerConnection::from_stream(
                tls.connect(name, stream).await?,
                settings,
                config,
            )
            .await;
        }
        ServerConnection::from_stream(stream, settings, config).await
    }
}

fn parse_connection_info(url: &str, parameters: &Parameters) -> Result<ConnectionInfo, StoreError> {
    let mut url = Url::parse(url).map_err(build_url_error)?;
    // Otherwise a part of such a password would be taken for the host, and be printed as one.
    if url.fragment().is_some() || url.has_host() && url.path().contains('@') {
        return Err(build_url_error("it has a bare '#', '/' or '@'"));
    }
    if url
        .host_str()
        .is_some_and(|it| it.contains([',', ';', '=']))
    {
        return Err(build_url_error("its host has a ',', ';' or '='"));
    }
    url.query_pairs_mut().extend_pairs(parameters);
    let info = url.into_connection_info().map_err(build_url_error)?;
    let settings = info.redis_settings().clone();
    let settings = settings.set_protocol(ProtocolVersion::RESP3);
    Ok(info.set_redis_settings(settings.set_skip_set_lib_name()))
}

pub(super) fn build_url_error(cause: impl std::fmt::Display) -> StoreError {
    StoreError::misconfigured(
        "invalid_url",
        format!("the store URL is not valid: {cause}"),
    )
    .with_remediation(
        "write it as redis://[USER:PASSWORD@]HOST[:PORT][/DB], \
         redis+unix:///PATH, redis+sentinel://HOST,HOST/NAME or \
         redis+cluster://HOST,HOST, and percent-encode special characters in the \
         password",
    )
}
