use std::time::Duration;

use rslock::LockManager;

use super::CriticalSection;
use crate::job::Pattern;

const TTL: Duration = Duration::from_secs(10);

pub struct Rslock(LockManager);

impl super::Contender for Rslock {
    type Lock = String;

    async fn connect(url: &str) -> anyhow::Result<Self> {
        Ok(Self(LockManager::new(vec![url])))
    }

    fn prepare(&self, _: Pattern, mut names: Vec<String>) -> anyhow::Result<String> {
        Ok(names.remove(0))
    }

    async fn run_op(
        &self,
        pattern: Pattern,
        name: &String,
        work: &mut CriticalSection,
    ) -> anyhow::Result<()> {
        // `lock` fails after three attempts; `acquire_no_guard` retries until it succeeds.
        let lock = self.0.acquire_no_guard(name.as_str(), TTL).await?;
        work.run()?;
        if pattern == Pattern::Dropped {
            // Its guard releases nothing on drop.
            tokio::spawn(lock.release());
        } else {
            lock.release().await;
        }
        Ok(())
    }
}
