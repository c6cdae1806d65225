//! Temporary servers and two replicas. A real service has no need of this file.

use std::process::Command;

use hallpass_test_support::{PostgresServer, Process, RedisServer};

use crate::FatalError;

const ADDRESSES: [&str; 2] = ["127.0.0.1:3001", "127.0.0.1:3002"];

pub async fn run() -> Result<(), FatalError> {
    let (redis, postgres) = (RedisServer::start(), PostgresServer::start());
    let mut replicas = Vec::new();
    for address in ADDRESSES {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .env("HALLPASS_STORE", format!("{}?max_lease=3s", redis.url()))
            .env("DATABASE_URL", postgres.url())
            .env("SHOP_ADDRESS", address);
        let mut replica = Process::spawn(&mut command)?;
        println!("process {} will serve {address}", replica.child().id());
        replicas.push(replica);
    }
    println!("Ctrl-C stops everything and deletes the data");
    Ok(tokio::signal::ctrl_c().await?)
}
