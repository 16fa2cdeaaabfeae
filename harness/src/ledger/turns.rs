//! A session's open turns, and what was sent to them and is not yet in the log. Part of every
//! store's format.

use std::sync::Arc;

use bma_executor_protocol::types::{AgentTurnConfig, TurnInputParams, TurnStartParams};
use bma_executor_rpc::json::{Unknown, to_json};
use bma_executor_rpc::trace::traceparent_of;
use bma_executor_rpc::usage::Usage;
use bma_executor_rpc::{Error, ErrorExt, Result};
use serde::{Deserialize, Serialize};

use super::attempts::Attempts;
use super::audit::ACTOR;
use super::digest::{SettingsDigest, digest};
use super::resumable::{Reach, Resumable};

const MAX_OPEN_TURNS: usize = 64;
const MAX_HELD_INPUTS: usize = 256;
const CONFIG: &str = "config";

/// More than one while a turn starts before the last one's idle event has arrived.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct OpenTurns(Vec<OpenTurn>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct OpenTurn {
    id: Arc<str>,
    /// Set until the executor is known to have accepted the turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    start: Option<Start>,
    #[serde(default, skip_serializing_if = "SettingsDigest::is_empty")]
    settings: SettingsDigest,
    /// The later inputs that were sent and have no answer.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    inputs: Vec<Steering>,
    /// Set if its executor had declared `turn_resume`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    resumable: Option<Resumable>,
    /// For a resumable turn that has one. It is held as a member of an empty input, so that a large one
    /// is parked like any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    config: Option<HeldInput>,
    #[serde(default, skip_serializing_if = "Usage::is_empty")]
    usage: Usage,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    traceparent: Option<Arc<str>>,
    /// When it was sent, in microseconds since 1970, until its first event.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    unheard_since: Option<u64>,
    #[serde(flatten)]
    unknown: Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Start {
    #[serde(flatten)]
    held: HeldInput,
    /// The first attempt to send it.
    #[serde(default)]
    attempt: Arc<str>,
    /// In microseconds since 1970.
    #[serde(default)]
    sent_at: u64,
    #[serde(rename = "standing")]
    doubt: Doubt,
    #[serde(flatten)]
    unknown: Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Steering {
    #[serde(flatten)]
    held: HeldInput,
    attempts: Attempts,
}

/// An input that is logged once it may have been taken.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct HeldInput {
    input: Arc<TurnInputParams>,
    /// Whether its blocks are in a record of their own, and not here.
    #[serde(default)]
    is_parked: bool,
    /// The name of that record, unless it is the turn's id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    parking_name: Option<Arc<str>>,
}

/// How far a start is from being known as accepted or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Doubt {
    #[serde(rename = "sent")]
    AwaitsAnswer,
    #[serde(rename = "in_doubt")]
    AnswerLost,
    /// The process that it was sent to has come back without the session, so it never arrived. It
    /// holds the session no longer.
    #[serde(rename = "lapsed")]
    Lapsed,
}

/// The message of a start, with its sender, as an input of this turn.
pub(crate) fn as_input(start: &TurnStartParams, turn_id: &str) -> TurnInputParams {
    let mut input = TurnInputParams::new(Vec::new(), &start.input_id, &start.session_id, turn_id);
    if let Some(actor) = start.member(ACTOR) {
        // Only a member that the contract declares can be refused.
        let _ = input.set_member(ACTOR, actor);
    }
    input.input.clone_from(&start.input);
    input
}

impl HeldInput {
    fn of_config(start: &TurnStartParams) -> Option<Self> {
        let config = serde_json::to_value(start.config.as_ref()?).ok()?;
        let mut input = TurnInputParams::new(Vec::new(), "", &start.session_id, &start.turn_id);
        input.set_member(CONFIG, config).ok()?;
        let parking_name = Some(digest(&start.turn_id, &[CONFIG]).into());
        Some(Self { input: input.into(), is_parked: false, parking_name })
    }

    /// Without its blocks, if it is parked.
    pub(crate) fn input(&self) -> &Arc<TurnInputParams> {
        &self.input
    }

    pub(crate) fn parked_as(&self) -> Option<Arc<str>> {
        self.is_parked.then(|| self.name())
    }

    fn name(&self) -> Arc<str> {
        self.parking_name.clone().unwrap_or_else(|| self.input.turn_id.as_str().into())
    }
}

impl OpenTurn {
    fn starts_with(&self, input_id: &str) -> bool {
        self.start.as_ref().is_some_and(|start| start.held.input.input_id == input_id)
    }

