//! A turn's trace, which crosses the wire as the W3C `traceparent` in its metadata.

use bma_executor_protocol::types::TurnStartParams;

/// The key in a turn's metadata.
pub const TRACEPARENT: &str = "traceparent";
const TRACESTATE: &str = "tracestate";
/// `00-<trace>-<parent span>-<flags>`, in hex digits.
const FIELD_LENGTHS: [usize; 4] = [2, 32, 16, 2];

/// Whether a key of the metadata is about the trace, and so is neither a setting nor a credential.
pub fn is_trace_key(key: &str) -> bool {
    key == TRACEPARENT || key == TRACESTATE
}

/// The turn's `traceparent`, if it has a well-formed one.
pub fn traceparent_of(start: &TurnStartParams) -> Option<&str> {
    let value = start.metadata.as_ref()?.get(TRACEPARENT)?;
    let is_well_formed = value.split('-').map(str::len).eq(FIELD_LENGTHS)
        && value.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit());
    is_well_formed.then_some(value)
}

/// Gives the turn this `traceparent`, unless it has one.
pub fn add_traceparent(start: &mut TurnStartParams, traceparent: Option<String>) {
    if let Some(traceparent) = traceparent {
        start.metadata.get_or_insert_default().entry(TRACEPARENT.into()).or_insert(traceparent);
    }
}

pub use self::bridge::{continue_trace, traceparent_for};

#[cfg(feature = "opentelemetry")]
mod bridge {
    use opentelemetry::trace::{
        SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, TraceState,
    };
    use tracing::Span;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    /// What makes another process's span a child of this one, if this is being exported.
    pub fn traceparent_for(span: &Span) -> Option<String> {
        let ids = span.context().span().span_context().clone();
        let trace = ids.trace_id();
        let parent = ids.span_id();
        let flags = ids.trace_flags();
        ids.is_valid().then(|| format!("00-{trace}-{parent}-{flags:02x}"))
    }

    /// Makes a span that has not been entered a child of `traceparent`.
    pub fn continue_trace(span: &Span, traceparent: &str) {
        if let Some(parent) = parse(traceparent) {
            // It fails if nothing exports spans.
            let _ = span.set_parent(opentelemetry::Context::new().with_remote_span_context(parent));
        }
    }

    fn parse(traceparent: &str) -> Option<SpanContext> {
        let mut fields = traceparent.split('-').skip(1);
        let trace = TraceId::from_hex(fields.next()?).ok()?;
        let parent = SpanId::from_hex(fields.next()?).ok()?;
        let flags = TraceFlags::new(u8::from_str_radix(fields.next()?, 16).ok()?);
        Some(SpanContext::new(trace, parent, flags, true, TraceState::NONE))
    }
}

/// `tracing` alone has no ids that another process could use.
#[cfg(not(feature = "opentelemetry"))]
mod bridge {
    use tracing::Span;

    /// Nothing, without the feature `opentelemetry`.
    pub fn traceparent_for(_: &Span) -> Option<String> {
        None
    }

    /// Does nothing without the feature `opentelemetry`.
    pub fn continue_trace(_: &Span, _: &str) {}
}
