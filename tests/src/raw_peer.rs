//! A peer that a test plays frame by frame, in either role.

use std::collections::VecDeque;
use std::time::Duration;

use bma_executor_sdk::Link;
use bma_executor_sdk::harness::Harness;
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::io::{DuplexStream, duplex};
use tokio::sync::mpsc;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::handshake::server::{Request, Response};
use tokio_tungstenite::tungstenite::protocol::CloseFrame;
use tokio_tungstenite::tungstenite::{Error, Message};

/// On paused time, a wait that nothing answers ends at once.
const PATIENCE: Duration = Duration::from_secs(3600);
const V1_1: &str = "bma.executor.v1.1";

pub struct RawPeer {
    socket: WebSocketStream<DuplexStream>,
    unread: VecDeque<Value>,
    calls: u32,
    pub answers_heartbeats: bool,
}

/// Stands in for the platform: each connection of its link comes out of [`Self::accept`].
pub struct Platform(mpsc::UnboundedReceiver<DuplexStream>);

impl Platform {
    pub fn with_link() -> (Self, Link) {
        let (sender, streams) = mpsc::unbounded_channel();
        let link = Link::new(move || {
            let (ours, theirs) = duplex(1 << 16);
            std::future::ready(sender.send(ours).map(|()| theirs).map_err(std::io::Error::other))
        });
        (Self(streams), link)
    }

    /// The next connection, and its `executor.register`, unanswered.
    pub async fn accept(&mut self) -> (RawPeer, Value) {
        let stream = tokio::time::timeout(PATIENCE, self.0.recv()).await.unwrap().unwrap();
        #[allow(clippy::result_large_err, reason = "the callback's type is tungstenite's")]
        let choose = |_: &Request, mut response: Response| {
            response.headers_mut().insert("sec-websocket-protocol", V1_1.parse().unwrap());
            Ok(response)
        };
        let mut peer =
            RawPeer::new(tokio_tungstenite::accept_hdr_async(stream, choose).await.unwrap());
        let register = peer.expect("executor.register").await;
        (peer, register)
    }

    /// The next connection, registered, and the params that it registered with.
    pub async fn register(&mut self) -> (RawPeer, Value) {
        let (mut peer, register) = self.accept().await;
        let result = json!({"executor_id": "ex", "connection_id": "conn", "drain": false,
            "heartbeat_interval_ms": 15_000, "lease_ttl_ms": 60_000, "server_time": "",
            "max_control_frame_bytes": 65_536, "max_mcp_frame_bytes": 65_536});
        peer.answer(&register, result).await;
        (peer, register["params"].clone())
    }
}

impl RawPeer {
    fn new(socket: WebSocketStream<DuplexStream>) -> Self {
        Self { socket, unread: VecDeque::new(), calls: 0, answers_heartbeats: true }
    }

    /// Upgrades as an executor, or gives the HTTP status of the refusal.
    pub async fn dial(harness: &Harness, token: &str, protocol: &str) -> Result<Self, u16> {
        let (ours, theirs) = duplex(1 << 16);
        let harness = harness.clone();
        tokio::spawn(async move { harness.accept(theirs).await });
        let mut request = "ws://local/".into_client_request().unwrap();
        request.headers_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
        request.headers_mut().insert("sec-websocket-protocol", protocol.parse().unwrap());
        match tokio_tungstenite::client_async(request, ours).await {
            Ok((socket, _)) => Ok(Self::new(socket)),
            Err(Error::Http(response)) => Err(response.status().as_u16()),
            Err(error) => panic!("{error}"),
        }
    }

    pub async fn register(&mut self, protocol: &str, sessions: &[&str]) -> Value {
        let params = json!({"protocol": protocol, "environment_id": "",
            "executor": {"name": "raw", "os": "linux", "arch": "amd64", "version": "1.0.0"},
            "capabilities": {"agent": {"enabled": true}}, "resume": {"active_sessions": sessions}});
        self.call("executor.register", params).await
    }

    /// A registered executor with an agent.
    pub async fn executor(harness: &Harness, token: &str, sessions: &[&str]) -> Self {
        let mut peer = Self::dial(harness, token, V1_1).await.unwrap();
        assert!(peer.register(V1_1, sessions).await["result"].is_object());
        peer
    }

    pub async fn send_text(&mut self, text: impl Into<String>) {
        let _ = self.socket.send(Message::text(text.into())).await;
    }

    /// Sends a request, and gives its id.
    pub async fn request(&mut self, method: &str, params: Value) -> String {
        self.calls += 1;
        let id = format!("raw_{}", self.calls);
        let frame = json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
        self.send_text(frame.to_string()).await;
        id
    }

    pub async fn notify(&mut self, method: &str, params: Value) {
        self.send_text(json!({"jsonrpc": "2.0", "method": method, "params": params}).to_string())
            .await;
    }

    /// Sends a request, and gives the whole response.
    pub async fn call(&mut self, method: &str, params: Value) -> Value {
        let id = self.request(method, params).await;
        self.response_to(&id).await
    }

    pub async fn response_to(&mut self, id: &str) -> Value {
        self.find(|frame| frame["id"] == id && frame["method"].is_null()).await
    }

    pub async fn expect(&mut self, method: &str) -> Value {
        self.find(|frame| frame["method"] == method).await
    }

    pub async fn answer(&mut self, request: &Value, result: Value) {
        self.send_text(
            json!({"jsonrpc": "2.0", "id": request["id"], "result": result}).to_string(),
        )
        .await;
    }

    pub async fn refuse(&mut self, request: &Value, code: i64) {
        let error = json!({"code": code, "message": "refused"});
        self.send_text(json!({"jsonrpc": "2.0", "id": request["id"], "error": error}).to_string())
            .await;
    }

    /// Acks the next event, and gives its params.
    pub async fn ack_event(&mut self) -> Value {
        let request = self.expect("session.event").await;
        let params = &request["params"];
        let ack = json!({"accepted": true, "event_id": params["event_id"], "acked_sequence": params["sequence"]});
        self.answer(&request, ack).await;
        params.clone()
    }

    pub async fn close(mut self, code: u16, reason: &str) {
        let _ =
            self.socket.close(Some(CloseFrame { code: code.into(), reason: reason.into() })).await;
    }

    /// Reads to the end, and gives the close code.
    pub async fn closed(&mut self) -> u16 {
        let end = async {
            loop {
                if let Err(code) = self.read().await {
                    return code;
                }
            }
        };
        tokio::time::timeout(PATIENCE, end).await.expect("the connection stayed open")
    }

    async fn find(&mut self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        let search = async {
            loop {
                if let Some(at) = self.unread.iter().position(&is_wanted) {
                    return self.unread.remove(at).unwrap();
                }
                let frame = self.read().await.expect("the connection closed");
                self.unread.push_back(frame);
            }
        };
        tokio::time::timeout(PATIENCE, search).await.expect("the frame did not come")
    }

    async fn read(&mut self) -> Result<Value, u16> {
        loop {
            let frame: Value = match self.socket.next().await {
                Some(Ok(Message::Text(text))) => serde_json::from_str(&text).unwrap(),
                Some(Ok(Message::Close(Some(end)))) => return Err(end.code.into()),
                _ => return Err(1006),
            };
            if !(self.answers_heartbeats && frame["method"] == "executor.heartbeat") {
                return Ok(frame);
            }
            self.answer(&frame, json!({"drain": false, "lease_ttl_ms": 60_000, "server_time": ""}))
                .await;
        }
    }
}
