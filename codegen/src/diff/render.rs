//! A report as text, JSON, Markdown or GitHub annotations. The contract's text stays text in each.

use std::collections::{BTreeMap, BTreeSet};

use super::finding::{Finding, Upgrade};
use super::flow::End;
use super::plan::Plan;
use super::prose::Reworded;
use super::report::{Bump, Report};
use super::rules::{Level, RULES};
use super::side::Position;
use crate::error::printable;

/// People get this many names of a list, and a count of the rest.
const NAMES_SHOWN: usize = 6;
const VALUE_CHARS_SHOWN: usize = 200;

/// How a report is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// For a terminal.
    Text,
    /// For a program.
    Json,
    /// For a pull request.
    Markdown,
    /// Annotations for GitHub Actions.
    Github,
}

/// Makes text from the contract safe in a format.
type Quote = fn(&str) -> String;

fn code_span(text: &str) -> String {
    let text = printable(text);
    let longest_run = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest_run + 1);
    let padding = if longest_run > 0 || text.is_empty() { " " } else { "" };
    format!("{fence}{padding}{text}{padding}{fence}")
}

fn command_data(text: &str) -> String {
    text.replace('%', "%25").replace('\n', "%0A")
}

fn command_property(text: &str) -> String {
    command_data(&printable(text)).replace(':', "%3A").replace(',', "%2C")
}