    fn doubt(&self) -> Option<Doubt> {
        self.start.as_ref().map(|start| start.doubt)
    }
}

impl OpenTurns {
    fn get(&self, turn_id: &str) -> Option<&OpenTurn> {
        self.0.iter().find(|turn| *turn.id == *turn_id)
    }

    fn get_mut(&mut self, turn_id: &str) -> Option<&mut OpenTurn> {
        self.0.iter_mut().find(|turn| *turn.id == *turn_id)
    }

    fn starts_mut(&mut self) -> impl Iterator<Item = &mut Start> {
        self.0.iter_mut().filter_map(|turn| turn.start.as_mut())
    }

    fn steerings(&self) -> impl Iterator<Item = &Steering> {
        self.0.iter().flat_map(|turn| &turn.inputs)
    }

    fn held(&self) -> impl Iterator<Item = &HeldInput> {
        let starts = self.0.iter().filter_map(|turn| turn.start.as_ref()).map(|start| &start.held);
        let configs = self.0.iter().filter_map(|turn| turn.config.as_ref());
        starts.chain(configs).chain(self.steerings().map(|steering| &steering.held))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = &Arc<str>> {
        self.0.iter().map(|turn| &turn.id)
    }

    /// Those that are known to have been accepted, the oldest first.
    pub(crate) fn running(&self) -> impl DoubleEndedIterator<Item = &Arc<str>> {
        self.0.iter().filter(|turn| turn.start.is_none()).map(|turn| &turn.id)
    }

    /// Those whose start is in this much doubt.
    pub(crate) fn starting(&self, doubt: Doubt) -> Vec<Arc<str>> {
        self.0
            .iter()
            .filter(|turn| turn.doubt() == Some(doubt))
            .map(|turn| turn.id.clone())
            .collect()
    }

    pub(crate) fn is_open(&self, turn_id: &str) -> bool {
        self.get(turn_id).is_some()
    }

    /// The opening input of a turn that was sent and is not known as accepted.
    pub(crate) fn start_of(&self, turn_id: &str) -> Option<&HeldInput> {
        Some(&self.get(turn_id)?.start.as_ref()?.held)
    }

    pub(crate) fn is_starting_with(&self, input_id: &str) -> bool {
        self.0.iter().any(|turn| turn.starts_with(input_id))
    }

    /// The oldest running turn, if it is one that can be resumed.
    pub(crate) fn resumable(&self) -> Option<(&Arc<str>, &Resumable)> {
        let turn = self.0.iter().find(|turn| turn.start.is_none())?;
        Some((&turn.id, turn.resumable.as_ref()?))
    }

    /// The same turn as [`Self::resumable`].
    pub(crate) fn oldest_resumable_mut(&mut self) -> Option<&mut Resumable> {
        self.0.iter_mut().find(|turn| turn.start.is_none())?.resumable.as_mut()
    }

    /// If that is the turn of [`Self::resumable`].
    pub(crate) fn resumable_of(&self, turn_id: &str) -> Option<&Resumable> {
        let (id, resumable) = self.resumable()?;
        (**id == *turn_id).then_some(resumable)
    }

    pub(crate) fn resumable_mut(&mut self, turn_id: &str) -> Option<&mut Resumable> {
        self.resumable_of(turn_id)?;
        self.oldest_resumable_mut()
    }

    /// Whether the turn, be it running or starting, can be resumed.
    pub(crate) fn can_resume(&self, turn_id: &str) -> bool {
        self.get(turn_id).is_some_and(|turn| turn.resumable.is_some())
    }

    /// `unpark` gives a held input whole.
    pub(crate) fn config_of(
        &self,
        turn_id: &str,
        unpark: impl FnOnce(&HeldInput) -> Arc<TurnInputParams>,
    ) -> Option<Box<AgentTurnConfig>> {
        let held = self.get(turn_id)?.config.as_ref()?;
        serde_json::from_value(unpark(held).member(CONFIG)?).ok()
    }

    pub(crate) fn had_metadata(&self, turn_id: &str) -> bool {
        self.get(turn_id).is_some_and(|turn| turn.settings.has_metadata())
    }

    /// For a turn that goes on under the metadata of this start.
    pub(crate) fn replace_settings(&mut self, start: &TurnStartParams) {
        if let Some(turn) = self.get_mut(&start.turn_id) {
            turn.settings = SettingsDigest::new(&start.turn_id, start);
        }
    }

    pub(crate) fn usage_of(&self, turn_id: &str) -> Option<&Usage> {
        self.get(turn_id).map(|turn| &turn.usage).filter(|usage| !usage.is_empty())
    }

    pub(crate) fn add_usage(&mut self, turn_id: &str, usage: &Usage) {
        if let Some(turn) = self.get_mut(turn_id) {
            turn.usage.add_all(usage);
        }
    }

    pub(crate) fn hold_the_session(&self) -> bool {
        self.holding().next().is_some()
    }

    /// The same, leaving out the turn that is starting with this input.
    pub(crate) fn hold_the_session_against(&self, input_id: &str) -> bool {
        self.holding().any(|turn| !turn.starts_with(input_id))
    }

    /// Whether another attempt has sent this start since `time`, and may yet be answered.
    pub(crate) fn awaits_another_attempt(&self, turn_id: &str, attempt: &str, time: u64) -> bool {
        self.get(turn_id).and_then(|turn| turn.start.as_ref()).is_some_and(|start| {
            start.doubt == Doubt::AwaitsAnswer
                && *start.attempt != *attempt
                && start.sent_at >= time
        })
    }

    pub(crate) fn may_have_started_with(&self, input_id: &str) -> bool {
        self.holding().any(|turn| turn.starts_with(input_id))
    }

    fn holding(&self) -> impl Iterator<Item = &OpenTurn> {
        self.0.iter().filter(|turn| turn.doubt() != Some(Doubt::Lapsed))
    }

    pub(crate) fn traceparent_of(&self, turn_id: &str) -> Option<&str> {
        self.get(turn_id)?.traceparent.as_deref()
    }

    /// When the turn was sent, if this is the first time that it is heard from.
    pub(crate) fn note_event(&mut self, turn_id: &str) -> Option<u64> {
        self.get_mut(turn_id)?.unheard_since.take()
    }

    /// Whether a message with the settings of `params` may run in this turn.
    pub(crate) fn admits_settings(&self, turn_id: &str, params: &TurnStartParams) -> bool {
        let settings = SettingsDigest::new(turn_id, params);
        self.get(turn_id).is_none_or(|turn| settings.agrees_with(&turn.settings))
    }

    pub(crate) fn note_start(
        &mut self,
        params: &TurnStartParams,
        attempt: &str,
        reach: Option<Reach>,
        now: u64,
    ) -> Result<()> {
        let turn_id = &params.turn_id;
        if let Some(repeated) = self.get_mut(turn_id) {
            if let Some(start) = repeated.start.as_mut().filter(|start| *start.attempt != *attempt)
            {
                if start.doubt == Doubt::Lapsed {
                    start.sent_at = now;
                }
                start.doubt = Doubt::AnswerLost;
            }
            return Ok(());
        }
        if self.0.len() >= MAX_OPEN_TURNS {
            self.drop_lapsed();
        }
        if self.0.len() >= MAX_OPEN_TURNS {
            return Err(Error::busy("the session has too many open turns"));
        }
        let input = as_input(params, turn_id).into();
        let start = Start {
            held: HeldInput { input, is_parked: false, parking_name: None },
            attempt: attempt.into(),
            sent_at: now,

            doubt: Doubt::AwaitsAnswer,
            unknown: Unknown::new(),
        };
        let time_limit = params.deadline_ms.filter(|millis| *millis > 0).map(i64::unsigned_abs);
        let deadline_at = time_limit.map(|millis| now.saturating_add(millis.saturating_mul(1000)));
        self.0.push(OpenTurn {
            id: turn_id.as_str().into(),
            resumable: reach.map(|reach| Resumable::new(reach, deadline_at)),
            config: reach.and_then(|_| HeldInput::of_config(params)),
            start: Some(start),
            settings: SettingsDigest::new(turn_id, params),
            inputs: Vec::new(),
            usage: Usage::default(),
            traceparent: traceparent_of(params).map(Arc::from),
            unheard_since: Some(now),
            unknown: Unknown::new(),
        });
        Ok(())
    }

    /// Makes it the newest of the running turns.
    pub(crate) fn mark_running(&mut self, turn_id: &str) {
        if let Some(at) = self.0.iter().position(|turn| *turn.id == *turn_id) {
            let turn = self.0.remove(at);
            self.0.push(OpenTurn { start: None, ..turn });
        }
    }

    pub(crate) fn note_lost_answer(&mut self, turn_id: &str) {
        if let Some(start) = self.get_mut(turn_id).and_then(|turn| turn.start.as_mut()) {
            start.doubt = start.doubt.max(Doubt::AnswerLost);
        }
    }

    pub(crate) fn note_lost_connection(&mut self) {
        for start in self.starts_mut() {
            start.doubt = start.doubt.max(Doubt::AnswerLost);
        }
    }

    /// The executor would remember the starts that were sent after this time, and does not.
    pub(crate) fn lapse_starts_after(&mut self, time: u64) {
        for start in self.starts_mut().filter(|start| start.sent_at >= time) {
            start.doubt = Doubt::Lapsed;
        }
    }

    pub(crate) fn remove(&mut self, turn_id: &str) {
        self.0.retain(|turn| *turn.id != *turn_id);
    }

    /// Removes a start that was refused for good.
    pub(crate) fn drop_start(&mut self, turn_id: &str) {
        self.0.retain(|turn| *turn.id != *turn_id || turn.start.is_none());
    }

    /// Removes a start, if there has been no attempt but this one.
    pub(crate) fn drop_attempt(&mut self, turn_id: &str, attempt: &str) {
        let start = self.get(turn_id).and_then(|turn| turn.start.as_ref());
        if start
            .is_some_and(|start| start.doubt == Doubt::AwaitsAnswer && *start.attempt == *attempt)
        {
            self.remove(turn_id);
        }
    }

    pub(crate) fn drop_lapsed(&mut self) {
        self.0.retain(|turn| turn.doubt() != Some(Doubt::Lapsed));
    }

    pub(crate) fn hold_input(&mut self, input: &TurnInputParams, attempt: &str) -> Result<()> {
        let Some(turn) = self.get_mut(&input.turn_id) else { return Ok(()) };
        if turn.inputs.len() >= MAX_HELD_INPUTS {
            return Err(Error::busy("the turn has too many unanswered inputs"));
        }
        let parking_name = Some(digest(&input.turn_id, &input.input_id).into());
        turn.inputs.push(Steering {
            held: HeldInput { input: input.clone().into(), is_parked: false, parking_name },
            attempts: Attempts::new(attempt, to_json(input).len()),
        });
        Ok(())
    }

    pub(crate) fn release_input(&mut self, input_id: &str) {
        for turn in &mut self.0 {
            turn.inputs.retain(|steering| steering.held.input.input_id != input_id);
        }
    }

    /// The turn that this input was sent to, while that is unanswered.
    pub(crate) fn turn_holding(&self, input_id: &str) -> Option<&str> {
        let mut inputs = self.steerings().map(|steering| &steering.held.input);
        Some(&inputs.find(|input| input.input_id == input_id)?.turn_id)
    }

    pub(crate) fn attempts_of(&mut self, input_id: &str) -> Option<&mut Attempts> {
        let mut steerings = self.0.iter_mut().flat_map(|turn| &mut turn.inputs);
        Some(&mut steerings.find(|steering| steering.held.input.input_id == input_id)?.attempts)
    }

    /// The later inputs whose first attempt is not among those `in_flight`, and so has lost its answer.
    pub(crate) fn inputs_in_doubt(
        &self,
        in_flight: &[Arc<str>],
    ) -> impl Iterator<Item = &HeldInput> {
        let in_doubt =
            self.steerings().filter(|steering| !steering.attempts.is_first_among(in_flight));
        in_doubt.map(|steering| &steering.held)
    }

    /// The names under which inputs are parked.
    pub(crate) fn parked(&self) -> impl Iterator<Item = Arc<str>> {
        self.held().filter_map(HeldInput::parked_as)
    }

    /// Takes out the inputs that `earlier` held too, each with its name. They are to be parked, since
    /// they would else be written again with every step.
    pub(crate) fn park_inputs(&mut self, earlier: &Self) -> Vec<(Arc<str>, Arc<TurnInputParams>)> {
        let lingering: Vec<_> = earlier.held().map(HeldInput::name).collect();
        let mut parked = Vec::new();
        for turn in &mut self.0 {
            let start = turn.start.iter_mut().map(|start| &mut start.held);
            for held in start
                .chain(&mut turn.config)
                .chain(turn.inputs.iter_mut().map(|steering| &mut steering.held))
            {
                if !held.is_parked && lingering.contains(&held.name()) {
                    let TurnInputParams { input_id, session_id, turn_id, .. } = &*held.input;
                    let stub = TurnInputParams::new(Vec::new(), input_id, session_id, turn_id);
                    held.is_parked = true;
                    parked.push((held.name(), std::mem::replace(&mut held.input, stub.into())));
                }
            }
        }
        parked
    }
}
