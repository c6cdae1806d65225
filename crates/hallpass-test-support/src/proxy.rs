use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use redis_protocol::resp3::decode::complete::decode_range;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

/// How a RESP3 push of a published message begins.
const PUBLISHED: &[u8] = b">3\r\n$7\r\nmessage\r\n";

const SCRIPT_LOAD: &[u8] = b"SCRIPT\r\n$4\r\nLOAD\r\n";

/// A fault-injecting TCP proxy between two loopback ports. It runs on its own thread.
#[derive(Debug)]
pub struct Proxy {
    port: u16,
    faults: watch::Sender<Faults>,
    counts: Arc<Counts>,
}

/// Connections are numbered from 0 in order of arrival, so an upper bound selects either the open
/// connections or all of them.
#[derive(Debug, Default)]
struct Faults {
    server_port: u16,
    callers: HashMap<IpAddr, LinkMode>,
    requests: DirectionFaults,
    replies: DirectionFaults,
    paused_below: u64,
    closed_below: u64,
}

impl Faults {
    fn get_link_mode(&self, caller: IpAddr) -> LinkMode {
        let link_mode = self.callers.get(&caller).copied();
        link_mode.unwrap_or(LinkMode::Served)
    }
}

/// How the proxy handles the connections from one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkMode {
    Served,
    Paused,
    Rejected,
}

/// The faults for one direction of a connection.
#[derive(Clone, Copy, Debug, Default)]
struct DirectionFaults {
    delay: Duration,
    drop_all: bool,
    drop_published: bool,
    rewrite_script_load: bool,
}

#[derive(Debug, Default)]
struct Counts {
    connection_count: AtomicU64,
    drop_count: AtomicU64,
}

impl Proxy {
    /// Starts a healthy proxy in front of this loopback port.
    pub fn start(server_port: u16) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("bind a loopback port");
        let port = listener.local_addr().expect("the socket is bound").port();
        let (faults, watched) = watch::channel(Faults {
            server_port,
            ..Faults::default()
        });
        let counts = Arc::<Counts>::default();
        let serving = serve(listener, watched, counts.clone());
        std::thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .and_then(|runtime| runtime.block_on(serving))
                .expect("run the proxy");
        });
        Self {
            port,
            faults,
            counts,
        }
    }

    /// The port for clients.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// `redis://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Forwards new connections to `server_port`. Open connections are unaffected.
    pub fn set_server_port(&self, server_port: u16) {
        self.faults.send_modify(|f| f.server_port = server_port);
    }

    pub(crate) fn set_link_mode(&self, caller: Ipv4Addr, link_mode: LinkMode) {
        (self.faults).send_modify(|f| _ = f.callers.insert(caller.into(), link_mode));
    }

    pub(crate) fn get_link_mode(&self, caller: Ipv4Addr) -> LinkMode {
        self.faults.borrow().get_link_mode(caller.into())
    }

    /// Delivers requests this much later.
    pub fn delay_requests(&self, delay: Duration) {
        self.faults.send_modify(|f| f.requests.delay = delay);
    }

    /// Delivers replies this much later.
    pub fn delay_replies(&self, delay: Duration) {
        self.faults.send_modify(|f| f.replies.delay = delay);
    }

    /// Discards requests. TCP leaves no gaps, so a connection that lost one never carries another.
    pub fn drop_requests(&self) {
        self.faults.send_modify(|f| f.requests.drop_all = true);
    }

    /// Discards replies. TCP leaves no gaps, so a connection that lost one never carries another.
    pub fn drop_replies(&self) {
        self.faults.send_modify(|f| f.replies.drop_all = true);
    }

    /// Discards only Redis's published messages. Call it while no response is in flight.
    pub fn drop_notifications(&self) {
        self.faults.send_modify(|f| f.replies.drop_published = true);
    }

    /// Turns `SCRIPT LOAD` into a command that Redis rejects above `maxmemory`, which is how Valkey
    /// 9.2 treats it.
    pub fn reject_script_load_when_full(&self) {
        (self.faults).send_modify(|f| f.requests.rewrite_script_load = true);
    }

    /// Buffers all traffic in both directions until [`clear_faults`](Self::clear_faults). New
    /// connections are accepted.
    pub fn pause_traffic(&self) {
        self.faults.send_modify(|f| f.paused_below = u64::MAX);
    }

    /// Buffers the traffic of the open connections, and serves new ones.
    /// [`clear_faults`](Self::clear_faults) delivers the buffered bytes, even if their sender has
    /// disconnected.
    pub fn pause_open_connections(&self) {
        let open = self.connection_count();
        self.faults.send_modify(|f| f.paused_below = open);
    }

    /// Closes the connections that are open now, and serves new ones.
    pub fn close_connections(&self) {
        let open = self.connection_count();
        self.faults.send_modify(|f| f.closed_below = open);
    }

    /// Closes all connections, new ones too, until [`clear_faults`](Self::clear_faults).
    pub fn reject_connections(&self) {
        self.faults.send_modify(|f| f.closed_below = u64::MAX);
    }

    /// Ends every fault.
    pub fn clear_faults(&self) {
        let open = self.connection_count();
        self.faults.send_modify(|faults| {
            *faults = Faults {
                server_port: faults.server_port,
                closed_below: faults.closed_below.min(open),
                ..Faults::default()
            }
        });
    }

    /// How many connections it has accepted.
    pub fn connection_count(&self) -> u64 {
        self.counts.connection_count.load(SeqCst)
    }

    /// The number of times that data was discarded, so that a test can verify that its fault
    /// occurred.
    pub fn drop_count(&self) -> u64 {
        self.counts.drop_count.load(SeqCst)
    }
}

