//! Sizes, as people and Kubernetes write them.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, de};

/// A number of bytes. Parses `512MiB`, `512Mi`, `4G`, `1.5 gb`, `1e9` and `1048576`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct ByteSize(pub u64);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseSizeError {
    #[error("{0:?} is not a size; write it like 512Mi, 1.5Gi or 4G")]
    Malformed(String),
    #[error("{0:?} means thousandths of a byte in Kubernetes; write M or Mi for megabytes")]
    Milli(String),
    #[error("{0:?} is too large; a size must be under 8Ei")]
    TooLarge(String),
}

/// The bytes in one `unit`.
fn scale(unit: &str) -> Option<u128> {
    let unit = unit.to_ascii_lowercase();
    if let Some(exponent) = unit.strip_prefix('e').and_then(|digits| digits.parse().ok()) {
        return Some(10u128.saturating_pow(exponent));
    }
    let unit = unit.strip_suffix('b').unwrap_or(&unit);
    if unit.is_empty() {
        return Some(1);
    }
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000u128), |prefix| (prefix, 1024));
    let (power, _) = (1..).zip(["k", "m", "g", "t", "p", "e"]).find(|(_, p)| *p == prefix)?;
    Some(base.pow(power))
}

impl FromStr for ByteSize {
    type Err = ParseSizeError;

    fn from_str(text: &str) -> Result<Self, ParseSizeError> {
        let malformed = || ParseSizeError::Malformed(text.into());
        let too_large = || ParseSizeError::TooLarge(text.into());
        let bare = text.trim().trim_start_matches('+');
        let unit = bare.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
        let number = &bare[..bare.len() - unit.len()];
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u128 = format!("{whole}{fraction}").parse().map_err(|_| malformed())?;
        let divisor = u32::try_from(fraction.len()).ok().and_then(|n| 10u128.checked_pow(n));
        let divisor = divisor.ok_or_else(malformed)?;
        if unit.trim() == "m" {
            // The API server rewrites 1.1Gi as 1181116006400m; anything under 1 MB is a slip.
            let bytes = digits.div_ceil(divisor.saturating_mul(1000));
            if bytes < 1_000_000 {
                return Err(ParseSizeError::Milli(text.into()));
            }
            return Self::checked(bytes).ok_or_else(too_large);
        }
        let scaled = digits.checked_mul(scale(unit.trim()).ok_or_else(malformed)?);
        scaled.and_then(|scaled| Self::checked(scaled.div_ceil(divisor))).ok_or_else(too_large)
    }
}

impl ByteSize {
    /// Sizes must also fit the signed integers of CSI and SQL.
    fn checked(bytes: u128) -> Option<Self> {
        i64::try_from(bytes).ok().map(|bytes| Self(bytes.unsigned_abs()))
    }
}

/// Rounded, for people: `1.5 GiB`.
impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let power = self.0.checked_ilog2().unwrap_or(0) / 10;
        let number = format!("{:.1}", self.0 as f64 / (1u64 << (10 * power)) as f64);
        f.pad(&format!("{} {}", number.trim_end_matches(".0"), UNITS[power as usize]))
    }
}

impl<'de> Deserialize<'de> for ByteSize {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "a size, such as 512Mi")]
        enum Typed {
            Bytes(u64),
            Text(String),
        }
        if !deserializer.is_human_readable() {
            return u64::deserialize(deserializer).map(Self);
        }
        match Typed::deserialize(deserializer)? {
            Typed::Bytes(bytes) => Ok(Self(bytes)),
            Typed::Text(text) => text.parse().map_err(de::Error::custom),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_as_people_type_them() {
        for (text, bytes) in [
            ("512MiB", 512 << 20),
            ("512Mi", 512 << 20),
            (" 1.5 gib\r\n", 3 << 29),
            ("4G", 4_000_000_000),
            ("4GB", 4_000_000_000),
            ("1e9", 1_000_000_000),
            ("1E", 1_000_000_000_000_000_000),
            ("1181116006400m", 1_181_116_007),
            ("1024", 1024),
        ] {
            assert_eq!(text.parse(), Ok(ByteSize(bytes)), "{text}");
        }
    }

    #[test]
    fn what_is_no_size_says_why() {
        for text in ["", "Gi", "-1Gi", "1.2.3", "1i", "1 Gigs", "1,5Gi"] {
            assert_eq!(text.parse::<ByteSize>(), Err(ParseSizeError::Malformed(text.into())));
        }
        assert!(matches!("512m".parse::<ByteSize>(), Err(ParseSizeError::Milli(_))));
        assert!(matches!("8Ei".parse::<ByteSize>(), Err(ParseSizeError::TooLarge(_))));
        assert!(matches!("9e99".parse::<ByteSize>(), Err(ParseSizeError::TooLarge(_))));
    }

    #[test]
    fn sizes_print_rounded() {
        assert_eq!(ByteSize(0).to_string(), "0 B");
        assert_eq!(ByteSize(3 << 29).to_string(), "1.5 GiB");
        assert_eq!(ByteSize(u64::MAX).to_string(), "16 EiB");
    }
}
