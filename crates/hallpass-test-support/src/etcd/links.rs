//! Relays between members, which know both ends of each connection.
//!
//! All members share one list of peer URLs, so a TCP proxy could not identify the connecting
//! member. etcd resolves the socket of a `unix://` URL in its working directory, so each member has
//! its own relays there.

use std::io;
use std::net::Ipv4Addr;
use std::os::unix::net::UnixListener;
use std::pin::pin;

use tokio::net::{TcpStream, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::Member;

/// Holds the index of the partitioned member. Dropping it stops the relays.
#[derive(Debug)]
pub struct Links(watch::Sender<Option<usize>>);

#[derive(Clone)]
struct Link {
    ends: [usize; 2],
    to_port: u16,
    partitioned_member: watch::Receiver<Option<usize>>,
}

impl Links {
    pub fn between(members: &mut [Member]) -> Self {
        let links = Self(watch::Sender::new(None));
        let mut relays = Vec::new();
        for to in 0..members.len() {
            let socket = format!("member{to}:0");
            members[to].advertise(format!("unix://{socket}"));
            for (from, caller) in members.iter().enumerate() {
                let listener = UnixListener::bind(caller.dir().join(&socket));
                let link = Link {
                    ends: [from, to],
                    to_port: members[to].peer_port(),
                    partitioned_member: links.0.subscribe(),
                };
                relays.push(link.serve(listener.expect("bind a socket")));
            }
        }
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_io()
                .build();
            let ended = async { JoinSet::from_iter(relays).join_all().await };
            for result in runtime.expect("start a runtime").block_on(ended) {
                result.expect("run a relay");
            }
        });
        links
    }

    pub fn set_partitioned_member(&self, member: Option<usize>) {
        self.0.send_replace(member);
    }

    pub fn partitioned_member(&self) -> Option<usize> {
        *self.0.borrow()
    }
}

impl Link {
    async fn serve(mut self, listener: UnixListener) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        let listener = tokio::net::UnixListener::from_std(listener)?;
        loop {
            let (caller, _) = tokio::select! {
                accepted = listener.accept() => accepted?,
                _ = self.partitioned_member.wait_for(|_| false) => return Ok(()),
            };
            tokio::spawn(self.clone().relay(caller));
        }
    }

    async fn relay(mut self, mut caller: UnixStream) -> Option<()> {
        let mut forwarding = pin!(async {
            let mut peer = TcpStream::connect((Ipv4Addr::LOCALHOST, self.to_port)).await?;
            peer.set_nodelay(true)?;
            tokio::io::copy_bidirectional(&mut caller, &mut peer).await
        });
        let is_partitioned =
            |member: &Option<usize>| member.is_some_and(|it| self.ends.contains(&it));
        loop {
            self.partitioned_member
                .wait_for(|it| !is_partitioned(it))
                .await
                .ok()?;
            tokio::select! {
                biased;
                _ = self.partitioned_member.wait_for(is_partitioned) => {}
                _ = &mut forwarding => return None,
            }
        }
    }
}
