//! A report as text, JSON, Markdown or GitHub annotations. The contract's text stays text in each.

use super::report::{Bump, End, Finding, Report, Upgrade};
use super::rules::{Level, RULES};
use crate::error::printable;

/// People get this many method names, and a count of the rest.
const METHODS_SHOWN: usize = 6;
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

impl Finding {
    /// What changed, what it reaches, and what to do: a line each.
    fn details(&self, quote: Quote) -> Vec<String> {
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
            let names: Vec<_> =
                self.methods.iter().take(METHODS_SHOWN).map(|name| quote(name)).collect();
            let more = self.methods.len() - names.len();
            let rest = if more > 0 { format!(" and {more} more") } else { String::new() };
            lines.push(format!("Reaches {}{rest}.", names.join(", ")));
        }
        let who = match (&self.breaks[..], self.level) {
            ([], Level::Breaking) => "No method's messages change; code that names it breaks.",
            ([], _) => "",
            ([End::Executor], _) => "The executor reads it, and can break.",
            ([End::Harness], _) => "The harness reads it, and can break.",
            _ => "Both ends read it, and can break.",
        };
        let order = match self.upgrade {
            Upgrade::AnyOrder => "",
            Upgrade::ExecutorFirst => "Upgrade executors first.",
            Upgrade::HarnessFirst => "Upgrade harnesses first.",
            Upgrade::Together => "Upgrade both ends together.",
        };
        lines.extend(
            Some(format!("{who} {order}").trim().to_owned()).filter(|line| !line.is_empty()),
        );
        lines.extend(self.reason.as_ref().map(|reason| format!("Allowed: {}", quote(reason))));
        lines
    }

    fn standing(&self) -> String {
        if self.reason.is_some() { "allowed".to_owned() } else { self.level.to_string() }
    }
}

impl Report {
    /// The report in `format`, ending in a newline.
    #[must_use]
    pub fn render(&self, format: Format) -> String {
        let each = self.findings.iter().chain(&self.allowed);
        let mut blocks: Vec<String> = match format {
            Format::Json => return serde_json::to_string_pretty(self).unwrap_or_default() + "\n",
            Format::Text => each
                .map(|finding| {
                    let (location, file) = (printable(&finding.location), printable(&finding.file));
                    let details = finding.details(printable).join("\n    ");
                    let Finding { rule, line, .. } = finding;
                    format!(
                        "{} [{rule}] {location}\n    {details}\n    At {file}:{line}\n",
                        finding.standing()
                    )
                })
                .collect(),
            Format::Markdown => each
                .map(|finding| {
                    let (location, details) =
                        (code_span(&finding.location), finding.details(code_span).join(" "));
                    format!(
                        "- **{}** {location} (`{}`): {details}",
                        finding.standing(),
                        finding.rule
                    )
                })
                .collect(),
            Format::Github => each.map(annotation).collect(),
        };
        match format {
            Format::Markdown => {
                blocks.insert(0, format!("### Contract diff\n\n{}\n", self.verdict(code_span)))
            }
            _ => blocks.push(self.verdict(printable)),
        }
        blocks.join("\n") + "\n"
    }

    fn verdict(&self, quote: Quote) -> String {
        let count = |level| self.findings.iter().filter(|finding| finding.level == level).count();
        let mut counts: Vec<_> = [Level::Breaking, Level::Warning, Level::Compatible]
            .map(|level| format!("{} {level}", count(level)))
            .into();
        counts
            .extend((!self.allowed.is_empty()).then(|| format!("{} allowed", self.allowed.len())));
        let (old, new) = (quote(&self.version.old), quote(&self.version.new));
        let judgement = match (self.version.needs, self.version.enough) {
            (Bump::None, _) => "needs no step",
            (_, true) => "is enough",
            (Bump::Major, false) => "is not enough: these changes need a major step",
            (Bump::Minor, false) => "is not enough: these changes need a minor step",
        };
        format!("Findings: {}. Version {old} to {new} {judgement}.", counts.join(", "))
    }
}

fn annotation(finding: &Finding) -> String {
    let command = match (finding.level, &finding.reason) {
        (Level::Breaking, None) => "error",
        (Level::Warning, None) => "warning",
        _ => "notice",
    };
    format!(
        "::{command} file={},line={},title={}::{}",
        command_property(&finding.file),
        finding.line,
        command_property(&format!("{} at {}", finding.rule, finding.location)),
        command_data(&finding.details(printable).join("\n")),
    )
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
