//! OpenAPI's `discriminator`, which gives each branch its tags where the branch itself does not.

use std::collections::BTreeMap;

use super::lowering::Group;
use super::merged::Merged;
use super::node::Node;
use super::refs::Index;

/// A group for each tag: those of the `mapping`, and the name of each branch that is not in it.
/// `None` unless each branch refers to a definition, and each tag leads to a branch.
pub(super) fn groups<'a>(
    index: &Index<'a>,
    discriminator: &Node<'a>,
    branches: &[Merged<'a>],
) -> Option<Vec<Group<'a>>> {
    let target = |branch: &Merged<'a>| index.definition(&branch.head().get("$ref")?);
    let targets: Vec<_> = branches.iter().map(target).collect::<Option<_>>()?;
    let by_name: BTreeMap<_, _> =
        targets.iter().enumerate().map(|(at, it)| (&*it.naming.label, at)).collect();
    let by_place: BTreeMap<_, _> =
        targets.iter().enumerate().map(|(at, it)| (&it.node.place, at)).collect();

    let mut tagged = BTreeMap::new();
    let mut unmapped = by_name.clone();
    for (tag, chosen) in discriminator.map("mapping") {
        let named = by_name.get(chosen.value.as_str()?);
        let at = *named.or_else(|| by_place.get(&index.target(&chosen).ok()?.place))?;
        unmapped.remove(&*targets[at].naming.label);
        tagged.insert(tag, at);
    }
    unmapped.extend(tagged);
    let group = |(tag, at): (&str, usize)| Group {
        name: tag.to_owned(),
        tag: tag.into(),
        branches: vec![branches[at].clone()],
    };
    Some(unmapped.into_iter().map(group).collect())
}
