//! `hallpass man`: print one manual page that covers every command.

use std::io;

use clap::{Args, Command};
use clap_mangen::roff::{Roff, roman};

use crate::exit::{Exit, Failure};
use crate::stdout;

const EXAMPLES: &str = "\
Examples:
  hallpass man | man -l -
  hallpass man > /usr/local/share/man/man1/hallpass.1";

/// Print the manual page, in roff
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Man {}

impl Man {
    pub fn execute(self, root: Command) -> Result<Exit, Failure> {
        let mut root = root.disable_help_subcommand(true);
        root.build();
        let man = clap_mangen::Man::new(root.clone());
        let mut page = render_to_string(|out| {
            man.render_title(out)?;
            man.render_name_section(out)
        })?;
        page += &Roff::new().control("SH", ["SYNOPSIS"]).to_roff();
        page += &render_command(&root)?;
        for command in root.get_subcommands() {
            let heading = format!("HALLPASS {}", command.get_name().to_uppercase());
            page += &Roff::new().control("SH", [heading.as_str()]).to_roff();
            page += &render_command(command)?;
        }
        stdout::print(&page)
    }
}

/// Renders the usage, description, options and examples of `command`.
fn render_command(command: &Command) -> io::Result<String> {
    let usage = command.clone().render_usage().to_string();
    let mut body = render_verbatim(usage.trim_start_matches("Usage: "));
    let about = command.get_long_about().or(command.get_about());
    let about = roman(about.map(ToString::to_string).unwrap_or_default());
    body += &Roff::new().control("PP", []).text([about]).to_roff();
    let options =
        render_to_string(|out| clap_mangen::Man::new(command.clone()).render_options_section(out));
    body += &options?.replace("\n.SH OPTIONS", "\n.SS Options");
    if let Some(examples) = command.get_after_long_help().or(command.get_after_help()) {
        body += &render_verbatim(&examples.to_string());
    }
    Ok(body)
}

/// Renders `text` as a paragraph that is not reflowed.
fn render_verbatim(text: &str) -> String {
    let mut roff = Roff::new();
    roff.control("PP", []).control("nf", []);
    for line in text.lines() {
        roff.text([roman(line)]);
    }
    roff.control("fi", []).to_roff()
}

fn render_to_string(render: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> io::Result<String> {
    let mut bytes = Vec::new();
    render(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
