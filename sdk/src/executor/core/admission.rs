//! Which of the harness's requests a session takes, and in what order.
//!
//! `R` is the way to answer a request, and `T` a running turn. Only a session that is opening,
//! running, ending or closing has an entry here.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::books::listed_bytes;
use crate::error::Error;
use crate::protocol::types::{
    AgentInputBlock, JsonRpcErrorCode as Code, SessionCloseParams, TurnCancelParams,
    TurnInputParams, TurnStartParams,
};
use crate::reasons;

/// A registration must list the sessions in use, and the Python SDK's harness reads frames of 1 MiB.
/// An executor whose list outgrew that could never register again.
const MAX_LISTED_BYTES: usize = 768 << 10;

/// The requests whose order matters within a session.
#[derive(Debug)]
pub(crate) enum Request {
    Start(TurnStartParams),
    Input(TurnInputParams),
    Cancel(TurnCancelParams),
    Close(SessionCloseParams),
}

impl Request {
    pub(crate) fn session_id(&self) -> &str {
        match self {
            Self::Start(params) => &params.session_id,
            Self::Input(params) => &params.session_id,
            Self::Cancel(params) => &params.session_id,
            Self::Close(params) => &params.session_id,
        }
    }

    pub(crate) fn input(&mut self) -> Option<&mut Vec<AgentInputBlock>> {
        match self {
            Self::Start(params) => Some(&mut params.input),
            Self::Input(params) => Some(&mut params.input),
            Self::Cancel(_) | Self::Close(_) => None,
        }
    }
}

/// What others know that bears on a request.
#[derive(Default)]
pub(crate) struct Facts {
    /// Whether its session has a conversation.
    pub(crate) is_open: bool,
    /// Whether its turn or input was accepted before.
    pub(crate) is_repeat: bool,
    /// Whether the running turn's idle event is queued already, in place of a rejected one.
    pub(crate) is_rejected: bool,
    pub(crate) is_draining: bool,
    pub(crate) is_shutting_down: bool,
    pub(crate) is_overdrawn: bool,
    /// Whether its session has events to deliver.
    pub(crate) is_unsettled: bool,
    /// What the ids of all such sessions take in a list.
    pub(crate) unsettled_id_bytes: usize,
    pub(crate) max_turns: Option<i64>,
}

#[derive(Debug)]
pub(crate) enum Verdict<R, T> {
    /// It is kept, and comes back from [`Admission::advance`] or [`Admission::end_close`].
    Wait,
    Refuse(R, Error),
    /// Answer as the first time.
    Repeat(R, Request),
    Open(R, TurnStartParams),
    Steer(R, TurnInputParams, T),
    Cancel(R, Option<T>),
    Close(SessionCloseParams),
}

#[derive(Default)]
pub(crate) enum Phase<T> {
    #[default]
    Idle,
    Opening,
    Running(Arc<str>, T),
    /// The turn is over, and its last hook runs.
    Ending,
}

struct Busy<R, T> {
    phase: Phase<T>,
    /// The requests that asked for the close under way.
    closing: Option<Vec<R>>,
    waiting: VecDeque<(Request, R)>,
}

pub(crate) struct Admission<R, T> {
    busy: BTreeMap<Arc<str>, Busy<R, T>>,
    /// Those that are opening or running.
    turns: usize,
    /// What the ids of `busy` take in a list.
    id_bytes: usize,
    is_shut: bool,
}

impl<R, T: Clone> Admission<R, T> {
    pub(crate) fn new() -> Self {
        Self { busy: BTreeMap::new(), turns: 0, id_bytes: 0, is_shut: false }
    }

