//! A TCP proxy that silently drops idle connections, as a NAT gateway or a load balancer does.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::oneshot;

/// A proxy between two loopback ports that stops forwarding on a connection once no byte has
/// crossed it for `idle_timeout`. Neither peer gets a FIN or a RST. It runs on its own thread until
/// it is dropped.
#[derive(Debug)]
pub struct IdleProxy {
    port: u16,
    dropped_count: Arc<AtomicUsize>,
    _shutdown: oneshot::Sender<()>,
}

impl IdleProxy {
    /// Starts a proxy in front of the loopback port `server_port`.
    pub fn start(server_port: u16, idle_timeout: Duration) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("bind a loopback port");
        listener.set_nonblocking(true).expect("set O_NONBLOCK");
        let port = listener.local_addr().expect("the socket is bound").port();
        let dropped_count = Arc::<AtomicUsize>::default();
        let (shutdown, shutdown_requested) = oneshot::channel();
        let serve = accept_connections(listener, server_port, idle_timeout, dropped_count.clone());
        std::thread::spawn(move || {
            let mut builder = tokio::runtime::Builder::new_current_thread();
            let runtime = builder.enable_all().build().expect("build a runtime");
            runtime.spawn(serve);
            let _ = runtime.block_on(shutdown_requested);
        });
        Self {
            port,
            dropped_count,
            _shutdown: shutdown,
        }
    }

    /// The port that clients connect to.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// How many connections have reached `idle_timeout`.
    pub fn dropped_count(&self) -> usize {
        self.dropped_count.load(SeqCst)
    }
}

async fn accept_connections(
    listener: TcpListener,
    server_port: u16,
    idle_timeout: Duration,
    dropped_count: Arc<AtomicUsize>,
) {
    let listener = tokio::net::TcpListener::from_std(listener).expect("register the listener");
    loop {
        let (mut client, _) = listener.accept().await.expect("accept a connection");
        let dropped_count = dropped_count.clone();
        tokio::spawn(async move {
            let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, server_port)).await?;
            forward_until_idle(&mut client, &mut server, idle_timeout).await?;
            dropped_count.fetch_add(1, SeqCst);
            // Both sockets stay open until the proxy is dropped.
            std::future::pending::<io::Result<()>>().await
        });
    }
}

/// Returns `Ok` after `idle_timeout` without traffic, and an error when either peer closes.
async fn forward_until_idle(
    client: &mut TcpStream,
    server: &mut TcpStream,
    idle_timeout: Duration,
) -> io::Result<()> {
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut request, mut response) = (vec![0; 16 << 10], vec![0; 16 << 10]);
    loop {
        let (bytes, destination) = tokio::select! {
            biased;
            length = client.read(&mut request) => (&request[..length?], &mut *server),
            length = server.read(&mut response) => (&response[..length?], &mut *client),
            () = tokio::time::sleep(idle_timeout) => return Ok(()),
        };
        if bytes.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        destination.write_all(bytes).await?;
    }
}
