//! What the one build made. Test programs are then run directly, because `cargo test` on part of
//! the workspace would pick other features, and compile again.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

pub struct Artifact {
    pub package: String,
    pub folder: PathBuf,
    pub name: String,
    pub program: PathBuf,
    pub is_test: bool,
}

/// Reads the output of `cargo build --message-format json`.
pub fn parse(messages: &str) -> Result<Vec<Artifact>> {
    let mut artifacts = Vec::new();
    for line in messages.lines().filter(|line| line.starts_with('{')) {
        let message: Value = serde_json::from_str(line)?;
        if message["executable"].is_string() {
            artifacts.push(artifact(&message).with_context(|| format!("cannot read {line}"))?);
        }
    }
    artifacts.sort_by(|a, b| (&a.package, &a.name).cmp(&(&b.package, &b.name)));
    Ok(artifacts)
}

fn artifact(message: &Value) -> Option<Artifact> {
    Some(Artifact {
        package: package_name(message["package_id"].as_str()?)?.into(),
        folder: Path::new(message["manifest_path"].as_str()?).parent()?.into(),
        name: message["target"]["name"].as_str()?.into(),
        program: message["executable"].as_str()?.into(),
        is_test: message["profile"]["test"].as_bool()?,
    })
}

/// An id is `URL#NAME@VERSION`, or `URL#VERSION` if the URL ends in the name.
fn package_name(id: &str) -> Option<&str> {
    let (url, rest) = id.rsplit_once('#')?;
    rest.split_once('@').map(|(name, _)| name).or_else(|| url.rsplit('/').next())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_package_id_are_read() {
        assert_eq!(package_name("path+file:///a/cli#tierline@0.1.0"), Some("tierline"));
        assert_eq!(package_name("path+file:///a/xtask#0.1.0"), Some("xtask"));
    }
}
