//! The entries that a step adds to a log, and what it needs to know of that log.

use std::sync::Arc;

use bma_executor_protocol::types::{
    InteractionCancelParams, InteractionCancelReason, TurnInputParams,
};
use serde_json::value::RawValue;

use super::entry::Record;
use super::turns::HeldInput;
use crate::store::NewEntry;

/// What a step needs from the store, besides the ledger.
pub(crate) enum Question {
    PositionOfKey(String),
    /// By its name.
    ParkedInput(Arc<str>),
    /// Whether this executor has yet to be told to close the session.
    OwedClose(Arc<str>),
}

pub(crate) enum Answer {
    Position(String, Option<u64>),
    ParkedInput(Arc<str>, Option<Arc<TurnInputParams>>),
    /// With the reason.
    OwedClose(Option<Arc<str>>),
}

pub(crate) struct Draft<'a> {
    session_id: &'a str,
    next_position: u64,
    /// In microseconds since 1970.
    now: u64,
    entries: Vec<NewEntry>,
    records: Vec<Record>,
    questions: Vec<Question>,
    answers: &'a [Answer],
}

impl<'a> Draft<'a> {
    pub(crate) fn new(
        session_id: &'a str,
        next_position: u64,
        now: u64,
        answers: &'a [Answer],
    ) -> Self {
        Self {
            session_id,
            next_position,
            now,
            entries: Default::default(),
            records: Default::default(),
            questions: Default::default(),
            answers,
        }
    }

    /// With questions, the draft is void, and the step must be run again with their answers.
    pub(crate) fn finish(self) -> Result<(Vec<NewEntry>, Vec<Record>), Vec<Question>> {
        if self.questions.is_empty() {
            Ok((self.entries, self.records))
        } else {
            Err(self.questions)
        }
    }

    pub(crate) fn session_id(&self) -> &'a str {
        self.session_id
    }

    pub(crate) fn next_position(&self) -> u64 {
        self.next_position
    }

    pub(crate) fn records(&self) -> &[Record] {
        &self.records
    }

    fn answer_on(&self, key: &str) -> Option<Option<u64>> {
        self.answers.iter().find_map(|answer| match answer {
            Answer::Position(asked, position) if asked == key => Some(*position),
            _ => None,
        })
    }

    /// Asks nothing: if the log has the key after all, the store refuses the commit.
    pub(crate) fn knows(&self, key: &str) -> bool {
        self.answer_on(key).flatten().is_some()
            || self.entries.iter().any(|entry| entry.key.as_deref() == Some(key))
    }

    pub(crate) fn position_of(&mut self, key: String) -> Option<u64> {
        if let Some(entry) = self.entries.iter().find(|entry| entry.key.as_ref() == Some(&key)) {
            return Some(entry.position);
        }
        let answer = self.answer_on(&key);
        if answer.is_none() {
            self.questions.push(Question::PositionOfKey(key));
        }
        answer?
    }

    /// With its blocks, wherever those are.
    pub(crate) fn whole_input(&mut self, held: &HeldInput) -> Arc<TurnInputParams> {
        let Some(name) = held.parked_as() else { return held.input().clone() };
        let answer = self.answers.iter().find_map(|answer| match answer {
            Answer::ParkedInput(asked, input) if *asked == name => Some(input.clone()),
            _ => None,
        });
        if answer.is_none() {
            self.questions.push(Question::ParkedInput(name));
        }
        answer.flatten().unwrap_or_else(|| held.input().clone())
    }

    /// The reason of a close that this executor has yet to be told of.
    pub(crate) fn owed_close(&mut self, executor_id: &Arc<str>) -> Option<Arc<str>> {
        let answer = self.answers.iter().find_map(|answer| match answer {
            Answer::OwedClose(reason) => Some(reason.clone()),
            _ => None,
        });
        if answer.is_none() {
            self.questions.push(Question::OwedClose(executor_id.clone()));
        }
        answer?
    }

    pub(crate) fn now(&self) -> u64 {
        self.now
    }

    /// A key that is known is left off.
    pub(crate) fn append(&mut self, record: Record, key: Option<String>) {
        self.append_as(record, key.filter(|key| !self.knows(key)), None);
    }

    /// `received` is the record's body as the peer wrote it, if it did.
    pub(crate) fn append_as(
        &mut self,
        record: Record,
        key: Option<String>,
        received: Option<&RawValue>,
    ) {
        let json = record.to_json(received, self.now);
        self.entries.push(NewEntry { position: self.next_position, key, json });
        self.records.push(record);
        self.next_position += 1;
    }

    pub(crate) fn append_once(&mut self, record: Record, key: String) {
        if !self.knows(&key) {
            self.append(record, Some(key));
        }
    }

    pub(crate) fn cancel_interaction(&mut self, id: &str, reason: InteractionCancelReason) {
        let cancel = InteractionCancelParams::new(id, reason, self.session_id);
        self.append(Record::InteractionCanceled(cancel.into()), None);
    }
}

pub(crate) fn input_key(input_id: &str) -> String {
    format!("input:{input_id}")
}
