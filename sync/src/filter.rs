//! `--include` and `--exclude`.

use std::str::FromStr;

use glob::MatchOptions;

use crate::path::{split, upward};

const MATCHING: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

/// A glob, read as a line of `.gitignore` is.
#[derive(Clone, Debug)]
pub struct Pattern {
    glob: glob::Pattern,
    /// It is matched with the whole path, and not the last name.
    is_anchored: bool,
    is_for_folders: bool,
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (body, is_for_folders) = (text.trim_end_matches('/'), text.ends_with('/'));
        let from_top = body.strip_prefix("./").unwrap_or(body).trim_start_matches('/');
        if from_top.is_empty() {
            return Err("it names nothing; give a pattern such as '*.tmp' or logs/".into());
        }
        let glob = glob::Pattern::new(from_top).map_err(|error| error.msg.to_owned())?;
        Ok(Self { glob, is_anchored: body.contains('/'), is_for_folders })
    }
}

impl Pattern {
    fn matches(&self, path: &[u8], is_folder: bool) -> bool {
        let subject = if self.is_anchored { path } else { split(path).1 };
        (is_folder || !self.is_for_folders)
            && self.glob.matches_with(&String::from_utf8_lossy(subject), MATCHING)
    }

    fn is_any_name(&self) -> bool {
        !self.is_anchored && self.glob.as_str() == "*"
    }
}

/// A path counts unless it or a folder above it is excluded. If any is included, it or such a folder must be.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    includes: Vec<Pattern>,
    excludes: Vec<Pattern>,
}

impl Filter {
    /// The order of the patterns makes no difference.
    pub fn new(mut includes: Vec<Pattern>, mut excludes: Vec<Pattern>) -> Self {
        // rsync and the AWS command need `--exclude '*'`, and rsync `--include '*/'`, to say "only these".
        if !includes.iter().all(Pattern::is_any_name) {
            includes.retain(|it| !(it.is_any_name() && it.is_for_folders));
            excludes.retain(|it| !it.is_any_name() || it.is_for_folders);
        }
        Self { includes, excludes }
    }

    pub(crate) fn excludes(&self, path: &[u8], is_folder: bool) -> bool {
        self.excludes.iter().any(|pattern| pattern.matches(path, is_folder))
    }

    /// For a path that was not reached through its folders.
    pub(crate) fn takes(&self, path: &[u8], is_folder: bool) -> bool {
        let steps = || upward(path).map(|above| (above, is_folder || above.len() < path.len()));
        !steps().any(|(above, is_folder)| self.excludes(above, is_folder))
            && (self.includes_all()
                || steps().any(|(above, is_folder)| self.includes(above, is_folder)))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.includes.is_empty() && self.excludes.is_empty()
    }

    pub(crate) fn includes_all(&self) -> bool {
        self.includes.is_empty()
    }

    pub(crate) fn includes(&self, path: &[u8], is_folder: bool) -> bool {
        self.includes.iter().any(|pattern| pattern.matches(path, is_folder))
    }
}
