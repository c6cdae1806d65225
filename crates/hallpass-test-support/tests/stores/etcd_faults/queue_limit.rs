//! A queue that has reached the size of one etcd value.

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hallpass::Error;

use super::TestContext;
use crate::support::*;

#[tokio::test]
async fn a_queue_at_its_limit_fails_closed_for_that_name_only() {
    let _cpu = reserve_cpu().await;
    let context = TestContext::with_default_lease().await;
    let guard = context.client.lock("a").await.unwrap();
    // Distinct labels give each request a ticket of its own, and these are over 512 KiB together.
    let request = |index: usize| {
        context
            .other_client
            .lock("a")
            .label(format!("{index:0256}"))
            .wait_forever()
    };
    let mut waiters: FuturesUnordered<_> = (0..2000).map(|it| request(it).into_future()).collect();
    let error = with_timeout(waiters.next()).await.unwrap().unwrap_err();
    assert_mentions(&error, &["queue of \"a\""]);

    // The rejected batch, of up to 256 tickets, may have left the queue short of its limit.
    let fill_and_overflow = (0..300).map(|index| {
        let request = context.client.lock("a").label(format!("{index:0256}"));
        request.wait_forever().fail_open().with(async |_| ())
    });
    let mut overflowing: FuturesUnordered<_> = fill_and_overflow.collect();
    let (rejected, other) =
        with_timeout(async { tokio::join!(overflowing.next(), context.client.lock("b")) }).await;
    assert_matches!(rejected, Some(Err(Error::Unavailable(_))));
    other.unwrap().release().await.unwrap();
    assert!(guard.is_held());
}
