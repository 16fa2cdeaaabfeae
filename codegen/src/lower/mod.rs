//! Turns documents into the model. A faulty contract is refused with all its faults, and a valid
//! schema never is: what has no faithful Rust form stays JSON, with a note.

mod alternatives;
mod catalog;
mod cycles;
mod discriminator;
mod enums;
mod excerpt;
mod lists;
mod lowering;
mod merged;
mod node;
mod objects;
mod refs;
mod resources;
mod rules;
mod shapes;
mod tags;
mod unions;
mod validate;

use self::catalog::Catalog;
pub(crate) use self::cycles::break_cycles;
pub(crate) use self::excerpt::excerpt;
use self::lowering::{Job, Lowering};
use self::refs::Index;
use crate::error::{Faults, Result};
use crate::load::Sources;
use crate::model::Contract;

pub(crate) fn lower(sources: &Sources) -> Result<Contract> {
    let mut faults = Faults::default();
    let index = Index::new(sources, &mut faults);
    let mut lowering = Lowering::new(&index, faults);
    for definition in index.definitions() {
        lowering.validate(&definition.node);
        lowering.definition(definition);
    }
    let catalog = index.root(&sources.catalog).map(|root| Catalog::read(&mut lowering, root));
    // A queue, not recursion: types may refer to each other in chains of any length.
    while let Some((naming, node, job)) = lowering.next_job() {
        let (kind, rules) = match job {
            Job::Object(schema) => lowering.object(&schema, &naming),
            Job::Tuple(schema) => lowering.tuple(&schema, &naming),
            Job::Enum(branches, rules) => lowering.enumeration(&node, &branches, rules),
            Job::Union(choice, groups, rules) => {
                (lowering.union(&node, choice, &groups, &naming), rules)
            }
        };
        lowering.define(naming, &node, kind, rules);
    }
    let Contract { version, methods, errors, .. } = catalog.unwrap_or_default();
    let (types, mut faults) = lowering.finish();
    let mut contract = Contract { version, methods, errors, ..types };
    crate::capabilities::check(&contract, &mut faults);
    faults.finish()?;
    break_cycles(&mut contract);
    Ok(contract)
}
