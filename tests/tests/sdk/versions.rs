//! A client on another version than the newest.

use bma_executor_sdk::executor::Client;
use bma_executor_sdk::harness::Harness;
use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::protocol::methods::SessionHistory;
use bma_executor_sdk::protocol::types::ProtocolVersion::{BmaExecutorV1, BmaExecutorV11};
use bma_executor_sdk::protocol::types::{JsonRpcErrorCode, ReadInput, SessionHistoryParams};
use bma_executor_sdk::tools::Read;
use bma_executor_sdk::{BlockText, ErrorKind, Result, text_content};
use bma_tests::{Platform, agent, capability};
use serde_json::{Value, json};

#[tokio::test(start_paused = true)]
async fn on_v1_tools_work_and_a_newer_method_is_not_sent() -> Result<()> {
    let harness = Harness::new(MemoryStore::new());
    let client = Client::over(harness.pair("e")).offer(["other.v9".into(), BmaExecutorV1]);
    let client =
        client.serve_tool::<Read>(async |input: ReadInput, _| Ok(text_content(input.path)));
    let handle = client.handle();
    tokio::spawn(client.serve_agent(agent(|_| async { Ok(()) }), capability()).run());
    let executor = harness.wait_for("e").await?;
    assert_eq!(
        executor.assign("s").await?.call::<Read>(ReadInput::new("a")).await?.content.text(),
        "a"
    );
    assert_eq!(
        (handle.protocol(), executor.capabilities().unwrap().agent),
        (Some(BmaExecutorV1), None)
    );

    let typed =
        handle.call::<SessionHistory>(SessionHistoryParams::new("s", "t")).await.unwrap_err();
    let named = handle.call_by_name::<Value>("session.history", true, json!({})).await.unwrap_err();
    assert_eq!([typed.code(), named.code()], [Some(JsonRpcErrorCode::METHOD_NOT_FOUND); 2]);
    assert_eq!(harness.stats().await.refusals, 0);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_offer_that_cannot_work_is_refused_at_the_start() {
    for offer in [vec![], vec![BmaExecutorV1], vec!["a\r\nb: c".into()]] {
        let client = Client::over(Platform::with_link().1).offer(offer);
        let refusal = client.serve_agent(agent(|_| async { Ok(()) }), capability()).run().await;
        assert_eq!(refusal.unwrap_err().kind(), ErrorKind::Invalid);
    }
}

#[tokio::test(start_paused = true)]
async fn a_method_of_another_contract_is_served_and_called_by_name() -> Result<()> {
    let (mut platform, link) = Platform::with_link();
    let client = Client::over(link).offer([BmaExecutorV11, BmaExecutorV1]);
    let client = client.serve_by_name(["shop.echo"], async |_, params| Ok(Some(params)));
    let handle = client.handle();
    tokio::spawn(client.run());
    let (mut peer, _) = platform.register().await;
    assert_eq!(peer.call("shop.echo", json!({"n": 1})).await["result"], json!({"n": 1}));
    let (stock, ()) =
        tokio::join!(handle.call_by_name::<u8>("shop.stock", true, json!({})), async {
            let request = peer.expect("shop.stock").await;
            peer.answer(&request, json!(7)).await;
        });
    assert_eq!((stock?, handle.protocol()), (7, Some(BmaExecutorV11)));
    let looks_like_json = "a\",\"id\":\"1";
    handle.call_by_name::<()>(looks_like_json, false, json!({})).await?;
    assert_eq!(peer.expect(looks_like_json).await.get("id"), None);
    Ok(())
}
