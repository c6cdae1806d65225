use std::fs;

use tempfile::TempDir;

use crate::{PostgresServer, Process, ReservedPort, account, postgres_server};

/// A real PgBouncer in transaction mode. It is killed on drop and when the test process dies.
///
/// It assigns server connections round-robin, so a client that relies on session state soon fails.
#[derive(Debug)]
pub struct PgBouncer {
    _process: Process,
    port: ReservedPort,
    _dir: TempDir,
}

impl PgBouncer {
    /// Starts a PgBouncer for every database of `server`, and waits until it listens.
    pub fn start(server: &PostgresServer) -> Self {
        let dir = account::create_directory("hallpass-pgbouncer-");
        let port = ReservedPort::any();
        let settings = format!(
            "[databases]\n\
             * = host=127.0.0.1 port={} user=postgres\n\
             [pgbouncer]\n\
             listen_addr = 127.0.0.1\n\
             listen_port = {}\n\
             unix_socket_dir =\n\
             auth_type = any\n\
             pool_mode = transaction\n\
             server_round_robin = 1\n\
             ignore_startup_parameters = extra_float_digits\n",
            server.port(),
            port.number()
        );
        fs::write(dir.path().join("pgbouncer.ini"), settings).expect("write the settings");
        let program = account::find("pgbouncer", ["/usr/sbin".into()]);
        let mut command = account::build_command(program, dir.path());
        Self {
            _process: account::serve(command.arg("pgbouncer.ini"), dir.path(), "process up"),
            port,
            _dir: dir,
        }
    }

    /// The port for clients.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// `postgres://postgres@127.0.0.1:PORT/postgres`.
    pub fn url(&self) -> String {
        postgres_server::url(self.port())
    }
}
