//! What the executor's TLS and the PostgreSQL store's have in common.

use std::sync::Arc;

use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, ConfigBuilder, RootCertStore, WantsVerifier};

use crate::error::{Error, ErrorKind, Result};

/// Named, because another crate of the program may enable a second provider.
#[allow(deprecated, reason = "it has no post-quantum key exchange, but builds anywhere")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

/// The start of a client's settings.
///
/// # Errors
/// If the provider has none of the default TLS versions.
pub fn builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>> {
    let builder = ClientConfig::builder_with_provider(provider());
    builder.with_safe_default_protocol_versions().map_err(|e| Error::new(ErrorKind::Invalid, e))
}

/// `None` unless there is at least one, and all can be read.
pub fn certificates(pem: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem);
    let all: Vec<_> = CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().ok()?;
    (!all.is_empty()).then_some(all)
}

/// Adds the system's roots, and says what kept it from loading all of them.
pub fn add_system_roots(roots: &mut RootCertStore) -> Option<String> {
    let found = rustls_native_certs::load_native_certs();
    let (added, _) = roots.add_parsable_certificates(found.certs);
    let trouble = match found.errors.first() {
        Some(error) => format!("the system's root certificates could not be loaded: {error}"),
        None if added == 0 => "the system has no root certificates".to_owned(),
        None => return None,
    };
    tracing::warn!("{trouble}");
    Some(trouble)
}
