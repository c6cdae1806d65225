//! Stopping this process for a stop signal that it caught earlier.
//!
//! The shell may report the job as stopped, and continue it, before this process gets to stop. No
//! second SIGCONT would come, so a stop must be skipped once a SIGCONT has arrived.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::process::Signal;
use signal_hook::low_level::{raise, unregister};
use signal_hook::{SigId, flag};

use super::disposition;

/// Set by the SIGCONT handler itself, so it is current even before the event loop has run.
pub struct ContinueFlag {
    is_set: Arc<AtomicBool>,
    handler_id: SigId,
}

impl ContinueFlag {
    pub fn register() -> io::Result<Self> {
        let is_set = Arc::default();
        let handler_id = flag::register(libc::SIGCONT, Arc::clone(&is_set))?;
        Ok(Self { is_set, handler_id })
    }

    pub fn is_set(&self) -> bool {
        self.is_set.load(SeqCst)
    }

    pub fn clear(&self) {
        self.is_set.store(false, SeqCst);
    }

    /// Stops this process with SIGTSTP until it is continued, unless the flag is set.
    pub fn stop_unless_set(&self) {
        if self.is_set() {
            return;
        }
        // The signal is pending before the flag is read again. An earlier SIGCONT has set the
        // flag, and the kernel discards a pending stop signal on a later one.
        disposition::with_default(Signal::TSTP, || {
            disposition::with_blocked(&[Signal::TSTP], || {
                let _ = raise(libc::SIGTSTP);
                if self.is_set() {
                    let _ = raise(libc::SIGCONT);
                }
            });
        });
    }
}

impl Drop for ContinueFlag {
    fn drop(&mut self) {
        unregister(self.handler_id);
    }
}
