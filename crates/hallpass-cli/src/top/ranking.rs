//! The top-ranked locks, selected from any number of locks in bounded memory.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use hallpass::{Mode, Owner};

/// The length of each ranking, which is more than a screen shows.
const RANKING_LENGTH: usize = 100;
/// How many waiters are kept from the head of each wait queue.
pub const MAX_KEPT_WAITERS: usize = 5;

/// A holder or a waiter.
#[derive(Clone)]
pub struct Participant {
    pub mode: Mode,
    pub owner: Owner,
    pub label: Option<String>,
    pub since: Instant,
}

/// A summary of one lock's holders and waiters.
#[derive(Clone)]
pub struct LockSummary {
    pub name: String,
    pub holders: u64,
    pub waiters: u64,
    /// False if the wait queue was truncated, so that the counts are lower bounds.
    pub complete: bool,
    /// The holder that has held longest, with its token.
    pub oldest_holder: Option<(Participant, u64)>,
    pub first_waiters: Vec<Participant>,
}

impl LockSummary {
    pub fn waiting_since(&self) -> Option<Instant> {
        self.first_waiters.iter().map(|it| it.since).min()
    }
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub names: u64,
    /// Whether `names` may be an estimate.
    pub estimated: bool,
    pub contended: u64,
    pub waiters: u64,
}

impl Totals {
    pub fn add(&mut self, summary: &LockSummary) {
        self.contended += u64::from(summary.waiters > 0);
        self.waiters += summary.waiters;
    }
}

#[derive(Clone, Default)]
pub struct TopLocks(HashMap<String, LockSummary>);

impl TopLocks {
    /// Inserts or replaces the summary of a lock, and evicts unranked locks when over capacity.
    pub fn insert(&mut self, summary: LockSummary) {
        self.0.insert(summary.name.clone(), summary);
        if self.0.len() > 6 * RANKING_LENGTH {
            let ranked_names = self.ranked_names();
            self.0.retain(|name, _| ranked_names.contains(name));
        }
    }

    /// The names in any ranking.
    pub fn ranked_names(&self) -> HashSet<String> {
        let rankings = [
            self.contended(),
            self.longest_held(),
            self.longest_awaited(),
        ];
        let ranked_names = rankings.into_iter().flatten();
        ranked_names.map(|summary| summary.name.clone()).collect()
    }

    /// The age that a hold needs to enter the ranking.
    pub fn min_ranked_hold_age(&self) -> Duration {
        let ranking = self.longest_held();
        let last = ranking
            .get(RANKING_LENGTH - 1)
            .and_then(|it| it.oldest_holder.as_ref());
        last.map_or(Duration::ZERO, |(holder, _)| holder.since.elapsed())
    }

    pub fn contended(&self) -> Vec<&LockSummary> {
        self.rank_by(|summary| (summary.waiters > 0).then_some(Reverse(summary.waiters)))
    }

    pub fn longest_held(&self) -> Vec<&LockSummary> {
        self.rank_by(|summary| {
            summary
                .oldest_holder
                .as_ref()
                .map(|(holder, _)| holder.since)
        })
    }

    pub fn longest_awaited(&self) -> Vec<&LockSummary> {
        self.rank_by(LockSummary::waiting_since)
    }

    /// The first `RANKING_LENGTH` locks for which `key` is `Some`, in ascending order of key.
    fn rank_by<K: Ord>(&self, key: impl Fn(&LockSummary) -> Option<K>) -> Vec<&LockSummary> {
        let keyed = self
            .0
            .values()
            .filter_map(|summary| Some((key(summary)?, summary)));
        let mut keyed: Vec<_> = keyed.collect();
        keyed.sort_unstable_by(|a, b| (&a.0, &a.1.name).cmp(&(&b.0, &b.1.name)));
        keyed
            .into_iter()
            .take(RANKING_LENGTH)
            .map(|it| it.1)
            .collect()
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn create_summary(name: &str, since: Instant, waiters: u64) -> LockSummary {
        let participant = Participant {
            mode: Mode::Exclusive,
            owner: Owner {
                host: name.into(),
                pid: 7,
            },
            label: Some(name.into()),
            since,
        };
        LockSummary {
            name: name.into(),
            holders: 1,
            complete: true,
            waiters,
            first_waiters: vec![participant.clone(); MAX_KEPT_WAITERS.min(waiters as usize)],
            oldest_holder: Some((participant, 1)),
        }
    }

    fn parse_names(ranking: Vec<&LockSummary>) -> Vec<u64> {
        ranking.iter().map(|it| it.name.parse().unwrap()).collect()
    }

    #[test]
    fn rankings_are_exact_in_bounded_memory() {
        let (mut top_locks, start) = (TopLocks::default(), Instant::now());
        // A permutation of 0..10,000.
        for n in (0..10_000).map(|i| i * 7919 % 10_000) {
            top_locks.insert(create_summary(
                &n.to_string(),
                start + Duration::from_secs(n),
                n,
            ));
            assert!(top_locks.0.len() <= 6 * RANKING_LENGTH);
        }
        assert_eq!(
            parse_names(top_locks.longest_held()),
            Vec::from_iter(0..100)
        );
        assert_eq!(
            parse_names(top_locks.longest_awaited()),
            Vec::from_iter(1..=100)
        );
        assert_eq!(
            parse_names(top_locks.contended()),
            Vec::from_iter((9900..10_000).rev())
        );
    }

    #[test]
    fn a_later_summary_replaces_an_earlier_one() {
        let mut top_locks = TopLocks::default();
        top_locks.insert(create_summary("1", Instant::now(), 3));
        top_locks.insert(create_summary("1", Instant::now(), 0));
        assert!(top_locks.contended().is_empty());
        assert_eq!(parse_names(top_locks.longest_held()), [1]);
    }
}
