//! Lets requests that time out together share their queries for the holders of a name.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, WeakShared};
use hallpass_core::Name;
use parking_lot::Mutex;

use super::RequestSlot;
use super::requests::wait_for_holders;
use crate::error::Error;
use crate::holder::Holder;

/// Further names share one query, which shows only that the store responds.
const MAX_QUERIED_NAMES: usize = 256;

type Query = BoxFuture<'static, Result<Vec<Holder>, Error>>;
/// The key `None` is the query of the names beyond the limit.
type QueryTable = Mutex<HashMap<Option<Name>, WeakShared<Query>>>;

/// Invariant: at most `MAX_QUERIED_NAMES + 1` queries are pending.
#[derive(Default)]
pub(super) struct HolderQueries(Arc<QueryTable>);

/// Removes a query from the table when it completes, or when its last caller is gone.
struct Registration {
    table: Arc<QueryTable>,
    key: Option<Name>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.table.lock().remove(&self.key);
    }
}

impl HolderQueries {
    /// Returns the pending query for `name`. If it is new, the caller must have the store's list of
    /// tickets delivered to the returned slot.
    pub fn join(&self, name: &Name) -> (Shared<Query>, Option<Arc<RequestSlot>>) {
        let mut table = self.0.lock();
        let has_room = table.len() < MAX_QUERIED_NAMES;
        let key = Some(name.clone());
        let key = if has_room || table.contains_key(&key) {
            key
        } else {
            None
        };
        if let Some(query) = table.get(&key).and_then(WeakShared::upgrade) {
            return (query, None);
        }
        let slot = Arc::<RequestSlot>::default();
        let registration = Registration {
            table: self.0.clone(),
            key: key.clone(),
        };
        let query = wait_for_shared_holders(slot.clone(), registration)
            .boxed()
            .shared();
        table.extend(query.downgrade().map(|weak| (key, weak)));
        (query, Some(slot))
    }
}

async fn wait_for_shared_holders(
    slot: Arc<RequestSlot>,
    registration: Registration,
) -> Result<Vec<Holder>, Error> {
    let holders = wait_for_holders(&slot).await?;
    Ok(registration.key.as_ref().map_or_default(|_| holders))
}
