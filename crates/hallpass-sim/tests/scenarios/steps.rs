//! Parses and executes a scenario's steps, and records their output.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::panic::Location;

use hallpass_core::{
    AcquireParams, ClientEvent, Failure, LockSet, Mode, Name, RequestId, WaitPolicy,
};

use crate::context::TestContext;

struct ScenarioRunner {
    context: TestContext,
    /// The client name and request id, by request name.
    requests: BTreeMap<String, (String, RequestId)>,
    output: String,
}

/// Runs `scenario` and returns its text with the actual output.
pub fn run_scenario(scenario: &str) -> String {
    let mut runner = ScenarioRunner {
        context: TestContext::new(),
        requests: BTreeMap::new(),
        output: String::new(),
    };
    for line in scenario.lines() {
        if line.is_empty() || line.starts_with(['#', '>']) {
            writeln!(runner.output, "{line}").unwrap();
        }
        if let Some(steps) = line.strip_prefix('>') {
            for step in steps.split(';') {
                runner.run_step(&step.split_whitespace().collect::<Vec<_>>());
            }
            runner.context.run_until_idle();
            for (request, event) in std::mem::take(&mut runner.context.events) {
                writeln!(runner.output, "{request} {}", format_event(&event)).unwrap();
            }
        }
    }
    runner.output
}

impl ScenarioRunner {
    fn run_step(&mut self, words: &[&str]) {
        let context = &mut self.context;
        match *words {
            [request, "=", requester, verb, ref rest @ ..] => {
                self.acquire(request, requester, verb, rest)
            }
            ["release", request] => {
                let (client_name, id) = &self.requests[request];
                context.get_client(client_name).client.release(*id);
            }
            ["downgrade", request] => {
                let (client_name, id) = &self.requests[request];
                if let Err(failure) = context.get_client(client_name).client.downgrade(*id) {
                    (context.events).push((request.into(), ClientEvent::Failed(failure)));
                }
            }
            ["revoke", name] => context.revoke(Name::new(name).unwrap()),
            ["sleep", duration] => context.sleep(humantime::parse_duration(duration).unwrap()),
            ["stall", client_name] => context.get_client(client_name).stalled = true,
            ["resume", client_name] => context.get_client(client_name).stalled = false,
            ["send", client_name] => {
                let test_client = context.get_client(client_name);
                test_client.in_flight_batch = test_client.client.next_batch();
                assert!(test_client.in_flight_batch.is_some(), "no batch to send");
                test_client.stalled = true;
            }
            ["disconnect", client_name] => {
                let test_client = context.get_client(client_name);
                (test_client.in_flight_batch, test_client.stalled) = (None, false);
                test_client.client.on_connection_lost();
            }
            ["delay-move", client_name] => {
                context.get_client(client_name).delays_move_to_head = true
            }
            ["deliver-move", client_name] => {
                let test_client = context.get_client(client_name);
                assert!(
                    test_client.in_flight_batch.is_some(),
                    "no MoveToHead was delayed"
                );
                test_client.stalled = false;
            }
            ["drop-notifications", client_name] => {
                context.get_client(client_name).drops_notifications = true
            }
            ["crash", client_name] => context.get_client(client_name).crashed = true,
            ["drop-response", client_name] => context.get_client(client_name).drops_response = true,
            ["calls", client_name] => {
                let call_count = std::mem::take(&mut context.get_client(client_name).call_count);
                writeln!(self.output, "{client_name} made {call_count} calls").unwrap();
            }
            ["records"] => {
                writeln!(self.output, "{} records", context.store.record_count()).unwrap()
            }
            _ => panic!("unknown step {words:?}"),
        }
    }

    fn acquire(&mut self, request: &str, requester: &str, verb: &str, words: &[&str]) {
        let (client_name, parent) = match self.requests.get(requester) {
            Some((client_name, parent)) => (client_name.clone(), Some(*parent)),
            None => (requester.to_string(), None),
        };
        let locks = words.iter().filter_map(|word| {
            let (mode, name) = word.split_once(':')?;
            let mode = match mode {
                "X" => Mode::Exclusive,
                "S" => Mode::Shared,
                count => Mode::Permit(count.parse().unwrap()),
            };
            Some((Name::new(name).unwrap(), mode))
        });
        let parse_option = |name| {
            let value = words.iter().find_map(|word| word.strip_prefix(name))?;
            Some(humantime::parse_duration(value).unwrap())
        };
        let params = AcquireParams {
            locks: &LockSet::new(locks).unwrap(),
            parent,
            wait_policy: match verb {
                "tries" => WaitPolicy::NoWait,
                _ => WaitPolicy::ThroughOutage,
            },
            timeout: parse_option("wait="),
            fixed_lease: parse_option("fixed="),
            label: None,
            site: Location::caller(),
        };
        match self
            .context
            .get_client(&client_name)
            .client
            .acquire(params, request.into())
        {
            Ok(id) => _ = self.requests.insert(request.into(), (client_name, id)),
            Err(failure) => {
                (self.context.events).push((request.into(), ClientEvent::Failed(failure)))
            }
        }
    }
}

fn format_event(event: &ClientEvent) -> String {
    match event {
        ClientEvent::Granted { token, .. } => format!("holds, token {token}"),
        ClientEvent::Revoked { .. } => "is revoked".into(),
        ClientEvent::TokenRaised(token) => format!("now has token {token}"),
        ClientEvent::Failed(Failure::Deadlock(deadlock)) => {
            let edges = deadlock.edges.iter().map(|edge| {
                let (waiter, holder) = (&edge.waiter.host, &edge.holder.host);
                format!(
                    "{waiter} requests {} ({}) from {holder}",
                    edge.name, edge.mode
                )
            });
            format!("deadlocks: {}", edges.collect::<Vec<_>>().join(", "))
        }
        ClientEvent::Failed(Failure::Invalid(invalid)) => format!("is invalid: {invalid}"),
        ClientEvent::Failed(failure) => format!("fails: {failure:?}"),
        event => format!("{event:?}"),
    }
}
