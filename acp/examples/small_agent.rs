//! An ACP agent with no model, for trying and testing the bridge. It serves one prompt at a time.
//!
//! A prompt's last line is steps, joined by `; `: see [`Agent::act`]. Any other text is echoed.
//! With `SMALL_AGENT_STATE` set to a folder, it keeps its sessions there and can load them. While
//! that has a file `signed-out`, it asks for a login.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

#[derive(Default)]
struct Agent {
    folder: Option<PathBuf>,
    /// By session.
    prompts: BTreeMap<String, Vec<String>>,
    options: BTreeMap<String, String>,
    session: String,
    /// Of the latest prompt.
    blocks: Value,
    /// That of the session which was opened last.
    mcp_server: Value,
}

fn send(mut message: Value) -> io::Result<()> {
    message["jsonrpc"] = "2.0".into();
    io::stdout().write_all(format!("{message}\n").as_bytes())
}

fn receive() -> io::Result<Value> {
    let line = io::stdin().lines().next().ok_or(io::ErrorKind::UnexpectedEof)??;
    Ok(serde_json::from_str(&line)?)
}

fn text_of(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

impl Agent {
    fn update(&self, kind: &str, mut update: Value) -> io::Result<()> {
        update["sessionUpdate"] = kind.into();
        send(
            json!({"method": "session/update", "params": {"sessionId": self.session, "update": update}}),
        )
    }

    fn say(&self, text: impl Into<String>) -> io::Result<()> {
        self.update(
            "agent_message_chunk",
            json!({"content": {"type": "text", "text": text.into()}}),
        )
    }

    fn options(&self) -> Value {
        let option = |name: &str, values: [&str; 2]| {
            let current = self.options.get(name).map_or(values[0], String::as_str);
            let values = values.map(|value| json!({"value": value, "name": value}));
            json!({"type": "select", "id": name, "name": name, "category": name, "currentValue": current,
                "options": [{"group": "all", "name": "All", "options": values}]})
        };
        json!({"configOptions": [option("model", ["small", "large"]), option("mode", ["asking", "trusting"])]})
    }

    /// Asks after `pause`, and reports the kind of the answer as the call's result.
    fn run_tool(&self, command: &str, pause: Duration) -> io::Result<()> {
        self.update(
            "tool_call",
            json!({"toolCallId": "c", "title": "shell", "status": "in_progress"}),
        )?;
        std::thread::sleep(pause);
        let options = ["allow_always", "reject_once", "allow_once"]
            .map(|it| json!({"optionId": it, "name": "?", "kind": it}));
        let call = json!({"toolCallId": "c", "title": command, "rawInput": {"command": command}});
        let params = json!({"sessionId": self.session, "toolCall": call, "options": options});
        send(json!({"id": 1, "method": "session/request_permission", "params": params}))?;
        let answer =
            std::iter::repeat_with(receive).map_while(Result::ok).find(|it| it["method"].is_null());
        let outcome = &answer.unwrap_or_default()["result"]["outcome"];
        let chosen = outcome.get("optionId").unwrap_or(&outcome["outcome"]);
        let status = if chosen == "allow_once" { "completed" } else { "failed" };
        self.update(
            "tool_call_update",
            json!({"toolCallId": "c", "status": status, "rawOutput": chosen}),
        )
    }

    /// Gives a stop reason, to end the prompt.
    fn act(&self, step: &str) -> io::Result<Option<String>> {
        let (verb, rest) = step.split_once(' ').unwrap_or((step, ""));
        let count = rest.parse().unwrap_or(0);
        match verb {
            "think" => self.update(
                "agent_thought_chunk",
                json!({"content": {"type": "text", "text": rest}}),
            )?,
            "tool" => self.run_tool(rest, Duration::ZERO)?,
            "slow-tool" => self.run_tool(rest, Duration::from_millis(1500))?,
            "unfinished" => self.update(
                "tool_call",
                json!({"toolCallId": "u", "title": "", "kind": "read", "rawInput": 7}),
            )?,
            "plan" => self.update(
                "plan",
                json!({"entries": [{"content": rest, "priority": "low", "status": "pending"}]}),
            )?,
            "noise" => io::stdout().write_all(b"Loading\n\xff\n[1]\n{\"level\": \"info\"}\n")?,
            "recall" => self.say(
                self.prompts.get(&self.session).map(|all| all.join("|")).unwrap_or_default(),
            )?,
            "options" => self.say(format!("{:?}", self.options))?,
            "raw" => writeln!(io::stdout(), "{}", rest.replace("SESSION", &self.session))?,
            "blocks" => self.say(self.blocks.to_string())?,
            "daemon" => self
                .say(Command::new("sleep").arg("60").process_group(0).spawn()?.id().to_string())?,
            "mcp" => self.say(self.call_mcp_tool(rest)?)?,
            "id" => self.say(&self.session)?,
            "pid" => self.say(std::process::id().to_string())?,
            "env" => self.say(format!(
                "{:?}",
                std::env::vars().filter(|(name, _)| name.starts_with(rest)).collect::<Vec<_>>()
            ))?,
            "flood" => (0..count).try_for_each(|_| self.say("x".repeat(1 << 16)))?,
            "clock" => {
                for _ in 0..count {
                    std::thread::sleep(Duration::from_millis(2));
                    self.say(
                        SystemTime::UNIX_EPOCH
                            .elapsed()
                            .unwrap_or_default()
                            .as_micros()
                            .to_string(),
                    )?;
                }
            }
            "hang" => {
                while receive()?["method"] != "session/cancel" {}
                return Ok(Some("cancelled".to_owned()));
            }
            // It reads no more, so not even the end of its input stops it.
            "stick" => std::thread::sleep(Duration::from_secs(600)),
            "crash" => {
                eprintln!("for the log alone");
                std::process::exit(3);
            }
            "stop" => return Ok(Some(rest.to_owned())),
            _ => step.split_inclusive(' ').try_for_each(|word| self.say(word))?,
        }
        Ok(None)
    }

    fn prompt(&mut self, blocks: &Value) -> io::Result<Value> {
        let text: String =
            blocks.as_array().into_iter().flatten().map(|block| text_of(&block["text"])).collect();
        let prompts = self.prompts.entry(self.session.clone()).or_default();
        prompts.push(text.clone());
        if let Some(folder) = &self.folder {
            std::fs::write(folder.join(&self.session), json!(prompts).to_string())?;
        }
        let mut reasons = text
            .lines()
            .last()
            .unwrap_or_default()
            .split("; ")
            .filter_map(|step| self.act(step).transpose());
        Ok(json!({"stopReason": reasons.next().transpose()?.as_deref().unwrap_or("end_turn")}))
    }

    /// Gives the answer's line.
    fn call_mcp_tool(&self, name: &str) -> io::Result<String> {
        let each = |member| self.mcp_server[member].as_array().into_iter().flatten();
        let mut server = Command::new(text_of(&self.mcp_server["command"]));
        server
            .args(each("args").map(text_of))
            .envs(each("env").map(|it| (text_of(&it["name"]), text_of(&it["value"]))));
        let mut server = server.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (mut input, output) =
            server.stdin.take().zip(server.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "small", "version": "1"}});
        writeln!(
            input,
            "{}",
            json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello})
        )?;
        writeln!(input, "{}", json!({"jsonrpc": "2.0", "method": "notifications/initialized"}))?;
        writeln!(
            input,
            "{}",
            json!({"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": name}})
        )?;
        let answer = BufReader::new(output).lines().nth(1).ok_or(io::ErrorKind::UnexpectedEof)?;
        drop(input);
        server.wait().and(answer)
    }

    fn load(&mut self) -> io::Result<Value> {
        let saved = std::fs::read(self.folder.clone().unwrap_or_default().join(&self.session))?;
        self.prompts.insert(self.session.clone(), serde_json::from_slice(&saved)?);
        self.say("a replay").map(|()| self.options())
    }

    fn serve(&mut self, method: &str, params: &Value) -> io::Result<Value> {
        self.session = text_of(&params["sessionId"]);
        self.blocks = params["prompt"].clone();
        if let Some(servers) = params.get("mcpServers") {
            self.mcp_server = servers[0].clone();
        }
        match method {
            "initialize" => {
                Ok(json!({"protocolVersion": 1, "agentInfo": {"name": "small", "version": "1.0.0"},
                "agentCapabilities": {"loadSession": self.folder.is_some(), "promptCapabilities": {"image": true},
                        "sessionCapabilities": {"delete": {}}}}))
            }
            _ if self.folder.as_ref().is_some_and(|it| it.join("signed-out").exists()) => {
                Err(io::ErrorKind::PermissionDenied.into())
            }
            "session/new" => {
                let mut made = self.options();
                made["sessionId"] = SystemTime::UNIX_EPOCH
                    .elapsed()
                    .unwrap_or_default()
                    .as_nanos()
                    .to_string()
                    .into();
                Ok(made)
            }
            "session/delete" => {
                let removed = self
                    .folder
                    .iter()
                    .try_for_each(|folder| std::fs::remove_file(folder.join(&self.session)));
                removed.map(|()| json!({}))
            }
            "session/load" => self.load(),
            "session/set_config_option" => {
                self.options.insert(text_of(&params["configId"]), text_of(&params["value"]));
                Ok(self.options())
            }
            "session/prompt" => self.prompt(&params["prompt"]),
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }
}

pub(crate) fn main() -> io::Result<()> {
    let mut agent = Agent {
        folder: std::env::var_os("SMALL_AGENT_STATE").map(PathBuf::from),
        ..Agent::default()
    };
    while let Ok(message) = receive() {
        let (Some(id), Some(method)) = (message.get("id"), message["method"].as_str()) else {
            continue;
        };
        send(match agent.serve(method, &message["params"]) {
            Ok(result) => json!({"id": id, "result": result}),
            Err(error) => {
                let code =
                    if error.kind() == io::ErrorKind::PermissionDenied { -32000 } else { -32603 };
                json!({"id": id, "error": {"code": code, "message": error.to_string()}})
            }
        })?;
    }
    Ok(())
}
