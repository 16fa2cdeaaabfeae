//! What an operator sees: health, metrics, and a log line for each request.

use std::fmt::{self, Display};
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use bma_executor_sdk::harness::{Stats, Timing};
use tokio::time::{Instant, timeout};

use super::app::App;
use crate::error::{ApiError, Result};

const HEALTH_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) async fn observe(State(app): State<App>, request: Request, next: Next) -> Response {
    let method = request.method().clone();
    let path = request.uri().path().to_owned();
    let start = Instant::now();
    let response = next.run(request).await;
    app.count_response(response.status());
    tracing::debug!(%method, ?path, status = response.status().as_u16(), took = ?start.elapsed(), "answered");
    response
}

pub(crate) async fn health(State(app): State<App>) -> Result<&'static str> {
    let answer = timeout(HEALTH_TIMEOUT, app.harness().feed_cursor()).await;
    answer.map_err(|_| {
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the store does not answer")
    })??;
    Ok("ok\n")
}

pub(crate) async fn metrics(State(app): State<App>) -> impl IntoResponse {
    let metrics = Metrics { stats: app.harness().stats().await, app };
    ([(CONTENT_TYPE, "text/plain; version=0.0.4")], metrics.to_string())
}

/// Displays in Prometheus's text format.
struct Metrics {
    stats: Stats,
    app: App,
}

impl Display for Metrics {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { stats, app } = self;
        for (name, value) in [
            ("processes", Some(stats.processes)),
            ("executors", Some(stats.executors)),
            ("open_turns", stats.open_turns),
            ("waiting_approvals", stats.waiting_approvals),
            ("queued_messages", stats.queued_messages),
            ("open_streams", Some(app.open_streams())),
        ] {
            if let Some(value) = value {
                writeln!(out, "# TYPE bma_{name} gauge\nbma_{name} {value}")?;
            }
        }
        for (name, value) in [
            ("events_stored", stats.events_stored),
            ("refusals", stats.refusals),
            ("relayed_calls", stats.relayed_calls),
            ("store_failures", stats.store_failures),
            ("resumed_turns", stats.resumed_turns),
        ] {
            writeln!(out, "# TYPE bma_{name}_total counter\nbma_{name}_total {value}")?;
        }
        writeln!(out, "# TYPE bma_http_responses_total counter")?;
        for (status, count) in app.responses() {
            writeln!(out, r#"bma_http_responses_total{{status="{}"}} {count}"#, status.as_u16())?;
        }
        write_histogram(out, "bma_time_to_first_event_seconds", &stats.time_to_first_event)?;
        write_histogram(out, "bma_time_to_ack_seconds", &stats.time_to_ack)
    }
}

fn write_histogram(out: &mut fmt::Formatter<'_>, name: &str, timing: &Timing) -> fmt::Result {
    let seconds = |micros| Duration::from_micros(micros).as_secs_f64();
    writeln!(out, "# TYPE {name} histogram")?;
    for (bound, count) in &timing.buckets {
        writeln!(out, r#"{name}_bucket{{le="{}"}} {count}"#, seconds(*bound))?;
    }
    writeln!(out, r#"{name}_bucket{{le="+Inf"}} {}"#, timing.count)?;
    writeln!(out, "{name}_sum {}\n{name}_count {}", seconds(timing.total_micros), timing.count)
}
