//! The `bma-codegen` command.

use std::io::Write as _;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bma_codegen::diff::{self, Diff, Level};
use bma_codegen::{Error, Generator, PlannedBump};
use clap::{Parser, ValueEnum};

/// Rust bindings for the BMA Executor Protocol, and a check of changes to its contract.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit codes: 0 all is well, 1 findings, stale output or a refused bump, 2 could not run."
)]
enum Command {
    /// Writes mod.rs and its modules from a contract
    Generate {
        /// The folder with executor.openrpc.yaml and schemas/
        #[arg(long, value_name = "DIR", default_value = "contracts/bma/executor")]
        contract: PathBuf,
        /// Keeps what exists in this version, such as v1.0 [default: the newest]
        #[arg(long, value_name = "VERSION")]
        protocol: Option<String>,
        /// The folder to write to. Files that the generator did not write are left alone
        #[arg(long, value_name = "DIR", default_value = "generated")]
        out: PathBuf,
        /// Writes nothing, and exits 1 if the output is stale
        #[arg(long)]
        check: bool,
    },
    /// Takes a new revision: prints the diff, replaces the contract and regenerates. What it
    /// removes stays in the bindings, as deprecated
    Bump {
        /// A folder, or REVISION:PATH in git
        new: PathBuf,
        /// The contract to replace. Files that are no part of it are left alone
        #[arg(long, value_name = "DIR", default_value = "contracts/bma/executor")]
        contract: PathBuf,
        /// Keeps what exists in this version, such as v1.0 [default: the newest]
        #[arg(long, value_name = "VERSION")]
        protocol: Option<String>,
        /// The folder of the bindings
        #[arg(long, value_name = "DIR", default_value = "generated")]
        out: PathBuf,
        /// Takes it even if code written for the present bindings would stop compiling
        #[arg(long)]
        force: bool,
    },
    /// Tells what a change of the contract breaks, and which end to upgrade first
    Diff {
        /// A folder, or REVISION:PATH in git
        old: PathBuf,
        /// A folder, or REVISION:PATH in git
        new: PathBuf,
        /// How to write the report
        #[arg(long, value_enum, default_value = "text")]
        format: Format,
        /// The mildest level that makes the command exit 1
        #[arg(long, value_enum, value_name = "LEVEL", default_value = "breaking")]
        fail_on: FailOn,
        /// Accepts known findings: a YAML or JSON list of rule, location and reason
        #[arg(long, value_name = "FILE")]
        allow: Option<PathBuf>,
        /// Looks only at what exists in this version, such as v1.0
        #[arg(long, value_name = "VERSION")]
        protocol: Option<String>,
        /// Also lists the descriptions that changed. They never affect the exit code
        #[arg(long)]
        prose: bool,
    },
    /// Lists the rules of `diff`
    Rules,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
    Markdown,
    Github,
}

#[derive(Clone, Copy, ValueEnum)]
enum FailOn {
    Breaking,
    Warning,
}

/// What to print, and whether all is well.
fn run(command: Command) -> Result<(String, bool), Error> {
    match command {
        Command::Generate { contract, protocol, out, check } => {
            let generator =
                protocol.into_iter().fold(Generator::new(contract), Generator::protocol);
            if !check {
                generator.write(&out)?;
                return Ok((format!("Generated {}\n", out.join("mod.rs").display()), true));
            }
            let stale = generator.stale_files(&out)?;
            let list: String = stale.iter().map(|path| format!("stale: {path:?}\n")).collect();
            let verdict = if stale.is_empty() {
                "The bindings are up to date."
            } else {
                "Run the same command without --check."
            };
            Ok((format!("{list}{verdict}\n"), stale.is_empty()))
        }
        Command::Bump { new, contract, protocol, out, force } => {
            let generator =
                protocol.into_iter().fold(Generator::new(contract), Generator::protocol);
            bump(&generator.bump(new)?, &out, force)
        }
        Command::Diff { old, new, format, fail_on, allow, protocol, prose } => {
            let diff = protocol.into_iter().fold(Diff::new(old, new).prose(prose), Diff::protocol);
            let report = allow.into_iter().fold(diff, Diff::allow).run()?;
            let format = match format {
                Format::Text => diff::Format::Text,
                Format::Json => diff::Format::Json,
                Format::Markdown => diff::Format::Markdown,
                Format::Github => diff::Format::Github,
            };
            let limit = match fail_on {
                FailOn::Breaking => Level::Breaking,
                FailOn::Warning => Level::Warning,
            };
            Ok((report.render(format), report.worst() < Some(limit)))
        }
        Command::Rules => Ok((diff::rules_table(), true)),
    }
}

fn bump(planned: &PlannedBump, out: &Path, force: bool) -> Result<(String, bool), Error> {
    let list = |title: &str, items: &[String]| match items {
        [] => String::new(),
        _ => format!("\n{title}\n    {}\n", items.join("\n    ")),
    };
    let mut text = planned.report().render(diff::Format::Text);
    text += &list("Code written for the old bindings can stop compiling:", planned.source_breaks());
    if !force && !planned.source_breaks().is_empty() {
        return Ok((
            text + "\nNothing was changed. To take it all the same, add --force.\n",
            false,
        ));
    }
    planned.write(out)?;
    text += &list("Retired, and kept in the bindings as deprecated:", planned.retired());
    Ok((
        format!("{text}\nReplaced the contract, and generated {}\n", out.join("mod.rs").display()),
        true,
    ))
}

fn main() -> ExitCode {
    let failure = match run(Command::parse()) {
        Ok((output, is_well)) => match std::io::stdout().write_all(output.as_bytes()) {
            // A reader that stops early, as `head` does, changes no verdict.
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => error.to_string(),
            _ => return ExitCode::from(u8::from(!is_well)),
        },
        Err(error) => error.to_string(),
    };
    eprintln!("error: {failure}");
    ExitCode::from(2)
}
