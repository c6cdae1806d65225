//! The used fields of etcd's `rpc.proto` and `kv.proto`, declared here so that no build needs
//! `protoc`. A field of a `oneof` is an `Option`, which has the same wire format.

use prost::Message;

/// A request message, with its gRPC method path and its response type.
pub trait Call: Message + Clone + 'static {
    const PATH: &str;
    type Response: Message + Default + 'static;
}

macro_rules! calls {
    ($($request:ident => $response:ident at $path:literal,)+) => {
        $(impl Call for $request {
            const PATH: &str = concat!("/etcdserverpb.", $path);
            type Response = $response;
        })+
    };
}

calls! {
    Range => RangeResponse at "KV/Range",
    Txn => TxnResponse at "KV/Txn",
    Watch => WatchResponse at "Watch/Watch",
    LeaseGrant => LeaseResponse at "Lease/LeaseGrant",
    LeaseKeepAlive => LeaseResponse at "Lease/LeaseKeepAlive",
    LeaseTimeToLive => LeaseResponse at "Lease/LeaseTimeToLive",
    LeaseRevoke => LeaseResponse at "Lease/LeaseRevoke",
    Authenticate => AuthenticateResponse at "Auth/Authenticate",
    Status => MemberStatus at "Maintenance/Status",
    MemberList => MemberListResponse at "Cluster/MemberList",
}

macro_rules! messages {
    ($($name:ident { $($field:ident: $type:ty = ($($wire:tt)+),)* })+) => {
        $(#[derive(Clone, Message)]
        pub struct $name {
            $(#[prost($($wire)+)] pub $field: $type,)*
        })+
    };
}

messages! {
    ResponseHeader {
        cluster_id: u64 = (uint64, tag = "1"),
        member_id: u64 = (uint64, tag = "2"),
        revision: i64 = (int64, tag = "3"),
    }
    KeyValue {
        key: Vec<u8> = (bytes = "vec", tag = "1"),
        mod_revision: i64 = (int64, tag = "3"),
        value: Vec<u8> = (bytes = "vec", tag = "5"),
    }
    Range {
        key: Vec<u8> = (bytes = "vec", tag = "1"),
        range_end: Vec<u8> = (bytes = "vec", tag = "2"),
        limit: i64 = (int64, tag = "3"),
        revision: i64 = (int64, tag = "4"),
        keys_only: bool = (bool, tag = "8"),
    }
    RangeResponse {
        header: ResponseHeader = (message, required, tag = "1"),
        kvs: Vec<KeyValue> = (message, repeated, tag = "2"),
        more: bool = (bool, tag = "3"),
        count: i64 = (int64, tag = "4"),
    }
    Put {
        key: Vec<u8> = (bytes = "vec", tag = "1"),
        value: Vec<u8> = (bytes = "vec", tag = "2"),
    }
    Delete {
        key: Vec<u8> = (bytes = "vec", tag = "1"),
        range_end: Vec<u8> = (bytes = "vec", tag = "2"),
    }
    Compare {
        result: i32 = (int32, tag = "1"),
        target: i32 = (int32, tag = "2"),
        key: Vec<u8> = (bytes = "vec", tag = "3"),
        mod_revision: Option<i64> = (int64, optional, tag = "6"),
        value: Option<Vec<u8>> = (bytes = "vec", optional, tag = "7"),
        range_end: Vec<u8> = (bytes = "vec", tag = "64"),
    }
    RequestOp {
        range: Option<Range> = (message, optional, tag = "1"),
        put: Option<Put> = (message, optional, tag = "2"),
        delete: Option<Delete> = (message, optional, tag = "3"),
        txn: Option<Txn> = (message, optional, tag = "4"),
    }
    ResponseOp {
        range: Option<RangeResponse> = (message, optional, tag = "1"),
    }
    Txn {
        compare: Vec<Compare> = (message, repeated, tag = "1"),
        success: Vec<RequestOp> = (message, repeated, tag = "2"),
        failure: Vec<RequestOp> = (message, repeated, tag = "3"),
    }
    TxnResponse {
        header: ResponseHeader = (message, required, tag = "1"),
        succeeded: bool = (bool, tag = "2"),
        responses: Vec<ResponseOp> = (message, repeated, tag = "3"),
    }
    Watch {
        create: WatchCreate = (message, required, tag = "1"),
    }
    WatchCreate {
        key: Vec<u8> = (bytes = "vec", tag = "1"),
    }
    WatchResponse {
        canceled: bool = (bool, tag = "4"),
        cancel_reason: String = (string, tag = "6"),
        events: Vec<Event> = (message, repeated, tag = "11"),
    }
    Event {
        kv: KeyValue = (message, required, tag = "2"),
    }
    LeaseGrant {
        ttl: i64 = (int64, tag = "1"),
        id: i64 = (int64, tag = "2"),
    }
    LeaseKeepAlive {
        id: i64 = (int64, tag = "1"),
    }
    LeaseTimeToLive {
        id: i64 = (int64, tag = "1"),
    }
    LeaseRevoke {
        id: i64 = (int64, tag = "1"),
    }
    LeaseResponse {
        ttl: i64 = (int64, tag = "3"),
    }
    Authenticate {
        name: String = (string, tag = "1"),
        password: String = (string, tag = "2"),
    }
    AuthenticateResponse {
        token: String = (string, tag = "2"),
    }
    Status {}
    MemberStatus {
        header: ResponseHeader = (message, required, tag = "1"),
        version: String = (string, tag = "2"),
        db_size: i64 = (int64, tag = "3"),
        raft_index: u64 = (uint64, tag = "5"),
        errors: Vec<String> = (string, repeated, tag = "8"),
        db_size_quota: i64 = (int64, tag = "12"),
    }
    MemberList {}
    MemberListResponse {
        members: Vec<Member> = (message, repeated, tag = "2"),
    }
    Member {}
}
