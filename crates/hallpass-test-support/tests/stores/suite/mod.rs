//! The conformance suite on the built-in stores, and the scenarios that are specific to them.

mod built_in;
mod differential;
mod resource_usage;

use crate::support::StoreFixture;

hallpass_conformance::test_stores! {
    single_process: [memory: StoreFixture::memory],
    multi_process: [
        local: StoreFixture::local,
        redis: StoreFixture::redis,
        sentinel: StoreFixture::sentinel,
        cluster: StoreFixture::cluster,
        replicated: StoreFixture::replicated,
        etcd: StoreFixture::etcd,
    ],
}
