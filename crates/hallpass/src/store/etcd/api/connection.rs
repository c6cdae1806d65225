//! gRPC calls to one member: authentication, watches and error classification.

use std::error::Error;
use std::fmt::Display;
use std::sync::Arc;
use std::{io, iter};

use futures_util::{StreamExt, stream};
use http::uri::PathAndQuery;
use parking_lot::Mutex;
use tonic::client::Grpc;
use tonic::metadata::AsciiMetadataValue;
use tonic::{Code, Request, Streaming};
use tonic_prost::ProstCodec;

use super::Members;
use super::messages::{Authenticate, Call, Watch, WatchCreate, WatchResponse};
use super::transport::{BoxError, ConnectionTask, Transport};
use crate::store::error::is_local_resource_error;
use crate::store::{StoreError, StoreErrorKind};

/// Twice the total size of the queues that one transaction can read.
const MAX_RESPONSE_BYTES: usize = 128 << 20;

/// One TCP connection to one member. It never reconnects, and dropping it closes the socket.
pub struct MemberConnection {
    pub members: Arc<Members>,
    /// The member's index in `members`.
    pub member: usize,
    grpc: Grpc<Transport>,
    auth_token: Mutex<Option<AsciiMetadataValue>>,
    _task: ConnectionTask,
}

/// A failed gRPC call.
pub enum CallError {
    /// The gRPC status code and message.
    Status(Code, String),
    Transport(StoreError),
}

impl CallError {
    /// etcd uses one status code for many errors, which differ only in their messages.
    fn has_message(&self, text: &str) -> bool {
        matches!(self, Self::Status(_, message) if message.contains(text))
    }

    /// Whether authentication or authorization failed, which says nothing about the member's
    /// health.
    pub fn is_auth_error(&self) -> bool {
        self.needs_new_token() || matches!(self, Self::Status(Code::PermissionDenied, _))
    }

    fn needs_new_token(&self) -> bool {
        matches!(self, Self::Status(Code::Unauthenticated, _))
            || self.has_message("user name is empty")
            || self.has_message("revision of auth store is old")
    }
}

/// The responses of one watch. Dropping it cancels the watch.
pub struct WatchStream {
    responses: Streaming<WatchResponse>,
}

impl MemberConnection {
    pub(super) async fn open(members: &Arc<Members>, member: usize) -> Result<Self, StoreError> {
        let connect = async {
            let origin = members.format_origin(member).parse()?;
            let address = members.get_address(member);
            let (transport, task) = Transport::connect(address, members.tls.as_ref()).await?;
            Ok::<_, BoxError>((Grpc::with_origin(transport, origin), task))
        };
        let (grpc, _task) = (connect.await)
            .map_err(|cause| classify_transport_error(&members.format_name(member), &*cause))?;
        Ok(Self {
            members: members.clone(),
            member,
            grpc: grpc.max_decoding_message_size(MAX_RESPONSE_BYTES),
            auth_token: Mutex::default(),
            _task,
        })
    }

    pub async fn call<C: Call>(&self, request: &C) -> Result<C::Response, StoreError> {
        (self.try_call(request).await).map_err(|error| self.to_store_error(error))
    }

    /// Returns `None` if the user lacks permission. Some releases restrict `Status` to `root`.
    pub async fn call_if_permitted<C: Call>(
        &self,
        request: &C,
    ) -> Result<Option<C::Response>, StoreError> {
        match self.try_call(request).await {
            Err(error) if error.has_message("permission denied") => Ok(None),
            result => result.map(Some).map_err(|error| self.to_store_error(error)),
        }
    }

    /// Retries once with a new auth token if the token was rejected. Such a call had no effect.
    pub async fn try_call<C: Call>(&self, request: &C) -> Result<C::Response, CallError> {
        match self.call_once(request).await {
            Err(error) if error.needs_new_token() && self.members.credentials.is_some() => {
                self.authenticate().await?;
                self.call_once(request).await
            }
            result => result,
        }
    }

    pub(super) async fn call_once<C: Call>(&self, request: &C) -> Result<C::Response, CallError> {
        let request = self.build_request(request.clone());
        let (mut grpc, path) = (self.grpc.clone(), PathAndQuery::from_static(C::PATH));
        let response = grpc.unary(request, path, ProstCodec::default()).await;
        Ok(response
            .map_err(|status| self.convert_status(&status))?
            .into_inner())
    }