    pub(crate) fn judge(&mut self, request: Request, reply: R, facts: &Facts) -> Verdict<R, T> {
        let mut busy = self.busy.get_mut(request.session_id());
        if let Some(busy) = busy.as_mut().filter(|busy| busy.must_wait(facts)) {
            busy.waiting.push_back((request, reply));
            return Verdict::Wait;
        }
        let running = |turn_id: &str| match busy.as_ref().map(|busy| &busy.phase) {
            Some(Phase::Running(id, turn)) if **id == *turn_id => Some(turn.clone()),
            _ => None,
        };
        match request {
            Request::Start(_) | Request::Input(_) if facts.is_repeat => {
                Verdict::Repeat(reply, request)
            }
            Request::Input(_) if !facts.is_open => {
                Verdict::Refuse(reply, Error::refused(Code::SESSION_NOT_ACTIVE, "no such session"))
            }
            Request::Start(params) => match self.objection(&params.session_id, facts) {
                Some(objection) => Verdict::Refuse(reply, objection),
                None => {
                    self.advance(&params.session_id, Phase::Opening);
                    Verdict::Open(reply, params)
                }
            },
            Request::Input(params) => match running(&params.turn_id) {
                Some(turn) => Verdict::Steer(reply, params, turn),
                None => Verdict::Refuse(reply, takes_no_input()),
            },
            Request::Cancel(params) => Verdict::Cancel(reply, running(&params.turn_id)),
            Request::Close(params) => match self.begin_close(&params.session_id, Some(reply)) {
                true => Verdict::Close(params),
                false => Verdict::Wait,
            },
        }
    }

    fn objection(&self, session_id: &str, facts: &Facts) -> Option<Error> {
        if let Some(busy) = self.busy.get(session_id) {
            let why = if busy.closing.is_some() {
                "the session is closing"
            } else {
                "another turn is running"
            };
            Some(Error::refused(Code::CONFLICT, why))
        } else if self.is_shut || facts.is_shutting_down {
            Some(Error::busy("the executor is shutting down").with_reason(reasons::SHUTTING_DOWN))
        } else if facts.max_turns.is_some_and(|max| max > 0 && self.turns as i64 >= max) {
            Some(Error::busy("as many turns are running as max_sessions allows"))
        } else if facts.is_draining && !facts.is_open {
            Some(Error::busy("the executor is draining"))
        } else if facts.is_overdrawn {
            Some(Error::busy("too many events are unacked"))
        } else if !facts.is_unsettled && self.id_bytes + facts.unsettled_id_bytes > MAX_LISTED_BYTES
        {
            Some(Error::busy("too many sessions are in use"))
        } else {
            None
        }
    }

    /// Gives the requests that waited, to be judged again in their order.
    pub(crate) fn advance(&mut self, session_id: &str, phase: Phase<T>) -> VecDeque<(Request, R)> {
        let counts = |phase: &Phase<T>| matches!(phase, Phase::Opening | Phase::Running(..));
        self.turns += usize::from(counts(&phase));
        let earlier = std::mem::replace(&mut self.entry(session_id).phase, phase);
        self.turns -= usize::from(counts(&earlier));
        self.release(session_id)
    }

    /// `reply` is the harness's request, if it made one. Says whether the close is a new one.
    pub(crate) fn begin_close(&mut self, session_id: &str, reply: Option<R>) -> bool {
        let closing = &mut self.entry(session_id).closing;
        let is_new = closing.is_none();
        closing.get_or_insert_default().extend(reply);
        is_new
    }

    /// Gives the requests that asked for the close, and those that waited for it.
    pub(crate) fn end_close(&mut self, session_id: &str) -> (Vec<R>, VecDeque<(Request, R)>) {
        (self.entry(session_id).closing.take().unwrap_or_default(), self.release(session_id))
    }

    fn entry(&mut self, session_id: &str) -> &mut Busy<R, T> {
        let idle = || Busy { phase: Phase::Idle, closing: None, waiting: VecDeque::new() };
        if !self.busy.contains_key(session_id) {
            self.id_bytes += listed_bytes(session_id);
        }
        self.busy.entry(session_id.into()).or_insert_with(idle)
    }

