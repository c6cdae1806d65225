//! The baseline: a minimal Redis lock with no waiting, renewal or fencing token.

use anyhow::ensure;
use redis::aio::MultiplexedConnection;

use super::CriticalSection;
use crate::job::Pattern;

const RELEASE: &str =
    "if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end return 0";
const TTL_MILLIS: u64 = 10_000;

pub struct Baseline {
    connection: MultiplexedConnection,
    release_sha: String,
}

impl super::Contender for Baseline {
    type Lock = String;

    async fn connect(url: &str) -> anyhow::Result<Self> {
        let mut connection = redis::Client::open(url)?
            .get_multiplexed_async_connection()
            .await?;
        let release_sha = redis::Script::new(RELEASE)
            .load_async(&mut connection)
            .await?;
        Ok(Self {
            connection,
            release_sha,
        })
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
        let (mut connection, owner) = (self.connection.clone(), fastrand::u64(..));
        let mut set = redis::cmd("SET");
        set.arg((name, owner, "NX", "PX", TTL_MILLIS));
        ensure!(
            set.query_async::<bool>(&mut connection).await?,
            "{name} is already locked"
        );
        work.run()?;
        let mut delete = redis::cmd("EVALSHA");
        delete.arg((&self.release_sha, 1, name, owner));
        let release = async move { delete.query_async::<bool>(&mut connection).await };
        if pattern == Pattern::Dropped {
            // A failed release is detected by the next acquire of this name.
            tokio::spawn(release);
        } else {
            ensure!(release.await?, "{name} was lost");
        }
        Ok(())
    }
}
