//! The imports, variables and functions that the manual's code fragments assume. Samples that are
//! complete programs are compiled without them.

#![cfg(test)]
#![allow(unused, reason = "a fragment is compiled and never called")]

use std::time::Duration;

use hallpass::Locks;
use hallpass::postgres::job::{Attempt, Timestamp};
use hallpass::postgres::{self, IdempotencyKey};
use sqlx::{PgConnection, PgPool};

macro_rules! fragment {
    ($locks:ident $pool:ident $attempt:ident $key:ident $request:ident $code:block) => {
        async fn fragment(
            $locks: Locks,
            $pool: PgPool,
            $attempt: Attempt,
            $key: &str,
            $request: String,
        ) -> Result<(), Box<dyn std::error::Error>> {
            $code;
            Ok(())
        }
    };
}

async fn reserve(_: &Locks) -> Result<(), hallpass::Error> {
    Ok(())
}

async fn charge(_: &mut PgConnection, _: &str) -> Result<u32, postgres::Error> {
    Ok(0)
}

async fn pay(_: &mut PgConnection) -> Result<(), postgres::Error> {
    Ok(())
}

/// The leader's work in the leader election sample.
async fn lead(_: u64) {}

async fn send_report(_: Timestamp) -> Result<(), postgres::Error> {
    Ok(())
}

include!(concat!(env!("OUT_DIR"), "/samples.rs"));
