//! The end of a session: asked for, after a lost lease, or to make room.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tracing::Instrument;

use super::delivery::record_session;
use super::lifecycle::run_hook;
use super::session::Phase;
use super::state::{Shared, State, stopped};
use super::{StopCause, Turn};
use crate::protocol::methods::SessionEnded;
use crate::protocol::types::{SessionCloseResult, SessionEndedParams};
use crate::rpc::Reply;

/// How long a close waits for acks, and how long a last word to the harness is tried.
pub(super) const FAREWELL_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_SESSIONS: usize = 65_536;
const LEASE_EXPIRED: &str = "lease_expired";
const EVICTED: &str = "evicted";

impl Shared {
    /// `reply` is the harness's request, if it made one.
    pub(super) fn close_session(
        self: &Arc<Self>,
        state: &mut State,
        session_id: &str,
        reason: String,
        reply: Option<Reply>,
    ) {
        let Some(session) = state.sessions.get_mut(session_id) else { return };
        if let Some(waiting) = &mut session.closing {
            return waiting.extend(reply);
        }
        let cause =
            if reply.is_some() { StopCause::SessionClosed } else { StopCause::LeaseExpired };
        session.closing = Some(reply.into_iter().collect());
        let mut turn = None;
        if let Phase::Running(running) = &mut session.phase {
            self.stop_turn(running, cause);
            turn = Some(running.turn.clone());
        }
        let closing = self.clone().finish_closing(session_id.into(), reason, turn, cause);
        tokio::spawn(closing.instrument(tracing::info_span!("close", ?session_id)));
    }

    async fn finish_closing(
        self: Arc<Self>,
        session_id: Arc<str>,
        reason: String,
        turn: Option<Turn>,
        cause: StopCause,
    ) {
        let mut is_unannounced = cause == StopCause::LeaseExpired && turn.is_some();
        if let Some(turn) = turn {
            turn.finished().await;
        }
        if cause == StopCause::SessionClosed {
            let acked = self.lock().flush(&session_id, None);
            let _ = timeout(FAREWELL_TIMEOUT, acked).await;
        }
        let agent = self.lock().agent.clone();
        let closed = match agent {
            Some(agent) => run_hook(agent.close(session_id.clone(), reason.clone())).await,
            None => Err(stopped()),
        };
        {
            let state = &mut *self.lock();
            let Some(session) = state.sessions.get_mut(&session_id) else { return };
            let replies = session.closing.take().unwrap_or_default();
            if let Err(error) = closed
                && !replies.is_empty()
            {
                replies.into_iter().for_each(|reply| reply.fail(&error));
                return self.admit_deferred(state, &session_id);
            }
            let was_open = std::mem::take(&mut session.is_open);
            is_unannounced &= replies.is_empty();
            session.has_lapsed = is_unannounced;
            if !session.has_lapsed {
                session.forget_turns(&mut state.journal);
            }
            record_session(&mut state.journal, &session_id, session);
            replies.into_iter().for_each(|reply| reply.ok(&SessionCloseResult::new(was_open)));
            self.admit_deferred(state, &session_id);
            if is_unannounced || !was_open {
                return;
            }
        }
        // Once the session is reopened, this would be news of the wrong conversation.
        let is_closed = |state: &mut State| {
            state.sessions.get(&session_id).is_none_or(|s| !s.is_open && !s.is_opening)
        };
        let params = SessionEndedParams::new(reason, &*session_id);
        let _ = timeout(FAREWELL_TIMEOUT, self.insist::<SessionEnded>(&params, is_closed)).await;
    }

    /// The harness has given up on the running turns by now. Idle sessions lose nothing by staying.
    pub(super) fn expire_lease(self: &Arc<Self>) {
        let state = &mut *self.lock();
        let running = state.sessions.iter().filter(|(_, s)| matches!(s.phase, Phase::Running(_)));
        for session_id in running.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.close_session(state, &session_id, LEASE_EXPIRED.to_owned(), None);
        }
    }

    /// Makes room for a new session by closing the longest unused, many at a time so that the
    /// search is rare.
    pub(super) fn evict_unused_sessions(self: &Arc<Self>, state: &mut State) {
        const AT_A_TIME: usize = 256;
        if state.sessions.len() < MAX_SESSIONS || !state.sessions.len().is_multiple_of(AT_A_TIME) {
            return;
        }
        let resting = state.sessions.iter().filter(|(_, session)| session.is_at_rest());
        let mut by_age: Vec<_> = resting.map(|(id, s)| (s.last_used, id.clone())).collect();
        by_age.sort_unstable();
        for (_, session_id) in by_age.into_iter().take(AT_A_TIME) {
            self.close_session(state, &session_id, EVICTED.to_owned(), None);
        }
    }
}
