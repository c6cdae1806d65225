//! The user's command and its environment variables.

use std::ffi::{OsStr, OsString};
use std::process::Command;

use crate::exit::{self, Failure};
use crate::nest::{self, Ancestry, Parent};
use crate::store::{self, StoreOption};

const TOKEN_VARIABLE: &str = "HALLPASS_TOKEN";

pub struct Program<'a> {
    path: &'a OsStr,
    args: &'a [OsString],
    /// The store URL.
    pub url: &'a str,
    pub ancestry: Ancestry,
}

impl<'a> Program<'a> {
    pub fn new(
        path: &'a OsStr,
        args: &'a [OsString],
        store: &'a StoreOption,
    ) -> Result<Self, Failure> {
        let url = store.url()?;
        if store::get_store_id(url)?.starts_with("memory:") {
            let message = "memory: is private to one process, so it cannot exclude other processes; \
                           use `local` for this host";
            return Err(Failure::new(exit::USAGE, message));
        }
        Ok(Self {
            path,
            args,
            url,
            ancestry: Ancestry::inherited()?,
        })
    }

    /// The command with `token`. Runs that it starts on the store `store_id` are nested in `run`.
    pub fn build_locked_command(&self, token: u64, run: Parent, store_id: &str) -> Command {
        let mut command = self.build_unlocked_command();
        command
            .env(TOKEN_VARIABLE, token.to_string())
            .env(nest::ENV_VAR, self.ancestry.encode_for_child(run, store_id));
        command
    }

    /// The command without `HALLPASS_TOKEN`, even if an enclosing run set it.
    pub fn build_unlocked_command(&self) -> Command {
        let mut command = Command::new(self.path);
        command
            .args(self.args)
            .env_remove(TOKEN_VARIABLE)
            .env(store::ENV_VAR, self.url);
        command
    }
}
