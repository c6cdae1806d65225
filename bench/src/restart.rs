//! Whether each contender grants a held lock again when Redis restarts empty.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use hallpass_test_support::RedisServer;

use crate::contenders::{Kind, redisson};
use crate::job::{Job, Pattern};
use crate::report;
use crate::worker::{self, Worker};

/// Within the shortest default lease of any contender, so that no lock simply expires.
const HOLD: Duration = Duration::from_secs(9);
/// Enough for a new JVM to take its first lock.
const FIRST_ACQUIRE_DELAY: Duration = Duration::from_secs(2);

pub fn run(write: bool) -> anyhow::Result<()> {
    redisson::build()?;
    let mut table = String::from("| Contender | No restart | Redis restarts |\n|---|---|---|\n");
    for &kind in Kind::value_variants() {
        if kind == Kind::Hallpass || kind.is_peer() {
            let (control, restarted) = (run_trial(kind, false)?, run_trial(kind, true)?);
            table += &format!("| {} | {control} | {restarted} |\n", kind.name());
        }
    }
    print!("{table}");
    if write {
        report::write_section(
            &Path::new(report::DOCS).join("benchmarks.md"),
            "restart",
            &table,
        )?;
    }
    Ok(())
}

/// Describes the outcome for a second process that requests a lock which the first one holds.
fn run_trial(kind: Kind, restarts: bool) -> anyhow::Result<&'static str> {
    let job = |work| Job {
        pattern: Pattern::One,
        tasks: 1,
        duration: Duration::from_millis(100),
        work,
        blocking: true,
        prefix: "order".into(),
    };
    let mut server = RedisServer::start();
    let mut holder = Worker::start(&mut kind.command(&server.url())?)?;
    let started_at = Instant::now();
    holder.send(&job(HOLD))?;
    sleep(FIRST_ACQUIRE_DELAY);
    if restarts {
        server.restart();
    }
    let second_worker = Worker::start(&mut kind.command(&server.url())?)?;
    worker::run(&mut [second_worker], &job(Duration::ZERO))?;
    Ok(match started_at.elapsed() < HOLD {
        true => "**Two holders**",
        false => "The second waits",
    })
}
