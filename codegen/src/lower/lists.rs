//! Lists and tuples.

use super::lowering::{Job, Lowering};
use super::merged::Merged;
use super::node::Node;
use super::refs::Naming;
use super::shapes::under;
use crate::model::{Form, Kind, Member, Rules, Shape};

/// The schemas of the first items, and the schema of the rest, in today's spelling or the older.
fn positions<'a>(part: &Node<'a>) -> (Vec<Node<'a>>, Option<Node<'a>>) {
    if part.value["items"].is_array() {
        (part.list("items"), part.get("additionalItems"))
    } else {
        (part.list("prefixItems"), part.get("items"))
    }
}

impl<'a> Lowering<'a> {
    pub(super) fn list_or_tuple(&mut self, schema: &Merged<'a>, naming: &Naming) -> Shape {
        if schema.parts().any(|part| !positions(part).0.is_empty()) {
            return self.enqueue(naming, schema.head(), Job::Tuple(schema.clone()));
        }
        let items: Vec<_> = schema.parts().filter_map(|part| positions(part).1).collect();
        let items = self.inside(&items, &naming.inner("Item", "[]"));
        under(Shape::plain(Form::Array(Box::new(items))), schema.rules(self.index(), &["items"]))
    }

    pub(super) fn tuple(&mut self, schema: &Merged<'a>, naming: &Naming) -> (Kind, Rules) {
        let parts: Vec<_> = schema.parts().map(positions).collect();
        let count = parts.iter().map(|(first, _)| first.len()).max().unwrap_or(0);
        let schemas_at = |at: usize| -> Vec<_> {
            parts
                .iter()
                .filter_map(|(first, rest)| first.get(at).or(rest.as_ref()).cloned())
                .collect()
        };
        let bounds = |key| schema.all(key).into_iter().filter_map(|bound| bound.value.as_f64());
        let items = (0..count).map(|at| {
            let schemas = schemas_at(at);
            let entry = schemas.first().unwrap_or(schema.head());
            let shape =
                self.inside(&schemas, &naming.inner(&format!("Item{at}"), &format!("[{at}]")));
            let required = bounds("minItems").any(|least| least > at as f64);
            let item = Member::new(at.to_string(), entry.place.clone(), required, shape);
            Member { docs: entry.docs(), ..item }
        });
        let items = items.collect();
        let rest = schemas_at(count);
        let is_closed = rest.iter().any(|schema| *schema.value == false)
            || bounds("maxItems").any(|most| most <= count as f64);
        let rest = (!is_closed).then(|| self.inside(&rest, &naming.inner("Item", "[]")));
        let mut rules = schema.rules(self.index(), &["additionalItems", "items", "prefixItems"]);
        // The fields say as much.
        let is_said =
            |bound: &serde_json::Value| bound.as_f64().is_some_and(|it| it <= count as f64);
        rules.retain(|key, bound| {
            !(key == "minItems" && is_said(bound) || key == "maxItems" && *bound == count)
        });
        (Kind::Tuple { items, rest }, rules)
    }
}
