//! The signals that ask a program to stop.

/// Completes at SIGTERM, which a service manager sends, or never where there is no such signal.
/// It listens from the moment of the call.
pub(crate) fn terminated() -> std::io::Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    {
        use tokio::signal::unix::{SignalKind, signal};
        let mut signals = signal(SignalKind::terminate())?;
        Ok(async move {
            signals.recv().await;
        })
    }
    #[cfg(not(unix))]
    Ok(std::future::pending())
}

/// Completes at Ctrl-C or SIGTERM.
#[allow(dead_code, reason = "the chat gives Ctrl-C a meaning of its own")]
pub(crate) fn requested() -> std::io::Result<impl Future<Output = ()>> {
    let terminated = terminated()?;
    Ok(async {
        tokio::select! {
            () = terminated => {}
            _ = tokio::signal::ctrl_c() => {}
        }
    })
}
