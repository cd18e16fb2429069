//! Sizes, times and addresses, in flags and config files alike.

use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use serde::de::{self, Visitor};

/// Bytes. `8G` and `8GiB` are powers of 1,024, and `8GB` of 1,000, as with `dd` and `truncate`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

/// A length of time. A bare number is seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interval(pub Duration);

/// `HOST:PORT`. A host name is resolved once, when it is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address(pub SocketAddr);

/// Marks a cluster's devices as its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClusterId(pub u128);

/// One folder, or a list of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Folders(pub Vec<PathBuf>);

const MAX_SIZE_BYTES: u64 = 1 << 60;
const MAX_INTERVAL: Duration = Duration::from_secs(365 * 24 * 3600);

impl Size {
    /// As much of it as an address space could hold.
    pub fn saturating_usize(self) -> usize {
        self.0.try_into().unwrap_or(usize::MAX)
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut plain: String = text.chars().filter(|c| !c.is_whitespace() && *c != '_').collect();
        if plain.ends_with(|c: char| "kmgtp".contains(c.to_ascii_lowercase())) {
            plain.push_str("iB");
        }
        match plain.parse() {
            Ok(ByteSize(bytes)) if bytes <= MAX_SIZE_BYTES => Ok(Self(bytes)),
            Ok(_) => Err(format!("{text:?} is too large; the limit is 1024 PiB")),
            Err(_) => Err(format!("{text:?} is no size; write one like 512MiB, 8G or 1.5TB")),
        }
    }
}

impl Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB"), (0, "B")];
        let exact = units.into_iter().find(|(shift, _)| self.0.trailing_zeros() >= *shift);
        let (shift, unit) = exact.unwrap_or((0, "B"));
        write!(f, "{}{unit}", self.0 >> shift)
    }
}

impl Interval {
    /// The first whole second, in Unix time, by which it will have passed.
    pub fn end_from_now(self) -> u64 {
        (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + self.0).as_secs() + 1
    }
}

impl FromStr for Interval {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let seconds = text.trim().parse().ok().map(Duration::from_secs);
        let duration = seconds.or_else(|| humantime::parse_duration(text).ok());
        let fitting = duration.filter(|duration| !duration.is_zero() && *duration <= MAX_INTERVAL);
        fitting.map(Self).ok_or_else(|| {
            format!("{text:?} is no time from 1ms to a year; write one like 30s or 10min")
        })
    }
}

impl Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let fault =
            |cause: &dyn Display| format!("{text:?} is no address ({cause}); write HOST:PORT");
        match text.trim().to_socket_addrs().map_err(|error| fault(&error))?.next() {
            Some(address) if address.port() != 0 && !address.ip().is_unspecified() => {
                Ok(Self(address))
            }
            _ => Err(fault(&"others could not connect to it")),
        }
    }
}

impl Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for ClusterId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let id = u128::from_str_radix(&text.trim().replace('-', ""), 16);
        id.map(Self)
            .map_err(|_| format!("{text:?} is no cluster id; write 32 hex digits, or a UUID"))
    }
}

impl Display for ClusterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl<'de> serde::Deserialize<'de> for Folders {
    fn deserialize<D: serde::Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        #[derive(serde::Deserialize)]
        #[serde(untagged, expecting = "give a folder in quotes, or a list of them")]
        enum Written {
            One(PathBuf),
            Many(Vec<PathBuf>),
        }
        Ok(Self(match Written::deserialize(source)? {
            Written::One(folder) => vec![folder],
            Written::Many(folders) => folders,
        }))
    }
}

/// Reads a string, or a number as the string of its digits.
struct Text<T>(PhantomData<T>);

impl<T: FromStr<Err = String>> Visitor<'_> for Text<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text in quotes")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

macro_rules! stored_as_text {
    ($($value:ty),*) => {$(
        impl<'de> serde::Deserialize<'de> for $value {
            fn deserialize<D: serde::Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
                source.deserialize_any(Text(PhantomData))
            }
        }

        impl serde::Serialize for $value {
            fn serialize<S: serde::Serializer>(&self, sink: S) -> Result<S::Ok, S::Error> {
                sink.collect_str(self)
            }
        }
    )*};
}

stored_as_text!(Size, Interval, Address, ClusterId);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (texts, bytes) in [
            (
                &["8G", "8g", "8GiB", "8 gib", " 8Gi ", "8\u{a0}G", "8192M", "8_589_934_592"][..],
                8 << 30,
            ),
            (&["8GB", "8 gb", "8000 MB"], 8_000_000_000),
            (&["1.5K", "1536B", "1536"], 1536),
        ] {
            for text in texts {
                assert_eq!(text.parse(), Ok(Size(bytes)), "{text}");
            }
            assert_eq!(Size(bytes).to_string().parse(), Ok(Size(bytes)));
        }
        for text in ["", "G", "-8G", "8X", "1,5G", "eight", "99999P", "1e400"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn an_address_must_be_one_that_others_can_reach() {
        assert_eq!(" [::1]:7000".parse::<Address>().unwrap().0.port(), 7000);
        for text in ["127.0.0.1", "127.0.0.1:0", "127.0.0.1:70000", "0.0.0.0:7000"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
