//! A history of holds, and a checker for it that is independent of the store.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

/// An interval in which a guard's `is_held()` was true. All times are offsets from one instant.
///
/// `from` is read after the grant, and `until` before a check that passed. Scheduling delays can
/// therefore only shorten an interval, and never cause a violation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hold {
    /// The client's index.
    pub client: usize,
    /// The lock name.
    pub name: String,
    /// Whether it admits other shared holds.
    pub is_shared: bool,
    /// Its fencing token.
    pub token: u64,
    /// The start of the interval.
    pub from: Duration,
    /// The end of the interval.
    pub until: Duration,
    /// The grace period if the hold was lost, or zero if it was released.
    pub grace: Duration,
}

/// The guarantee that was violated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ViolationKind {
    /// The two intervals overlap.
    Overlap,
    /// The later hold began within the grace period of the earlier hold.
    ShortGracePeriod,
    /// The later hold's token is not higher than the earlier hold's.
    TokenOrder,
}

/// Two conflicting holds that violate a guarantee.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// The guarantee.
    pub violation_kind: ViolationKind,
    /// The hold that began first.
    pub earlier: Hold,
    /// The hold that began second.
    pub later: Hold,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (violation_kind, earlier, later) = (self.violation_kind, &self.earlier, &self.later);
        write!(f, "{violation_kind:?}:\n  {earlier:?}\n  {later:?}")
    }
}

/// The holds of a run, in any order.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// No hold may be nested in another.
    pub holds: Vec<Hold>,
}

impl History {
    /// Returns, for each hold and guarantee, the worst violation against an earlier conflicting
    /// hold.
    pub fn find_violations(&self) -> Vec<Violation> {
        let mut holds: Vec<_> = self.holds.iter().collect();
        holds.sort_by_key(|hold| hold.from);
        // For each name: the maxima of its exclusive holds, and of all its holds.
        let mut maxima_by_name = BTreeMap::<&str, [Option<Maxima>; 2]>::new();
        let mut violations = Vec::new();
        for hold in holds {
            let [exclusive, all] = maxima_by_name.entry(&hold.name).or_default();
            let conflicting = if hold.is_shared { &*exclusive } else { &*all };
            violations.extend(
                conflicting
                    .iter()
                    .flat_map(|maxima| maxima.find_violations(hold)),
            );
            Maxima::add(all, hold);
            if !hold.is_shared {
                Maxima::add(exclusive, hold);
            }
        }
        violations
    }

    /// Panics if there is a violation, or no hold to check.
    #[track_caller]
    pub fn assert_no_violations(&self) {
        assert!(!self.holds.is_empty(), "the history has no holds");
        let violations = self.find_violations();
        let first: Vec<_> = violations.iter().take(5).map(|it| it.to_string()).collect();
        let (count, first) = (violations.len(), first.join("\n"));
        assert!(count == 0, "{count} violations, starting with:\n{first}");
    }
}

/// Among some earlier holds, those with the highest end, end of grace period and token.
struct Maxima<'a> {
    last_to_end: &'a Hold,
    last_to_stop: &'a Hold,
    highest: &'a Hold,
}

impl<'a> Maxima<'a> {
    fn add(maxima: &mut Option<Self>, hold: &'a Hold) {
        use std::cmp::max_by_key;
        let maxima = maxima.get_or_insert(Self {
            last_to_end: hold,
            last_to_stop: hold,
            highest: hold,
        });
        maxima.last_to_end = max_by_key(maxima.last_to_end, hold, |it| it.until);
        maxima.last_to_stop = max_by_key(maxima.last_to_stop, hold, |it| it.until + it.grace);
        maxima.highest = max_by_key(maxima.highest, hold, |it| it.token);
    }

    fn find_violations(&self, later: &Hold) -> impl Iterator<Item = Violation> {
        let too_early = if later.from < self.last_to_end.until {
            Some((ViolationKind::Overlap, self.last_to_end))
        } else {
            let stop = self.last_to_stop.until + self.last_to_stop.grace;
            (later.from < stop).then_some((ViolationKind::ShortGracePeriod, self.last_to_stop))
        };
        let too_low = later.token <= self.highest.token;
        let too_low = too_low.then_some((ViolationKind::TokenOrder, self.highest));
        let violation_kinds = too_early.into_iter().chain(too_low);
        violation_kinds.map(|(violation_kind, earlier)| Violation {
            violation_kind,
            earlier: earlier.clone(),
            later: later.clone(),
        })
    }
}
