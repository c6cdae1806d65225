//! Accounts in a journal file that only the locks protect. A transfer reads two balances, sleeps,
//! and appends both new balances, so overlapping transfers change the total.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use hallpass::{Error, Held, Locks};
use tokio::time::sleep;

const ACCOUNTS: usize = 5;
const OPENING_BALANCE: i64 = 1_000_000;
const PAUSE: Duration = Duration::from_millis(2);
/// Two entries of four 64-bit fields. This divides the page size, so neither a kill nor a read
/// observes a partial transfer.
const TRANSFER_BYTES: usize = 64;

/// One side of a transfer.
#[derive(Debug)]
pub struct JournalEntry {
    /// The account's index.
    pub account: usize,
    /// The balance that the transfer read.
    pub before: i64,
    /// The balance that the transfer wrote.
    pub after: i64,
    /// The fencing token of the account's lock, or 0 without locks.
    pub token: u64,
}

/// The accounts in the journal file at this path.
#[derive(Clone)]
pub struct Bank(pub PathBuf);

fn format_lock_name(account: usize) -> String {
    format!("account:{account}")
}

fn choose_two_accounts() -> [usize; 2] {
    let from = fastrand::usize(..ACCOUNTS);
    [from, (from + fastrand::usize(1..ACCOUNTS)) % ACCOUNTS]
}

impl Bank {
    /// The sum of all balances, which transfers must preserve.
    pub const TOTAL: i64 = ACCOUNTS as i64 * OPENING_BALANCE;

    /// Reads the journal.
    pub fn entries(&self) -> Vec<JournalEntry> {
        let bytes = fs::read(&self.0).unwrap();
        let fields = bytes.as_chunks().0.iter().copied().map(i64::from_le_bytes);
        let fields: Vec<_> = fields.collect();
        let entries = fields.as_chunks().0.iter();
        let entries = entries.map(|&[account, before, after, token]| JournalEntry {
            account: account as usize,
            before,
            after,
            token: token as u64,
        });
        entries.collect()
    }

    /// The number of transfers in the journal.
    pub fn transfers(&self) -> usize {
        fs::metadata(&self.0).unwrap().len() as usize / TRANSFER_BYTES
    }

    /// The current balance of each account.
    pub fn balances(&self) -> [i64; ACCOUNTS] {
        let mut balances = [OPENING_BALANCE; ACCOUNTS];
        for entry in self.entries() {
            balances[entry.account] = entry.after;
        }
        balances
    }

    async fn transfer(&self, accounts: [usize; 2], held: Option<&Held>, pause: impl Future) {
        let token =
            |account| held.map_or(Some(0), |held| held.token_for(format_lock_name(account)));
        let [Some(from_token), Some(to_token)] = accounts.map(token) else {
            return;
        };
        let balances = self.balances();
        pause.await;
        let amount = fastrand::i64(1..1000);
        let sides = [(-amount, from_token), (amount, to_token)];
        let fields = accounts.into_iter().zip(sides);
        let fields = fields.flat_map(|(account, (change, token))| {
            let before = balances[account];
            [account as i64, before, before + change, token as i64]
        });
        let bytes: Vec<_> = fields.flat_map(i64::to_le_bytes).collect();
        let mut journal = OpenOptions::new().append(true).open(&self.0).unwrap();
        assert_eq!(journal.write(&bytes).unwrap(), TRANSFER_BYTES);
    }

    /// Runs transfers in an endless loop. Half of them lock the accounts one at a time, which
    /// causes deadlocks.
    pub async fn work(self, locks: Locks) {
        loop {
            let accounts = choose_two_accounts();
            let both = || {
                locks
                    .lock_all(accounts.map(format_lock_name))
                    .wait_forever()
            };
            let transfer = async |held: Held| {
                self.transfer(accounts, Some(&held), sleep(PAUSE)).await;
            };
            let outcome = if fastrand::bool() {
                both().with(transfer).await
            } else {
                let first = locks.lock(format_lock_name(accounts[0])).wait_forever();
                first.with(|_| both().with(transfer)).await.flatten()
            };
            if let Err(error) = outcome
                && !matches!(error, Error::Deadlock(_) | Error::Lost(_))
            {
                eprintln!("a transfer failed: {error}");
                std::process::exit(1);
            }
        }
    }

    /// Runs transfers in an endless loop without locks, as a negative control.
    pub async fn work_with_no_locks(self) {
        loop {
            self.transfer(choose_two_accounts(), None, sleep(PAUSE))
                .await;
        }
    }

    /// Starts a transfer that writes only after its lock is lost, halfway through the grace period.
    pub async fn begin_slow_transfer(self, locks: Locks) {
        let (began, beginning) = tokio::sync::oneshot::channel();
        let accounts = choose_two_accounts();
        let request = locks.lock_all(accounts.map(format_lock_name));
        tokio::spawn(request.with(move |held| async move {
            let pause = async {
                began.send(()).unwrap();
                held.lost().await;
                sleep(held.grace_left() / 2).await;
            };
            self.transfer(accounts, Some(&held), pause).await;
        }));
        beginning.await.unwrap();
    }
}
