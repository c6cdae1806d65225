//! One JSON object, with each name on a line of its own.

use std::fmt::Write;
use std::time::Duration;

use hallpass::inspect::{State, Status, Waiter};
use hallpass::{Holder, Mode, QuarantineCause};
use serde_json::{Value, json};

use super::Listing;
use crate::redact::redact_value;

#[derive(Default)]
pub struct Json {
    has_names: bool,
}

impl Listing for Json {
    fn begin(&mut self, namespace: &str, state: State, total: Option<u64>) -> String {
        let (state, quarantine) = match state {
            State::Open => ("open", Value::Null),
            State::Quarantined(it) => ("quarantined", encode_quarantine(it.cause, Some(it.left))),
            State::Unopened(cause) => ("unopened", encode_quarantine(cause, None)),
        };
        let (namespace, total) = (json!(namespace), json!(total));
        format!(
            r#"{{"namespace":{namespace},"state":"{state}","quarantine":{quarantine},"total":{total},"names":["#
        )
    }

    fn format_names(&mut self, names: &[Status]) -> String {
        let mut text = String::new();
        for status in names {
            let needs_comma = std::mem::replace(&mut self.has_names, true);
            text += if needs_comma { ",\n" } else { "\n" };
            push_as_ascii(&mut text, &encode_status(status));
        }
        text
    }

    fn end(&mut self, complete: bool) -> String {
        format!("\n],\"complete\":{complete}}}\n")
    }
}

/// Escapes non-ASCII text. JSON allows DEL, C1 controls and bidirectional marks, which terminals
/// interpret.
fn push_as_ascii(text: &mut String, value: &Value) {
    for unit in value.to_string().encode_utf16() {
        match unit {
            ..0x7f => text.push(char::from(unit as u8)),
            _ => _ = write!(text, "\\u{unit:04x}"),
        }
    }
}

fn encode_quarantine(cause: QuarantineCause, left: Option<Duration>) -> Value {
    let cause = match cause {
        QuarantineCause::Missing => "missing",
        QuarantineCause::Restarted => "restarted",
        QuarantineCause::ReplicaReturned => "replica_returned",
        _ => "other",
    };
    json!({ "cause": cause, "left_ms": left.map(to_millis) })
}

fn encode_status(status: &Status) -> Value {
    json!({
        "name": redact_value(status.name.as_str()),
        "holders": Value::from_iter(status.holders.iter().map(encode_holder)),
        "waiters": Value::from_iter(status.waiters.iter().map(encode_waiter)),
        "contended": status.contended,
        "complete": status.complete,
    })
}

fn encode_holder(holder: &Holder) -> Value {
    let (mode, permits) = encode_mode(holder.mode);
    json!({
        "mode": mode,
        "permits": permits,
        "token": holder.token,
        "count": holder.count,
        "host": holder.owner.host,
        "pid": holder.owner.pid,
        "label": holder.label.as_deref().map(redact_value),
        "age_ms": to_millis(holder.age),
        "lease_left_ms": to_millis(holder.lease_left),
    })
}

fn encode_waiter(waiter: &Waiter) -> Value {
    let (mode, permits) = encode_mode(waiter.mode);
    json!({
        "mode": mode,
        "permits": permits,
        "count": waiter.count,
        "host": waiter.owner.host,
        "pid": waiter.owner.pid,
        "label": waiter.label.as_deref().map(redact_value),
        "age_ms": to_millis(waiter.age),
        "lease_left_ms": to_millis(waiter.lease_left),
    })
}

fn encode_mode(mode: Mode) -> (&'static str, Option<u32>) {
    match mode {
        Mode::Exclusive => ("exclusive", None),
        Mode::Shared => ("shared", None),
        Mode::Permit(count) => ("permit", Some(count)),
    }
}

fn to_millis(duration: Duration) -> u64 {
    duration.as_millis() as u64
}
