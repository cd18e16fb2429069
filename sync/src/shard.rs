//! One host's part of a tree.

use std::str::FromStr;

use crate::node::Node;
use crate::path::{hash, split};

/// Part `index` of `count`, from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    /// Less than `count`.
    pub index: u32,
    /// How many hosts share the work.
    pub count: u32,
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers = text
            .split_once('/')
            .and_then(|(index, count)| index.trim().parse().ok().zip(count.trim().parse().ok()));
        let shard = numbers
            .filter(|(index, count)| index < count)
            .map(|(index, count)| Self { index, count });
        shard.ok_or("write I/N, where I is from 0 to one less than N, such as 0/4")
    }
}

impl Shard {
    /// It goes by a hash, so hosts that list the tree at different times still agree. A folder's small files
    /// stay together, since only a folder with one writer has them packed.
    pub(crate) fn has(self, path: &[u8], node: &Node) -> bool {
        let key = if node.is_small() { split(path).0 } else { path };
        self.count == 1 || hash(key) % u64::from(self.count) == u64::from(self.index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_counts_from_zero() {
        assert_eq!(" 3 / 4".parse(), Ok(Shard { index: 3, count: 4 }));
        for text in ["4/4", "0/0", "1", "-1/4", "a/b", "1/2/3", ""] {
            assert!(text.parse::<Shard>().is_err(), "{text}");
        }
    }
}
