//! The batches that are in flight on one connection.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::future::{MaybeDone, maybe_done};
use tokio::time::{Instant, Sleep};

use crate::store::StoreError;
use crate::store::timeout::CALL_TIMEOUT;

/// Yields the responses in the order in which the calls were pushed.
pub(super) struct InFlightCalls<F: Future> {
    /// Each call with its deadline, the oldest first.
    calls: VecDeque<(Instant, Pin<Box<MaybeDone<F>>>)>,
    /// One timer for all calls. Setting one for each would wake a parked worker every time.
    timeout: Pin<Box<Sleep>>,
}

impl<F: Future> InFlightCalls<F> {
    pub fn new() -> Self {
        Self {
            calls: VecDeque::new(),
            timeout: Box::pin(tokio::time::sleep(CALL_TIMEOUT)),
        }
    }

    pub fn push(&mut self, call: F) {
        let deadline = Instant::now() + CALL_TIMEOUT;
        self.calls.push_back((deadline, Box::pin(maybe_done(call))));
    }

    pub fn clear(&mut self) {
        self.calls.clear();
    }

    /// The response to the oldest call. With no call in flight, it never resolves.
    pub fn next_response(&mut self) -> impl Future<Output = Result<F::Output, StoreError>> {
        std::future::poll_fn(|cx| self.poll_response(cx))
    }

    fn poll_response(&mut self, cx: &mut Context) -> Poll<Result<F::Output, StoreError>> {
        // A new call starts before a response is returned, so client and store work in parallel.
        for (_, call) in &mut self.calls {
            _ = call.as_mut().poll(cx);
        }
        let Some((deadline, oldest)) = self.calls.front_mut() else {
            return Poll::Pending;
        };
        if let Some(response) = oldest.as_mut().take_output() {
            self.calls.pop_front();
            return Poll::Ready(Ok(response));
        }
        loop {
            ready!(self.timeout.as_mut().poll(cx));
            if self.timeout.deadline() >= *deadline {
                return Poll::Ready(Err(StoreError::timed_out(CALL_TIMEOUT)));
            }
            self.timeout.as_mut().reset(*deadline);
        }
    }
}
