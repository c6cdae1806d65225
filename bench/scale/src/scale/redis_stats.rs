//! Statistics from Redis's `INFO` and `SLOWLOG`.

use anyhow::{Context, Result};
use hallpass_test_support::RedisServer;
use redis::{InfoDict, Value, from_redis_value_ref};

use crate::report::{Row, format_number};

const LONGEST_CALL_MS: f64 = 10.0;

/// A server that logs every call of a millisecond or more.
pub fn start_slowlog_server() -> RedisServer {
    RedisServer::builder()
        .args(["--slowlog-log-slower-than", "1000"])
        .args(["--slowlog-max-len", "1000000"])
        .start()
}

/// Reads the slow log and empties it.
pub fn take_longest_call(server: &RedisServer, during: &str) -> Result<Row> {
    let entries: Vec<Vec<Value>> = server.query(&["SLOWLOG", "GET", "-1"]);
    server.run(&["SLOWLOG", "RESET"]);
    let mut times_ms = Vec::new();
    for entry in entries {
        let arguments: Vec<Vec<u8>> = from_redis_value_ref(&entry[3])?;
        if arguments[0].eq_ignore_ascii_case(b"evalsha") {
            times_ms.push(from_redis_value_ref::<f64>(&entry[2])? / 1e3);
        }
    }
    let slow_call_count = times_ms.iter().filter(|ms| **ms > LONGEST_CALL_MS).count();
    let value = match times_ms.into_iter().reduce(f64::max) {
        None => "under 1 ms".into(),
        Some(ms) if slow_call_count == 0 => format!("{} ms", format_number(ms)),
        Some(ms) => format!(
            "{} ms; {slow_call_count} calls over {LONGEST_CALL_MS} ms",
            format_number(ms)
        ),
    };
    let row = Row::new(format!("Longest script call, {during}"), value);
    Ok(row.target(format!("{LONGEST_CALL_MS} ms"), slow_call_count == 0))
}

/// The size of the default namespace.
pub fn count_fields(server: &RedisServer) -> usize {
    server.query(&["HLEN", "hallpass:{hallpass}"])
}

pub struct RedisUsage {
    pub calls: f64,
    pub cpu_seconds: f64,
    pub bytes_received: f64,
}

impl RedisUsage {
    pub fn read(server: &RedisServer) -> Result<Self> {
        let info: InfoDict = server.query(&["INFO", "ALL"]);
        let number = |field| info.get::<f64>(field).context(field);
        let scripts: String = info.get("cmdstat_evalsha").context("no script has run")?;
        let calls = scripts.split(',').find_map(|it| it.strip_prefix("calls="));
        Ok(Self {
            calls: calls.context("INFO does not count calls")?.parse()?,
            cpu_seconds: number("used_cpu_sys")? + number("used_cpu_user")?,
            bytes_received: number("total_net_input_bytes")?,
        })
    }

    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            calls: self.calls - earlier.calls,
            cpu_seconds: self.cpu_seconds - earlier.cpu_seconds,
            bytes_received: self.bytes_received - earlier.bytes_received,
        }
    }
}