    pub(super) async fn authenticate(&self) -> Result<(), CallError> {
        let Some((name, password)) = self.members.credentials.clone() else {
            return Ok(());
        };
        *self.auth_token.lock() = None;
        match self.call_once(&Authenticate { name, password }).await {
            Ok(response) => *self.auth_token.lock() = response.token.parse().ok(),
            // Clients are given credentials before the cluster enables authentication.
            Err(error) if error.has_message("authentication is not enabled") => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Returns once the watch is established, so that it reports every later change of `key`.
    pub async fn watch(&self, key: Vec<u8>) -> Result<WatchStream, StoreError> {
        let result = match self.watch_once(key.clone()).await {
            // A watch reports an expired auth token as a permission error.
            Err(error) if error.is_auth_error() => {
                self.authenticate()
                    .await
                    .map_err(|error| self.to_store_error(error))?;
                self.watch_once(key).await
            }
            result => result,
        };
        result.map_err(|error| self.to_store_error(error))
    }

    async fn watch_once(&self, key: Vec<u8>) -> Result<WatchStream, CallError> {
        let create = WatchCreate { key };
        // The request stream stays open, because etcd's gRPC proxy ends a half-closed watch.
        let requests = stream::iter([Watch { create }]).chain(stream::pending());
        let request = self.build_request(requests);
        let (mut grpc, path) = (self.grpc.clone(), PathAndQuery::from_static(Watch::PATH));
        let response = grpc.streaming(request, path, ProstCodec::default()).await;
        let mut watch = WatchStream {
            responses: response
                .map_err(|status| self.convert_status(&status))?
                .into_inner(),
        };
        let created = self.read_watch(&mut watch).await?;
        match created.canceled {
            true => Err(CallError::Status(
                Code::PermissionDenied,
                created.cancel_reason,
            )),
            false => Ok(watch),
        }
    }

    /// Returns the next response of `watch`. The end of the stream is an error.
    pub async fn read_watch(&self, watch: &mut WatchStream) -> Result<WatchResponse, CallError> {
        let response = watch.responses.message().await;
        let response = response.map_err(|status| self.convert_status(&status))?;
        response.ok_or_else(|| CallError::Transport(self.build_protocol_error("it ended a watch")))
    }

    fn build_request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        let metadata = request.metadata_mut();
        // A member with no leader then rejects calls immediately, and ends its watches.
        metadata.insert("hasleader", AsciiMetadataValue::from_static("true"));
        if let Some(token) = self.auth_token.lock().clone() {
            metadata.insert("token", token);
        }
        request
    }

    /// Only a status that tonic built from a transport error has a source.
    fn convert_status(&self, status: &tonic::Status) -> CallError {
        match status.source() {
            Some(cause) => {
                CallError::Transport(classify_transport_error(&self.format_name(), cause))
            }
            None => CallError::Status(status.code(), status.message().into()),
        }
    }

    pub fn format_name(&self) -> String {
        self.members.format_name(self.member)
    }

    pub fn to_store_error(&self, error: CallError) -> StoreError {
        match error {
            CallError::Transport(error) => error,
            CallError::Status(code, message) => self.classify_status(code, &message),
        }
    }

    fn classify_status(&self, status_code: Code, message: &str) -> StoreError {
        use StoreErrorKind::{Denied, Misconfigured, ReadOnly, Transient, Unreachable};
        const AUTH_CHANGING: (StoreErrorKind, &str, &str) = (
            Transient,
            "auth_changing",
            "wait until its users and roles stop changing",
        );

        let contains_any = |texts: &[&str]| texts.iter().any(|text| message.contains(text));
        let prefix = &self.members.prefix;
        let grant_command =
            format!("run: etcdctl role grant-permission ROLE --prefix=true readwrite {prefix}");
        let (kind, code, remediation) = match status_code {
            // tonic generates this status when a response exceeds `MAX_RESPONSE_BYTES`.
            Code::OutOfRange if message.contains("decoded message length") => {
                let (name, limit) = (self.format_name(), MAX_RESPONSE_BYTES >> 20);
                let message = format!("{name} sent a response of over {limit} MiB");
                return StoreError::misconfigured("response_too_large", message)
                    .with_remediation("check that this is etcd's client port");
            }
            Code::PermissionDenied => (Denied, "permission_denied", grant_command.as_str()),
            _ if contains_any(&["authentication failed", "user name is empty"]) => (
                Denied,
                "wrong_password",
                "give the right USER:PASSWORD@ in the store URL",
            ),
            _ if message.contains("database space exceeded") => (
                ReadOnly,
                "quota_exceeded",
                "compact and defragment it, disarm the alarm, and set --auto-compaction-retention",
            ),
            _ if contains_any(&["too many operations", "too large", "larger than max"]) => (
                Misconfigured,
                "server_limit",
                "do not set --max-txn-ops or --max-request-bytes below their defaults",
            ),
            Code::InvalidArgument if message.contains("revision of auth store") => AUTH_CHANGING,
            Code::InvalidArgument | Code::Unimplemented => (
                Misconfigured,
                "unsupported_version",
                "use etcd 3.4 or later",
            ),
            Code::ResourceExhausted => (Transient, "overloaded", "reduce its load"),
            Code::Unauthenticated => AUTH_CHANGING,
            _ => (
                Unreachable,
                "no_quorum",
                "check that most members run and reach each other",
            ),
        };
        let message = message.trim_start_matches("etcdserver: ").escape_debug();
        let message = format!("{} returned \"{message}\"", self.format_name());
        StoreError::new(kind, code, message).with_remediation(remediation)
    }

    pub(super) fn build_protocol_error(&self, cause: impl Display) -> StoreError {
        build_unreachable_error(&self.format_name(), cause)
    }
}

fn classify_transport_error(member_name: &str, error: &(dyn Error + 'static)) -> StoreError {
    let causes = || iter::successors(Some(error), |&error| error.source());
    let Some(cause) = causes().find_map(|cause| cause.downcast_ref::<io::Error>()) else {
        return build_unreachable_error(member_name, causes().last().unwrap_or(error));
    };
    // rustls reports every TLS failure, on either side, as `InvalidData`.
    if cause.kind() == io::ErrorKind::InvalidData {
        let message = format!("TLS with {member_name} failed: {cause}");
        let remediation = "check ca_file, cert_file and key_file, and that the port speaks TLS";
        StoreError::new(StoreErrorKind::Denied, "tls_handshake", message)
            .with_remediation(remediation)
    } else if is_local_resource_error(cause) {
        let message = format!("cannot open a connection to {member_name}: {cause}");
        StoreError::transient("local_resource_limit", message)
            .with_remediation("raise this host's limits")
    } else {
        build_unreachable_error(member_name, cause)
    }
}

fn build_unreachable_error(member_name: &str, cause: impl Display) -> StoreError {
    let message = format!("cannot reach {member_name}: {cause}");
    StoreError::unreachable("connection_failed", message).with_remediation(
        "check that it runs, that this is its client port, and whether that takes etcd:// or \
         etcds://",
    )
}
