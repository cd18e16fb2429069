//! The record of which version of each object a sync stored or found: a line of JSON for each.

use std::io::{BufRead, Error, Result};

use serde::{Deserialize, Serialize};

use super::bucket::Object;

/// One object.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version {
    /// What follows the prefix in its key.
    pub path: String,
    /// `None` if its bucket keeps no versions.
    pub version_id: Option<String>,
    /// Without its quotes. If it is given, the object must still have it.
    pub etag: Option<String>,
}

impl From<&Object> for Version {
    fn from(object: &Object) -> Self {
        let etag = Some(object.etag.trim_matches('"').into());
        Self { path: object.key.clone(), version_id: object.version.clone(), etag }
    }
}

impl Version {
    /// The lines of a record, in the order of their paths.
    pub fn encode_all(mut all: Vec<Self>) -> String {
        all.sort();
        all.iter().map(|it| serde_json::to_string(it).expect("it has only text") + "\n").collect()
    }

    /// The reverse.
    pub fn decode_all(record: impl BufRead) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for (line, number) in record.lines().zip(1..) {
            let line = line?;
            let text = line.trim_start_matches('\u{feff}').trim();
            let unreadable =
                |why| Error::other(format!("line {number} is no record of a version: {why}"));
            all.extend(
                (!text.is_empty())
                    .then(|| serde_json::from_str(text))
                    .transpose()
                    .map_err(unreadable)?,
            );
        }
        Ok(all)
    }
}
