//! What the OpenAPI document says of every operation alike.

use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{ContentBuilder, InfoBuilder, OpenApi, Ref, ResponseBuilder};
use utoipa::{PartialSchema, ToSchema};

use super::problem::{KINDS, Problem};

const DESCRIPTION: &str = "Every node serves this. Each call needs an administrator's token. A create that is \
    repeated with the same settings answers 200 with what the first made, and with others 409.";

pub fn complete(mut document: OpenApi) -> OpenApi {
    let info = InfoBuilder::new().title("SluiceFS").version(env!("CARGO_PKG_VERSION"));
    document.info = info.description(Some(DESCRIPTION)).build();
    document.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
    let components = document.components.get_or_insert_default();
    components
        .add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    components.schemas.insert(Problem::name().into(), Problem::schema());
    for (_, code, meaning) in KINDS {
        let content =
            ContentBuilder::new().schema(Some(Ref::from_schema_name(Problem::name()))).build();
        let response =
            ResponseBuilder::new().description(meaning).content("application/json", content);
        components.responses.insert(code.into(), response.build().into());
    }
    for path in document.paths.paths.values_mut() {
        for operation in
            [&mut path.get, &mut path.post, &mut path.put, &mut path.patch, &mut path.delete]
                .into_iter()
                .flatten()
        {
            let errors = KINDS.map(|(status, code, _)| {
                (status.as_str().into(), Ref::from_response_name(code).into())
            });
            operation.responses.responses.extend(errors);
        }
    }
    document
}
