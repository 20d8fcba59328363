//! The arguments of `cargo xtask test`.

use anyhow::{Result, anyhow, bail, ensure};

use crate::suites::{SUITES, Suite};

pub struct Options {
    pub suites: Vec<&'static Suite>,
    pub filter: Option<String>,
}

impl Options {
    pub fn parse(arguments: &[String]) -> Result<Self> {
        let (mut suites, mut quick, mut filter) = (Vec::new(), false, None);
        let mut arguments = arguments.iter();
        while let Some(argument) = arguments.next() {
            match argument.as_str() {
                "--quick" => quick = true,
                "--" => match (arguments.next(), arguments.next()) {
                    (Some(only), None) => filter = Some(only.clone()),
                    _ => bail!("give exactly one filter after --"),
                },
                name => suites.push(find(name)?),
            }
        }
        if suites.is_empty() {
            suites.extend(SUITES);
        }
        suites.retain(|suite| suite.quick || !quick);
        ensure!(!suites.is_empty(), "--quick leaves none of these suites");
        Ok(Self { suites, filter })
    }
}

fn find(name: &str) -> Result<&'static Suite> {
    SUITES.iter().find(|suite| suite.name == name).ok_or_else(|| {
        let names: Vec<_> = SUITES.iter().map(|suite| suite.name).collect();
        anyhow!("no suite is named {name:?}; choose from {}", names.join(", "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Options> {
        Options::parse(&line.split_whitespace().map(String::from).collect::<Vec<_>>())
    }

    #[test]
    fn quick_leaves_out_the_labs() {
        let options = parse("--quick unit cluster -- rename").unwrap();
        assert_eq!(options.suites.iter().map(|suite| suite.name).collect::<Vec<_>>(), ["unit"]);
        assert_eq!(options.filter.as_deref(), Some("rename"));
    }

    #[test]
    fn a_choice_that_would_run_nothing_is_refused() {
        assert!(parse("--quick cluster").is_err());
        assert!(parse("units").err().unwrap().to_string().contains("choose from lint, unit"));
    }
}
