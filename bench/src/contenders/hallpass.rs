use hallpass::Locks;

use super::CriticalSection;
use crate::job::Pattern;

pub struct Hallpass(Locks);

impl super::Contender for Hallpass {
    type Lock = Vec<String>;

    async fn connect(url: &str) -> anyhow::Result<Self> {
        Ok(Self(Locks::connect(url).await?))
    }

    fn prepare(&self, _: Pattern, names: Vec<String>) -> anyhow::Result<Vec<String>> {
        Ok(names)
    }

    async fn run_op(
        &self,
        pattern: Pattern,
        names: &Vec<String>,
        work: &mut CriticalSection,
    ) -> anyhow::Result<()> {
        let request = match pattern {
            Pattern::Readers => self.0.read(&names[0]),
            Pattern::Several => self.0.lock_all(names),
            _ => self.0.lock(&names[0]),
        };
        let guard = request.await?;
        work.run()?;
        if pattern != Pattern::Dropped {
            guard.release().await?;
        }
        Ok(())
    }
}
