//! Reads a log from any place, in either direction.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use bma_executor_sdk::Result;
use bma_executor_sdk::harness::{Entry, Session};

use super::narrator::{Narrator, is_turn_boundary, needs_its_turn};
use crate::wire::Order;
use crate::wire::events::Event;

const ENTRIES_AT_A_TIME: u64 = 64;

/// Where an event is: its entry, and which of that entry's events.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub(crate) position: u64,
    index: usize,
}

impl Place {
    pub(crate) fn new(position: u64, index: usize) -> Self {
        Self { position, index }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}", self.position, self.index)
    }
}

impl FromStr for Place {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let (position, index) = text.split_once('.').unwrap_or_default();
        Ok(Self::new(position.parse()?, index.parse()?))
    }
}

fn take_first(positions: &mut Range<u64>) -> Range<u64> {
    let middle = positions.end.min(positions.start.saturating_add(ENTRIES_AT_A_TIME));
    std::mem::replace(&mut positions.start, middle)..middle
}

fn take_last(positions: &mut Range<u64>) -> Range<u64> {
    let middle = positions.start.max(positions.end.saturating_sub(ENTRIES_AT_A_TIME));
    middle..std::mem::replace(&mut positions.end, middle)
}

async fn read(session: &Session, positions: Range<u64>) -> Result<Vec<Entry>> {
    session.read(positions.start, (positions.end - positions.start) as usize).await
}

/// The entries before a position, the latest first.
pub(crate) struct Backwards<'a> {
    session: &'a Session,
    unread: Range<u64>,
    entries: Vec<Entry>,
}

impl<'a> Backwards<'a> {
    pub(crate) fn before(session: &'a Session, position: u64) -> Self {
        Self { session, unread: 0..position, entries: Vec::new() }
    }

    pub(crate) async fn next(&mut self) -> Result<Option<Entry>> {
        if self.entries.is_empty() && !self.unread.is_empty() {
            self.entries = read(self.session, take_last(&mut self.unread)).await?;
        }
        Ok(self.entries.pop())
    }
}

/// Tells entries in their order, from any one on.
pub(crate) struct Retelling {
    session: Session,
    narrator: Narrator,
    knows_the_turn: bool,
}

impl Retelling {
    pub(crate) fn new(session: &Session) -> Self {
        Self { session: session.clone(), narrator: Narrator::default(), knows_the_turn: false }
    }

    /// After an error it can be called again with the same entry.
    pub(crate) async fn tell(&mut self, entry: &Entry) -> Result<Vec<(Place, Event)>> {
        // Most entries stand alone, and so most pages read nothing twice.
        if !self.knows_the_turn && needs_its_turn(entry) {
            Box::pin(self.recall_turn_before(entry.position)).await?;
        }
        self.knows_the_turn |= is_turn_boundary(entry);
        let events = self.narrator.tell(self.session.id(), entry).into_iter().enumerate();
        Ok(events.map(|(index, event)| (Place::new(entry.position, index), event)).collect())
    }

    async fn recall_turn_before(&mut self, position: u64) -> Result<()> {
        let mut earlier = Backwards::before(&self.session, position);
        let mut relevant = Vec::new();
        while let Some(entry) = earlier.next().await? {
            if is_turn_boundary(&entry) {
                relevant.push(entry);
                break;
            } else if needs_its_turn(&entry) {
                relevant.push(entry);
            }
        }
        for entry in relevant.iter().rev() {
            self.narrator.tell(self.session.id(), entry);
        }
        self.knows_the_turn = true;
        Ok(())
    }
}

/// The events of a stretch of the log.
pub(crate) struct Reader {
    retelling: Retelling,
    unread: Range<u64>,
    order: Order,
    events: VecDeque<(Place, Event)>,
}

impl Reader {
    pub(crate) fn new(session: &Session, positions: Range<u64>, order: Order) -> Self {
        Self {
            retelling: Retelling::new(session),
            unread: positions,
            order,
            events: VecDeque::new(),
        }
    }

    pub(crate) async fn next(&mut self) -> Result<Option<(Place, Event)>> {
        while self.events.is_empty() && !self.unread.is_empty() {
            let positions = match self.order {
                Order::Asc => take_first(&mut self.unread),
                Order::Desc => {
                    self.retelling = Retelling::new(&self.retelling.session);
                    take_last(&mut self.unread)
                }
            };
            for entry in read(&self.retelling.session, positions).await? {
                self.events.extend(self.retelling.tell(&entry).await?);
            }
        }
        Ok(match self.order {
            Order::Asc => self.events.pop_front(),
            Order::Desc => self.events.pop_back(),
        })
    }
}
