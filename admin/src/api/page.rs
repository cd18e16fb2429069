//! Paging. Things with names are in the order of those, so a change between two pages moves no other.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

const MAX_LIMIT: usize = 1000;
const USUAL_LIMIT: usize = 100;

#[derive(Serialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Pass it as `after` for the next page. Null on the last.
    pub next: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "usize")]
struct Limit(usize);

impl TryFrom<usize> for Limit {
    type Error = String;

    fn try_from(limit: usize) -> Result<Self, String> {
        (1..=MAX_LIMIT)
            .contains(&limit)
            .then_some(Self(limit))
            .ok_or_else(|| format!("give from 1 to {MAX_LIMIT}"))
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The most items in the page. By default 100.
    #[param(value_type = Option<u32>, minimum = 1, maximum = 1000)]
    limit: Option<Limit>,
    /// The `next` of the page before.
    after: Option<String>,
}

impl Paging {
    pub fn limit(&self) -> usize {
        self.limit.map_or(USUAL_LIMIT, |limit| limit.0)
    }

    /// For a list whose `next` is a number. `None` for the first page.
    pub fn number(&self) -> sluicefs_client::Result<Option<u64>> {
        let parse = |after: &String| {
            after
                .parse()
                .map_err(|_| crate::invalid("`after` is not the `next` of a page of this list"))
        };
        self.after.as_ref().map(parse).transpose()
    }

    pub fn by_key<T>(&self, mut items: Vec<T>, key: impl Fn(&T) -> String) -> Page<T> {
        items.retain(|item| self.after.as_ref().is_none_or(|after| key(item) > *after));
        items.sort_by_cached_key(&key);
        let next = (items.len() > self.limit()).then(|| key(&items[self.limit() - 1]));
        items.truncate(self.limit());
        Page { items, next }
    }

    /// For a ranking, which keeps its own order.
    pub fn by_rank<T>(&self, items: Vec<T>) -> sluicefs_client::Result<Page<T>> {
        let start = usize::try_from(self.number()?.unwrap_or(0)).unwrap_or(usize::MAX);
        let end = start.saturating_add(self.limit());
        let next = (items.len() > end).then(|| end.to_string());
        Ok(Page { items: items.into_iter().skip(start).take(self.limit()).collect(), next })
    }
}
