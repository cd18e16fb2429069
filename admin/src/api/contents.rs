//! The routes for filesystems, their quotas and their usage.

use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::caller::{Answer, Caller};
use super::input::{Body, Force, Path, Query};
use super::page::{Page, Paging};
use super::{Api, Problem};
use crate::Made;
use crate::filesystems::{self, FilesystemChange, NewFilesystem};
use crate::status::{self, FilesystemRow};
use crate::usage::{self, Account, QuotaChange};
use crate::values::Name;

pub fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(list_filesystems, create_filesystem))
        .routes(routes!(get_filesystem, update_filesystem, delete_filesystem))
        .routes(routes!(list_quotas, set_quota))
        .routes(routes!(rank_users))
        .routes(routes!(rank_folders))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Folder {
    /// From the filesystem's root, which is the default.
    #[serde(default)]
    path: String,
}

/// List the filesystems
#[utoipa::path(
    get,
    path = "/v1/filesystems",
    tag = "filesystems",
    params(Paging),
    responses((status = OK, body = Page<FilesystemRow>))
)]
async fn list_filesystems(
    caller: Caller,
    Query(paging): Query<Paging>,
) -> Answer<Page<FilesystemRow>> {
    caller
        .answer(move |cluster| {
            let mut described = status::describe_settled(cluster)?;
            let page =
                paging.by_key(std::mem::take(&mut described.filesystems), |it| it.name.clone());
            described.filesystems = page.items;
            Ok(Page { items: status::filesystem_rows(cluster, &described), next: page.next })
        })
        .await
}

/// Create a filesystem
#[utoipa::path(
    post,
    path = "/v1/filesystems",
    tag = "filesystems",
    request_body = NewFilesystem,
    responses((status = CREATED, body = FilesystemRow), (status = OK, body = FilesystemRow))
)]
async fn create_filesystem(
    caller: Caller,
    Body(new): Body<NewFilesystem>,
) -> Result<Made<FilesystemRow>, Problem> {
    caller.run(|cluster| filesystems::create(cluster, new)).await
}

/// Show a filesystem
#[utoipa::path(
    get,
    path = "/v1/filesystems/{filesystem}",
    tag = "filesystems",
    params(("filesystem" = Name, Path)),
    responses((status = OK, body = FilesystemRow))
)]
async fn get_filesystem(
    caller: Caller,
    Path(Name(filesystem)): Path<Name>,
) -> Answer<FilesystemRow> {
    caller.answer(move |cluster| filesystems::get(cluster, &filesystem)).await
}

/// Change a filesystem's quota
#[utoipa::path(
    patch,
    path = "/v1/filesystems/{filesystem}",
    tag = "filesystems",
    params(("filesystem" = Name, Path)),
    request_body = FilesystemChange,
    responses((status = OK, body = FilesystemRow))
)]
async fn update_filesystem(
    caller: Caller,
    Path(Name(filesystem)): Path<Name>,
    Body(change): Body<FilesystemChange>,
) -> Answer<FilesystemRow> {
    caller.answer(move |cluster| filesystems::update(cluster, &filesystem, change)).await
}

/// Delete a filesystem, with its snapshots and tokens
///
/// Its space comes back in the background. One that has clients is refused, unless `force` is given.
#[utoipa::path(
    delete,
    path = "/v1/filesystems/{filesystem}",
    tag = "filesystems",
    params(("filesystem" = Name, Path), Force),
    responses((status = NO_CONTENT))
)]
async fn delete_filesystem(
    caller: Caller,
    Path(Name(filesystem)): Path<Name>,
    Query(Force { force }): Query<Force>,
) -> Result<StatusCode, Problem> {
    caller
        .carry_out(move |cluster| {
            filesystems::delete(cluster, filesystems::find(cluster, &filesystem)?, force)
        })
        .await
}

/// List the quotas: the filesystem's, then users', then folders'
#[utoipa::path(
    get,
    path = "/v1/filesystems/{filesystem}/quotas",
    tag = "usage",
    params(("filesystem" = Name, Path), Paging),
    responses((status = OK, body = Page<Account>))
)]
async fn list_quotas(
    caller: Caller,
    Path(Name(filesystem)): Path<Name>,
    Query(paging): Query<Paging>,
) -> Answer<Page<Account>> {
    caller.answer(move |cluster| paging.by_rank(usage::quotas(cluster, &filesystem)?)).await
}

/// Set or lift the quota of a folder or a user
#[utoipa::path(
    patch,
    path = "/v1/filesystems/{filesystem}/quotas",
    tag = "usage",
    params(("filesystem" = Name, Path)),
    request_body = QuotaChange,
    responses((status = NO_CONTENT))
)]
async fn set_quota(
    caller: Caller,
    Path(Name(filesystem)): Path<Name>,
    Body(change): Body<QuotaChange>,
) -> Result<StatusCode, Problem> {
    caller.carry_out(move |cluster| usage::set_quota(cluster, &filesystem, change)).await
}

/// Rank the owners of files by their bytes
#[utoipa::path(
    get,
    path = "/v1/filesystems/{filesystem}/usage/users",
    tag = "usage",
    params(("filesystem" = Name, Path), Paging),
    responses((status = OK, body = Page<Account>))
)]
async fn rank_users(
    caller: Caller,
    Path(Name(filesystem)): Path<Name>,
    Query(paging): Query<Paging>,
) -> Answer<Page<Account>> {
    caller
        .answer(move |cluster| {
            paging.by_rank(usage::users(cluster, filesystems::find(cluster, &filesystem)?)?)
        })
        .await
}

/// Show a folder, and then rank the folders in it by their bytes
#[utoipa::path(
    get,
    path = "/v1/filesystems/{filesystem}/usage/folders",
    tag = "usage",
    params(("filesystem" = Name, Path), Folder, Paging),
    responses((status = OK, body = Page<Account>))
)]
async fn rank_folders(
    caller: Caller,
    Path(Name(filesystem)): Path<Name>,
    Query(Folder { path }): Query<Folder>,
    Query(paging): Query<Paging>,
) -> Answer<Page<Account>> {
    caller
        .answer(move |cluster| {
            let (id, root) =
                (filesystems::find(cluster, &filesystem)?, sluicefs_client::Caller::default());
            paging.by_rank(filesystems::visit(cluster, id, async |it| {
                usage::folders(it, &root, path.as_bytes()).await
            })?)
        })
        .await
}
