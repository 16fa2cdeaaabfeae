//! Accepts connections, within limits that `axum::serve` does not have.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

const MAX_CONNECTIONS: u32 = 10_000;
/// Also how long a connection may be idle between two requests.
const HEADERS_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_BUFFER_BYTES: usize = 64 << 10;

/// Ends once it is told to stop and the last connection has closed.
pub(crate) async fn serve(mut socket: TcpListener, router: Router, stopping: CancellationToken) {
    // Most systems start a process with 1,024. Executors and the store need some too.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!(%error, "the limit on open files stays as it is");
    }
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
    while let Some(Ok(place)) = stopping.run_until_cancelled(places.clone().acquire_owned()).await
        && let Some((stream, _)) = stopping.run_until_cancelled(Listener::accept(&mut socket)).await
    {
        let router = router.clone();
        let stopping = stopping.clone();
        tokio::spawn(async move {
            if let Err(error) = converse(stream, router, stopping).await {
                tracing::debug!(%error, "a connection failed");
            }
            drop(place);
        });
    }
    drop(socket);
    let _all_are_free = places.acquire_many(MAX_CONNECTIONS).await;
}

async fn converse(
    stream: TcpStream,
    router: Router,
    stopping: CancellationToken,
) -> Result<(), axum::BoxError> {
    stream.set_nodelay(true)?;
    // Frees the place of a reader that has taken nothing for this long.
    #[cfg(target_os = "linux")]
    socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(Duration::from_secs(120)))?;
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADERS_TIMEOUT)
        .max_buf_size(MAX_BUFFER_BYTES)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    let mut connection = pin!(connection.with_upgrades());
    if let Some(outcome) = stopping.run_until_cancelled(connection.as_mut()).await {
        return Ok(outcome?);
    }
    connection.as_mut().graceful_shutdown();
    Ok(connection.await?)
}
