//! One report a day: a job, which every replica schedules and one runs.

use hallpass::postgres::job::{Attempt, Error, Job, Schedule};

use crate::Shop;

pub fn job(schedule: &str) -> Result<Job, Error> {
    let job = Job::new("report", Schedule::cron(schedule)?.in_zone("UTC")?)?;
    // Retries are safe here, because a failed attempt commits nothing.
    Ok(job.max_attempts(3))
}

/// Totals the charges up to the start of the period, so that a late run gives the same totals.
pub async fn write(shop: &Shop, attempt: Attempt) -> Result<(), Error> {
    let sql = "INSERT INTO reports
               SELECT to_timestamp($1), count(*), coalesce(sum(cents), 0)
               FROM charges WHERE made_at < to_timestamp($1)";
    let mut tx = attempt.begin(&shop.pool).await?;
    let insert = sqlx::query(sql).bind(attempt.period().start.as_second());
    insert.execute(&mut *tx).await?;
    // The report and the job's success commit together, so no crash can come between them.
    attempt.succeed_in(tx).await
}
