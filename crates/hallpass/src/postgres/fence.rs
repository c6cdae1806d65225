//! The client's side of the procedure `hallpass_fence`.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};

use super::Error;
use super::error::as_server_error;
use super::options::{DEFAULT_WAIT, to_timeout_millis};
use crate::settings::Settings;
use crate::telemetry::events;
use crate::{Guard, Held, Locks, Loss, Mode, Name};

const STALE_SQLSTATE: &str = "HP001";
const BLOCKED_SQLSTATE: &str = "HP002";
const ABORT_STATEMENT: &str =
    "DO $$ BEGIN RAISE 'the lock was lost before its fence was taken'; END $$";

/// The fencing tokens of a hold, to be checked in a transaction that the caller manages.
///
/// [`Guard::fence`] covers the common case. Use this type to set other timeouts, or for a token
/// that came from another process.
#[derive(Clone, Debug)]
#[must_use = "a fence does nothing until it is applied"]
pub struct Fence {
    namespace: String,
    /// Sorted by name, so that two fences cannot deadlock.
    entries: Vec<FenceEntry>,
    idle_limit: Duration,
    wait: Duration,
}

/// The arguments of `hallpass_fence` for one name. Migration 4 defines the rules.
#[derive(Clone, Debug)]
struct FenceEntry {
    name: Name,
    token: u64,
    shared: bool,
    /// Only transactions of one class may overlap: 0 for readers, n for holders of one of n
    /// permits, and the negated token for an exclusive hold.
    holder_class: i64,
    /// The number of permit slots, of which the transaction takes one. 0 if it takes none.
    slot_count: u32,
    /// Whether only an ancestor of the request holds the name.
    inherited: bool,
}

impl FenceEntry {
    fn new(name: Name, mode: Mode, token: u64, inherited: bool) -> Self {
        let (holder_class, slot_count) = match mode {
            Mode::Exclusive | Mode::Permit(1) => (-token.cast_signed(), 0),
            Mode::Shared => (0, 0),
            Mode::Permit(count) => (count.into(), if inherited { 0 } else { count }),
        };
        Self {
            name,
            token,
            shared: inherited || !is_exclusive(mode),
            holder_class,
            slot_count,
            inherited,
        }
    }

    /// Records that an ancestor holds the name too, in `mode`.
    fn add_ancestor(&mut self, mode: Mode) {
        if is_exclusive(mode) {
            self.slot_count = 0;
            self.holder_class = -self.token.cast_signed();
        }
    }

    /// Whether a transaction with this fence would wait for one with `other`, of the same name.
    fn is_conflict(&self, other: &Self) -> bool {
        let needs_fence_key = !self.inherited && !other.inherited;
        self.holder_class != other.holder_class || needs_fence_key && !(self.shared && other.shared)
    }
}

fn is_exclusive(mode: Mode) -> bool {
    matches!(mode, Mode::Exclusive | Mode::Permit(1))
}

impl Fence {
    /// Returns the fence of all names of `held` and of its ancestors, with their current tokens.
    pub fn of(held: &Held) -> Result<Self, Error> {
        let entries: Option<Vec<_>> = held.client.read_core(|core| {
            let mut entries = BTreeMap::<Name, FenceEntry>::new();
            for id in core.get_ancestors(held.id) {
                for (name, mode) in core.get_locks(id) {
                    let token = core.get_token(id, &name)?;
                    (entries.entry(name.clone()))
                        .and_modify(|entry| entry.add_ancestor(mode))
                        .or_insert_with(|| FenceEntry::new(name, mode, token, id != held.id));
                }
            }
            Some(entries.into_values().collect())
        });
        match (entries, held.get_loss()) {
            (Some(entries), None) if !entries.is_empty() => {
                Ok(Self::new(held.client.settings(), entries))
            }
            (_, loss) => Err(crate::Error::Lost(loss.unwrap_or(Loss::Released)).into()),
        }
    }

    /// The fence of an exclusive hold of `name` in the namespace of `locks`, whose token came from
    /// elsewhere, such as `HALLPASS_TOKEN`.
    pub fn exclusive(locks: &Locks, name: impl AsRef<str>, token: u64) -> Result<Self, Error> {
        if token >= 1 << 53 {
            let cause = format!("{token} is not a fencing token; they are below 2^53");
            return Err(Error::Config(cause));
        }
        let name = Name::new(name.as_ref()).map_err(crate::Error::from)?;
        let entry = FenceEntry::new(name, Mode::Exclusive, token, false);
        Ok(Self::new(locks.client.settings(), vec![entry]))
    }

    fn new(settings: &Settings, entries: Vec<FenceEntry>) -> Self {
        Self {
            namespace: settings.namespace.clone(),
            entries,
            idle_limit: settings.timing.lease_length,
            wait: DEFAULT_WAIT,
        }
    }

    /// See [`Options::idle_limit`](super::Options::idle_limit).
    pub fn idle_limit(mut self, limit: Duration) -> Self {
        self.idle_limit = limit;
        self
    }

