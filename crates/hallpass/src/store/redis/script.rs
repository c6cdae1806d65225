//! Runs a Lua script, also on a server that is above `maxmemory`.

use redis::aio::MultiplexedConnection;
use redis::{FromRedisValue, RedisResult, ToRedisArgs, cmd};

pub(super) struct Script {
    source: String,
    sha1: String,
}

impl Script {
    pub fn new(source: impl Into<String>) -> Self {
        let source = source.into();
        let sha1 = redis::Script::new(&source).get_hash().into();
        Self { source, sha1 }
    }

    /// `arguments` are those of `EVALSHA` after the digest: the key count, the keys and the rest.
    pub async fn call<T: FromRedisValue>(
        &self,
        mut connection: MultiplexedConnection,
        arguments: impl ToRedisArgs,
    ) -> RedisResult<T> {
        let mut evalsha = cmd("EVALSHA");
        evalsha.arg(&self.sha1).arg(&arguments);
        match evalsha.query_async(&mut connection).await {
            Err(error) if error.code() == Some("NOSCRIPT") => {}
            response => return response,
        }
        match Box::pin(self.load(connection.clone())).await {
            Ok(()) => Box::pin(evalsha.query_async(&mut connection)).await,
            // A full Valkey 9.2 rejects SCRIPT LOAD, but releases and renewals must go on.
            Err(full) if full.code() == Some("OOM") => {
                let mut eval = cmd("EVAL");
                eval.arg(&self.source).arg(&arguments);
                match Box::pin(eval.query_async(&mut connection)).await {
                    Err(error) if error.code() == Some("NOPERM") => Err(full),
                    response => response,
                }
            }
            Err(error) => Err(error),
        }
    }

    pub async fn load(&self, mut connection: MultiplexedConnection) -> RedisResult<()> {
        let mut load = cmd("SCRIPT");
        load.arg("LOAD").arg(&self.source);
        load.exec_async(&mut connection).await
    }
}
