//! One trial of a contender: tasks that acquire and release in a loop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hallpass::Locks;
use tokio::task::JoinSet;

use super::lock_service::Session;

pub const TASKS: usize = 64;

pub enum Contender {
    /// The tasks are spread over these clients.
    Hallpass(Vec<Locks>),
    LockService(Vec<Session>),
}

#[derive(Clone, Copy)]
pub enum Names {
    Distinct,
    One,
}

enum Caller {
    Hallpass(Locks),
    LockService(Session),
}

impl Contender {
    /// Returns ops per second. Ops that finish after `time` count, and so does their duration.
    pub async fn run_trial(&self, names: Names, time: Duration) -> Result<f64> {
        let start = Instant::now();
        let shared_flag = Arc::<AtomicBool>::default();
        let mut tasks = JoinSet::new();
        for task in 0..TASKS {
            let (name, is_held) = match names {
                Names::Distinct => (format!("order:{task}"), Arc::default()),
                Names::One => ("order".into(), shared_flag.clone()),
            };
            let mut caller = match self {
                Self::Hallpass(clients) => Caller::Hallpass(clients[task % clients.len()].clone()),
                Self::LockService(sessions) => Caller::LockService(sessions[task].clone()),
            };
            tasks.spawn(async move {
                let mut ops = 0;
                while start.elapsed() < time {
                    caller.run_op(&name, &is_held).await?;
                    ops += 1;
                }
                anyhow::Ok(ops)
            });
        }
        let ops = tasks.join_all().await.into_iter().sum::<Result<u32>>()?;
        Ok(f64::from(ops) / start.elapsed().as_secs_f64())
    }
}

impl Caller {
    async fn run_op(&mut self, name: &str, is_held: &AtomicBool) -> Result<()> {
        match self {
            Self::Hallpass(locks) => {
                let guard = locks.lock(name).await?;
                check_exclusion(is_held).await?;
                Ok(guard.release().await?)
            }
            Self::LockService(session) => {
                let key = session.lock(name).await?;
                check_exclusion(is_held).await?;
                session.unlock(key).await
            }
        }
    }
}

/// Yields while the lock is held, and fails if another task holds it too.
async fn check_exclusion(is_held: &AtomicBool) -> Result<()> {
    ensure!(!is_held.swap(true, SeqCst), "two tasks held one name");
    tokio::task::yield_now().await;
    is_held.store(false, SeqCst);
    Ok(())
}
