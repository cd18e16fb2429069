//! URLs, keys and paths.

use std::io::{Error, ErrorKind, Result};

use sluicefs_proto::limits::MAX_NAME_BYTES;
use sluicefs_proto::message::Store;

/// S3's limit, on a key in UTF-8.
const MAX_KEY_BYTES: usize = 1024;

/// The bucket and prefix of `s3://bucket/prefix`. Nothing in it is escaped.
pub fn parse_url(text: &str) -> std::result::Result<Store, String> {
    let rest = text.get(..5).filter(|it| it.eq_ignore_ascii_case("s3://")).map(|_| &text[5..]);
    let rest = rest.ok_or_else(|| format!("{text:?} names no bucket; write s3://BUCKET/PREFIX"))?;
    let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    if bucket.is_empty() || !bucket.chars().all(is_plain) {
        // What stands there may be a password.
        return Err("that is no bucket's name; write s3://BUCKET/PREFIX, and name a server with --endpoint-url".into());
    }
    let slash = if prefix.is_empty() || prefix.ends_with('/') { "" } else { "/" };
    Ok(Store { bucket: bucket.into(), prefix: format!("{prefix}{slash}"), ..Store::default() })
}

/// The reverse.
pub fn url(store: &Store) -> String {
    format!("s3://{}/{}", store.bucket, store.prefix)
}

fn refuse<T>(why: &str) -> Result<T> {
    Err(Error::new(ErrorKind::InvalidFilename, why))
}

/// What follows the prefix in the key of a file, or of a folder's marker.
pub fn key_of(store: &Store, path: &[u8], is_folder: bool) -> Result<String> {
    let Ok(text) = str::from_utf8(path) else { return refuse("a key must be UTF-8") };
    let key = if is_folder { format!("{text}/") } else { text.into() };
    if store.prefix.len() + key.len() > MAX_KEY_BYTES {
        return refuse("its key would be longer than 1,024 bytes");
    }
    Ok(key)
}

/// Refuses what could lead anywhere but beneath a folder.
pub fn check_path(path: &[u8]) -> Result<()> {
    path.split(|&byte| byte == b'/').try_for_each(|name| match name {
        b"" => refuse("a path can't have // in it, or start with /"),
        b"." | b".." => refuse("a path can't have . or .. in it"),
        _ if name.contains(&0) => refuse("a path can't have a NUL in it"),
        _ if name.len() > MAX_NAME_BYTES => refuse("a name in it is longer than 255 bytes"),
        _ => Ok(()),
    })
}

/// For a key in a listing that says it is URL-encoded.
pub fn decode(key: &str) -> String {
    percent_encoding::percent_decode_str(&key.replace('+', " ")).decode_utf8_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_is_a_folder_and_a_password_is_not_repeated() {
        for (text, prefix) in
            [("s3://b", ""), ("S3://b/", ""), ("s3://b/a +%41", "a +%41/"), ("s3://b/é/", "é/")]
        {
            assert_eq!(
                parse_url(text).map(|it| (it.bucket, it.prefix)),
                Ok(("b".into(), prefix.into()))
            );
        }
        for text in ["s3://", "s3:/b", "éééé", "s3:///a", "s3://me:hunter2@host/b"] {
            assert!(!parse_url(text).unwrap_err().contains("hunter2"));
        }
    }
}
