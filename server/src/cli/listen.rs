//! The server's socket.

use std::io;

use anyhow::{Result, anyhow};
use tokio::net::{TcpListener, TcpSocket};

/// Connections that may wait to be accepted. With the usual 128, the rest of a burst would retry a second later.
const BACKLOG: u32 = 4096;

/// Takes the first of the host's addresses that this machine has.
async fn bind(host: &str, port: u16) -> io::Result<TcpListener> {
    let mut bound = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await? {
        bound = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }.and_then(|socket| {
            // Lets a restart have the port at once. On Windows it would let two servers share it.
            socket.set_reuseaddr(cfg!(unix))?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        });
        // Were the next address tried for a port in use, two servers would answer to one name.
        if bound.as_ref().err().is_none_or(|cause| cause.kind() == io::ErrorKind::AddrInUse) {
            break;
        }
    }
    bound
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
