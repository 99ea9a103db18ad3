//! A hub on loopback with one repository, `owner/name`, of one file.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use serde_json::json;
use sha2::{Digest, Sha256};

/// Hex digits of a SHA-256.
pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Serves until the process ends, and returns what to set `HF_ENDPOINT` to.
pub fn start(file: &'static str, bytes: Vec<u8>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let listing =
        json!([{"type": "file", "path": file, "size": bytes.len(), "oid": "", "lfs": {"oid": sha256(&bytes)}}]);
    std::thread::spawn(move || {
        for mut connection in listener.incoming().flatten() {
            let lines = BufReader::new(&connection).lines().map_while(Result::ok);
            let request = lines.take_while(|line| !line.is_empty()).collect::<String>();
            let (status, body) = match request {
                _ if !request.contains("/owner/name/") => (404, Vec::new()),
                _ if request.contains("/revision/") => (200, json!({"sha": "c".repeat(40)}).to_string().into_bytes()),
                _ if request.contains("/tree/") => (200, listing.to_string().into_bytes()),
                _ => (200, bytes.clone()),
            };
            let head = format!("HTTP/1.1 {status} Mock\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
            connection.write_all(&[head.into_bytes(), body].concat()).ok();
        }
    });
    address
}
