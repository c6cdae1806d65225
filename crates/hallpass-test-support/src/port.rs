use std::net::Ipv4Addr;

use tokio::net::TcpSocket;

/// A loopback port that the kernel does not reassign while this value exists.
///
/// It is a socket that is bound but does not listen. On Linux a server that sets `SO_REUSEADDR`
/// can listen on the same port, and while none does, connections are refused.
#[derive(Debug)]
pub struct ReservedPort(TcpSocket);

impl ReservedPort {
    /// Reserves a free port.
    pub fn any() -> Self {
        let socket = TcpSocket::new_v4().expect("create a socket");
        socket.set_reuseaddr(true).expect("share the port");
        socket
            .bind((Ipv4Addr::LOCALHOST, 0).into())
            .expect("bind a loopback port");
        Self(socket)
    }

    /// The port's number.
    pub fn number(&self) -> u16 {
        self.0.local_addr().expect("the socket is bound").port()
    }
}
