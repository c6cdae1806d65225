//! Signal actions and masks, for which neither std nor rustix has a safe interface.
#![allow(unsafe_code)]

use std::{mem, ptr};

use rustix::process::Signal;

pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: zeroes are a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut current: libc::sigaction = mem::zeroed();
        libc::sigaction(signal.as_raw(), ptr::null(), &mut current);
        current.sa_sigaction == libc::SIG_IGN
    }
}

/// Runs `work` while `signal` has its default effect, such as stopping the process.
pub fn with_default<T>(signal: Signal, work: impl FnOnce() -> T) -> T {
    // SAFETY: zeroes are a valid `sigaction` that names SIG_DFL, which runs no code of ours.
    let previous = unsafe {
        let mut previous: libc::sigaction = mem::zeroed();
        libc::sigaction(signal.as_raw(), &mem::zeroed(), &mut previous);
        previous
    };
    let output = work();
    // SAFETY: this puts back the action that was installed before.
    unsafe { libc::sigaction(signal.as_raw(), &previous, ptr::null_mut()) };
    output
}

/// Gives `signal` its default action, even if it was ignored.
pub fn set_default(signal: Signal) {
    // SAFETY: SIG_DFL runs no code of ours.
    unsafe { libc::signal(signal.as_raw(), libc::SIG_DFL) };
}

/// Runs `work` with `signals` blocked on this thread. Async-signal-safe if `work` is.
pub fn with_blocked<T>(signals: &[Signal], work: impl FnOnce() -> T) -> T {
    let previous = change_mask(libc::SIG_BLOCK, signals);
    let output = work();
    // SAFETY: `previous` is a mask that `pthread_sigmask` filled in.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &previous, ptr::null_mut()) };
    output
}

/// Unblocks `signals` on this thread. Async-signal-safe.
pub fn unblock(signals: &[Signal]) {
    change_mask(libc::SIG_UNBLOCK, signals);
}

/// Returns the previous mask.
fn change_mask(operation: libc::c_int, signals: &[Signal]) -> libc::sigset_t {
    // SAFETY: both sets are plain data that live across the calls that fill them.
    unsafe {
        let (mut changed, mut previous) = (mem::zeroed(), mem::zeroed());
        libc::sigemptyset(&mut changed);
        for signal in signals {
            libc::sigaddset(&mut changed, signal.as_raw());
        }
        libc::pthread_sigmask(operation, &changed, &mut previous);
        previous
    }
}
