//! The records of tokens.

use sluicefs_proto::limits::MAX_TOKENS;
use sluicefs_proto::message::change_token::{Change, Update};
use sluicefs_proto::message::{
    ChangeToken, ClusterHeader, Code, Failure, ListTokens, Pointer, Token, Tokens,
};
use sluicefs_proto::token;
use sluicefs_raft::{Result, Rows};

use super::{filesystems, invalid};
use crate::refusal::{Checked, require, require_sharing_level};
use crate::table::{Key, Table, Writer};

const PAGE: usize = 1000;

fn by_id() -> Key<Token> {
    Key::new(b't')
}

fn by_name(name: &str) -> Key<Pointer> {
    Key::new(b'u').bytes(name.as_bytes())
}

pub fn all(rows: &dyn Rows) -> Result<Vec<Token>> {
    rows.list(&by_id().all(), usize::MAX)
}

pub fn with_id(rows: &dyn Rows, id: u64) -> Result<Option<Token>> {
    rows.read(&by_id().number(id))
}

fn answer(tokens: impl IntoIterator<Item = Token>) -> Tokens {
    Tokens { tokens: tokens.into_iter().map(|token| Token { hash: Vec::new(), ..token }).collect() }
}

/// Returns the record as it then is. A change that has been made before changes nothing.
pub fn change(
    writer: &mut Writer,
    header: &mut ClusterHeader,
    index: u64,
    ask: ChangeToken,
) -> Checked<Tokens> {
    require_sharing_level(header.feature_level)?;
    let changed = match ask.change.ok_or(Code::Invalid)? {
        Change::Create(new) => Some(create(writer, header, Token { id: index, ..new })?),
        Change::Update(change) => Some(update(writer, change)?),
        Change::Revoke(id) => {
            with_id(writer.rows(), id)?
                .iter()
                .try_for_each(|token| revoke(writer, header, token))?;
            None
        }
    };
    header.access_index = index;
    Ok(answer(changed))
}

fn create(writer: &mut Writer, header: &mut ClusterHeader, new: Token) -> Checked<Token> {
    new.check().map_err(invalid)?;
    require(new.hash.len() == token::hash("").len(), Code::Invalid)?;
    if let Some(Pointer { id }) = writer.rows().read(&by_name(&new.name))? {
        let existing = writer.rows().read_linked(&by_id().number(id))?;
        if existing.hash == new.hash {
            return Ok(existing);
        }
        let detail = format!("a token named {} exists; choose another name", new.name);
        return Err(Failure::new(Code::Exists, detail).into());
    }
    if !new.is_administrators()
        && writer.rows().read(&filesystems().number(new.filesystem.into()))?.is_none()
    {
        return Err(Failure::new(Code::NotFound, "the token's filesystem has been deleted").into());
    }
    if header.tokens >= MAX_TOKENS {
        return Err(invalid(format!("a cluster holds at most {MAX_TOKENS} tokens; revoke some")));
    }
    header.tokens += 1;
    writer.put(&by_name(&new.name), &Pointer { id: new.id })?;
    writer.put(&by_id().number(new.id), &new)?;
    Ok(new)
}

fn update(writer: &mut Writer, change: Update) -> Checked<Token> {
    let revoked = || Failure::new(Code::NotFound, "the token has been revoked");
    let old = with_id(writer.rows(), change.id)?.ok_or_else(revoked)?;
    let new = Token {
        expires: change.expires.unwrap_or(old.expires),
        networks: change.networks.map_or(old.networks, |list| list.networks),
        bytes_per_second: change.bytes_per_second.unwrap_or(old.bytes_per_second),
        ..old
    };
    new.check().map_err(invalid)?;
    writer.put(&by_id().number(new.id), &new)?;
    Ok(new)
}

fn revoke(writer: &mut Writer, header: &mut ClusterHeader, token: &Token) -> Result<()> {
    header.tokens -= 1;
    writer.delete(&by_name(&token.name))?;
    writer.delete(&by_id().number(token.id))
}

pub fn revoke_all(
    writer: &mut Writer,
    header: &mut ClusterHeader,
    goes: impl Fn(&Token) -> bool,
) -> Result<()> {
    all(writer.rows())?
        .into_iter()
        .filter(goes)
        .try_for_each(|token| revoke(writer, header, &token))
}

pub fn list(rows: &dyn Rows, ask: &ListTokens) -> Result<Tokens> {
    let found = match ask.name.as_str() {
        "" => rows.list(&by_name("").after(ask.after.as_bytes()), PAGE)?,
        name => rows.read(&by_name(name))?.into_iter().collect(),
    };
    let read = |Pointer { id }| rows.read_linked(&by_id().number(id));
    found.into_iter().map(read).collect::<Result<Vec<_>>>().map(answer)
}
