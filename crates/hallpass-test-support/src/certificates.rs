use std::fs;
use std::path::{Path, PathBuf};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

/// PEM files of a new certificate authority, and of one certificate that it signed for the loopback
/// address. The certificate is valid for both a server and a client.
#[derive(Clone, Debug)]
pub struct Certificates {
    /// The authority's certificate.
    pub ca_file: PathBuf,
    /// The signed certificate.
    pub cert_file: PathBuf,
    /// Its private key.
    pub key_file: PathBuf,
}

impl Certificates {
    /// Writes the files into `dir`.
    pub fn generate(dir: &Path) -> Self {
        let new_key = || KeyPair::generate().expect("generate a key");
        let write = |name: &str, pem: String| {
            let path = dir.join(name);
            fs::write(&path, pem).expect("write a PEM file");
            path
        };

        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority
            .distinguished_name
            .push(DnType::CommonName, "hallpass lab authority");
        let authority =
            CertifiedIssuer::self_signed(authority, new_key()).expect("sign the authority");

        let key = new_key();
        let certificate = CertificateParams::new(["localhost".into(), "127.0.0.1".into()])
            .and_then(|params| params.signed_by(&key, &authority))
            .expect("sign the certificate");

        Self {
            ca_file: write("ca.pem", authority.pem()),
            cert_file: write("cert.pem", certificate.pem()),
            key_file: write("key.pem", key.serialize_pem()),
        }
    }
}
