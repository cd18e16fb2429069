//! A prefix of an S3 bucket, as one end of a sync.
//!
//! As a source it is a `tree` of `keys`, and each `object` is read in parts ahead of need. As a
//! destination it takes no drafts and no attributes, so an `upload` has a plan of its own, and sends large
//! files as `multipart`. Every request goes through the `bucket`, which retries what a `fault` allows.

pub(crate) mod bucket;
mod connection;
mod etag;
mod fault;
mod keys;
mod multipart;
mod object;
pub(crate) mod tree;
pub(crate) mod upload;
mod versions;

use sluicefs_proto::message::{Retention, Store};

pub use self::connection::check_endpoint;
pub(crate) use self::keys::check_path;
pub use self::keys::{parse_url, url};
pub use self::versions::Version;

/// A prefix in a bucket.
#[derive(Clone, Debug, Default)]
pub struct S3End {
    /// Where it is.
    pub store: Store,
    /// For a source: read just these, and not what the prefix holds now.
    pub versions: Option<Vec<Version>>,
    /// For a destination.
    pub retention: Option<Retention>,
    /// The store's ETags are not MD5 digests, though they look like them.
    pub ignores_etags: bool,
    /// For a destination: leave out symbolic links and special files with no complaint.
    pub skips_links: bool,
    /// For a destination: upload this path only once all else has succeeded.
    pub last: Option<Vec<u8>>,
}
