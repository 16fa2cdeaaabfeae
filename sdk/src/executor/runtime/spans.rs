//! An agent's spans, named as OpenTelemetry's conventions for GenAI have it. They hold ids and names,
//! and nothing that was said.

use bma_executor_protocol::types::TurnStartParams;
use bma_executor_rpc::trace::{continue_trace, traceparent_of};
use tracing::{Span, info_span};

pub(crate) fn of_turn(start: &TurnStartParams) -> Span {
    let traceparent = traceparent_of(start);
    let span = info_span!(
        "invoke_agent",
        gen_ai.operation.name = "invoke_agent",
        gen_ai.conversation.id = start.session_id,
        turn_id = start.turn_id,
        traceparent,
    );
    if let Some(traceparent) = traceparent {
        continue_trace(&span, traceparent);
    }
    span
}

pub(crate) fn of_tool_call(name: &str, call_id: &str) -> Span {
    info_span!(
        "execute_tool",
        otel.name = format!("execute_tool {name}"),
        gen_ai.operation.name = "execute_tool",
        gen_ai.tool.name = name,
        gen_ai.tool.call.id = call_id,
    )
}
