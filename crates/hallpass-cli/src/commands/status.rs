//! `hallpass status`: list holders and waiters.

use std::time::Duration;

use clap::{Args, value_parser};
use hallpass::inspect::{Filter, Page, Status as NameStatus};
use hallpass::{Inspector, Locks, Name};

use crate::exit::{Exit, Failure};
use crate::listing::{Json, Listing, Table};
use crate::stderr::log_line;
use crate::store::StoreOption;
use crate::{duration, stdout};

const EXAMPLES: &str = "\
Examples:
  # The holders and waiters of one lock
  hallpass status deploy
  # The locks that someone waits for, or has held for ten minutes
  hallpass status --contended --held-for 10m
  # Every name, for a script
  hallpass status --all --json | jq -r '.names[].name'";

/// List who holds locks and who waits for them
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Status {
    /// The lock to show [default: every lock]
    #[arg(value_parser = Name::new)]
    name: Option<Name>,

    #[command(flatten)]
    store: StoreOption,

    /// List at most this many names, or this many queue entries of NAME
    #[arg(long, value_name = "N", default_value_t = 100)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    limit: u32,

    /// List everything, unsorted, as it is read
    #[arg(short, long, conflicts_with = "limit")]
    all: bool,

    /// List the names that have waiters
    #[arg(long, conflicts_with = "name")]
    contended: bool,

    /// List the names that have been held for at least this long
    #[arg(long, value_name = "DURATION", value_parser = duration::parse, conflicts_with = "name")]
    held_for: Option<Duration>,

    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

impl Status {
    pub async fn execute(self) -> Result<Exit, Failure> {
        let inspector = Locks::builder(self.store.url()?).inspector().await?;
        let listing: &mut dyn Listing = match self.json {
            true => &mut Json::default(),
            false => &mut Table::default(),
        };
        match &self.name {
            Some(name) => self.print_one_name(&inspector, name, listing).await?,
            None if self.all => self.print_all_names(&inspector, listing).await?,
            None => self.print_first_names(&inspector, listing).await?,
        }
        Ok(Exit::Code(0))
    }

    async fn print_one_name(
        &self,
        inspector: &Inspector,
        name: &Name,
        listing: &mut dyn Listing,
    ) -> Result<(), Failure> {
        let max_entries = if self.all {
            usize::MAX
        } else {
            self.limit as usize
        };
        let status = inspector.status_up_to(name.as_str(), max_entries).await?;
        let mut text = listing.begin(inspector.namespace(), status.state, None);
        text += &listing.format_names(std::slice::from_ref(&status));
        if stdout::write(&(text + &listing.end(true)))? && !self.json {
            if status.is_free() {
                log_line!("{name} has no holders or waiters");
            } else if !status.complete && !self.all {
                log_line!("the wait queue is truncated; list all of it with --all");
            }
        }
        Ok(())
    }

    async fn print_first_names(
        &self,
        inspector: &Inspector,
        listing: &mut dyn Listing,
    ) -> Result<(), Failure> {
        let limit = self.limit as usize;
        let Page {
            mut names,
            mut next,
            total,
            state,
            ..
        } = inspector.page_where(self.filter(), None).await?;
        while next.is_some() && names.len() <= limit {
            let page = inspector.page_where(self.filter(), next).await?;
            names.extend(page.names);
            next = page.next;
        }
        let complete = next.is_none() && names.len() <= limit;
        names.sort_by(|a, b| a.name.cmp(&b.name));
        names.dedup_by(|a, b| a.name == b.name);
        names.truncate(limit);
        let is_total_exact = complete && self.filter() == Filter::ALL;
        let total = if is_total_exact {
            names.len() as u64
        } else {
            total.max(names.len() as u64)
        };
        let mut text = listing.begin(inspector.namespace(), state, Some(total));
        text += &listing.format_names(&names);
        if stdout::write(&(text + &listing.end(complete)))? && !self.json {
            if names.is_empty() {
                self.log_no_match(inspector);
            } else if !complete && self.filter() != Filter::ALL {
                // The total is of all names, whatever the filter.
                log_line!("there may be more matching names; list them with --all");
            } else if !complete {
                log_line!(
                    "these are {} of about {total} names; see the rest with --all",
                    names.len()
                );
            } else if names.iter().any(|status| !status.complete) {
                log_line!("some wait queues are truncated; list them in full with --all");
            }
        }
        Ok(())
    }

    async fn print_all_names(
        &self,
        inspector: &Inspector,
        listing: &mut dyn Listing,
    ) -> Result<(), Failure> {
        let mut page = inspector.page_where(self.filter(), None).await?;
        let mut text = listing.begin(inspector.namespace(), page.state, Some(page.total));
        let mut found_any = false;
        loop {
            found_any |= !page.names.is_empty();
            text += &listing.format_names(&read_full_queues(inspector, page.names).await?);
            if !stdout::write(&std::mem::take(&mut text))? {
                return Ok(());
            }
            let Some(cursor) = page.next else { break };
            page = inspector.page_where(self.filter(), Some(cursor)).await?;
        }
        if stdout::write(&listing.end(true))? && !self.json && !found_any {
            self.log_no_match(inspector);
        }
        Ok(())
    }

    fn filter(&self) -> Filter {
        match (self.held_for.map(Filter::held_for), self.contended) {
            (Some(filter), true) => filter.or_contended(),
            (Some(filter), false) => filter,
            (None, true) => Filter::CONTENDED,
            (None, false) => Filter::ALL,
        }
    }

    fn log_no_match(&self, inspector: &Inspector) {
        let qualifier = if self.filter() == Filter::ALL {
            ""
        } else {
            "matching "
        };
        log_line!(
            "no {qualifier}lock is held in the namespace {:?}",
            inspector.namespace()
        );
    }
}

/// Reads the whole wait queue of each name that the page truncated, and drops free names.
async fn read_full_queues(
    inspector: &Inspector,
    mut names: Vec<NameStatus>,
) -> Result<Vec<NameStatus>, Failure> {
    for status in names.iter_mut().filter(|status| !status.complete) {
        *status = inspector.status(status.name.as_str()).await?;
    }
    names.retain(|status| !status.is_free());
    Ok(names)
}
