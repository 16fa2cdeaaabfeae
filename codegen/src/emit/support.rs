//! The support code that a contract's types need, and no more.

use crate::model::{Choice, Contract, Kind, Member};

pub(super) fn template(contract: &Contract) -> String {
    let any_type = |test: fn(&Kind) -> bool| contract.types.values().any(|def| test(&def.kind));
    let any_member = |test: fn(&Member) -> bool| {
        contract.types.values().any(|def| def.kind.members().into_iter().any(test))
    };
    let sections = [
        (true, include_str!("../../templates/support.rs")),
        (
            any_type(|kind| matches!(kind, Kind::Union(it) if it.choice == Choice::BestFit)),
            include_str!("../../templates/best_fit.rs"),
        ),
        (any_member(|it| it.gathers.is_some()), include_str!("../../templates/gathered.rs")),
        (
            any_member(|it| it.placeholder.is_some()),
            include_str!("../../templates/placeholders.rs"),
        ),
        (
            any_type(|it| matches!(it, Kind::Tuple { .. })),
            include_str!("../../templates/tuples.rs"),
        ),
    ];
    sections.into_iter().filter_map(|(is_needed, text)| is_needed.then_some(text)).collect()
}
