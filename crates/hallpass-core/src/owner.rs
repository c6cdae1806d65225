use std::fmt;

use serde::{Deserialize, Serialize};

/// The process that owns a lease.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    /// The name of its host.
    pub host: String,
    /// Its process id on that host.
    pub pid: u32,
}

impl Owner {
    /// The bytes that a store keeps with the lease.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_vec(self).expect("serializing to a Vec cannot fail")
    }

    /// Decodes stored bytes. They are only diagnostic, so invalid ones yield the default owner.
    pub fn decode(bytes: &[u8]) -> Self {
        postcard::from_bytes(bytes).unwrap_or_default()
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} on {}", self.pid, self.host.escape_debug())
    }
}
