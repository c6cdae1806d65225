//! The names and modes of a request, and their validation.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::Name;
use crate::limits::{MAX_LABEL_BYTES, MAX_NAME_BYTES, MAX_NAMES, MAX_PERMITS};

/// How a name is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Mode {
    /// With no other holder.
    Exclusive,
    /// With any number of other shared holders.
    Shared,
    /// As one of at most this many holders.
    Permit(u32),
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exclusive => f.write_str("exclusive"),
            Self::Shared => f.write_str("shared"),
            Self::Permit(count) => write!(f, "one of {count} permits"),
        }
    }
}

/// Why a request can never be granted with its current parameters.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant")]
pub enum Invalid {
    #[error("the lock name is empty; a name has 1 to {MAX_NAME_BYTES} bytes")]
    EmptyName,
    #[error("the lock name has {bytes} bytes; shorten or hash it to at most {MAX_NAME_BYTES}")]
    LongName { bytes: usize },
    #[error("the request has no names; specify at least one")]
    NoNames,
    #[error("the request has {count} names; split it into requests of at most {limit}")]
    TooManyNames { count: usize, limit: usize },
    #[error("the label has {bytes} bytes; shorten it to at most {MAX_LABEL_BYTES}")]
    LongLabel { bytes: usize },
    #[error("{count} permits is out of range; use 1 to {MAX_PERMITS}")]
    PermitCount { count: u32 },
    #[error("a fixed lease of {lease:?} is out of range; use 100ms to 365 days")]
    FixedLease { lease: Duration },
    #[error("{name} is requested as {first} and as {second}; use one of them")]
    MixedModes {
        name: Name,
        first: Mode,
        second: Mode,
    },
    #[error(
        "{name} is in use with {in_use} permits, not {requested}; use the same count everywhere"
    )]
    PermitMismatch {
        name: Name,
        requested: u32,
        in_use: u32,
    },
    #[error(
        "the guard that this request is nested in was released; use a guard that is still held"
    )]
    ParentReleased,
    #[error("the guard has nested requests; release them before the downgrade")]
    DowngradeWithChildren,
    #[error(
        "{name} is held by a `with` that is suspended on this thread, and this request may come \
         from an unrelated rayon job or task (work stealing); call a `with` whose work is \
         parallel from a thread outside the pool, or to re-enter, request through its Held"
    )]
    UnrelatedReentry { name: Name },
    #[error(
        "{name} is held by a `with` that waits on this rayon pool, and this request may have \
         suspended a part of its work (work stealing); call a `with` whose work is parallel from \
         a thread outside the pool"
    )]
    BlockedWorker { name: Name },
}

/// The names of one request with their modes: validated, sorted and free of duplicates.
#[derive(Clone, Debug)]
pub struct LockSet {
    pub(crate) sorted: SmallVec<(Name, Mode), 1>,
    /// The index in `sorted` of the name that the caller listed first.
    pub(crate) primary_index: usize,
}

impl LockSet {
    /// Merges duplicate names: exclusive overrides shared, and a permit merges only with an equal
    /// one.
    pub fn new(locks: impl IntoIterator<Item = (Name, Mode)>) -> Result<Self, Invalid> {
        Self::with_max_names(MAX_NAMES, locks.into_iter().collect())
    }

    /// Like [`new`](Self::new), for a store that accepts at most `limit` names per request.
    #[inline]
    pub fn with_max_names(limit: usize, locks: SmallVec<(Name, Mode), 1>) -> Result<Self, Invalid> {
        for (_, mode) in &locks {
            if let Mode::Permit(count) = *mode
                && !(1..=MAX_PERMITS).contains(&count)
            {
                return Err(Invalid::PermitCount { count });
            }
        }
        match locks.len() {
            0 => Err(Invalid::NoNames),
            1 => Ok(Self {
                sorted: locks,
                primary_index: 0,
            }),
            _ => Self::sort_and_merge(limit, locks),
        }
    }

    fn sort_and_merge(limit: usize, mut locks: SmallVec<(Name, Mode), 1>) -> Result<Self, Invalid> {
        let first = locks[0].0.clone();
        locks.sort_by(|a, b| a.0.cmp(&b.0));
        let mut sorted = SmallVec::<(Name, Mode), 1>::with_capacity(locks.len());
        for (name, mode) in locks {
            match sorted.last_mut() {
                Some((last, merged)) if *last == name => {
                    *merged = merge_modes(name, *merged, mode)?
                }
                _ => sorted.push((name, mode)),
            }
        }
        if sorted.len() > limit {
            return Err(Invalid::TooManyNames {
                count: sorted.len(),
                limit,
            });
        }
        let primary_index = sorted.partition_point(|(name, _)| *name < first);
        Ok(Self {
            sorted,
            primary_index,
        })
    }

    /// The number of distinct names.
    pub fn count(&self) -> usize {
        self.sorted.len()
    }

    /// The names with their modes, sorted by name.
    pub fn as_slice(&self) -> &[(Name, Mode)] {
        &self.sorted
    }

    /// The primary name: the one that the caller listed first.
    pub fn primary_name(&self) -> &Name {
        &self.sorted[self.primary_index].0
    }
}

fn merge_modes(name: Name, first: Mode, second: Mode) -> Result<Mode, Invalid> {
    match (first, second) {
        _ if first == second => Ok(first),
        (Mode::Permit(_), _) | (_, Mode::Permit(_)) => Err(Invalid::MixedModes {
            name,
            first,
            second,
        }),
        _ => Ok(Mode::Exclusive),
    }
}
