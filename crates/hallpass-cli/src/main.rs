//! The `hallpass` command: a `flock` for many hosts.

mod acquire;
mod clock;
mod commands;
mod database;
mod duration;
mod exit;
mod job;
mod listing;
mod nest;
mod program;
mod redact;
mod signals;
mod stderr;
mod stdout;
mod store;
mod supervise;
mod top;

use std::io::{self, Write};
use std::os::fd::RawFd;
use std::process::ExitCode;

use clap::error::{ContextKind, ErrorKind};
use clap::{CommandFactory, Parser, Subcommand};

use crate::exit::{Exit, Failure};

const AFTER_HELP: &str = "\
Examples:
  # Hold a lock that the processes of this host share
  hallpass run --store local backup -- ./backup.sh
  # Lock across hosts, and watch who waits for whom
  export HALLPASS_STORE=redis://127.0.0.1
  hallpass run deploy -- ./deploy.sh
  hallpass top

`hallpass COMMAND --help` has the options and examples of a command.";

/// Runs commands under locks that many hosts share.
#[derive(Parser)]
#[command(name = "hallpass", version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(commands::run::Run),
    Once(commands::once::Once),
    Cron(commands::cron::Cron),
    Runs(commands::runs::Runs),
    Status(commands::status::Status),
    Revoke(commands::revoke::Revoke),
    Doctor(commands::doctor::Doctor),
    Migrate(commands::migrate::Migrate),
    Top(commands::top::Top),
    Completions(commands::completions::Completions),
    Man(commands::man::Man),
    #[command(name = supervise::watchdog::SUBCOMMAND, hide = true)]
    Watchdog,
    #[command(name = supervise::reaper::SUBCOMMAND, hide = true)]
    Reaper {
        socket_fd: RawFd,
        keepalive_raw_fd: Option<RawFd>,
    },
}

fn main() -> ExitCode {
    let outcome = match Cli::try_parse().map(|cli| cli.command) {
        Ok(Command::Run(run)) => block_on(run.execute()),
        Ok(Command::Once(once)) => block_on(once.execute()),
        Ok(Command::Cron(cron)) => block_on(cron.execute()),
        Ok(Command::Runs(runs)) => block_on(runs.execute()),
        Ok(Command::Status(status)) => block_on(status.execute()),
        Ok(Command::Revoke(revoke)) => block_on(revoke.execute()),
        Ok(Command::Doctor(doctor)) => block_on(doctor.execute()),
        Ok(Command::Migrate(migrate)) => block_on(migrate.execute()),
        Ok(Command::Top(top)) => block_on(top.execute()),
        Ok(Command::Completions(completions)) => completions.execute(build_public_command()),
        Ok(Command::Man(man)) => man.execute(build_public_command()),
        Ok(Command::Watchdog) => Ok(supervise::watchdog::run_watchdog()),
        Ok(Command::Reaper {
            socket_fd,
            keepalive_raw_fd,
        }) => supervise::reaper::run_reaper(socket_fd, keepalive_raw_fd),
        Err(error) => Ok(report_usage_error(error)),
    };
    outcome.unwrap_or_else(Failure::report).finish()
}

/// The command tree without hidden subcommands, which completions would otherwise offer.
fn build_public_command() -> clap::Command {
    let all = Cli::command();
    let public = all.get_subcommands().filter(|it| !it.is_hide_set());
    clap::Command::new("hallpass")
        .version(env!("CARGO_PKG_VERSION"))
        .about(all.get_about().cloned().unwrap_or_default())
        .after_help(AFTER_HELP)
        .subcommand_required(true)
        .subcommands(public.cloned())
}

/// Runs a command on the main thread, which job control relies on.
fn block_on(command: impl Future<Output = Result<Exit, Failure>>) -> Result<Exit, Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(command);
    // A blocked DNS lookup must not delay the exit.
    runtime.shutdown_background();
    outcome
}

fn report_usage_error(mut error: clap::Error) -> Exit {
    if error.kind() == ErrorKind::UnknownArgument {
        // clap's default tip puts `--` before the option, but it belongs before the whole command.
        error.remove(ContextKind::Suggested);
        let mut args = std::env::args_os().skip(1);
        if args.next().is_some_and(|arg| arg == "run") && args.all(|arg| arg != "--") {
            let tips = vec![commands::run::SEPARATOR_TIP.into()];
            error.insert(
                ContextKind::Suggested,
                clap::error::ContextValue::StyledStrs(tips),
            );
        }
    }
    let message = error.render().to_string();
    let redacted = redact::redact_text(&message);
    let _ = match error.use_stderr() && redacted != message {
        true => io::stderr().write_all(redacted.as_bytes()),
        false => error.print(),
    };
    Exit::Code(if error.use_stderr() { exit::USAGE } else { 0 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_that_parse() {
        let root = build_public_command();
        for command in root.get_subcommands().chain([&root]) {
            let help = command.get_after_help().or(command.get_after_long_help());
            let help = help.map(ToString::to_string).unwrap_or_default();
            let examples = help.lines().filter(|line| line.starts_with("  hallpass "));
            assert_ne!(examples.clone().count(), 0, "{command} has no example");
            for example in examples {
                let words = shlex::split(example).unwrap().into_iter();
                let words = words.take_while(|word| word != ">" && word != "|");
                if let Err(error) = Cli::try_parse_from(words) {
                    panic!("{example}: {error}");
                }
            }
        }
    }
}
