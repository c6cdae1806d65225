//! TLS from a URL's `ca_file`, `cert_file` and `key_file`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use tokio_rustls::TlsConnector;

use super::StoreError;

pub(crate) fn build_connector(
    parameters: &BTreeMap<String, String>,
) -> Result<TlsConnector, StoreError> {
    let read = |name: &str| {
        let contents = parameters.get(name).map(|path| {
            let to_read_error = |cause| {
                StoreError::misconfigured(
                    "invalid_tls_file",
                    format!("cannot read {name}={path:?}: {cause}"),
                )
            };
            std::fs::read(path).map_err(to_read_error)
        });
        contents.transpose()
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match read("ca_file")? {
        Some(pem) => parse_certificates(&pem)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let builder = ClientConfig::builder_with_provider(get_crypto_provider())
        .with_safe_default_protocol_versions()
        .map_err(build_pem_error)?
        .with_root_certificates(roots);
    let config = match (read("cert_file")?, read("key_file")?) {
        (Some(chain), Some(key)) => {
            let key = PrivateKeyDer::from_pem_slice(&key).map_err(build_pem_error)?;
            let config = builder.with_client_auth_cert(parse_certificates(&chain)?, key);
            config.map_err(build_pem_error)?
        }
        (None, None) => builder.with_no_client_auth(),
        _ => {
            return Err(StoreError::misconfigured(
                "invalid_tls_file",
                "give both cert_file and key_file",
            ));
        }
    };
    Ok(Arc::new(config).into())
}

#[allow(
    deprecated,
    reason = "ring lacks post-quantum ciphers, but builds without CMake or NASM"
)]
fn get_crypto_provider() -> Arc<CryptoProvider> {
    let installed = CryptoProvider::get_default().cloned();
    installed.unwrap_or_else(|| rustls::crypto::ring::default_provider().into())
}

fn parse_certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, StoreError> {
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    match certificates.map_err(build_pem_error)? {
        certificates if certificates.is_empty() => Err(build_pem_error("one has no certificate")),
        certificates => Ok(certificates),
    }
}

fn build_pem_error(cause: impl Display) -> StoreError {
    StoreError::misconfigured(
        "invalid_tls_file",
        format!("the TLS files are not valid PEM: {cause}"),
    )
}
