//! The sdk's imports point one way, and its cores touch no runtime, clock or I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use bma_tests::project;
use syn::visit::{self, Visit};

/// Each end's layers from the top down, as in docs/architecture.md. A module belongs to the longest
/// entry that its path begins with, and may import from that entry and those below it.
const STACKS: [&[&str]; 3] = [
    &["rpc"],
    &[
        "testing",
        "executor",
        "executor::client",
        "executor::dispatch",
        "executor::tools",
        "executor::agent",
        "executor::handle",
        "executor::runtime",
        "executor::connect",
        "executor::core",
        "tools",
        "",
    ],
    &[
        "testing",
        "harness",
        "harness::host",
        "harness::serve",
        "harness::resumer",
        "harness::platform",
        "harness::pool",
        "harness::stats",
        "harness::executor",
        "harness::tools",
        "harness::session",
        "harness::cluster",
        "harness::log",
        "harness::tasks",
        "harness::ledger",
        "harness::store",
        "",
    ],
];
/// Their modules are read as if they were the sdk's, under these names.
const OTHER_CRATES: [&str; 2] = ["harness", "rpc"];
const CORES: [&str; 4] = ["executor::core", "harness::ledger", "rpc::flight", "rpc::tool_calls"];
const NOT_IN_A_CORE: [&str; 14] = [
    "tokio",
    "tokio_util",
    "Peer",
    "Reply",
    "Incoming",
    "bma_executor_rpc::sync",
    "rusqlite",
    "std::fs",
    "std::net",
    "std::thread",
    "Instant::now",
    "SystemTime::now",
    "micros_now",
    "timestamp_in",
];

/// Each module, with every path that it names. Those in the crate begin at its root.
type Imports = BTreeMap<String, BTreeSet<String>>;

struct Reader<'a> {
    /// What `crate` stands for.
    root: &'a [String],
    module: &'a [String],
    paths: BTreeSet<String>,
}

impl Reader<'_> {
    fn add(&mut self, path: Vec<String>) {
        let ups = path.iter().take_while(|it| *it == "super").count();
        let whole = match path[0].as_str() {
            "crate" => [self.root, &path[1..]].concat(),
            "self" => [self.module, &path[1..]].concat(),
            "super" => [&self.module[..self.module.len() - ups], &path[ups..]].concat(),
            _ => path,
        };
        self.paths.insert(whole.join("::"));
    }

    fn add_tree(&mut self, above: &[String], tree: &syn::UseTree) {
        let to = |name: &syn::Ident| [above, &[name.to_string()]].concat();
        match tree {
            syn::UseTree::Path(it) => self.add_tree(&to(&it.ident), &it.tree),
            syn::UseTree::Name(it) => self.add(to(&it.ident)),
            syn::UseTree::Rename(it) => self.add(to(&it.ident)),
            syn::UseTree::Glob(_) => self.add(above.to_vec()),
            syn::UseTree::Group(it) => it.items.iter().for_each(|it| self.add_tree(above, it)),
        }
    }
}

fn is_for_tests_or_docs(attributes: &[syn::Attribute]) -> bool {
    let conditions = attributes.iter().filter(|it| it.path().is_ident("cfg"));
    conditions.flat_map(|it| it.parse_args::<syn::Ident>()).any(|it| it == "test" || it == "doc")
}

