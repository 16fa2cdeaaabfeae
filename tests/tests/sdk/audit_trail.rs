//! Who did what, why a turn ended, and the approvals that last.

use bma_executor_sdk::executor::{Client, Interaction};
use bma_executor_sdk::harness::{EndCause, Entry, Record, UserMessage};
use bma_executor_sdk::protocol::types::{InteractionQuestion, InteractionScope};
use bma_executor_sdk::{ErrorKind, Result};
use bma_tests::{Network, agent, capability, log_of};
use tokio::time::sleep;

use crate::sdk::desk::{allow_first, clerk, join, later};
use crate::sdk::fleet::two_harnesses;
use crate::sdk::seconds;

#[tokio::test(start_paused = true)]
async fn the_log_names_who_sent_answered_withdrew_and_cancelled() -> Result<()> {
    let (_, first, second) = two_harnesses();
    join(&first, "a", 1).await;
    let session = second.pool().session("s");
    session.by("sender").send("ask bash edit").await?;
    allow_first(&session.by("approver"), InteractionScope::Once).await?;
    session.by("steerer").send("also").await?;
    session.by("queuer").send(later("kept")).await?;
    session.send(later("withdrawn")).await?;
    session.by("withdrawer").withdraw("withdrawn").await?;
    session.by("canceller").cancel().await?;
    sleep(seconds(1)).await;
    let actors = Vec::from_iter(log_of(&session).await.iter().filter_map(Entry::actor));
    assert_eq!(
        actors,
        ["sender", "approver", "steerer", "queuer", "withdrawer", "canceller", "queuer"]
    );
    assert_eq!(session.by("").cancel().await.unwrap_err().kind(), ErrorKind::Invalid);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn each_way_to_end_a_turn_has_its_cause() -> Result<()> {
    use EndCause::*;
    for cause in
        [Canceled, Deadline, Shutdown, LeaseLost, Abandoned, SessionClosed, ExecutorRestarted]
    {
        let (_, harness, _) = two_harnesses();
        let network = Network::default();
        network.route_to(Some(&harness));
        let client = Client::direct("", "token-a")
            .link(network.link())
            .serve_agent(agent(clerk), capability());
        let (stop, stopped) = tokio::sync::oneshot::channel();
        let running = tokio::spawn(client.run_until(stopped));
        let session = harness.wait_for("a").await?.session("s");
        session.send(UserMessage::from("wait").with_deadline(seconds(500))).await?;
        match cause {
            Canceled => drop(session.cancel().await?),
            Abandoned => drop(session.abandon().await?),
            SessionClosed => drop(session.close("done").await?),
            Shutdown => stop.send(()).unwrap(),
            LeaseLost | ExecutorRestarted => {
                network.cut();
                running.abort();
            }
            _ => {}
        }
        if cause == ExecutorRestarted {
            join(&harness, "a", 1).await;
        }
        sleep(seconds(1000)).await;
        let causes = Vec::from_iter(log_of(&session).await.iter().filter_map(Entry::end_cause));
        assert_eq!(causes, [cause]);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_approval_for_the_session_answers_through_a_move_until_it_is_revoked_or_closed()
-> Result<()> {
    let (_, first, second) = two_harnesses();
    join(&first, "a", 1).await;
    join(&second, "b", 1).await;
    let on_a = first.executor("a").session("s");
    on_a.send("ask bash bash edit").await?;
    allow_first(&on_a.by("ann"), InteractionScope::Session).await?;
    assert_eq!(on_a.pending().await?.interactions[0].tool_name.as_deref(), Some("edit"));
    allow_first(&on_a, InteractionScope::Session).await?;
    let approvals = on_a.approvals().await?;
    let shown = approvals.iter().map(|it| (it.tool_name.as_str(), it.actor_id.as_deref()));
    assert_eq!(Vec::from_iter(shown), [("bash", Some("ann")), ("edit", None)]);

    let on_b = second.executor("b").session("s");
    assert!(on_b.revoke_approval("edit").await?);
    on_b.send("ask bash edit").await?;
    allow_first(&on_b, InteractionScope::Once).await?;
    on_b.close("done").await?;
    on_b.send("ask bash").await?;
    sleep(seconds(1)).await;
    let asked = |entry: Entry| match entry.record {
        Record::Interaction(request) => Some(format!("asked {}", request.tool_name.as_ref()?)),
        Record::AllowedBySession(request) => {
            Some(format!("allowed {}", request.tool_name.as_ref()?))
        }
        _ => None,
    };
    assert_eq!(
        Vec::from_iter(log_of(&on_b).await.into_iter().filter_map(asked)),
        ["asked bash", "allowed bash", "asked edit", "allowed bash", "asked edit", "asked bash"]
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_expiry_is_logged_before_what_the_agent_does_about_it() -> Result<()> {
    let impatient = agent(|turn| async move {
        let question = Interaction::question(InteractionQuestion::new("Well?"));
        turn.request_interaction(question.expires_in(seconds(5))).await?;
        turn.say("Never mind.").await?;
        Ok(())
    });
    let (_, harness, _) = two_harnesses();
    tokio::spawn(Client::over(harness.pair("a")).serve_agent(impatient, capability()).run());
    let session = harness.wait_for("a").await?.session("s");
    session.send("go").await?;
    sleep(seconds(10)).await;
    let log = log_of(&session).await;
    let asked = log.iter().position(|it| matches!(it.record, Record::Interaction(_)));
    assert!(matches!(log[asked.unwrap() + 1].record, Record::InteractionCanceled(_)));
    Ok(())
}
