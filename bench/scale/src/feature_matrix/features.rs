//! The measured features, described independently of the interface.

use std::time::Duration;

use hallpass::Mode;

#[derive(Clone, Copy)]
pub enum Flow {
    Release,
    Drop,
    Try,
    With,
    Reenter,
    Nest,
    Upgrade,
    Downgrade,
}

#[derive(Clone, Copy)]
pub struct Feature {
    pub flow: Flow,
    pub mode: Mode,
    pub names: usize,
    pub name_bytes: usize,
    /// Whether all callers request the same names.
    pub contended: bool,
    pub label_bytes: usize,
    pub fixed_lease: Option<Duration>,
}

pub const PLAIN: Feature = Feature {
    flow: Flow::Release,
    mode: Mode::Exclusive,
    names: 1,
    name_bytes: 24,
    contended: false,
    label_bytes: 0,
    fixed_lease: None,
};
const CONTENDED: Feature = Feature {
    contended: true,
    ..PLAIN
};
const MINUTE: Option<Duration> = Some(Duration::from_secs(60));

#[rustfmt::skip]
pub const FEATURES: &[(&str, Feature)] = &[
    ("lock", PLAIN),
    ("guard dropped", Feature { flow: Flow::Drop, ..PLAIN }),
    ("`with`", Feature { flow: Flow::With, ..PLAIN }),
    ("try", Feature { flow: Flow::Try, ..PLAIN }),
    ("fixed lease", Feature { fixed_lease: MINUTE, ..PLAIN }),
    ("200-byte label", Feature { label_bytes: 200, ..PLAIN }),
    ("500-byte name", Feature { name_bytes: 500, ..PLAIN }),
    ("8 names", Feature { names: 8, ..PLAIN }),
    ("1,000 names", Feature { names: 1000, ..PLAIN }),
    ("re-entry", Feature { flow: Flow::Reenter, ..PLAIN }),
    ("nested", Feature { flow: Flow::Nest, ..PLAIN }),
    ("upgrade", Feature { flow: Flow::Upgrade, mode: Mode::Shared, ..PLAIN }),
    ("downgrade", Feature { flow: Flow::Downgrade, ..PLAIN }),
    ("contended lock", CONTENDED),
    ("contended read", Feature { mode: Mode::Shared, ..CONTENDED }),
    ("contended 5 permits", Feature { mode: Mode::Permit(5), ..CONTENDED }),
    ("contended fixed lease", Feature { fixed_lease: MINUTE, ..CONTENDED }),
    ("contended label", Feature { label_bytes: 20, ..CONTENDED }),
    ("contended 8 names", Feature { names: 8, ..CONTENDED }),
];

impl Feature {
    /// The feature to compare it with.
    pub fn baseline(&self) -> &'static str {
        if self.contended {
            "contended lock"
        } else {
            "lock"
        }
    }

    /// How many plain locks one op amounts to.
    pub fn lock_count(&self) -> usize {
        match self.flow {
            Flow::Reenter | Flow::Nest | Flow::Upgrade | Flow::Downgrade => 2 * self.names,
            _ => self.names,
        }
    }

    /// `trial` keeps the names apart from any that an earlier trial is still releasing.
    pub fn job(self, trial: usize, caller: usize) -> Job {
        let owner = if self.contended { 0 } else { caller };
        let name = |part: String| {
            let name = format!("tenant/{trial}/{owner}/{part}");
            format!("{name:_<0$}", self.name_bytes)
        };
        Job {
            feature: self,
            names: (0..self.names).map(|it| name(it.to_string())).collect(),
            child: name(
                if matches!(self.flow, Flow::Nest) {
                    "child"
                } else {
                    "0"
                }
                .into(),
            ),
            label: (self.label_bytes > 0).then(|| format!("{caller:x<0$}", self.label_bytes)),
        }
    }
}

/// What one caller repeats.
pub struct Job {
    pub feature: Feature,
    pub names: Vec<String>,
    /// The name of the nested request, if the flow has one.
    pub child: String,
    pub label: Option<String>,
}
