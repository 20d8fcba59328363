//! Names that are checked once, where they enter: by a user's hand or by the wire.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::limits::MAX_NAME_BYTES;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidName {
    #[error("a file name may have at most {MAX_NAME_BYTES} bytes")]
    TooLong,
    #[error("a file name cannot be empty, `.` or `..`, or contain `/` or NUL")]
    NotAFileName,
    #[error(
        "{text:?} is not a {what}; use up to 253 letters, digits, `-`, `_` and `.`, \
         starting with a letter or a digit"
    )]
    NotALabel { text: String, what: &'static str },
}

/// One path component: any bytes that a local disk would take.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<u8>")]
pub struct Name(Vec<u8>);

impl Name {
    pub fn new(bytes: impl Into<Vec<u8>>) -> Result<Self, InvalidName> {
        let bytes = bytes.into();
        if bytes.len() > MAX_NAME_BYTES {
            return Err(InvalidName::TooLong);
        }
        if matches!(&bytes[..], b"" | b"." | b"..") || bytes.iter().any(|b| matches!(b, b'/' | 0)) {
            return Err(InvalidName::NotAFileName);
        }
        Ok(Self(bytes))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl TryFrom<Vec<u8>> for Name {
    type Error = InvalidName;

    fn try_from(bytes: Vec<u8>) -> Result<Self, InvalidName> {
        Self::new(bytes)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0.escape_ascii())
    }
}

/// Takes every Kubernetes object name, and nothing that is unsafe in a path or a log line.
fn is_label(text: &str) -> bool {
    text.len() <= 253
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.'))
}

macro_rules! label {
    ($name:ident, $what:literal) => {
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = InvalidName;

            fn try_from(text: String) -> Result<Self, InvalidName> {
                if is_label(&text) {
                    Ok(Self(text))
                } else {
                    Err(InvalidName::NotALabel { text, what: $what })
                }
            }
        }

        impl FromStr for $name {
            type Err = InvalidName;

            fn from_str(text: &str) -> Result<Self, InvalidName> {
                text.to_owned().try_into()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

label!(NodeName, "node name");
label!(TierName, "tier name");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_from_the_wire_is_checked_too() {
        let wire = postcard::to_stdvec(&b"a/b".to_vec()).unwrap();
        assert!(postcard::from_bytes::<Name>(&wire).is_err());
        assert_eq!(Name::new(vec![b'x'; 256]), Err(InvalidName::TooLong));
        assert!(Name::new(*b"\xff\n ").is_ok());
    }

    #[test]
    fn a_tier_name_cannot_leave_its_folder() {
        for text in ["", "..", "../x", "a/b", "a b"] {
            assert!(text.parse::<TierName>().is_err(), "{text}");
        }
        assert!("fast-nvme.1".parse::<TierName>().is_ok());
    }
}
