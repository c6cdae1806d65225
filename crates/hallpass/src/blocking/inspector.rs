use super::runtime;
use crate::Error;
use crate::inspect::{Cursor, Filter, Health, Page, Revoked, State, Status};

/// Reads the state of a namespace and revokes holds. See [`crate::Inspector`].
#[derive(Clone, Debug)]
pub struct Inspector(pub(super) crate::Inspector);

impl Inspector {
    /// See [`crate::Inspector::namespace`].
    pub fn namespace(&self) -> &str {
        self.0.namespace()
    }

    /// See [`crate::Inspector::status`].
    pub fn status(&self, name: impl AsRef<str>) -> Result<Status, Error> {
        self.status_up_to(name, usize::MAX)
    }

    /// See [`crate::Inspector::status_up_to`].
    pub fn status_up_to(&self, name: impl AsRef<str>, max_tickets: usize) -> Result<Status, Error> {
        let (inner, name) = (self.0.clone(), name.as_ref().to_owned());
        runtime::hand_over(async move { inner.status_up_to(name, max_tickets).await })
    }

    /// See [`crate::Inspector::page`].
    pub fn page(&self, cursor: Option<Cursor>) -> Result<Page, Error> {
        self.page_where(Filter::ALL, cursor)
    }

    /// See [`crate::Inspector::page_where`].
    pub fn page_where(&self, filter: Filter, cursor: Option<Cursor>) -> Result<Page, Error> {
        let inner = self.0.clone();
        runtime::hand_over(async move { inner.page_where(filter, cursor).await })
    }

    /// See [`crate::Inspector::revoke`].
    pub fn revoke(&self, name: impl AsRef<str>, token: Option<u64>) -> Result<Revoked, Error> {
        let (inner, name) = (self.0.clone(), name.as_ref().to_owned());
        runtime::hand_over(async move { inner.revoke(name, token).await })
    }

    /// See [`crate::Inspector::state`].
    pub fn state(&self) -> Result<State, Error> {
        let inner = self.0.clone();
        runtime::hand_over(async move { inner.state().await })
    }

    /// See [`crate::Inspector::health`].
    pub fn health(&self) -> Result<Health, Error> {
        let inner = self.0.clone();
        runtime::hand_over(async move { inner.health().await })
    }
}
