//! Which ancestors hold their locks in this run's store and namespace.

use std::collections::HashMap;

use hallpass::{Inspector, Locks};

use super::{Ancestry, NestedClient, Parent};
use crate::exit::Failure;
use crate::store;

/// Yields the runs that this one can nest in, the nearest first.
pub struct ParentSearch<'a> {
    url: &'a str,
    /// The remaining ancestors, the nearest last.
    candidates: Vec<Parent>,
    /// Keyed by socket id, because all runs that use one socket share the outermost run's store.
    is_same_store: HashMap<u64, bool>,
    inspector: Option<Inspector>,
}

impl<'a> ParentSearch<'a> {
    pub fn new(ancestry: &Ancestry, url: &'a str) -> Result<Self, Failure> {
        let store_id = store::get_store_id(url)?;
        // Equal store ids need no store call.
        let known_matches = ancestry
            .find_in_store(&store_id)
            .map(|parent| (parent.socket, true));
        Ok(Self {
            url,
            candidates: ancestry.list_parents(),
            is_same_store: known_matches.collect(),
            inspector: None,
        })
    }

    /// A store that cannot be read is an error, since an independent run could wait for its own
    /// parent.
    pub async fn find_next(&mut self) -> Result<Option<Parent>, Failure> {
        while let Some(parent) = self.candidates.pop() {
            if !self.is_same_store.contains_key(&parent.socket) {
                let is_same_store = self.is_hold_in_store(parent).await?;
                self.is_same_store.insert(parent.socket, is_same_store);
            }
            if self.is_same_store[&parent.socket] {
                return Ok(Some(parent));
            }
        }
        Ok(None)
    }

    /// Whether this run's store contains the hold of `parent`'s outermost run.
    async fn is_hold_in_store(&mut self, parent: Parent) -> Result<bool, Failure> {
        let Some(client) = NestedClient::open(parent).await? else {
            return Ok(false);
        };
        let Some(hold) = client.fetch_identity().await else {
            return Ok(false);
        };
        let inspector = match &mut self.inspector {
            Some(inspector) => inspector,
            empty => empty.insert(Locks::builder(self.url).inspector().await?),
        };
        Ok(inspector.contains_hold(&hold).await?)
    }
}
