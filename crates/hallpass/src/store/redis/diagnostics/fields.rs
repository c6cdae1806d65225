//! Finds fields in the namespace's hash that hallpass did not write.

use std::time::Duration;

use tokio::time::Instant;

use crate::store::diagnostics::{Diagnostics, run_check};
use crate::store::redis::store_connection::RedisConnection;
use crate::store::{Finding, Level};

const SCAN_TIMEOUT: Duration = Duration::from_secs(3);
const FIELDS_PER_CALL: usize = 1024;
const MAX_REPORTED_FIELDS: usize = 5;
/// The length of a ticket with no payload. See `lua/queue.lua`.
const MIN_TICKET_BYTES: usize = 57;

type Field = (Vec<u8>, Vec<u8>);

pub(super) async fn check_fields(
    connection: &RedisConnection,
    diagnostics: &mut Diagnostics,
) -> Result<(), Finding> {
    let (start, mut cursor, mut reported_count) = (Instant::now(), 0, 0);
    loop {
        let mut scan = redis::cmd("HSCAN");
        (scan.arg(&connection.context.key).arg(cursor)).arg(("COUNT", FIELDS_PER_CALL));
        let page = async {
            let page = connection
                .connection
                .query::<(u64, Vec<Field>)>(&scan)
                .await;
            page.map_err(|error| connection.context.to_store_error(&error))
        };
        let (next_cursor, fields) = run_check("namespace", page).await?;
        for (field, value) in fields {
            let level = match is_well_formed(&field, &value) {
                Some(true) => continue,
                Some(false) => Level::Fault,
                None => Level::Warning,
            };
            let finding =
                Finding::from_error("namespace", &connection.context.damaged_field_error(&field));
            diagnostics.record(Finding { level, ..finding });
            reported_count += 1;
            if reported_count == MAX_REPORTED_FIELDS {
                return Ok(());
            }
        }
        cursor = next_cursor;
        if cursor == 0 || start.elapsed() > SCAN_TIMEOUT {
            return Ok(());
        }
    }
}

/// `None` for a field that the script never reads. `lua/main.lua` lists the others.
fn is_well_formed(field: &[u8], value: &[u8]) -> Option<bool> {
    Some(match field {
        // The script has checked these.
        b"format" | b"epoch" | b"token" | b"quorum" => true,
        b"sweep" => !value.is_empty() && value.iter().all(u8::is_ascii_digit),
        [b'L', lease @ ..] => lease.len() == 8 && value.len() == 32,
        [b'O', lease @ ..] => lease.len() == 8,
        [b'R', lease @ ..] => lease.len() == 8 && value.len().is_multiple_of(16),
        [b'T', ticket @ ..] => ticket.len() == 16 && value.len() > MIN_TICKET_BYTES,
        [b'K' | b'N', ..] => match value {
            [b'T', ..] => value.len() >= MIN_TICKET_BYTES,
            // A list starts with its head's reference, as a MessagePack string of 17 bytes.
            _ => value.starts_with(b"Q\xb1T"),
        },
        _ => return None,
    })
}
