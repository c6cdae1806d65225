use std::fmt;

use arcstr::ArcStr;
use serde::{Deserialize, Deserializer, Serialize};

use crate::Invalid;
use crate::limits::MAX_NAME_BYTES;

/// The name of a lock: any UTF-8 of 1 to 512 bytes, compared byte for byte.
///
/// It displays quoted and escaped, so a name cannot inject log lines or terminal control sequences.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Name(ArcStr);

impl Name {
    /// Creates a name. Fails if `text` is empty or longer than 512 bytes.
    pub fn new(text: &str) -> Result<Self, Invalid> {
        match text.len() {
            0 => Err(Invalid::EmptyName),
            1..=MAX_NAME_BYTES => Ok(Self(text.into())),
            bytes => Err(Invalid::LongName { bytes }),
        }
    }

    /// The name as it was given.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