    /// How long to wait for another holder's open transaction. The default is 30 s.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.wait = wait;
        self
    }

    /// Waits until the transactions of earlier holders have ended, and blocks later holders until
    /// `tx` has ended. Call it before `tx` reads anything that the lock protects.
    ///
    /// If a later holder has committed, it fails with [`Error::Stale`] and aborts `tx`.
    pub async fn apply(&self, tx: &mut PgConnection) -> Result<(), Error> {
        require_transaction(tx, "a fence")?;
        let applied = tx.execute(AssertSqlSafe(self.format_calls())).await;
        applied.map(drop).map_err(|error| self.convert_error(error))
    }

    pub(super) fn format_calls(&self) -> String {
        let (idle, wait) = (
            to_timeout_millis(self.idle_limit),
            to_timeout_millis(self.wait),
        );
        let call = |entry: &FenceEntry| {
            let (key, token, shared) = (self.format_key(entry), entry.token, entry.shared);
            let class = format!(
                "{},{},{}",
                entry.holder_class, entry.slot_count, entry.inherited
            );
            format!("CALL hallpass_fence({key},{token},{shared},{idle},{wait},{class});")
        };
        self.entries.iter().map(call).collect()
    }

    /// A statement that returns once a transaction that took this fence has ended.
    pub(super) fn format_wait_statement(&self) -> String {
        // Prefer an exclusive name, whose advisory lock no other transaction shares.
        let entry = self
            .entries
            .iter()
            .min_by_key(|it| (it.inherited, it.shared));
        let key = self.format_key(entry.expect("a fence has a name"));
        format!("SELECT pg_advisory_xact_lock(hallpass_fence_key({key}))")
    }

    pub(super) fn get_names(&self) -> Vec<Name> {
        self.entries
            .iter()
            .map(|entry| entry.name.clone())
            .collect()
    }

    fn format_key(&self, entry: &FenceEntry) -> String {
        format!("'{}',decode('{}','hex')", self.namespace, Hex(&entry.name))
    }

    /// Returns a name on which this fence would wait for `other`.
    pub(super) fn find_conflict(&self, other: &Self) -> Option<&Name> {
        let conflicts = |own: &&FenceEntry| {
            let found = other.entries.binary_search_by(|it| it.name.cmp(&own.name));
            found.is_ok_and(|index| own.is_conflict(&other.entries[index]))
        };
        let entry = self.entries.iter().find(conflicts)?;
        (self.namespace == other.namespace).then_some(&entry.name)
    }

    /// Takes no slot for a permit whose slot the enclosing transaction with `outer` already has.
    pub(super) fn share_slots_with(&mut self, outer: &Self) {
        let has_slot =
            |entry: &&FenceEntry| entry.slot_count > 0 && self.namespace == outer.namespace;
        for taken in outer.entries.iter().filter(has_slot).collect::<Vec<_>>() {
            let index = self.entries.binary_search_by(|it| it.name.cmp(&taken.name));
            if let Some(index) = index
                .ok()
                .filter(|it| self.entries[*it].token == taken.token)
            {
                self.entries[index].slot_count = 0;
            }
        }
    }

    pub(super) fn convert_error(&self, error: sqlx::Error) -> Error {
        let converted = as_server_error(&error).and_then(|server_error| {
            let name_hex = server_error.detail()?;
            let entry = (self.entries.iter()).find(|it| Hex(&it.name).to_string() == name_hex)?;
            let (name, token) = (entry.name.clone(), entry.token);
            match server_error.code() {
                STALE_SQLSTATE => {
                    let highest = server_error.hint()?.parse().ok()?;
                    tracing::warn!(%name, token, highest, "the fence rejected a stale token");
                    events::count_fence_rejection(&name, "stale");
                    Some(Error::Stale {
                        name,
                        token,
                        highest,
                    })
                }
                BLOCKED_SQLSTATE => {
                    events::count_fence_rejection(&name, "blocked");
                    Some(Error::Blocked(name))
                }
                _ => None,
            }
        });
        converted.unwrap_or_else(|| error.into())
    }
}

impl Held {
    /// Fences a transaction that the caller manages; see [`Fence::apply`]. If the lock is known to
    /// be lost, it returns an error and aborts `tx`. Keep the lock until `tx` has ended.
    pub async fn fence(&self, tx: &mut PgConnection) -> Result<(), Error> {
        match Fence::of(self) {
            Ok(fence) => fence.apply(tx).await,
            Err(lost) => {
                // `ABORT_STATEMENT` always fails, so that a caller that ignores the error cannot
                // commit.
                let _ = tx.execute(ABORT_STATEMENT).await;
                Err(lost)
            }
        }
    }
}

impl Guard {
    /// See [`Held::fence`].
    pub async fn fence(&self, tx: &mut PgConnection) -> Result<(), Error> {
        self.held().fence(tx).await
    }
}

pub(super) fn require_transaction(tx: &PgConnection, subject: &str) -> Result<(), Error> {
    match tx.is_in_transaction() {
        true => Ok(()),
        false => Err(Error::Config(format!(
            "{subject} protects nothing outside a transaction; call begin() first"
        ))),
    }
}

struct Hex<'a>(&'a Name);

impl fmt::Display for Hex<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.0.as_str().bytes()).try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}
