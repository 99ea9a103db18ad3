//! The server's socket.

use std::io;
use std::net::SocketAddr;

use anyhow::{Result, anyhow};
use tokio::net::{TcpListener, TcpSocket};

/// Connections that may wait to be accepted. With the usual 128, the rest of a burst would retry a second later.
const BACKLOG: u32 = 4096;

fn bind_address(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    // This lets a restarted server take the port at once. On Windows it would let two servers share the port.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Binds the first of the host's addresses that this machine has.
async fn bind(host: &str, port: u16) -> io::Result<TcpListener> {
    let mut last_error = io::ErrorKind::AddrNotAvailable.into();
    for address in tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await? {
        match bind_address(address) {
            Ok(listener) => return Ok(listener),
            // Trying the next address for a port that is in use would leave two servers answering to one name.
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => return Err(cause),
            Err(cause) => last_error = cause,
        }
    }
    Err(last_error)
}

pub async fn listen(host: &str, port: u16) -> Result<TcpListener> {
    let listener = bind(host, port).await.map_err(|cause| match cause.kind() {
        io::ErrorKind::AddrInUse => {
            anyhow!("port {port} on {host} is already in use. Stop the program that has it, or choose another --port.")
        }
        _ => anyhow!("cannot listen on port {port} of {host}: {cause}. Check --host and --port."),
    })?;
    tracing::info!("listening on http://{}", listener.local_addr()?);
    Ok(listener)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn a_burst_of_connections_can_wait_to_be_accepted() {
        let listener = bind("127.0.0.1", 0).await.unwrap();
        // None is ever accepted, so one beyond the backlog would never connect.
        let connect = |_| std::net::TcpStream::connect_timeout(&listener.local_addr()?, Duration::from_secs(10));
        assert_eq!((0..300).map(connect).collect::<io::Result<Vec<_>>>().unwrap().len(), 300);
    }
}
