//! Each end gets a thread and a runtime of its own, for ours and for the baseline alike.

use std::net::{SocketAddr, TcpListener};

use crate::Result;

pub(crate) fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// Runs `far` beside `near` for as long as `near` takes.
pub(crate) fn two_ends<T: Send + 'static>(
    near: impl Future<Output = Result<T>> + Send + 'static,
    far: impl Future<Output = Result<()>> + Send + 'static,
) -> Result<T> {
    let (done, until_done) = tokio::sync::oneshot::channel::<()>();
    let far = std::thread::spawn(|| {
        block_on(async {
            tokio::select! {
                biased;
                _ = until_done => Ok(()),
                ended = tokio::spawn(far) => ended?,
            }
        })
    });
    let measured = block_on(async {
        let measured = tokio::spawn(near).await?;
        drop(done);
        measured
    });
    far.join().map_err(|_| "the far end panicked")??;
    measured
}

/// A listener that any runtime can take over.
pub(crate) fn loopback() -> Result<(TcpListener, SocketAddr)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    Ok((listener, address))
}
