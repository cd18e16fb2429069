//! Write-back. A change by a session that writes back is applied at once, as anyone's is, but it also
//! takes a *turn* in its group's order. Until the turn lands, `holds` keep every other host from seeing
//! it, and it can be undone.
//!
//! A commit's stripe may be only one of its drainer's `promises`. Turns land in order, each once its
//! promise has been delivered. If that will not happen, `undo` takes back that turn and all behind it.
//! The leader's `warden` decides when. Their users then meet `bars`.

pub mod bars;
pub mod holds;
pub mod promises;
mod turns;
mod undo;
pub mod warden;

use sluicefs_proto::message::{FilesystemHeader, Order, OrderState, TendOrder, Turn};
use sluicefs_raft::{Result, Rows};

pub use self::turns::{Draft, seal};
use super::edit::Edit;
use super::{keys, orphans};
use crate::table::Table;

/// The most turns that one step checks, and lands or undoes, so that it delays other calls little.
const STEP_TURNS: usize = 128;

fn read(rows: &dyn Rows, id: u64) -> Result<Order> {
    Ok(rows.read(&keys::orders().number(id))?.unwrap_or(Order { id, ..Order::default() }))
}

/// One that has had a cancellation is kept, for members that have yet to hear of it.
fn store(edit: &mut Edit, order: &Order) -> Result<()> {
    let key = keys::orders().number(order.id);
    if order.turns == 0 && order.cancellation.is_none() {
        edit.writer.delete(&key)
    } else {
        edit.writer.put(&key, order)
    }
}

pub fn state(rows: &dyn Rows, header: &FilesystemHeader, id: u64) -> Result<OrderState> {
    let first = rows.list(&keys::turns(id).all(), 1)?.pop();
    Ok(OrderState {
        settled: first.map_or(header.last_turn, |turn| turn.number - 1),
        last: header.last_turn,
        cancellation: read(rows, id)?.cancellation.filter(|it| it.index != 0),
        bar: None,
    })
}

/// An order that still has a turn of that number, or a lower one.
pub fn with_turn_through(rows: &dyn Rows, number: u64) -> Result<Option<u64>> {
    for order in rows.list(&keys::orders().all(), usize::MAX)? {
        if rows.any(&keys::turns(order.id).below(number + 1))? {
            return Ok(Some(order.id));
        }
    }
    Ok(None)
}

/// The first turn that is not known to be ready.
fn head(rows: &dyn Rows, order: &Order) -> Result<Option<Turn>> {
    Ok(rows.list(&keys::turns(order.id).from(order.checked + 1), 1)?.pop())
}

fn has_landable(rows: &dyn Rows, order: &Order) -> Result<bool> {
    rows.any(&keys::turns(order.id).below(order.safe + 1))
}

fn is_ready(rows: &dyn Rows, turn: &Turn, now_ns: i64) -> Result<bool> {
    // A clock that has jumped back must not hold it open.
    let is_open = (1..=turns::OPEN_NS).contains(&turn.open_until_ns.saturating_sub(now_ns));
    Ok(!is_open && promises::find(rows, turn.drainer, turn.stripe)?.is_none())
}

/// Lands what can land.
fn advance(edit: &mut Edit, order: &mut Order) -> Result<()> {
    if order.cancelling {
        return Ok(());
    }
    for _ in 0..STEP_TURNS {
        match head(edit.rows(), order)? {
            Some(turn) if is_ready(edit.rows(), &turn, edit.now_ns)? => {
                (order.checked, order.needed) = (turn.number, order.needed.max(turn.needs));
                if order.needed <= turn.number {
                    order.safe = turn.number;
                }
            }
            _ => break,
        }
    }
    let landing = edit.rows().list(&keys::turns(order.id).below(order.safe + 1), STEP_TURNS)?;
    landing.iter().try_for_each(|turn| retire(edit, order, turn))
}

/// Lets go of all that a turn has kept.
fn retire(edit: &mut Edit, order: &mut Order, turn: &Turn) -> Result<()> {
    holds::release(edit, order.id, turn)?;
    for inode in pinned(turn) {
        orphans::unpin(edit, inode, turn.number)?;
    }
    order.turns -= 1;
    edit.header.turns -= 1;
    edit.writer.delete(&keys::turns(order.id).number(turn.number))
}

/// The inodes that undoing it needs.
pub fn pinned(turn: &Turn) -> impl Iterator<Item = u64> {
    let named = turn.names.iter().flat_map(|old| &old.entry).map(|entry| entry.inode);
    let files = turn.bytes.iter().flat_map(|old| [old.inode, old.shadow]);
    named.chain(files).filter(|&inode| inode != 0)
}

pub fn tend(edit: &mut Edit, TendOrder { order: id, cancel }: TendOrder) -> Result<()> {
    let mut order = read(edit.rows(), id)?;
    advance(edit, &mut order)?;
    if !order.cancelling
        && !has_landable(edit.rows(), &order)?
        && let Some(turn) = head(edit.rows(), &order)?.filter(|turn| turn.number == cancel)
        && !is_ready(edit.rows(), &turn, edit.now_ns)?
    {
        undo::begin(edit, &mut order, &turn)?;
    }
    if order.cancelling {
        undo::step(edit, &mut order)?;
    }
    store(edit, &order)
}
