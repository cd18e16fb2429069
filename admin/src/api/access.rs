//! The routes for who may come in, who is in, and what they have done.

use axum::http::StatusCode;
use sluicefs_client::Cluster;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::caller::{Answer, Caller};
use super::input::{Body, Path, Query};
use super::page::{Page, Paging};
use super::{Api, Problem};
use crate::Made;
use crate::audit::{self, AuditEntry};
use crate::clients::{self, Client};
use crate::tokens::{self, NewToken, Token, TokenChange};
use crate::values::Name;

pub fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(list_tokens, create_token))
        .routes(routes!(get_token, update_token, revoke_token))
        .routes(routes!(list_clients))
        .routes(routes!(list_audit))
        .routes(routes!(list_filesystem_audit))
}

/// List the tokens
#[utoipa::path(
    get,
    path = "/v1/tokens",
    tag = "tokens",
    params(Paging),
    responses((status = OK, body = Page<Token>))
)]
async fn list_tokens(caller: Caller, Query(paging): Query<Paging>) -> Answer<Page<Token>> {
    caller
        .answer(move |cluster| Ok(paging.by_key(tokens::list(cluster)?, |it| it.name.clone())))
        .await
}

/// Create a token
///
/// Only the answer 201 has its secret.
#[utoipa::path(
    post,
    path = "/v1/tokens",
    tag = "tokens",
    request_body = NewToken,
    responses((status = CREATED, body = Token), (status = OK, body = Token))
)]
async fn create_token(caller: Caller, Body(new): Body<NewToken>) -> Result<Made<Token>, Problem> {
    let ca = caller.api.config.ca.clone();
    caller.run(move |cluster| tokens::create(cluster, &ca, new)).await
}

/// Show a token
#[utoipa::path(
    get,
    path = "/v1/tokens/{name}",
    tag = "tokens",
    params(("name" = Name, Path)),
    responses((status = OK, body = Token))
)]
async fn get_token(caller: Caller, Path(Name(name)): Path<Name>) -> Answer<Token> {
    caller.answer(move |cluster| tokens::get(cluster, &name)).await
}

/// Change a token's expiry, networks or bandwidth
#[utoipa::path(
    patch,
    path = "/v1/tokens/{name}",
    tag = "tokens",
    params(("name" = Name, Path)),
    request_body = TokenChange,
    responses((status = OK, body = Token))
)]
async fn update_token(
    caller: Caller,
    Path(Name(name)): Path<Name>,
    Body(change): Body<TokenChange>,
) -> Answer<Token> {
    caller.answer(move |cluster| tokens::update(cluster, &name, change)).await
}

/// Revoke a token
///
/// It stops working on every node within 10 s.
#[utoipa::path(
    delete,
    path = "/v1/tokens/{name}",
    tag = "tokens",
    params(("name" = Name, Path)),
    responses((status = NO_CONTENT))
)]
async fn revoke_token(caller: Caller, Path(Name(name)): Path<Name>) -> Result<StatusCode, Problem> {
    caller.carry_out(move |cluster| tokens::revoke(cluster, &name)).await
}

/// List the connected clients, the busiest first
#[utoipa::path(
    get,
    path = "/v1/clients",
    tag = "activity",
    params(Paging),
    responses((status = OK, body = Page<Client>))
)]
async fn list_clients(caller: Caller, Query(paging): Query<Paging>) -> Answer<Page<Client>> {
    caller.answer(move |cluster| paging.by_rank(clients::list(cluster)?)).await
}

/// Read the cluster's audit log, newest first
#[utoipa::path(
    get,
    path = "/v1/audit",
    tag = "activity",
    params(Paging),
    responses((status = OK, body = Page<AuditEntry>))
)]
async fn list_audit(caller: Caller, Query(paging): Query<Paging>) -> Answer<Page<AuditEntry>> {
    caller.answer(move |cluster| audit_page(cluster, None, &paging)).await
}

/// Read a filesystem's audit log, newest first
///
/// It has the changes to its quotas, snapshots and policies.
#[utoipa::path(
    get,
    path = "/v1/filesystems/{filesystem}/audit",
    tag = "activity",
    params(("filesystem" = Name, Path), Paging),
    responses((status = OK, body = Page<AuditEntry>))
)]
async fn list_filesystem_audit(
    caller: Caller,
    Path(Name(filesystem)): Path<Name>,
    Query(paging): Query<Paging>,
) -> Answer<Page<AuditEntry>> {
    caller.answer(move |cluster| audit_page(cluster, Some(&filesystem), &paging)).await
}

fn audit_page(
    cluster: &Cluster,
    filesystem: Option<&str>,
    paging: &Paging,
) -> sluicefs_client::Result<Page<AuditEntry>> {
    let mut items =
        audit::list(cluster, filesystem, paging.number()?.unwrap_or(0), paging.limit() + 1)?;
    let next = (items.len() > paging.limit()).then(|| items[paging.limit() - 1].number.to_string());
    items.truncate(paging.limit());
    Ok(Page { items, next })
}
