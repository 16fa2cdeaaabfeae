//! Connections that are kept only for as long as the server answers on them.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bma_executor_rpc::sync::lock;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Instant, timeout};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;
use tokio_postgres::{AsyncMessage, Client, Notification, Row, SimpleQueryMessage, Statement};
use tokio_util::task::AbortOnDropHandle;

use super::failure::Failure;
use super::server::Server;

/// How long the server may leave a statement unanswered.
pub(super) const PATIENCE: Duration = Duration::from_secs(15);
/// A connection that was idle for longer is tried before it is trusted, for as long again.
const TRUSTED_FOR: Duration = Duration::from_secs(1);
const WAITING_NOTICES: usize = 1024;

/// The server gives up before we do, so that no backend is left waiting. Every statement has an
/// index, which a plan made while a table was tiny would pass over for good. A bitmap scan would
/// visit each ended turn again until a vacuum. What the URL's
/// `options` set stays, but for the isolation level, on which the statements rely.
const SESSION_SETTINGS: &str = "
    SELECT set_config(name, wanted, false) FROM pg_settings JOIN (VALUES
        ('lock_timeout', '3s'), ('statement_timeout', '14s'),
        ('tcp_keepalives_idle', '30'), ('tcp_keepalives_interval', '10'),
        ('tcp_keepalives_count', '3'), ('enable_seqscan', 'off'), ('jit', 'off'),
        ('enable_bitmapscan', 'off'), ('enable_hashjoin', 'off'), ('enable_mergejoin', 'off')
    ) AS ours (name, wanted) USING (name) WHERE source <> 'client';
    SET default_transaction_isolation = 'read committed'";
/// Whether a commit of a store waits for a synchronous standby, and its caller has given up. Its
/// backend ends when the standby answers. Ending it sooner would show a commit that is not
/// replicated, and a retry would then be acked as a repeat.
const IS_STALLED: &str = r"
    SELECT FROM pg_stat_activity
    WHERE wait_event = 'SyncRep' AND datname = current_database() AND query LIKE '%bma\_%'
    AND now() - query_start > coalesce(nullif(current_setting('statement_timeout'), '0'), '14s')::interval";
/// `bma_entries` has two indexes with `id`, and a tiny table does not tell them apart.
const READER_SETTINGS: &str = "SET plan_cache_mode = force_custom_plan";

/// The socket closes when the task's handle is dropped.
pub(super) async fn connect(
    server: &Server,
    notices: Option<mpsc::Sender<Notification>>,
) -> Result<(Client, AbortOnDropHandle<()>), Failure> {
    let (client, mut connection) = server.connect().await?;
    let task = AbortOnDropHandle::new(tokio::spawn(async move {
        while let Some(Ok(message)) = poll_fn(|cx| connection.poll_message(cx)).await {
            if let (AsyncMessage::Notification(notice), Some(notices)) = (message, &notices) {
                let _ = notices.send(notice).await;
            }
        }
    }));
    timeout(PATIENCE, client.batch_execute(SESSION_SETTINGS)).await??;
    Ok((client, task))
}

/// A connection that listens. It reads no more while its notices are not taken.
pub(super) struct Listener {
    client: Client,
    _task: AbortOnDropHandle<()>,
}

impl Listener {
    /// `statements` say what it listens to. The notices end with the connection.
    pub(super) async fn open(
        server: &Server,
        statements: &str,
    ) -> Result<(Self, mpsc::Receiver<Notification>), Failure> {
        let (sender, notices) = mpsc::channel(WAITING_NOTICES);
        let (client, _task) = connect(server, Some(sender)).await?;
        let listener = Self { client, _task };
        listener.execute(statements).await.map(|()| (listener, notices))
    }

    pub(super) async fn execute(&self, statements: &str) -> Result<(), Failure> {
        Ok(timeout(PATIENCE, self.client.batch_execute(statements)).await??)
    }

    /// Whether the statements give a row that is true.
    pub(super) async fn ask(&self, statements: &str) -> Result<bool, Failure> {
        let messages = timeout(PATIENCE, self.client.simple_query(statements)).await??;
        Ok(messages.iter().any(
            |message| matches!(message, SimpleQueryMessage::Row(row) if row.get(0) == Some("t")),
        ))
    }

