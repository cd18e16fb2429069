//! Config files: TOML, as people type and save it. A fault is one line that names its place.

mod client;
mod values;

use std::fs;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

pub use self::client::{BRIEF_TIMEOUT, ClientConfig, TransportMode};
pub use self::values::{Address, ClusterId, Folders, Interval, Size};
use crate::error::{Error, Result};

/// The environment variable that names a client's config.
pub const VARIABLE: &str = "SLUICEFS_CONFIG";
/// The config that is used where nothing names one, if it exists.
pub const SYSTEM_CONFIG: &str = "/etc/sluicefs/client.toml";
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Reads a small text file in UTF-8 or, with a byte order mark, UTF-16.
pub fn read_text(path: &Path) -> Result<String> {
    let (mut bytes, shown) = (Vec::new(), path.display());
    let read =
        fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    read.map_err(|cause| Error::of_system(format_args!("can't read {shown}"), &cause))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(Error::Setup(format!("{shown} is over 1 MiB; name the right file")));
    }
    decode(&bytes).ok_or_else(|| Error::Setup(format!("{shown} is not text; save it as UTF-8")))
}

fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.to_vec()).ok()?,
    };
    Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// Reads a TOML file.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse(&read_text(path)?).map_err(|fault| Error::Setup(format!("{}{fault}", path.display())))
}

/// A fault starts with a colon, to follow the file's name. It never quotes a line, which could hold
/// a secret.
fn parse<T: DeserializeOwned>(text: &str) -> std::result::Result<T, String> {
    toml::from_str(text).map_err(|error| {
        let message = error.message().trim();
        if let Some(key) = message.strip_prefix("missing field ") {
            return format!(": {key} is missing; add it");
        }
        let start = error.span().map_or(0, |span| span.start);
        let number = text.bytes().take(start).filter(|&byte| byte == b'\n').count();
        let line = text.lines().nth(number).unwrap_or_default();
        let fault = match (message.strip_prefix("unknown field "), line.split_once('=')) {
            (Some(keys), _) => unknown_key(keys),
            (None, Some((key, _))) if !key.contains(['"', '/', '+']) && key.len() < 32 => {
                format!("`{}`: {message}", key.trim())
            }
            (None, _) => message.into(),
        };
        format!(":{}: {fault}", number + 1)
    })
}

/// `keys` is the rest of serde's message: the unknown key and then the known ones, in backticks.
fn unknown_key(keys: &str) -> String {
    let mut quoted = keys.split('`').skip(1).step_by(2);
    let key = quoted.next().unwrap_or_default();
    let known: Vec<&str> = quoted.collect();
    let distance = |other: &&&str| strsim::damerau_levenshtein(&key.to_lowercase(), other);
    match known.iter().min_by_key(distance).filter(|nearest| distance(nearest) <= 2) {
        Some(nearest) => format!("unknown key `{key}`; did you mean `{nearest}`?"),
        None => format!("unknown key `{key}`; the keys are {}", known.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLIENT: &str =
        "nodes = [\"127.0.0.1:7000\"]\ntoken = \"secret\"\nca = \"x\"\nmemory = \"1 GiB\"\n";

    fn fault(text: &str) -> String {
        parse::<ClientConfig>(text).err().unwrap()
    }

    #[test]
    fn byte_order_marks_utf16_and_other_line_ends_read_the_same() {
        let windows = format!("\u{feff}{}", CLIENT.replace('\n', "\r\n"));
        let units = || windows.encode_utf16();
        for bytes in [
            windows.clone().into_bytes(),
            CLIENT.replace('\n', "\r").into_bytes(),
            units().flat_map(u16::to_le_bytes).collect(),
            units().flat_map(u16::to_be_bytes).collect(),
        ] {
            assert_eq!(decode(&bytes).unwrap(), CLIENT);
        }
        assert_eq!(parse::<ClientConfig>(CLIENT).unwrap().memory, Some(Size(1 << 30)));
    }

    #[test]
    fn a_fault_names_its_line_its_key_and_the_fix() {
        assert_eq!(
            fault(&CLIENT.replace("token", "Tokne")),
            ":2: unknown key `Tokne`; did you mean `token`?"
        );
        assert!(
            fault(&CLIENT.replace("memory", "colour"))
                .starts_with(":4: unknown key `colour`; the keys are nodes,")
        );
        assert_eq!(fault("nodes = []\nca = \"x\""), ": `token` is missing; add it");
        assert!(
            fault(&CLIENT.replace("1 GiB", "lots"))
                .starts_with(":4: `memory`: \"lots\" is no size; write")
        );
        assert!(
            fault(&CLIENT.replace(":7000", ""))
                .starts_with(":1: `nodes`: \"127.0.0.1\" is no address")
        );
    }

    #[test]
    fn a_broken_line_does_not_show_its_secret() {
        let fault = fault(&CLIENT.replace("\"secret\"", "\"secret"));
        assert!(fault.starts_with(":2: `token`") && !fault.contains("secret"), "{fault}");
    }
}
