use redissun::{Client, FairLock, MultiLock, RwLock};

use super::CriticalSection;
use crate::job::Pattern;

pub struct Redissun(Client);

/// The owner of each is the tokio task that acquires it.
pub enum Lock {
    Plain(redissun::Lock),
    Fair(FairLock),
    Shared(RwLock),
    Several(MultiLock),
}

impl super::Contender for Redissun {
    type Lock = Lock;

    async fn connect(url: &str) -> anyhow::Result<Self> {
        Ok(Self(Client::builder().url(url).build().await?))
    }

    fn prepare(&self, pattern: Pattern, names: Vec<String>) -> anyhow::Result<Lock> {
        let name = names[0].as_str();
        Ok(match pattern {
            Pattern::Fair => Lock::Fair(self.0.fair_lock(name)),
            Pattern::Readers => Lock::Shared(self.0.rw_lock(name)),
            Pattern::Several => {
                let locks = names.into_iter().map(|name| self.0.lock(name));
                Lock::Several(self.0.multi_lock(locks)?)
            }
            _ => Lock::Plain(self.0.lock(name)),
        })
    }

    async fn run_op(
        &self,
        pattern: Pattern,
        lock: &Lock,
        work: &mut CriticalSection,
    ) -> anyhow::Result<()> {
        let guard = match lock {
            Lock::Plain(lock) => lock.lock().await?,
            Lock::Fair(lock) => lock.lock().await?,
            Lock::Shared(lock) => lock.read().await?,
            Lock::Several(lock) => {
                let guard = lock.lock().await?;
                work.run()?;
                return Ok(guard.unlock().await?);
            }
        };
        work.run()?;
        if pattern != Pattern::Dropped {
            guard.unlock().await?;
        }
        Ok(())
    }
}