    /// Silence can also be a link that died without closing.
    pub(super) async fn check(&self) -> Result<(), Failure> {
        Ok(timeout(PATIENCE, self.client.check_connection()).await??)
    }
}

struct Connection {
    client: Client,
    statements: HashMap<&'static str, Statement>,
    last_answer: Instant,
    has_written: bool,
    _task: AbortOnDropHandle<()>,
}

impl Connection {
    async fn is_alive(&self) -> bool {
        let answers = async { timeout(TRUSTED_FOR, self.client.check_connection()).await };
        !self.client.is_closed()
            && (self.last_answer.elapsed() < TRUSTED_FOR || matches!(answers.await, Ok(Ok(()))))
    }

    async fn query(
        &mut self,
        sql: &'static str,
        values: &[&(dyn ToSql + Sync)],
    ) -> Result<Vec<Row>, tokio_postgres::Error> {
        if !self.statements.contains_key(sql) {
            self.statements.insert(sql, self.client.prepare(sql).await?);
        }
        self.client.query(&self.statements[sql], values).await
    }
}

pub(super) struct Pool {
    server: Arc<Server>,
    places: Semaphore,
    is_for_reading: bool,
    idle: Mutex<Vec<Connection>>,
}

impl Pool {
    /// A pool of one is the writer's.
    pub(super) fn new(server: Arc<Server>, size: usize) -> Self {
        let places = Semaphore::new(size);
        let idle = Mutex::default();
        Self { server, places, is_for_reading: size > 1, idle }
    }

    /// A dropped call closes its connection, since that may be why it was slow.
    pub(super) async fn query(
        &self,
        sql: &'static str,
        values: &[&(dyn ToSql + Sync)],
    ) -> Result<Vec<Row>, Failure> {
        let _place = timeout(PATIENCE, self.places.acquire()).await?;
        self.run(self.take().await?, sql, values).await
    }

    /// As [`query`](Self::query), but no new connection joins a wait for a standby that has stalled.
    pub(super) async fn write(
        &self,
        sql: &'static str,
        values: &[&(dyn ToSql + Sync)],
    ) -> Result<Vec<Row>, Failure> {
        let _place = timeout(PATIENCE, self.places.acquire()).await?;
        let mut connection = self.take().await?;
        if !connection.has_written
            && !timeout(PATIENCE, connection.query(IS_STALLED, &[])).await??.is_empty()
        {
            self.keep(connection);
            return Err(Failure::new("a synchronous standby does not answer"));
        }
        connection.has_written = true;
        self.run(connection, sql, values).await
    }

    fn keep(&self, mut connection: Connection) {
        connection.last_answer = Instant::now();
        lock(&self.idle).push(connection);
    }

    async fn run(
        &self,
        mut connection: Connection,
        sql: &'static str,
        values: &[&(dyn ToSql + Sync)],
    ) -> Result<Vec<Row>, Failure> {
        let rows = timeout(PATIENCE, connection.query(sql, values)).await;
        let rows = rows.map_err(Failure::from).and_then(|rows| Ok(rows?));
        // After any other failure the server may be a standby now, or gone, and so for the rest.
        let is_about_the_data = |code: &SqlState| {
            code.code().starts_with("23") || *code == SqlState::LOCK_NOT_AVAILABLE
        };
        if rows.as_ref().err().is_none_or(|failure| failure.code().is_some_and(is_about_the_data)) {
            self.keep(connection);
        } else {
            lock(&self.idle).clear();
        }
        rows
    }

    async fn take(&self) -> Result<Connection, Failure> {
        let idle = lock(&self.idle).pop();
        if let Some(connection) = idle {
            if connection.is_alive().await {
                return Ok(connection);
            }
            lock(&self.idle).clear();
        }
        let (client, _task) = connect(&self.server, None).await?;
        if self.is_for_reading {
            timeout(PATIENCE, client.batch_execute(READER_SETTINGS)).await??;
        }
        Ok(Connection {
            client,
            statements: HashMap::new(),
            last_answer: Instant::now(),
            has_written: false,
            _task,
        })
    }
}
