//! The rules of permissions and attributes, as Linux has them.
//!
//! The state machine applies them to every operation. A client applies the same ones to what it
//! answers by itself, under a lease.

pub mod access;
pub mod acl;
pub mod attributes;

use crate::message::Code;

/// What a rule allows, or why it does not.
pub type Ruling<T> = Result<T, Code>;

fn require(condition: bool, otherwise: Code) -> Ruling<()> {
    if condition { Ok(()) } else { Err(otherwise) }
}
