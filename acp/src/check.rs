//! `--check`: what the agent supports.

use std::error::Error;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bma_executor_sdk::protocol::types::AgentTurnConfig;
use tokio::time::timeout;

use crate::conversation::{self, Conversation, Setup};
use crate::launcher::Launcher;
use crate::settings::Setting;
use crate::text::printable;

const SESSION_TIMEOUT: Duration = Duration::from_secs(30);

fn print(label: &str, value: &str) -> std::io::Result<()> {
    writeln!(std::io::stdout(), "{label:<16} {}", printable(value))
}

/// It opens one session, since only that tells of models, modes and a missing login.
pub(crate) async fn print_report(
    launcher: &Arc<Launcher>,
    dir: &Path,
    allowed_modes: &[String],
) -> Result<(), Box<dyn Error>> {
    let agent = launcher.agent().await.map_err(|error| error.to_string())?;
    let info = &agent.hello().agent_info;
    let can = &agent.hello().agent_capabilities;
    print(
        "agent",
        &info.as_ref().map_or("unnamed".to_owned(), |it| format!("{} {}", it.name, it.version)),
    )?;
    print("protocol", "acp/1")?;
    let sessions = &can.session_capabilities;
    for (label, is_there) in [
        ("session/resume", sessions.resume.is_some()),
        ("session/load", can.load_session),
        ("session/close", sessions.close.is_some()),
        ("session/delete", sessions.delete.is_some()),
        ("images", can.prompt_capabilities.image),
        ("system prompt", sessions.system_prompt.is_some()),
    ] {
        print(label, if is_there { "yes" } else { "no" })?;
    }
    let opening = timeout(
        SESSION_TIMEOUT,
        Conversation::open(
            agent.clone(),
            None,
            Setup { cwd: dir.to_owned(), wishes: AgentTurnConfig::new(), toolbox: None },
        ),
    );
    let conversation = opening
        .await
        .map_err(|_| "the agent opened no session within 30 s")?
        .map_err(|error| error.to_string())?;
    let settings = conversation.settings();
    for setting in Setting::ALL {
        let values = settings.get(setting).into_iter().flat_map(|choice| {
            choice.values.iter().map(move |value| match setting {
                _ if *value == choice.current => format!("{value} (default)"),
                Setting::Mode if !allowed_modes.contains(value) => {
                    format!("{value} (needs --allow-mode)")
                }
                _ => value.clone(),
            })
        });
        let values = values.collect::<Vec<_>>().join(", ");
        print(
            &format!("{}s", setting.name()),
            if values.is_empty() { "none to choose" } else { &values },
        )?;
    }
    let _ = timeout(SESSION_TIMEOUT, conversation.close()).await;
    let _ = timeout(SESSION_TIMEOUT, conversation::delete(&agent, conversation.id().clone())).await;
    Ok(())
}
