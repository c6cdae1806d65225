//! Formatting of holders and waiters, as a table or as JSON.

mod json;
mod table;

use hallpass::inspect::{State, Status};
pub use json::Json;
pub use table::Table;

/// Formats a listing incrementally, so that a long one can be streamed.
pub trait Listing {
    /// `total` is `None` for a listing of one name.
    fn begin(&mut self, namespace: &str, state: State, total: Option<u64>) -> String;
    fn format_names(&mut self, names: &[Status]) -> String;
    /// `complete` is true if no name was omitted.
    fn end(&mut self, complete: bool) -> String;
}
