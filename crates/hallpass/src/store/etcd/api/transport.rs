//! One HTTP/2 connection to one member, as a service for tonic's gRPC client.
//!
//! tonic's own `Channel` is not used, because it reconnects without telling its caller. Restore
//! detection runs once for each connection, so a reconnect could reach a restored cluster
//! unchecked. hyper's client is not used, because it passes each call through two more tasks.

use std::error::Error;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use h2::client::SendRequest;
use h2::{RecvStream, SendStream};
use http::{Request, Response, StatusCode};
use http_body::{Body as _, Frame};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::coop::unconstrained;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;
use tonic::body::Body;
use tonic::codegen::Service;

/// The stream and connection flow-control window. The largest queue fits in it.
const WINDOW_BYTES: u32 = 4 << 20;

pub type BoxError = Box<dyn Error + Send + Sync>;
/// Reads and writes the socket. Dropping it closes the connection.
pub type ConnectionTask = AbortOnDropHandle<Result<(), h2::Error>>;

#[derive(Debug, thiserror::Error)]
pub enum TransportError {
    #[error("{0}")]
    Io(#[source] io::Error),
    #[error("{0}")]
    Http2(h2::Error),
    #[error("it responded with HTTP status {0}")]
    HttpStatus(StatusCode),
    #[error("the request cannot be encoded: {0}")]
    Encoding(tonic::Status),
}

impl From<h2::Error> for TransportError {
    fn from(error: h2::Error) -> Self {
        match error.is_io() {
            true => Self::Io(error.into_io().expect("it is an I/O error")),
            false => Self::Http2(error),
        }
    }
}

/// A handle to the connection. Once the connection has closed, every request fails.
#[derive(Clone)]
pub struct Transport(SendRequest<Bytes>);

impl Transport {
    pub async fn connect(
        (host, port): (&str, u16),
        tls: Option<&TlsConnector>,
    ) -> Result<(Self, ConnectionTask), BoxError> {
        let stream = TcpStream::connect((host, port)).await?;
        stream.set_nodelay(true)?;
        let Some(tls) = tls else {
            return Ok(Self::start_http2(stream).await?);
        };
        let tls = tls.with_alpn(vec![b"h2".into()]);
        let stream = tls.connect(host.to_owned().try_into()?, stream).await?;
        Ok(Self::start_http2(stream).await?)
    }

    async fn start_http2(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> Result<(Self, ConnectionTask), TransportError> {
        let mut builder = h2::client::Builder::new();
        builder.initial_window_size(WINDOW_BYTES);
        builder.initial_connection_window_size(WINDOW_BYTES);
        let (sender, connection) = builder.handshake(stream).await?;
        Ok((
            Self(sender),
            AbortOnDropHandle::new(tokio::spawn(connection)),
        ))
    }

    /// Every request is one message, which `body` has ready. If `body` then stays pending, as a
    /// watch's does, the request stream stays open until the response is dropped.
    async fn send(self, request: Request<Body>) -> Result<Response<ResponseBody>, TransportError> {
        let (head, mut body) = request.into_parts();
        // The body must not be pending only because this task has used up tokio's coop budget.
        let mut take_frame =
            || unconstrained(poll_fn(|cx| Pin::new(&mut body).poll_frame(cx))).now_or_never();
        let frame = take_frame()
            .flatten()
            .expect("the request's message is ready");
        let message = frame
            .map_err(TransportError::Encoding)?
            .into_data()
            .unwrap_or_default();
        let is_last = take_frame().is_some();

        let mut sender = self.0.ready().await?;
        let (response, mut request) = sender.send_request(Request::from_parts(head, ()), false)?;
        // After a failure, the response has the more precise error.
        _ = request.send_data(message, is_last);
        let response = response.await?;
        // tonic would report a proxy's 401, 403 or 404 as a gRPC status from etcd.
        if response.status() != StatusCode::OK && !response.headers().contains_key("grpc-status") {
            return Err(TransportError::HttpStatus(response.status()));
        }
        Ok(response.map(|stream| ResponseBody {
            stream,
            _request: request,
        }))
    }
}

impl Service<Request<Body>> for Transport {
    type Response = Response<ResponseBody>;
    type Error = TransportError;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    /// Each call waits for the connection itself.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        Box::pin(self.clone().send(request))
    }
}

/// Dropping it before its end cancels the call.
pub struct ResponseBody {
    stream: RecvStream,
    _request: SendStream<Bytes>,
}

impl http_body::Body for ResponseBody {
    type Data = Bytes;
    type Error = TransportError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, TransportError>>> {
        if let Some(data) = ready!(self.stream.poll_data(cx)).transpose()? {
            self.stream.flow_control().release_capacity(data.len())?;
            return Poll::Ready(Some(Ok(Frame::data(data))));
        }
        let trailers = ready!(self.stream.poll_trailers(cx))?;
        Poll::Ready(trailers.map(|it| Ok(Frame::trailers(it))))
    }
}