/// Accepts connections until the [`Proxy`] is dropped.
async fn serve(
    listener: TcpListener,
    mut faults: watch::Receiver<Faults>,
    counts: Arc<Counts>,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    loop {
        let (client, caller) = tokio::select! {
            accepted = listener.accept() => accepted?,
            _ = faults.wait_for(|_| false) => return Ok(()),
        };
        let connection = Connection {
            number: counts.connection_count.fetch_add(1, SeqCst),
            caller: caller.ip(),
            faults: faults.clone(),
            counts: counts.clone(),
        };
        tokio::spawn(connection.relay(client, faults.borrow().server_port));
    }
}

struct Connection {
    number: u64,
    caller: IpAddr,
    faults: watch::Receiver<Faults>,
    counts: Arc<Counts>,
}

impl Connection {
    async fn relay(self, mut client: TcpStream, server_port: u16) -> io::Result<()> {
        let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, server_port)).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let (from_client, to_client) = client.split();
        let (from_server, to_server) = server.split();
        let requests = self.forward(from_client, to_server, |f| f.requests);
        let replies = self.forward(from_server, to_client, |f| f.replies);
        tokio::select! {
            biased;
            () = self.wait_for_faults(|f| self.is_closed(f)) => {}
            _ = async { tokio::join!(requests, replies) } => {}
        }
        Ok(())
    }

    fn is_closed(&self, faults: &Faults) -> bool {
        self.number < faults.closed_below || faults.get_link_mode(self.caller) == LinkMode::Rejected
    }

    fn is_paused(&self, faults: &Faults) -> bool {
        self.number < faults.paused_below || faults.get_link_mode(self.caller) == LinkMode::Paused
    }

    async fn wait_for_faults(&self, condition: impl FnMut(&Faults) -> bool) {
        // An error means that the proxy was dropped, which ends every connection anyway.
        let _ = self.faults.clone().wait_for(condition).await;
    }

    /// Reads ahead of writing, so that delays overlap as they do on a high-latency link.
    async fn forward(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        direction: fn(&Faults) -> DirectionFaults,
    ) -> io::Result<()> {
        let (wire, mut arrivals) = mpsc::unbounded_channel();
        let read = async move {
            let mut unsent = Vec::with_capacity(16 * 1024);
            let mut broken = false;
            while let Ok(1..) = from.read_buf(&mut unsent).await {
                let direction = direction(&self.faults.borrow());
                broken |= direction.drop_all;
                if direction.rewrite_script_load
                    && let Some(index) =
                        (unsent.windows(SCRIPT_LOAD.len())).position(|it| it == SCRIPT_LOAD)
                {
                    unsent[index..][..b"APPEND".len()].copy_from_slice(b"APPEND");
                }
                let bytes = if broken {
                    self.counts.drop_count.fetch_add(1, SeqCst);
                    unsent.clear();
                    continue;
                } else if direction.drop_published {
                    self.take_unpublished(&mut unsent)
                } else {
                    unsent.split_off(0)
                };
                if wire
                    .send((Instant::now() + direction.delay, bytes))
                    .is_err()
                {
                    break;
                }
            }
        };
        let write = async {
            while let Some((due, bytes)) = arrivals.recv().await {
                // Even an expired timer adds up to 1 ms.
                if due > Instant::now() {
                    sleep_until(due).await;
                }
                self.wait_for_faults(|f| !self.is_paused(f)).await;
                to.write_all(&bytes).await?;
            }
            self.wait_for_faults(|f| !self.is_paused(f)).await;
            to.shutdown().await
        };
        tokio::join!(read, write).1
    }

    /// Takes the whole frames out of `unsent`, and returns those that are not published messages.
    fn take_unpublished(&self, unsent: &mut Vec<u8>) -> Vec<u8> {
        let mut kept = Vec::new();
        while let Some((_, length)) = decode_range(unsent).expect("the server sends valid RESP3") {
            let frame = unsent.drain(..length);
            if frame.as_slice().starts_with(PUBLISHED) {
                self.counts.drop_count.fetch_add(1, SeqCst);
            } else {
                kept.extend(frame);
            }
        }
        kept
    }
}
