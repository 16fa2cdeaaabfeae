//! The generated stubs and handler traits, on both ends.

use bma_executor_sdk::executor::{Client, ClientHandle};
use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::harness::{Executor, Harness};
use bma_executor_sdk::protocol::methods::{SessionReady, ToolCancel};
use bma_executor_sdk::protocol::stubs::{
    ExecutorHandler, ExecutorStub, HarnessHandler, HarnessStub, Transport,
};
use bma_executor_sdk::protocol::types::{
    Ack, ExecutorDrainParams, ExecutorDrainResult, SessionReadyParams, ToolCancelParams,
    ToolCancelResult,
};
use bma_executor_sdk::{Error, ErrorKind, Result};
use bma_tests::{agent, capability};

struct Canceller;

impl ExecutorHandler for Canceller {
    type Error = Error;

    async fn handle_tool_cancel(&self, params: ToolCancelParams) -> Result<ToolCancelResult> {
        Ok(ToolCancelResult::new(params.tool_call_id == "running"))
    }
}

struct Greeter(Executor);

impl HarnessHandler for Greeter {
    type Error = Error;

    async fn handle_session_ready(&self, params: SessionReadyParams) -> Result<Ack> {
        Ok(Ack::new(params.work_id == self.0.id()))
    }
}

async fn both_ends() -> Result<(Executor, ClientHandle)> {
    let harness = Harness::builder(MemoryStore::new()).serve_handler(Greeter).build()?;
    let client = Client::over(harness.pair("e")).serve_handler(Canceller);
    let handle = client.handle();
    tokio::spawn(client.serve_agent(agent(|_| async { Ok(()) }), capability()).run());
    Ok((harness.wait_for("e").await?, handle))
}

#[tokio::test(start_paused = true)]
async fn stubs_reach_handlers_both_ways_beside_the_sdks_own_methods() -> Result<()> {
    let (executor, handle) = both_ends().await?;
    let to_executor = ExecutorStub(executor.clone());
    let to_harness = HarnessStub(handle);
    for (call, is_running) in [("running", true), ("other", false)] {
        let result = to_executor.tool_cancel(ToolCancelParams::new("s", call)).await?;
        assert_eq!(result, ToolCancelResult::new(is_running));
    }
    for (work, is_caller) in [("e", true), ("other", false)] {
        let result = to_harness.session_ready(SessionReadyParams::new("l", "s", work)).await?;
        assert_eq!(result, Ack::new(is_caller));
    }
    // A handler's defaults hide none of the sdk's routes.
    executor.session("s").send("go").await?;
    assert!(to_executor.executor_drain(ExecutorDrainParams::new("test")).await?.accepted);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_transport_refuses_a_method_of_the_other_direction() -> Result<()> {
    let (executor, handle) = both_ends().await?;
    let ready = Transport::call::<SessionReady>(&executor, SessionReadyParams::new("l", "s", "w"));
    assert_eq!(ready.await.unwrap_err().kind(), ErrorKind::Invalid);
    let cancel = Transport::call::<ToolCancel>(&handle, ToolCancelParams::new("s", "c"));
    assert_eq!(cancel.await.unwrap_err().kind(), ErrorKind::Invalid);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_overrides_a_method_of_the_sdk_is_refused_by_name() {
    struct Drainer;
    impl ExecutorHandler for Drainer {
        type Error = Error;

        async fn handle_executor_drain(
            &self,
            _: ExecutorDrainParams,
        ) -> Result<ExecutorDrainResult> {
            Ok(ExecutorDrainResult::new(false, Vec::new()))
        }
    }
    let link = Harness::new(MemoryStore::new()).pair("e");
    let error = Client::over(link).serve_handler(Drainer).run().await.unwrap_err();
    assert_eq!(error.to_string(), "the sdk serves executor.drain itself");
}

#[tokio::test]
async fn an_error_gives_its_source() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let harness = Harness::builder(MemoryStore::new()).token("t", "e").build().unwrap();
    let error = harness.listen(taken.local_addr().unwrap()).await.unwrap_err();
    let source = std::error::Error::source(&error).and_then(|it| it.downcast_ref());
    assert_eq!(source.map(std::io::Error::kind), Some(std::io::ErrorKind::AddrInUse));
}
