//! The schemas that have an address, by their file or an `$id`, and the anchors in each.

use std::collections::BTreeMap;

use url::Url;

use super::node::{Node, enclosing};

#[derive(Default)]
pub(super) struct Resources<'a> {
    /// By path and JSON pointer.
    by_place: BTreeMap<(&'a str, String), Resource<'a>>,
    /// Each is there by its whole address, and by its `$id` as that is written.
    by_address: BTreeMap<String, Node<'a>>,
    /// By the path and pointer of their resource, and their name.
    anchors: BTreeMap<(&'a str, String, &'a str), Node<'a>>,
}

#[derive(Clone)]
struct Resource<'a> {
    node: Node<'a>,
    address: Option<Url>,
}

impl<'a> Resource<'a> {
    fn resolve(&self, address: &str) -> Option<Url> {
        Url::options().base_url(self.address.as_ref()).parse(address).ok()
    }
}

impl<'a> Resources<'a> {
    pub(super) fn add_file(&mut self, root: &Node<'a>) {
        let address = Url::parse(&format!("contract:///{}", root.path)).ok();
        let file = Resource { node: root.clone(), address };
        self.by_place.insert((root.path, String::new()), file.clone());
        self.add(root, &file);
    }

    fn add(&mut self, node: &Node<'a>, around: &Resource<'a>) {
        let id = node.value["$id"].as_str();
        let own = id.filter(|id| !id.starts_with('#')).map(|id| {
            let id = id.trim_end_matches('#');
            let own = Resource { node: node.clone(), address: around.resolve(id) };
            self.by_address.entry(id.to_owned()).or_insert_with(|| node.clone());
            if let Some(address) = &own.address {
                self.by_address.insert(address.to_string(), node.clone());
            }
            self.by_place.insert((node.path, node.place.pointer.clone()), own.clone());
            own
        });
        let resource = own.as_ref().unwrap_or(around);
        let anchors = ["$anchor", "$dynamicAnchor"].map(|key| node.value[key].as_str());
        for name in anchors.into_iter().chain([id.and_then(|id| id.strip_prefix('#'))]).flatten() {
            self.anchors
                .insert((node.path, resource.node.place.pointer.clone(), name), node.clone());
            // Authors expect it in the whole file, where the file has none of that name.
            self.anchors.entry((node.path, String::new(), name)).or_insert_with(|| node.clone());
        }
        for inner in &node.containers() {
            self.add(inner, resource);
        }
    }

    /// The schema at `address`, read against the nearest `$id` around `reference`.
    pub(super) fn find(&self, reference: &Node<'a>, address: &str) -> Option<&Node<'a>> {
        let around = enclosing(&reference.place.pointer)
            .find_map(|pointer| self.by_place.get(&(reference.path, pointer.to_owned())))?;
        if address.is_empty() {
            return Some(&around.node);
        }
        let resolved = around.resolve(address).and_then(|it| self.by_address.get(it.as_str()));
        resolved.or_else(|| self.by_address.get(address))
    }

    /// What `fragment`, a pointer or an anchor, names in `resource`.
    pub(super) fn within(&self, resource: &Node<'a>, fragment: &str) -> Option<Node<'a>> {
        let anchor = || {
            self.anchors.get(&(resource.path, resource.place.pointer.clone(), fragment)).cloned()
        };
        resource.at(fragment).or_else(anchor)
    }
}
