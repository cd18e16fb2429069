//! One entry of a folder and what is beneath it, shown under another name as all that the folder holds.

use std::io::{ErrorKind, Result};

use super::{Entries, Source, SourceFile, XattrChoice};
use crate::node::Node;

pub struct Single<'a> {
    pub tree: &'a dyn Source,
    pub name: &'a [u8],
    pub shown_as: &'a [u8],
}

impl Single<'_> {
    fn real(&self, path: &[u8]) -> Vec<u8> {
        path.strip_prefix(self.shown_as).map(|rest| [self.name, rest].concat()).unwrap_or_default()
    }
}

impl Source for Single<'_> {
    fn stat(&self, path: &[u8], xattrs: XattrChoice) -> Result<Node> {
        self.tree.stat(&self.real(path), xattrs)
    }

    fn list(&self, folder: &[u8], xattrs: XattrChoice) -> Result<Entries> {
        if !folder.is_empty() {
            return self.tree.list(&self.real(folder), xattrs);
        }
        match self.tree.stat(self.name, xattrs) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            found => Ok(vec![(self.shown_as.to_vec(), Ok(found?))]),
        }
    }

    fn read(&self, path: &[u8]) -> Result<Box<dyn SourceFile + '_>> {
        self.tree.read(&self.real(path))
    }
}