    fn release(&mut self, session_id: &str) -> VecDeque<(Request, R)> {
        let busy = self.entry(session_id);
        let waiting = std::mem::take(&mut busy.waiting);
        if matches!((&busy.phase, &busy.closing), (Phase::Idle, None)) {
            self.busy.remove(session_id);
            self.id_bytes -= listed_bytes(session_id);
        }
        waiting
    }

    /// From now on no turn starts.
    pub(crate) fn shut(&mut self) {
        self.is_shut = true;
    }

    pub(crate) fn is_shut(&self) -> bool {
        self.is_shut
    }

    pub(crate) fn phase(&self, session_id: &str) -> Option<&Phase<T>> {
        self.busy.get(session_id).map(|busy| &busy.phase)
    }

    /// Each session whose turn has a hook yet to return, with the turn if that is running.
    pub(crate) fn with_turns(&self) -> impl Iterator<Item = (&Arc<str>, Option<&T>)> {
        self.busy.iter().filter_map(|(id, busy)| match &busy.phase {
            Phase::Idle => None,
            phase => Some((id, phase.turn())),
        })
    }
}

impl<T> Phase<T> {
    pub(crate) fn turn(&self) -> Option<&T> {
        if let Self::Running(_, turn) = self { Some(turn) } else { None }
    }
}

impl<R, T> Busy<R, T> {
    /// Once the idle event is queued a start must not be refused, and neither may it be for a
    /// close that ends no conversation at the harness's word.
    fn must_wait(&self, facts: &Facts) -> bool {
        match &self.phase {
            Phase::Idle => self.closing.as_ref().is_some_and(|by| by.is_empty() || !facts.is_open),
            Phase::Opening | Phase::Ending => true,
            Phase::Running(..) => facts.is_rejected,
        }
    }
}

pub(crate) fn takes_no_input() -> Error {
    Error::refused(Code::CONFLICT, "that turn takes no more input")
        .with_reason(reasons::INPUT_NOT_TAKEN)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start(admission: &mut Admission<u8, ()>, session_id: &str, facts: &Facts) -> String {
        let request = Request::Start(TurnStartParams::new(Vec::new(), "i", session_id, "t"));
        match admission.judge(request, 0, facts) {
            Verdict::Refuse(_, error) => error.code().unwrap().to_string(),
            verdict => {
                format!("{verdict:?}").chars().take_while(char::is_ascii_alphabetic).collect()
            }
        }
    }

    #[test]
    fn a_start_waits_for_a_hook_conflicts_with_a_turn_and_keeps_to_the_limit() {
        let (admission, facts) =
            (&mut Admission::new(), &Facts { max_turns: Some(1), ..Facts::default() });
        assert_eq!(
            ["a", "a", "b"].map(|id| start(admission, id, facts)),
            ["Open", "Wait", "-32009"]
        );
        assert_eq!(admission.advance("a", Phase::Running("t".into(), ())).len(), 1);
        assert_eq!(start(admission, "a", facts), "-32013");
        assert_eq!(start(admission, "a", &Facts { is_repeat: true, ..*facts }), "Repeat");
        admission.advance("a", Phase::Ending);
        assert_eq!(["a", "b"].map(|id| start(admission, id, facts)), ["Wait", "Open"]);
    }

    #[test]
    fn a_start_waits_for_an_eviction_and_conflicts_with_a_close_that_was_asked_for() {
        let (admission, facts) =
            (&mut Admission::new(), &Facts { is_open: true, ..Facts::default() });
        assert!(admission.begin_close("evicted", None) && admission.begin_close("asked", Some(7)));
        assert_eq!(["evicted", "asked"].map(|id| start(admission, id, facts)), ["Wait", "-32013"]);
        assert_eq!(
            (admission.end_close("evicted").1.len(), admission.end_close("asked").0),
            (1, vec![7])
        );
        assert!(admission.phase("evicted").is_none());
    }
}
