//! Where a pool's sessions go.

use bma_executor_sdk::executor::{Client, HistoryItem};
use bma_executor_sdk::harness::{Harness, Pool};
use bma_executor_sdk::protocol::types::{JsonRpcErrorCode, TurnOutcome};
use bma_executor_sdk::{BlockText, ErrorKind, Result};
use bma_tests::{agent, capability, log_of};
use futures_util::future::try_join_all;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use crate::sdk::fleet::two_harnesses;
use crate::sdk::seconds;

/// It never ends a turn of `wait`, and otherwise says what the user has said before.
pub(crate) async fn join(harness: &Harness, id: &str, max_sessions: i64) -> JoinHandle<Result<()>> {
    let recaller = agent(|turn| async move {
        if turn.text() == "wait" {
            std::future::pending::<()>().await;
        }
        let said = |item| {
            if let HistoryItem::User(said) = item { said.content.text() } else { String::new() }
        };
        turn.say(format!("[{}]", turn.history().await?.into_iter().map(said).collect::<String>()))
            .await?;
        Ok(())
    });
    let declared = capability().with_max_sessions(max_sessions).with_history_rebuild(true);
    let running =
        tokio::spawn(Client::over(harness.pair(id)).serve_agent(recaller, declared).run());
    sleep(seconds(1)).await;
    running
}

async fn place(pool: &Pool, session: &str, text: &str) -> Result<String> {
    let sent = pool.session(session).send(text).await?;
    sleep(seconds(1)).await;
    Ok(sent.executor_id)
}

#[tokio::test(start_paused = true)]
async fn a_burst_spreads_by_room_and_a_full_pool_waits_for_its_timeout() -> Result<()> {
    let (_, first, second) = two_harnesses();
    join(&first, "small", 2).await;
    join(&second, "large", 4).await;
    let pool = first.pool();
    let sessions = ["0", "1", "2", "3", "4", "5"];
    let placed = try_join_all(sessions.map(|id| place(&pool, id, "wait"))).await?;
    assert_eq!(placed, ["large", "large", "large", "small", "large", "small"]);

    let began = Instant::now();
    let full = place(&pool, "late", "hi").await.unwrap_err();
    assert_eq!(
        (full.code(), began.elapsed().as_secs()),
        (Some(JsonRpcErrorCode::EXECUTOR_BUSY), 30)
    );
    let make_room = async {
        sleep(seconds(5)).await;
        pool.session("3").cancel().await
    };
    assert_eq!(tokio::try_join!(place(&pool, "late", "hi"), make_room)?.0, "small");
    assert_eq!(first.session("new").send("hi").await.unwrap_err().kind(), ErrorKind::Invalid);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_session_stays_until_its_owner_drains_or_is_filtered_out_and_takes_its_past_along()
-> Result<()> {
    let (_, first, second) = two_harnesses();
    join(&first, "a", 2).await;
    let pool = second.pool();
    assert_eq!(place(&pool, "s", "1").await?, "a");
    let _ = (join(&second, "b", 9).await, join(&second, "c", 5).await);
    assert_eq!(place(&pool, "s", "2").await?, "a");
    second.executor("a").drain("upgrade").await?;
    assert_eq!(place(&pool, "s", "3").await?, "b");
    let sent = pool.filter(|executor| executor.id() != "b").session("s").send("4").await?;
    assert_eq!((&*sent.executor_id, sent.rebuilt_context), ("c", true));
    sleep(seconds(1)).await;
    assert!(serde_json::json!(log_of(&first.session("s")).await).to_string().contains("[123]"));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_open_turn_moves_only_once_it_is_abandoned() -> Result<()> {
    let (_, first, second) = two_harnesses();
    let dying = join(&first, "a", 9).await;
    join(&second, "b", 2).await;
    let pool = second.pool();
    assert_eq!(place(&pool, "s", "wait").await?, "a");
    dying.abort();
    sleep(seconds(1)).await;
    assert_eq!(place(&pool, "s", "hi").await.unwrap_err().kind(), ErrorKind::Offline);
    let session = pool.session("s");
    assert_eq!((session.abandon().await?, session.abandon().await?), (true, false));
    assert_eq!(log_of(&session).await.last().unwrap().turn_outcome(), Some(&TurnOutcome::Failed));
    assert_eq!(place(&pool, "s", "hi").await?, "b");
    Ok(())
}