impl Visit<'_> for Reader<'_> {
    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        if !is_for_tests_or_docs(&item.attrs) {
            visit::visit_item_mod(self, item);
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if !is_for_tests_or_docs(&item.attrs) {
            self.add_tree(&[], &item.tree);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.add(path.segments.iter().map(|it| it.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }
}

fn read_source(module: &[String], source: &str, imports: &mut Imports) {
    let is_in_the_sdk = module.first().is_none_or(|first| !OTHER_CRATES.contains(&first.as_str()));
    let mut reader = Reader {
        root: if is_in_the_sdk { &[] } else { &module[..1] },
        module,
        paths: BTreeSet::new(),
    };
    reader.visit_file(&syn::parse_file(source).unwrap());
    imports.entry(module.join("::")).or_default().extend(reader.paths);
}

fn read_folder(folder: &Path, module: &[String], imports: &mut Imports) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_string_lossy().into_owned();
        let child = [module, std::slice::from_ref(&name)].concat();
        match name.as_str() {
            _ if path.is_dir() => read_folder(&path, &child, imports),
            "tests" => {}
            "lib" if module.is_empty() => {}
            "lib" | "mod" => read_source(module, &fs::read_to_string(path).unwrap(), imports),
            _ => read_source(&child, &fs::read_to_string(path).unwrap(), imports),
        }
    }
}

fn sdk() -> Imports {
    let mut imports = Imports::new();
    read_folder(&project("sdk/src"), &[], &mut imports);
    for name in OTHER_CRATES {
        read_folder(&project(name).join("src"), &[name.to_owned()], &mut imports);
    }
    imports
}

fn is_within(path: &str, module: &str) -> bool {
    module.is_empty() || format!("{path}::").starts_with(&format!("{module}::"))
}

fn innermost<'a>(path: &str, modules: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    modules.filter(|module| is_within(path, module)).max_by_key(|module| module.len())
}

fn points_down(from: &str, to: &str) -> bool {
    let layer = |path| innermost(path, STACKS.into_iter().flatten().copied());
    STACKS.iter().any(|stack| {
        let depth = |path| stack.iter().position(|it| Some(*it) == layer(path));
        depth(from).zip(depth(to)).is_some_and(|(from, to)| from <= to)
    })
}

fn faults(imports: &Imports) -> Vec<String> {
    let mut faults = Vec::new();
    let mut edges = BTreeSet::new();
    for (from, paths) in imports {
        let is_core = CORES.iter().any(|core| is_within(from, core));
        for path in paths {
            let names = |it: &&str| format!("::{path}::").contains(&format!("::{it}::"));
            if is_core && NOT_IN_A_CORE.iter().any(names) {
                faults.push(format!("the core {from} uses {path}"));
            }
            let to = innermost(path, imports.keys().map(String::as_str));
            edges.extend(to.filter(|to| to != from).map(|to| (from.as_str(), to)));
        }
    }
    let upward = edges.iter().filter(|(from, to)| !points_down(from, to));
    faults.extend(upward.map(|(from, to)| format!("{from} imports {to}, which is not below it")));
    // What is left when loose ends are cut, again and again, lies on a circle or between two.
    loop {
        let (starts, ends): (BTreeSet<_>, BTreeSet<_>) = edges.iter().copied().unzip();
        let before = edges.len();
        edges.retain(|(from, to)| ends.contains(from) && starts.contains(to));
        if edges.len() == before {
            break;
        }
    }
    faults.extend(edges.iter().map(|(from, to)| format!("{from} imports {to} in a circle")));
    faults
}

#[test]
fn imports_point_one_way() {
    assert_eq!(faults(&sdk()), [""; 0]);
}

#[test]
fn each_kind_of_wrong_import_is_found() {
    for (module, source, fault) in [
        ("rpc::frame", "use crate::peer::{Peer};", "rpc::frame imports rpc::peer in a circle"),
        ("executor::client", "fn f(_: crate::harness::Harness) {}", "imports harness, which"),
        ("harness::log::logs", "use super::super::cluster::leases::*;", "leases, which is not"),
        ("executor::core::outbox", "use super::sessions::Sessions as S;", "sessions in a circle"),
        ("harness::ledger::state", "use tokio::sync::Notify;", "uses tokio::sync::Notify"),
        ("executor::core::session", "fn f() { Instant::now(); }", "uses Instant::now"),
    ] {
        let mut imports = sdk();
        let module = module.split("::").map(str::to_owned);
        read_source(&module.collect::<Vec<_>>(), source, &mut imports);
        let found = faults(&imports);
        assert!(found.iter().any(|it| it.contains(fault)), "{source}: {found:?}");
    }
}
