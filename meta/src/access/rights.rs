//! What each kind of token may ask. Every match is exhaustive, so a new request has to be given its rule.

use sluicefs_proto::id::{FilesystemId, GroupId};
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::query::Kind as Question;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{Code, Failure, Token, change_volume};

#[derive(Clone, Copy)]
enum Right {
    Any,
    /// To use the filesystem's files.
    Read,
    Write,
    /// To see what concerns all of the filesystem.
    Survey,
    /// To see any of its records.
    Inspect,
    /// To change what concerns all of it.
    Own,
    /// To see how the cluster stands.
    Monitor,
    Administer,
    Node,
}

fn check(token: &Token, right: Right) -> Result<(), Failure> {
    let (is_administrators, is_whole) = (token.is_administrators(), token.directory == 0);
    let refuse = |detail| Err(Failure::new(Code::NotPermitted, detail));
    match right {
        Right::Node => refuse("only nodes may ask that"),
        Right::Monitor | Right::Administer if !is_administrators => {
            refuse("that needs an administrator's token")
        }
        Right::Write | Right::Own | Right::Administer if token.read_only => {
            Err(Failure::new(Code::ReadOnly, "the token is read-only"))
        }
        Right::Read | Right::Inspect if is_administrators && token.read_only => {
            refuse("an administrator's read-only token opens no filesystem")
        }
        Right::Survey | Right::Own if !is_whole => {
            refuse("that needs a token for the whole filesystem")
        }
        Right::Inspect if token.is_confined() => {
            refuse("that needs a token that is bound to no user or folder")
        }
        _ => Ok(()),
    }
}

/// The operations of a batch are left to [`check_operation`].
pub fn check_request(token: &Token, group: GroupId, ask: &Ask) -> Result<(), Failure> {
    let own = [GroupId::CLUSTER, FilesystemId(token.filesystem).into()];
    if !token.is_administrators() && !own.contains(&group) {
        return Err(Failure::new(Code::NotPermitted, "the token is for another filesystem"));
    }
    let right = match ask {
        // One that is still wrapped here could not be read.
        Ask::GetCluster(_) | Ask::Relay(_) => Right::Any,
        Ask::NodeReport(_) | Ask::Join(_) | Ask::Upkeep(_) | Ask::Tend(_) | Ask::Delegated(_) => {
            Right::Node
        }
        Ask::OpenSession(open) if open.shift => Right::Node,
        Ask::ListVolumes(list) if list.waiting_for != 0 => Right::Node,
        Ask::ChangeVolume(it) if matches!(it.change, Some(change_volume::Change::Settle(_))) => {
            Right::Node
        }
        Ask::ListVolumes(_) | Ask::ListTokens(_) | Ask::ListAudit(_) | Ask::ListClients(_) => {
            Right::Monitor
        }
        Ask::CreateFilesystem(_)
        | Ask::DeleteFilesystem(_)
        | Ask::ChangeToken(_)
        | Ask::ChangeVolume(_)
        | Ask::ChangeDuty(_)
        | Ask::Finalize(_)
        | Ask::Bench(_) => Right::Administer,
        Ask::OpenSession(open) if open.drainer.is_some() => Right::Write,
        Ask::OpenSession(_)
        | Ask::RenewSession(_)
        | Ask::Batch(_)
        | Ask::Watch(_)
        | Ask::Damage(_) => Right::Read,
        Ask::Query(query) => query.kind.as_ref().map_or(Right::Read, right_to_ask),
    };
    check(token, right)
}

fn right_to_ask(question: &Question) -> Right {
    match question {
        Question::GetSummary(_) | Question::ListSnapshots(_) => Right::Any,
        Question::Lookup(_)
        | Question::GetInode(_)
        | Question::Open(_)
        | Question::GetMap(_)
        | Question::List(_)
        | Question::GetXattrs(_)
        | Question::TestLock(_)
        | Question::ListPromises(_)
        | Question::GetOrder(_)
        | Question::ListExpiries(_)
        | Question::GetUsage(_)
        | Question::GetQuotas(_) => Right::Read,
        Question::ListOwners(_) | Question::ListQuotas(_) => Right::Survey,
        Question::Examine(_) | Question::GetStripe(_) => Right::Inspect,
        Question::ListPolicies(_) => Right::Monitor,
        Question::GetGarbage(_)
        | Question::Judge(_)
        | Question::ListStripes(_)
        | Question::ListCandidates(_)
        | Question::ListReferences(_)
        | Question::GetScrubMark(_)
        | Question::ListReceipts(_) => Right::Node,
    }
}

/// `is_own_snapshot`: it deletes a transient snapshot of its own session.
pub fn check_operation(token: &Token, kind: &Kind, is_own_snapshot: bool) -> Result<(), Failure> {
    let right = match kind {
        Kind::Grant(_)
        | Kind::Claim(_)
        | Kind::CloseSession(_)
        | Kind::Succeed(_)
        | Kind::SetLock(_)
        | Kind::ReturnWriteLeases(_)
        | Kind::Withheld(_) => Right::Read,
        Kind::TakeSnapshot(take) if take.name.is_empty() => Right::Read,
        Kind::DeleteSnapshot(_) if is_own_snapshot => Right::Read,
        Kind::Create(_)
        | Kind::Link(_)
        | Kind::Remove(_)
        | Kind::Rename(_)
        | Kind::SetAttributes(_)
        | Kind::SetXattr(_)
        | Kind::Commit(_)
        | Kind::Allocate(_)
        | Kind::CopyRange(_)
        | Kind::TakeWriteLease(_)
        | Kind::Pack(_)
        | Kind::SetExpiry(_)
        | Kind::Deliver(_)
        | Kind::Forfeit(_)
        | Kind::Seal(_)
        | Kind::AcceptLoss(_) => Right::Write,
        Kind::TakeSnapshot(_) | Kind::DeleteSnapshot(_) => Right::Own,
        // A policy aims the nodes' own S3 credentials.
        Kind::SetPolicy(_) | Kind::SetQuota(_) => Right::Administer,
        Kind::Relocate(_) | Kind::Rewrite(_) => Right::Node,
    };
    check(token, right)
}
