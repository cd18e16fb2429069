//! Taking a turn: noting what an operation is about to change, and keeping that once it has.

use sluicefs_proto::limits::MAX_ORDER_TURNS;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{
    Caller, Code, Entry, Extent, Inode, Member, OldBytes, OldName, Order, Outcome, Session, Span,
    TendOrder, Turn, mode,
};
use sluicefs_raft::{Result, Rows};

use super::super::edit::Edit;
use super::super::usage::Delta;
use super::super::{extents, keys, orphans, sessions};
use super::{advance, bars, holds, pinned, read, store};
use crate::refusal::{Checked, require};
use crate::table::Table;

/// The turn that makes or cuts a file waits this long for the file's first bytes, and lands with
/// them. Otherwise a lost host could leave a marker file empty.
pub const OPEN_NS: i64 = 2_000_000_000;

/// A turn for an operation that has yet to be applied.
pub struct Draft {
    member: Member,
    order: Order,
    turn: Turn,
    /// What the file has in the spans that will change.
    displaced: Vec<Extent>,
    opens: bool,
}

/// Whether a session that writes back needs a turn for it.
pub fn needs_turn(rows: &dyn Rows, kind: &Kind) -> Result<bool> {
    Ok(match kind {
        // An empty directory promises nothing, and other hosts are about to use it.
        Kind::Create(op) if op.mode & mode::TYPE == mode::DIRECTORY => {
            holds::of_name(rows, op.parent, &op.name)?.is_some()
        }
        Kind::SetAttributes(op) => op.size.is_some(),
        Kind::Create(_) | Kind::Link(_) | Kind::Remove(_) | Kind::Rename(_) => true,
        Kind::Commit(_) | Kind::Allocate(_) | Kind::CopyRange(_) => true,
        _ => false,
    })
}

fn span(start: u64, length: u64) -> Span {
    Span { start, end: start.saturating_add(length) }
}

impl Draft {
    /// `cancellation` is the last that the operation's caller could have heard of.
    pub fn of(
        edit: &Edit,
        session: &Session,
        (caller, kind): (&Caller, &Kind),
        cancellation: u64,
    ) -> Checked<Option<Self>> {
        let (rows, Some(member)) = (edit.rows(), session.member) else { return Ok(None) };
        require(!matches!(kind, Kind::Pack(_) | Kind::TakeWriteLease(_)), Code::Contended)?;
        if !needs_turn(rows, kind)? {
            return Ok(None);
        }
        let drainer = rows.read(&keys::drainer(member.drainer))?;
        require(drainer.is_some_and(|it| it.session == session.id), Code::Fenced)?;
        let order = read(rows, member.order)?;
        if let Some(last) = &order.cancellation
            && (order.cancelling || last.index > cancellation)
        {
            return Err(bars::refusal(&last.host).into());
        }
        bars::check(edit, order.id, caller)?;
        require(order.turns < MAX_ORDER_TURNS, Code::Recalling)?;

        let turn = Turn { drainer: member.drainer, uid: caller.uid, ..Turn::default() };
        let mut draft = Self { member, order, turn, displaced: Vec::new(), opens: false };
        for (directory, name) in holds::names_in(kind) {
            let free = || Entry { name: name.to_vec(), ..Entry::default() };
            let entry = rows.read(&keys::entry(directory, name))?.unwrap_or_else(free);
            draft.turn.names.push(OldName { directory, entry: Some(entry) });
        }
        match kind {
            Kind::Create(op) => {
                (draft.turn.created, draft.opens) = (op.inode, op.mode & mode::TYPE == mode::FILE);
            }
            Kind::SetAttributes(op) => {
                let cut = op.size.map(|size| span(size, u64::MAX));
                draft.note_bytes(rows, op.inode, cut.into_iter().collect())?;
                draft.opens = true;
            }
            Kind::Commit(op) => {
                let [file] = &op.files[..] else { return Err(Code::Invalid.into()) };
                let placed = file.writes.iter();
                let spans = placed.filter_map(|it| Some(span(it.offset?, it.length.into())));
                draft.note_bytes(rows, file.inode, spans.collect())?;
                let promised = op.stripe.as_ref().filter(|stripe| stripe.is_promised());
                draft.turn.stripe = promised.map_or(0, |stripe| stripe.id);
            }
            Kind::Allocate(op) => {
                let hole = op.punch.then(|| span(op.offset, op.length));
                draft.note_bytes(rows, op.inode, hole.into_iter().collect())?;
            }
            Kind::CopyRange(op) => {
                draft.note_bytes(rows, op.target, vec![span(op.target_offset, op.length)])?;
            }
            _ => {}
        }
        Ok(Some(draft))
    }

