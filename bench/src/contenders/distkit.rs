use std::sync::Arc;

use anyhow::ensure;
use distkit::DistkitError;
use distkit::lock::{LockError, LockGuardState, LockOptions, Mutex, RwLock};
use redis::aio::ConnectionManager;

use super::CriticalSection;
use crate::job::Pattern;

pub struct Distkit(ConnectionManager);

/// Each has an owner id, so tasks must not share one.
pub enum Lock {
    Exclusive(Arc<Mutex>),
    Shared(Arc<RwLock>),
}

impl super::Contender for Distkit {
    type Lock = Lock;

    async fn connect(url: &str) -> anyhow::Result<Self> {
        Ok(Self(
            ConnectionManager::new(redis::Client::open(url)?).await?,
        ))
    }

    fn prepare(&self, pattern: Pattern, names: Vec<String>) -> anyhow::Result<Lock> {
        // Its keys may not contain a colon.
        let key = names[0].replace(':', "-").try_into()?;
        let options = LockOptions::new(key, self.0.clone());
        Ok(match pattern {
            Pattern::Readers => Lock::Shared(RwLock::new(options)),
            _ => Lock::Exclusive(Mutex::new(options)),
        })
    }

    /// Tries first, because the calls that wait begin with a timer tick even if the lock is free.
    async fn run_op(
        &self,
        pattern: Pattern,
        lock: &Lock,
        work: &mut CriticalSection,
    ) -> anyhow::Result<()> {
        let state = match lock {
            Lock::Exclusive(lock) => {
                let guard = match lock.try_lock().await {
                    Err(DistkitError::LockError(LockError::AcquireFail)) => lock.lock().await?,
                    result => result?,
                };
                work.run()?;
                if pattern == Pattern::Dropped {
                    return Ok(());
                }
                guard.release().await?
            }
            Lock::Shared(lock) => {
                let guard = match lock.try_read().await {
                    Err(DistkitError::LockError(LockError::AcquireFail)) => lock.read().await?,
                    result => result?,
                };
                work.run()?;
                guard.release().await?
            }
        };
        ensure!(state == LockGuardState::Released, "distkit lost a lock");
        Ok(())
    }
}
