//! Paginated listing of names.

use super::{Filter, Inspector, State, Status};
use crate::Error;
use crate::store::InspectQuery;

/// The position of a scan. It is valid only for the store that returned it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursor(Vec<u8>);

/// One page of a scan, read with one store call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Page {
    /// The names of this page in unspecified order, each with up to 32 tickets. It may be empty
    /// even if more pages follow.
    pub names: Vec<Status>,
    /// Where the next page starts. `None` ends the scan.
    pub next: Option<Cursor>,
    /// How many names the store keeps, whatever the filter. That includes names whose holders have
    /// died and are not yet swept. On Redis it is an estimate, unless the scan has one page.
    pub total: u64,
    /// Whether the namespace is granting locks.
    pub state: State,
}

impl Inspector {
    /// The first page of names, or the one at `cursor`.
    ///
    /// A scan is not a snapshot. It returns every name that is held throughout, and on Redis may
    /// return a name twice.
    pub async fn page(&self, cursor: Option<Cursor>) -> Result<Page, Error> {
        self.page_where(Filter::ALL, cursor).await
    }

    /// As [`page`](Self::page), with only the names that pass `filter`.
    pub async fn page_where(&self, filter: Filter, cursor: Option<Cursor>) -> Result<Page, Error> {
        let cursor = cursor.map(|cursor| cursor.0).unwrap_or_default();
        let result = self.inspect(InspectQuery::Page { filter, cursor }).await?;
        let state = result.state;
        // The store's filter also counts tickets that have ended.
        let matches_filter = |status: &Status| {
            let longest_hold = status.holders.iter().map(|holder| holder.age).max();
            !status.is_free() && filter.matches(status.contended, longest_hold.unwrap_or_default())
        };
        let names = result.segments.into_iter();
        Ok(Page {
            names: names
                .map(|it| Status::from_segment(it, state))
                .filter(matches_filter)
                .collect(),
            next: result.cursor.map(Cursor),
            total: result.names,
            state,
        })
    }
}
