use std::io;
use std::time::Duration;

use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{ConnectOptions, Connection, PgConnection, PgPool};
use url::Url;

use super::Error;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a pooled connection may take to respond before it is replaced.
const PING_TIMEOUT: Duration = Duration::from_millis(750);
/// The URL parameters that sqlx supports, besides `options[NAME]`. It would ignore any other
/// parameter and log its value.
const PARAMETERS: &str = "sslmode ssl-mode sslrootcert ssl-root-cert ssl-ca sslcert ssl-cert \
    sslkey ssl-key statement-cache-capacity host hostaddr port dbname user password \
    application_name options";

/// Opens a pool that also works through PgBouncer. Fails with the cause if `url` is invalid or the
/// first connection fails.
///
/// Behind a PgBouncer before 1.21, the caller's own statements need `statement-cache-capacity=0` in
/// the URL. Every function in this module also accepts any other [`PgPool`].
pub async fn connect(url: &str) -> Result<PgPool, Error> {
    let options = parse_url(url)?;
    // A pool would retry a refused connection, and then report only that it timed out.
    let connection = tokio::time::timeout(CONNECT_TIMEOUT, options.connect()).await;
    let connection =
        connection.unwrap_or_else(|_| Err(io::Error::from(io::ErrorKind::TimedOut).into()));
    let connection = connection.map_err(|cause| Error::Connect {
        address: format_address(&options),
        cause,
    })?;
    connection.close().await?;
    // sqlx's own ping has no timeout, so it hangs on a connection that a proxy dropped silently.
    let pool_options = PgPoolOptions::new()
        .test_before_acquire(false)
        .before_acquire(|connection, _| Box::pin(ping_connection(connection)));
    Ok(pool_options.connect_lazy_with(options))
}

/// On an error, the pool closes the socket without waiting for the server, and connects again.
async fn ping_connection(connection: &mut PgConnection) -> Result<bool, sqlx::Error> {
    let response = tokio::time::timeout(PING_TIMEOUT, connection.ping()).await;
    response.map_err(io::Error::from)?.map(|()| true)
}

fn parse_url(url: &str) -> Result<PgConnectOptions, Error> {
    let invalid_url = |cause: &dyn std::fmt::Display| {
        Error::Config(format!(
            "the database URL is not valid ({cause}); write it like \
             postgres://user:password@host:5432/database, with special characters percent-encoded"
        ))
    };
    let url = Url::parse(url.trim()).map_err(|cause| invalid_url(&cause))?;
    if !matches!(url.scheme(), "postgres" | "postgresql") {
        return Err(invalid_url(&"it does not start with postgres://"));
    }
    // A '/', '?' or '#' in a password moves the rest of it to where an error would print it.
    let mut pairs = url.query().unwrap_or_default().split('&');
    let is_login = |pair: &str| pair.starts_with("user=") || pair.starts_with("password=");
    if url.path().contains('@')
        || pairs.any(|pair| pair.contains('@') && !is_login(pair))
        || url.fragment().is_some()
    {
        return Err(invalid_url(&"it has a stray '/', '?', '@' or '#'"));
    }
    check_parameters(&url)?;
    let options = PgConnectOptions::from_url(&url).map_err(|cause| invalid_url(&cause))?;
    // PgBouncer rejects this startup parameter, and PostgreSQL's default loses no digits.
    Ok(options.extra_float_digits(None))
}

fn check_parameters(url: &Url) -> Result<(), Error> {
    let mut after_password = false;
    for (name, _) in url.query_pairs() {
        let is_option = name.starts_with("options[") && name.ends_with(']');
        if !is_option && !PARAMETERS.split(' ').any(|known| known == name) {
            // `name` may be the rest of a password that contains '&', so it must not be printed.
            let description = match after_password {
                true => "after the password".into(),
                false => format!("{name:?}"),
            };
            return Err(Error::Config(format!(
                "the database URL has an unknown parameter {description}; use {} or options[NAME]",
                PARAMETERS.replace(' ', ", ")
            )));
        }
        after_password |= name == "password";
    }
    Ok(())
}

fn format_address(options: &PgConnectOptions) -> String {
    let host = match options.get_socket() {
        Some(directory) => directory.display().to_string(),
        None => options.get_host().to_owned(),
    };
    let database = options.get_database().unwrap_or_default();
    let address = format!("{host}:{}/{database}", options.get_port());
    address.escape_debug().to_string()
}
