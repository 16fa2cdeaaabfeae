//! Which executor a session's work goes to.

use std::sync::Arc;

use bma_executor_rpc::{Error, ErrorKind, Result};

use crate::cluster::members::Members;
use crate::cluster::placement::Placement;
use crate::cluster::remote::Remote;
use crate::ledger::state::Ledger;

/// Where a session's turns start.
#[derive(Clone)]
pub(crate) enum Destination {
    Owner,
    Executor(Remote),
    Pool(Placement),
}

pub(super) fn owner_in(members: &Arc<Members>, ledger: &Ledger) -> Result<Remote> {
    let remedy = "the session has no executor; get it from Executor::session or Pool::session";
    let owner = ledger.owner().ok_or_else(|| Error::new(ErrorKind::Invalid, remedy))?;
    Ok(Remote::new(members, owner))
}
