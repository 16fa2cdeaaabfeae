//! libpq's `sslmode` and its certificates, for rustls.

use std::sync::Arc;

use bma_executor_rpc::tls;
use tokio_postgres::config::SslMode;

use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{
    CertificateDer, PrivateKeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime,
};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use webpki::RawPublicKeyEntity;
use x509_cert::der::oid::db::rfc5280::ID_CE_SUBJECT_ALT_NAME;
use x509_cert::der::{Decode, Encode};
use x509_cert::{Certificate, TbsCertificate, Version};

const SYSTEM: &str = "system";

pub(super) struct TlsSettings {
    /// In the order in which they are tried.
    modes: &'static [SslMode],
    /// A file, or [`SYSTEM`]. Without any, the link is encrypted and the server is not checked.
    roots: Option<String>,
    checks_name: bool,
    /// The files of the client's certificate and key.
    identity: Option<(String, String)>,
}

impl TlsSettings {
    pub(super) fn take_from(mut take: impl FnMut(&str) -> Option<String>) -> Result<Self, String> {
        let usual = std::env::home_dir().map(|home| home.join(".postgresql/root.crt"));
        let usual = usual.filter(|file| file.exists()).map(|file| file.display().to_string());
        let mut roots = take("sslrootcert").or(usual);
        let is_system = roots.as_deref() == Some(SYSTEM);
        let asked = take("sslmode").map(|mode| mode.to_ascii_lowercase());
        let asked = asked.as_deref().unwrap_or(if is_system { "verify-full" } else { "prefer" });
        let modes: &[_] = match asked {
            "verify-full" => &[SslMode::Require],
            // Anyone can get a certificate from a public CA, so only its name proves anything.
            _ if is_system => return Err("`sslrootcert=system` needs `sslmode=verify-full`".into()),
            "verify-ca" if roots.is_none() => {
                return Err("`sslmode=verify-ca` needs `sslrootcert`".into());
            }
            "verify-ca" | "require" => &[SslMode::Require],
            "prefer" => &[SslMode::Prefer, SslMode::Disable],
            "allow" => &[SslMode::Disable, SslMode::Require],
            "disable" => &[SslMode::Disable],
            _ => return Err("`sslmode` has no such value".into()),
        };
        let checks_name = asked == "verify-full";
        roots =
            roots.filter(|_| modes == [SslMode::Require]).or(checks_name.then(|| SYSTEM.into()));
        let identity = match (take("sslcert"), take("sslkey")) {
            (Some(_), None) | (None, Some(_)) => {
                return Err("`sslcert` and `sslkey` go together".into());
            }
            (certificate, key) => certificate.zip(key).filter(|_| modes != [SslMode::Disable]),
        };
        Ok(Self { modes, roots, checks_name, identity })
    }

    pub(super) fn modes(&self) -> &'static [SslMode] {
        self.modes
    }

    pub(super) fn connector(self) -> Result<MakeRustlsConnect, String> {
        let mut verifier = Verifier {
            roots: self.roots.as_ref().map(|_| RootCertStore::empty()),
            pinned: Vec::new(),
            checks_name: self.checks_name,
            algorithms: tls::provider().signature_verification_algorithms,
        };
        match verifier.roots.as_mut().zip(self.roots.as_deref()) {
            Some((roots, SYSTEM)) => {
                tls::add_system_roots(roots).filter(|_| roots.is_empty()).map_or(Ok(()), Err)?;
            }
            Some((roots, file)) => {
                verifier.pinned = certificates("sslrootcert", file)?;
                roots.add_parsable_certificates(verifier.pinned.clone());
            }
            None => {}
        }
        let builder = tls::builder().map_err(|error| error.to_string())?;
        let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match self.identity {
            Some((certificate, key)) => {
                let key = PrivateKeyDer::from_pem_slice(&read("sslkey", &key)?);
                let key = key.map_err(|_| "`sslkey` holds no PEM key without a password")?;
                let config =
                    builder.with_client_auth_cert(certificates("sslcert", &certificate)?, key);
                config.map_err(|error| format!("`sslkey` cannot be used: {error}"))?
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(MakeRustlsConnect::new(config))
    }
}

fn read(name: &str, file: &str) -> Result<Vec<u8>, String> {
    std::fs::read(file).map_err(|error| format!("`{name}` cannot be read: {error}"))
}

fn certificates(name: &str, file: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    tls::certificates(&read(name, file)?).ok_or(format!("`{name}` holds no PEM certificates"))
}

fn fields_of(certificate: &CertificateDer<'_>) -> Result<TbsCertificate, Error> {
    Ok(Certificate::from_der(certificate)
        .map_err(|_| CertificateError::BadEncoding)?
        .tbs_certificate)
}

/// rustls reads no certificate of version 1, which PostgreSQL's manual makes, but it takes a bare key.
fn public_key(certificate: &CertificateDer<'_>) -> Result<SubjectPublicKeyInfoDer<'static>, Error> {
    let key = fields_of(certificate)?.subject_public_key_info.to_der();
    Ok(key.map_err(|_| CertificateError::BadEncoding)?.into())
}

fn to_reissue(flaw: &str) -> Error {
    Error::General(format!(
        "the server's certificate {flaw}, and cannot be verified: issue it again with a subjectAltName"
    ))
}

#[derive(Debug)]
struct Verifier {
    roots: Option<RootCertStore>,
    /// A self-signed server is its own root, which rustls refuses if it is marked as a CA.
    pinned: Vec<CertificateDer<'static>>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(roots) = &self.roots {
            let fields = fields_of(own)?;
            if fields.version == Version::V1 {
                return Err(to_reissue("is of X.509 version 1"));
            }
            let parsed = ParsedCertificate::try_from(own)?;
            let algorithms = self.algorithms.all;
            match verify_server_cert_signed_by_trust_anchor(&parsed, roots, chain, now, algorithms)
            {
                // Its dates are checked first, and give an error of their own.
                Err(Error::InvalidCertificate(CertificateError::Other(_)))
                    if self.pinned.contains(own) => {}
                verdict => verdict?,
            }
            if self.checks_name {
                let mut extensions = fields.extensions.iter().flatten();
                if !extensions.any(|it| it.extn_id == ID_CE_SUBJECT_ALT_NAME) {
                    return Err(to_reissue("names its host in the CN alone"));
                }
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = public_key(certificate)?;
        let key = RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
        let schemes =
            self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signature.scheme);
        let mut algorithms = schemes.flat_map(|(_, algorithms)| *algorithms);
        let is_signed =
            algorithms.any(|it| key.verify_signature(*it, message, signature.signature()).is_ok());
        is_signed
            .then(HandshakeSignatureValid::assertion)
            .ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature_with_raw_key(
            message,
            &public_key(certificate)?,
            signature,
            &self.algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
