//! A turn as one trace, and the times in the stats.

use bma_executor_sdk::Result;
use bma_executor_sdk::protocol::types::InteractionScope;
use opentelemetry::trace::{SpanKind, TracerProvider};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use tracing_subscriber::layer::SubscriberExt;

use crate::sdk::desk::{allow_first, join, later};
use crate::sdk::fleet::two_harnesses;

#[tokio::test(start_paused = true)]
async fn a_turn_is_one_trace_from_send_to_its_tool_calls_also_through_the_queue() -> Result<()> {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    let _guard = tracing::subscriber::set_default(tracing_subscriber::registry().with(layer));
    let (_, first, second) = two_harnesses();
    let session = second.pool().session("s");
    // Neither this receipt nor the steering would come if the trace counted as metadata.
    assert!(session.send(later("ask bash").with_id("in")).await?.is_queued);
    join(&first, "a", 1).await;
    assert!(!session.send("private words").await?.started_turn);
    allow_first(&session, InteractionScope::Once).await?;

    let spans = exporter.get_finished_spans().unwrap();
    let parent_of = |span: &SpanData| {
        spans.iter().find(|it| it.span_context.span_id() == span.parent_span_id).unwrap()
    };
    let tool = spans.iter().find(|span| span.name == "execute_tool bash").unwrap();
    let turn = parent_of(tool);
    let send = parent_of(parent_of(tool));
    assert_eq!(
        (&*turn.name, &*send.name, &send.span_kind),
        ("invoke_agent", "invoke_agent", &SpanKind::Client)
    );
    assert_eq!(tool.span_context.trace_id(), send.span_context.trace_id());
    assert!(!format!("{spans:?}").contains("private"));

    let stats = first.stats().await;
    assert_eq!(
        (stats.time_to_first_event.count, stats.time_to_ack.count),
        (1, stats.events_stored)
    );
    Ok(())
}
