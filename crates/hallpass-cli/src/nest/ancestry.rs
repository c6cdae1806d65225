//! The enclosing runs of this process, as `HALLPASS_PARENTS` lists them.

use std::env;

use crate::exit::{self, Failure};

pub const ENV_VAR: &str = "HALLPASS_PARENTS";

/// A run that holds its locks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parent {
    /// The socket id of the outermost run.
    pub(super) socket: u64,
    /// The id of this run's hold in the outermost run's server.
    pub(super) hold: u64,
}

/// Each ancestor with its store and namespace, the outermost first. Runs on other stores stay in
/// the list, so that a run can nest across them.
#[derive(Debug, PartialEq, Eq)]
pub struct Ancestry(Vec<(Parent, String)>);

impl Ancestry {
    pub fn inherited() -> Result<Self, Failure> {
        let text = env::var_os(ENV_VAR).unwrap_or_default();
        text.to_str().and_then(Self::parse).ok_or_else(|| {
            let message = format!(
                "{ENV_VAR} has an invalid value {text:?}; pass it on unchanged or unset it"
            );
            Failure::new(exit::USAGE, message)
        })
    }

    fn parse(text: &str) -> Option<Self> {
        let entries = form_urlencoded::parse(text.as_bytes()).map(|(parent, store_id)| {
            let (socket, hold) = parent.split_once('.')?;
            let (socket, hold) = (u64::from_str_radix(socket, 16).ok()?, hold.parse().ok()?);
            Some((Parent { socket, hold }, store_id.into_owned()))
        });
        entries.collect::<Option<_>>().map(Self)
    }

    /// Every ancestor, the outermost first.
    pub fn list_parents(&self) -> Vec<Parent> {
        self.0.iter().map(|(parent, _)| *parent).collect()
    }

    /// The ancestors that use the store `store_id`, the nearest first.
    pub fn find_in_store(&self, store_id: &str) -> impl Iterator<Item = Parent> {
        let entries = self.0.iter().rev();
        entries.filter_map(move |(parent, parent_store_id)| {
            (parent_store_id == store_id).then_some(*parent)
        })
    }

    /// The value of [`ENV_VAR`] for the command of `run`.
    pub fn encode_for_child(&self, run: Parent, store_id: &str) -> String {
        let entries = self
            .0
            .iter()
            .map(|(parent, store_id)| (*parent, &**store_id));
        let pairs = (entries.chain([(run, store_id)]))
            .map(|(Parent { socket, hold }, store_id)| (format!("{socket:x}.{hold}"), store_id));
        let mut text = form_urlencoded::Serializer::new(String::new());
        text.extend_pairs(pairs).finish()
    }
}