    fn note_bytes(&mut self, rows: &dyn Rows, id: u64, mut spans: Vec<Span>) -> Result<()> {
        // The operation will be refused.
        let Some(file) = rows.read(&keys::inode(id))? else { return Ok(()) };
        spans.iter_mut().for_each(|span| span.end = span.end.min(file.size));
        spans.retain(|span| span.start < span.end);
        spans.sort_by_key(|span| span.start);
        spans.dedup_by(|next, last| {
            let touches = next.start <= last.end;
            last.end = last.end.max(if touches { next.end } else { 0 });
            touches
        });
        for span in &spans {
            self.displaced.extend(extents::within(rows, id, span.start, span.end)?);
        }
        let directory = if file.links == 0 { 0 } else { file.parent };
        let Inode { size, mtime_ns, .. } = file;
        self.turn.bytes = Some(OldBytes { inode: id, directory, size, mtime_ns, spans, shadow: 0 });
        Ok(())
    }

    /// Call it once the operation has been applied.
    pub fn take(self, edit: &mut Edit, outcome: &mut Outcome) -> Result<()> {
        let Self { member, mut order, mut turn, displaced, opens } = self;
        // A rename of a name to another of the same file changes nothing.
        if !turn.names.is_empty() && edit.named.is_empty() {
            return Ok(());
        }
        edit.header.last_turn += 1;
        (turn.number, turn.previous) = (edit.header.last_turn, order.last);
        if opens && let Some(created) = outcome.inodes.first().filter(|it| it.id == turn.created) {
            let (inode, directory, mtime_ns) = (created.id, created.parent, created.mtime_ns);
            turn.bytes = Some(OldBytes { inode, directory, mtime_ns, ..OldBytes::default() });
        }
        if opens {
            turn.open_until_ns = edit.now_ns.saturating_add(OPEN_NS);
        }
        let mut shadow = None;
        if let Some(old) = turn.bytes.as_mut().filter(|_| !displaced.is_empty()) {
            old.shadow = sessions::take_own_inode(&mut edit.header);
            let uid = edit.rows().read_linked(&keys::inode(old.inode))?.uid;
            let nameless = Inode { mode: mode::FILE, orphaned_at: edit.index, ..Inode::default() };
            shadow = Some(Inode { id: old.shadow, uid, size: old.size, ..nameless });
        }
        if let Some(mut shadow) = shadow {
            edit.header.newest_orphan = edit.index;
            edit.ledger.charge(&shadow, Delta::of(&shadow));
            displaced.iter().try_for_each(|extent| extents::insert(edit, &mut shadow, extent))?;
            edit.writer.put(&keys::inode(shadow.id), &shadow)?;
        }
        for inode in pinned(&turn) {
            orphans::pin(edit, inode, turn.number)?;
        }
        if let Some(old) = &turn.bytes {
            close(edit, &order, old.inode, turn.number)?;
        }
        holds::take(edit, member, &turn)?;
        edit.writer.put(&keys::turns(order.id).number(turn.number), &turn)?;
        (order.last, order.turns) = (turn.number, order.turns + 1);
        edit.header.turns += 1;
        (outcome.turn, outcome.is_open) = (turn.number, opens);
        advance(edit, &mut order)?;
        store(edit, &order)
    }
}

/// Ends the wait of the file's open turn, if it has one, which then `needs` another or none.
fn close(edit: &mut Edit, order: &Order, inode: u64, needs: u64) -> Result<()> {
    let open = holds::of_file(edit.rows(), inode)?.map_or(0, |hold| hold.open);
    let key = keys::turns(order.id).number(open);
    match edit.rows().read(&key)?.filter(|turn| turn.open_until_ns != 0 && open > order.checked) {
        Some(turn) => edit.writer.put(&key, &Turn { open_until_ns: 0, needs, ..turn }),
        None => Ok(()),
    }
}

pub fn seal(edit: &mut Edit, session: &Session, inode: u64) -> Checked<()> {
    let member = session.member.ok_or(Code::NotPermitted)?;
    if holds::of_file(edit.rows(), inode)?.is_some_and(|hold| hold.member == Some(member)) {
        close(edit, &read(edit.rows(), member.order)?, inode, 0)?;
    }
    Ok(super::tend(edit, TendOrder { order: member.order, cancel: 0 })?)
}
