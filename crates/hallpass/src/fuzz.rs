//! The decoders, for `scripts/fuzz`. Whatever the bytes, each must return, and not panic.

use hallpass_core::protocol::Key;
use hallpass_core::{Name, Owner};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::address::StoreUrl;
use crate::settings::PartialSettings;
use crate::store::engine::{HeaderRecord, LeaseRecord, QueueRecord, TicketRecord};
pub use crate::store::{etcd::fuzz::etcd, redis::fuzz::redis};

/// Connects nowhere. `%s` stands for a login, whose password no error may show.
pub fn url(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    // Such a parameter would open whatever path follows.
    if url::form_urlencoded::parse(bytes).any(|(name, _)| name.ends_with("_file")) {
        return;
    }
    let has_login = text.split_once("://%s").is_some_and(|(scheme, _)| {
        (scheme.bytes()).all(|byte| byte.is_ascii_alphabetic() || byte == b'+')
    });
    let text = text.replacen("://%s", "://app:\u{f8ff}hunter2@", 1);
    let read = || {
        let address = StoreUrl::parse(&text)?;
        let settings = PartialSettings::default().resolve(address.url_settings.clone())?;
        if address.kind != crate::address::StoreKind::Memory {
            address.build_store(&settings.namespace)?;
            address.build_entry_store(&settings.namespace)?;
        }
        Ok::<_, crate::Error>(address.canonical_form())
    };
    if let Err(error) = read() {
        let shown = format!("{error} {error:?}");
        let is_secret = has_login && !bytes.windows(7).any(|it| it == b"hunter2");
        assert!(!(is_secret && shown.contains("hunter2")), "{shown}");
        assert!(!error.to_string().contains(char::is_control), "{shown:?}");
    }
}

/// The records of the local store, and what every store keeps for its clients.
pub fn records(bytes: &[u8]) {
    round_trip::<HeaderRecord>(bytes);
    round_trip::<LeaseRecord>(bytes);
    round_trip::<QueueRecord>(bytes);
    round_trip::<TicketRecord>(bytes);
    round_trip::<Key>(bytes);
    let shown = Owner::decode(bytes).to_string();
    assert!(!shown.contains(char::is_control), "{shown:?}");
    if let Ok(name) = postcard::from_bytes::<Name>(bytes) {
        assert!(Name::new(name.as_str()).is_ok());
    }
}

/// A crontab expression, and the periods that it gives.
#[cfg(feature = "postgres")]
pub fn schedule(bytes: &[u8]) {
    use crate::postgres::job::{Schedule, Timestamp};
    let Ok(schedule) = Schedule::cron(&String::from_utf8_lossy(bytes)) else {
        return;
    };
    // An hour before Berlin's clocks go forward.
    let time: Timestamp = "2027-03-28T00:00:00Z".parse().expect("a time");
    let schedule = schedule.in_zone("Europe/Berlin").expect("a zone");
    if let Ok(period) = schedule.period_at(time) {
        assert!(period.start <= time && time < period.end, "{period:?}");
    }
}

pub(crate) fn round_trip<T: Serialize + DeserializeOwned>(bytes: &[u8]) {
    let encode = |value: T| postcard::to_vec(&value).expect("plain data");
    if let Ok(written) = postcard::from_bytes(bytes).map(encode) {
        assert_eq!(postcard::from_bytes(&written).map(encode), Ok(written));
    }
}

#[test]
fn decoders_accept_seeded_random_input_without_panicking() {
    let mut random = fastrand::Rng::with_seed(1);
    let words: Vec<_> = include_str!("../../../fuzz/words.dict")
        .split('"')
        .collect();
    let words: Vec<_> = words.into_iter().skip(1).step_by(2).collect();
    for _ in 0..2000 {
        // Small bytes pass for lengths and tags, so they get further.
        let mut byte = || random.u8(..) >> random.u32(..8);
        let bytes: Vec<_> = (0..byte()).map(|_| byte()).collect();
        [records, redis, etcd]
            .iter()
            .for_each(|target| target(&bytes));
        let text: String = (0..5)
            .filter_map(|_| random.choice(&words).copied())
            .collect();
        url(text.as_bytes());
        #[cfg(feature = "postgres")]
        schedule(text.as_bytes());
    }
}
