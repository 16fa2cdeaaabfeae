//! Byte streams that an executor reaches without a URL.

use std::io;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::debug_as;

/// What a WebSocket can run on.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for S {}

/// Any such stream.
pub type BoxStream = Box<dyn Stream>;

/// A way to open a stream to a harness, used for the first connection and for each reconnect.
///
/// The stream carries the same upgrade, frames and close codes as a socket. `Harness::pair` gives
/// a link inside one process, and `Client::over` connects through one.
#[derive(Clone)]
#[must_use]
pub struct Link(Arc<dyn Fn() -> BoxFuture<'static, io::Result<BoxStream>> + Send + Sync>);

impl Link {
    /// A link that calls `open` whenever it needs a stream.
    pub fn new<S, F>(open: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
        F: Future<Output = io::Result<S>> + Send + 'static,
    {
        Self(Arc::new(move || {
            let opening = open();
            Box::pin(async move { Ok(Box::new(opening.await?) as BoxStream) })
        }))
    }
}

debug_as!(Link);

/// Opens a stream through the link. It is as safe to cancel as the link's own future.
///
/// # Errors
/// The link's own.
pub async fn open_link(link: &Link) -> io::Result<BoxStream> {
    link.0().await
}
