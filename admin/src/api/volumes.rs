//! The routes for block volumes.

use axum::http::StatusCode;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::caller::{Answer, Caller};
use super::input::{Body, Path, Query};
use super::page::{Page, Paging};
use super::{Api, Problem};
use crate::Made;
use crate::values::Name;
use crate::volumes::{self, NewVolume, VolumeAccess, VolumeRow};

pub fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(list_volumes, create_volume))
        .routes(routes!(get_volume, delete_volume))
        .routes(routes!(set_volume_access))
}

/// List the block volumes
#[utoipa::path(
    get,
    path = "/v1/volumes",
    tag = "volumes",
    params(Paging),
    responses((status = OK, body = Page<VolumeRow>))
)]
async fn list_volumes(caller: Caller, Query(paging): Query<Paging>) -> Answer<Page<VolumeRow>> {
    caller
        .answer(move |cluster| Ok(paging.by_key(volumes::list(cluster)?, |it| it.name.clone())))
        .await
}

/// Create an unreplicated block volume of zeros
#[utoipa::path(
    post,
    path = "/v1/volumes",
    tag = "volumes",
    request_body = NewVolume,
    responses((status = CREATED, body = VolumeRow), (status = OK, body = VolumeRow))
)]
async fn create_volume(
    caller: Caller,
    Body(new): Body<NewVolume>,
) -> Result<Made<VolumeRow>, Problem> {
    caller.run(|cluster| volumes::create(cluster, new)).await
}

/// Show a volume
#[utoipa::path(
    get,
    path = "/v1/volumes/{name}",
    tag = "volumes",
    params(("name" = Name, Path)),
    responses((status = OK, body = VolumeRow))
)]
async fn get_volume(caller: Caller, Path(Name(name)): Path<Name>) -> Answer<VolumeRow> {
    caller.answer(move |cluster| volumes::get(cluster, &name)).await
}

/// Replace a volume's hosts and secrets
///
/// Hosts that this shuts out are dropped.
#[utoipa::path(
    put,
    path = "/v1/volumes/{name}/access",
    tag = "volumes",
    params(("name" = Name, Path)),
    request_body = VolumeAccess,
    responses((status = OK, body = VolumeRow))
)]
async fn set_volume_access(
    caller: Caller,
    Path(Name(name)): Path<Name>,
    Body(access): Body<VolumeAccess>,
) -> Answer<VolumeRow> {
    caller.answer(move |cluster| volumes::update(cluster, &name, access)).await
}

/// Drop a volume's hosts, and free it
#[utoipa::path(
    delete,
    path = "/v1/volumes/{name}",
    tag = "volumes",
    params(("name" = Name, Path)),
    responses((status = NO_CONTENT))
)]
async fn delete_volume(
    caller: Caller,
    Path(Name(name)): Path<Name>,
) -> Result<StatusCode, Problem> {
    caller.carry_out(move |cluster| volumes::delete(cluster, &name)).await
}
