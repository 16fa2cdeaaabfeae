//! Keeps the bindings true to the contract: generates them, or checks the ones that are checked in.

use std::process::ExitCode;

const CONTRACT: &str = "contracts/bma/executor";

fn main() -> ExitCode {
    println!("cargo::rerun-if-env-changed=BMA_CONTRACT_DIR");
    let chosen = std::env::var_os("BMA_CONTRACT_DIR").filter(|folder| !folder.is_empty());
    match bindings::ensure(chosen.as_deref().unwrap_or(CONTRACT.as_ref()).as_ref()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

#[cfg(feature = "regenerate")]
mod bindings {
    pub(crate) fn ensure(contract: &std::path::Path) -> Result<(), bma_codegen::Error> {
        bma_codegen::Generator::new(contract).build()
    }
}

#[cfg(not(feature = "regenerate"))]
mod bindings {
    use std::collections::BTreeSet;
    use std::path::Path;
    use std::{fs, io};

    pub(crate) fn ensure(contract: &Path) -> Result<(), String> {
        println!("cargo::rerun-if-changed={}", contract.display());
        let mut found = BTreeSet::new();
        digest(contract, "", &mut found)
            .map_err(|error| format!("{}: {error}", contract.display()))?;
        let recorded = include_str!("generated/contract.digest").lines().skip(1);
        let recorded: BTreeSet<_> = recorded.map(str::to_owned).collect();
        match found.symmetric_difference(&recorded).find_map(|line| line.split_once(' ')) {
            None => Ok(()),
            Some((_, file)) => Err(format!(
                "{} is not what the checked-in bindings were generated from\n  help: turn on the \
                 feature `regenerate`, or run `cargo run -p bma-codegen -- generate`",
                contract.join(file).display()
            )),
        }
    }

    /// The lines of `contract.digest`, worked out here so that this build needs no generator.
    fn digest(folder: &Path, prefix: &str, lines: &mut BTreeSet<String>) -> io::Result<()> {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let path = format!("{prefix}{}", entry.file_name().to_string_lossy());
            let (stem, extension) = path.rsplit_once('.').unwrap_or_default();
            let in_schemas = path.starts_with("schemas/") && !path.contains("/.");
            let is_retired = prefix == "retired/" && extension == "json" && !path.contains("/.");
            if path == "schemas" || path == "retired" || in_schemas && entry.file_type()?.is_dir() {
                digest(&entry.path(), &format!("{path}/"), lines)?;
            } else if (in_schemas || is_retired || stem == "executor.openrpc")
                && matches!(extension, "json" | "yaml" | "yml")
            {
                let text = fs::read_to_string(entry.path())?;
                let bytes =
                    text.trim_start_matches('\u{feff}').bytes().filter(|byte| *byte != b'\r');
                let hash = bytes.fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
                    (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
                });
                lines.insert(format!("{hash:016x} {path}"));
            }
        }
        Ok(())
    }
}