fn some_of(names: &[String], quote: Quote) -> String {
    let shown: Vec<_> = names.iter().take(NAMES_SHOWN).map(|name| quote(name)).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

impl Finding {
    /// What changed, what it reaches, and what to do: a line each.
    fn details(&self, plan: &Plan, quote: Quote) -> Vec<String> {
        let value = |value: &Option<String>| match value {
            Some(value) if value.chars().count() > VALUE_CHARS_SHOWN => {
                quote(&(value.chars().take(VALUE_CHARS_SHOWN).collect::<String>() + "…"))
            }
            Some(value) => quote(value),
            None => "absent".to_owned(),
        };
        let mut lines = vec![self.message.to_owned()];
        if self.old.is_some() || self.new.is_some() {
            lines[0] += &format!(" Was {}, now {}.", value(&self.old), value(&self.new));
        }
        if self.methods.iter().any(|method| *method != self.location) {
            lines.push(format!("Reaches {}.", some_of(&self.methods, quote)));
        }
        if let [_, others @ ..] = &self.locations()[..]
            && !others.is_empty()
        {
            lines.push(format!("Also shows as {}.", some_of(others, quote)));
        }
        let who = match (&self.breaks[..], self.level) {
            ([], Level::Breaking) => "Running peers do not notice; code that names it breaks.",
            ([], _) => "",
            ([End::Executor], _) => "The executor reads it, and can break.",
            ([End::Harness], _) => "The harness reads it, and can break.",
            _ => "Both ends read it, and can break.",
        };
        let order = match self.upgrade {
            Upgrade::AnyOrder => "",
            _ if self.upgrade != plan.upgrade => "See the plan.",
            Upgrade::ExecutorFirst => "Upgrade executors first.",
            Upgrade::HarnessFirst => "Upgrade harnesses first.",
            Upgrade::Together => "Upgrade both ends together.",
        };
        lines.extend(
            Some(format!("{who} {order}").trim().to_owned()).filter(|line| !line.is_empty()),
        );
        if let Some(reason) = &self.reason {
            lines.push(format!("Allowed: {}", quote(reason)));
        }
        lines
    }

    fn heading(&self) -> String {
        if self.reason.is_some() { "allowed".to_owned() } else { self.level.to_string() }
    }
}

impl Plan {
    fn sentences(&self, quote: Quote) -> String {
        let names = |locations| some_of(locations, quote);
        let mut text = match self.upgrade {
            Upgrade::AnyOrder => "Plan: upgrade the two ends in any order.".to_owned(),
            Upgrade::ExecutorFirst => {
                format!(
                    "Plan: upgrade executors first, because of {}.",
                    names(&self.executor_first)
                )
            }
            Upgrade::HarnessFirst => {
                format!("Plan: upgrade harnesses first, because of {}.", names(&self.harness_first))
            }
            Upgrade::Together => {
                let needs = [
                    ("Executors would have to go first for", &self.executor_first),
                    ("Harnesses would have to go first for", &self.harness_first),
                    ("Neither end can go first for", &self.together),
                ];
                let needs = needs.into_iter().filter(|(_, locations)| !locations.is_empty());
                let needs: String =
                    needs.map(|(need, it)| format!(" {need} {}.", names(it))).collect();
                format!("Plan: no order is safe, so upgrade both ends together.{needs}")
            }
        };
        if !self.hold_back.is_empty() {
            text +=
                &format!(" Until both are upgraded, do not rely on {}.", names(&self.hold_back));
        }
        text
    }
}

/// Each finding that stands by itself, with the rules and locations of those that follow from it.
fn folded(findings: &[Finding]) -> Vec<(&Finding, BTreeMap<&str, Vec<String>>)> {
    let causes = findings.iter().filter(|finding| finding.follows.is_none());
    let causes: BTreeSet<_> = causes.map(|it| (it.rule, &*it.location)).collect();
    let mut leading = Vec::new();
    let mut following = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for finding in findings {
        match finding.cause().filter(|cause| causes.contains(cause)) {
            Some(cause) => {
                following
                    .entry(cause)
                    .or_default()
                    .entry(finding.rule)
                    .or_default()
                    .push(finding.location.clone());
            }
            None => leading.push(finding),
        }
    }
    let leading = leading.into_iter();
    leading
        .map(|it| (it, following.remove(&(it.rule, &*it.location)).unwrap_or_default()))
        .collect()
}

fn place(position: &Position) -> String {
    format!("{}:{}", printable(&position.shown), position.line)
}

fn annotation(command: &str, position: &Position, title: &str, lines: &[String]) -> String {
    let file = command_property(&position.from_root);
    let title = command_property(title);
    let message = command_data(&lines.join("\n"));
    format!("::{command} file={file},line={},title={title}::{message}", position.line)
}

impl Reworded {
    fn render(&self, format: Format) -> String {
        let quote = if format == Format::Markdown { code_span } else { printable };
        let location = quote(&self.location);
        let texts = [("Was", &self.old), ("Now", &self.new)].map(|(when, text)| match &**text {
            "" => format!("{when} without a description."),
            text => format!("{when}: {}", quote(text)),
        });
        match format {
            Format::Markdown => format!("- **prose** {location}\n  - {}", texts.join("\n  - ")),
            Format::Github => {
                let lines =
                    [&[format!("{location}: The description changed.")], &texts[..]].concat();
                annotation("notice", &self.position, &format!("prose at {}", self.location), &lines)
            }
            _ => format!(
                "prose {location}\n    {}\n    At {}\n",
                texts.join("\n    "),
                place(&self.position)
            ),
        }
    }
}

impl Report {
    /// The report in `format`, ending in a newline.
    #[must_use]
    pub fn render(&self, format: Format) -> String {
        let each = [&self.findings, &self.allowed].into_iter();
        let mut blocks: Vec<String> = match format {
            Format::Json => return serde_json::to_string_pretty(self).unwrap_or_default() + "\n",
            Format::Github => each.flatten().map(|finding| self.annotation(finding)).collect(),
            Format::Text | Format::Markdown => (each.flat_map(|findings| folded(findings)))
                .map(|(finding, following)| self.block(finding, &following, format))
                .collect(),
        };
        blocks.extend(self.prose.iter().flatten().map(|reworded| reworded.render(format)));
        if format == Format::Markdown {
            blocks.insert(0, format!("### Contract diff\n\n{}\n", self.verdict(code_span)));
            blocks.push(format!("\n{}", self.plan.sentences(code_span)));
        } else {
            blocks.extend([self.verdict(printable), self.plan.sentences(printable)]);
        }
        blocks.join("\n") + "\n"
    }

    fn block(
        &self,
        finding: &Finding,
        following: &BTreeMap<&str, Vec<String>>,
        format: Format,
    ) -> String {
        let quote = if format == Format::Markdown { code_span } else { printable };
        let mut details = finding.details(&self.plan, quote);
        for (rule, locations) in following {
            let locations: Vec<_> = locations.iter().map(|location| quote(location)).collect();
            details.push(format!("With it, {}: {}.", quote(rule), locations.join(", ")));
        }
        let heading = finding.heading();
        let rule = finding.rule;
        let location = quote(&finding.location);
        if format == Format::Markdown {
            return format!("- **{heading}** {location} (`{rule}`): {}", details.join(" "));
        }
        let at = if finding.is_gone() { "Was at" } else { "At" };
        details.push(format!("{at} {}", place(finding.position())));
        format!("{heading} [{rule}] {location}\n    {}\n", details.join("\n    "))
    }

    fn annotation(&self, finding: &Finding) -> String {
        let command = match (finding.level, &finding.reason) {
            (Level::Breaking, None) => "error",
            (Level::Warning, None) => "warning",
            _ => "notice",
        };
        let mut lines = finding.details(&self.plan, printable);
        lines[0].insert_str(0, &format!("{}: ", printable(&finding.location)));
        let title = format!("{} at {}", finding.rule, finding.location);
        annotation(command, finding.position(), &title, &lines)
    }

    fn verdict(&self, quote: Quote) -> String {
        let count = |level| self.findings.iter().filter(|finding| finding.level == level).count();
        let mut counts: Vec<_> = [Level::Breaking, Level::Warning, Level::Compatible]
            .map(|level| format!("{} {level}", count(level)))
            .into();
        if !self.allowed.is_empty() {
            counts.push(format!("{} allowed", self.allowed.len()));
        }
        let old = quote(&self.version.old);
        let new = quote(&self.version.new);
        let judgement = match (self.version.needs, self.version.enough) {
            (Bump::None, _) => "needs no step",
            (_, true) => "is enough",
            (Bump::Major, false) => "is not enough: these changes need a major step",
            (Bump::Minor, false) => "is not enough: these changes need a minor step",
        };
        format!("Findings: {}. Version {old} to {new} {judgement}.", counts.join(", "))
    }
}

/// [`RULES`] as a Markdown table, which also reads well in a terminal.
#[must_use]
pub fn rules_table() -> String {
    let width = RULES.iter().map(|rule| rule.id.len()).max().unwrap_or(0) + 2;
    let mut table = format!(
        "| {:width$} | Level      | Change |\n|{:-<2$}|------------|--------|\n",
        "Rule",
        "",
        width + 2
    );
    for rule in RULES {
        table += &format!(
            "| {:width$} | {:10} | {} |\n",
            format!("`{}`", rule.id),
            rule.level,
            rule.sentence
        );
    }
    table
}
