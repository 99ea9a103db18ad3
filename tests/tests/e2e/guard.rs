//! Keys, hosts and origins, the limits on a request, and what the log may hold.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};
use tallow_tests::command::{run, tallow};
use tallow_tests::server::Server;
use tallow_tests::{fixtures, with};

fn start(flags: &[&str]) -> Server {
    Server::start(fixtures::model("llama-1"), flags)
}

/// Sends these bytes, and reads until the server hangs up.
fn exchange(server: &Server, request: &str) -> String {
    let mut connection = TcpStream::connect(server.address).unwrap();
    let mut response = String::new();
    connection.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    connection.write_all(request.as_bytes()).unwrap();
    connection.read_to_string(&mut response).unwrap();
    response
}

/// `line` is a method and a path. The headers of the response come in lower case.
fn ask(server: &Server, line: &str, headers: &[&str]) -> (u16, String) {
    let host = if headers.iter().any(|header| header.starts_with("Host")) { "" } else { "Host: localhost\r\n" };
    let headers = String::from_iter(headers.iter().flat_map(|header| [header, "\r\n"]));
    let response = exchange(server, &format!("{line} HTTP/1.1\r\n{host}{headers}Connection: close\r\n\r\n"));
    (response[9..12].parse().unwrap(), response)
}

#[test]
fn every_route_but_health_and_the_page_needs_a_key_in_any_dialects_header() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}first\r\n\r\nlast\r\n").unwrap();
    let server = start(&["--api-key", "one,two", "--api-key-file", file.path().to_str().unwrap()]);
    for header in ["Authorization: Bearer one", "authorization: bearer two", "X-Api-Key: first", "x-goog-api-key: last"]
    {
        assert_eq!(ask(&server, "GET /api/tags", &[header]).0, 200, "{header}");
    }
    for (line, status) in
        [("GET /v1beta/models?key=two", 200), ("GET /health", 200), ("GET /ui", 200), ("GET /slots?key=", 401)]
    {
        assert_eq!(ask(&server, line, &[]).0, status, "{line}");
    }
    for (line, words) in [
        ("GET /v1/models", "invalid_api_key"),
        ("POST /v1/messages", "authentication_error"),
        ("GET /v1beta/models", "UNAUTHENTICATED"),
        ("POST /api/pull", "API key"),
        ("GET /metrics", "API key"),
        ("GET /", "API key"),
        ("OPTIONS /health/../slots", "API key"),
    ] {
        for wrong in
            ["Accept: */*", "Authorization: Bearer on", "Authorization: Basic one", "x-api-key: one,two", "x-api-key:"]
        {
            let (status, text) = ask(&server, line, &[wrong]);
            assert!(status == 401 && text.contains(words), "{line} with {wrong}: {text}");
        }
    }
    std::fs::write(&file, "\u{feff}\r\n").unwrap();
    run(&["serve", "--port", "0", "--api-key-file", file.path().to_str().unwrap()], "")
        .assert_failure(&["holds no key"]);
    run(&["serve", "--port", "0", "--api-key", ""], "").assert_failure(&["--api-key is empty"]);
}

#[test]
fn on_loopback_a_foreign_host_or_origin_is_refused() {
    let server = start(&["--allow-host", "box.example", "--allow-origin", "https://*.example.org/"]);
    let machine = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or("localhost".into());
    let hosts = [
        "LOCALHOST:80",
        "127.0.0.1:1",
        "[::1]:2",
        "[::1]",
        "host.docker.internal:1",
        "nas.local",
        "box.example:8",
        machine.trim(),
    ];
    let origins = [
        "http://localhost:3000",
        "http://127.0.0.1",
        "app://obsidian.md",
        "tauri://localhost",
        "vscode-webview://x",
        "https://a.example.org",
    ];
    let foreign_hosts =
        ["evil.example", "localhost.evil.example", "127.0.0.1.evil.example:1", "evillocal", "203.0.113.9"];
    let foreign_origins = [
        "null",
        "https://evil.example",
        "http://localhost.evil.example",
        "https://example.org.evil.example",
        "https://evilexample.org",
    ];
    for (name, values, status) in [
        ("Host", &hosts[..], 200),
        ("Origin", &origins, 200),
        ("Host", &foreign_hosts, 403),
        ("Origin", &foreign_origins, 403),
    ] {
        for value in values {
            let (own, text) = ask(&server, "GET /api/tags", &[&format!("{name}: {value}")]);
            assert_eq!(
                (own, text.contains("access-control-allow-origin")),
                (status, name == "Origin" && status == 200),
                "{value}: {text}"
            );
        }
    }
    let keyed = start(&["--api-key", "k"]);
    let preflight = [
        "Origin: http://localhost:1",
        "Access-Control-Request-Method: POST",
        "Access-Control-Request-Headers: x-any, authorization",
    ];
    let (status, text) = ask(&keyed, "OPTIONS /v1/messages", &preflight);
    assert!(status == 204 && text.contains("access-control-allow-headers: x-any, authorization"), "{text}");
}

#[test]
fn beyond_loopback_any_host_passes_and_having_no_key_is_logged() {
    let mut server = Server::spawn(tallow().arg("serve").env("TALLOW_HOST", "0.0.0.0").env("TALLOW_IGNORE_EOS", "1"));
    server.address.set_ip([127, 0, 0, 1].into());
    server.wait_until_loaded();
    server.logged("no --api-key");
    let status = |host: &str, origin: &str| ask(&server, "GET /api/tags", &[&format!("Host: {host}"), origin]).0;
    assert_eq!([status("box.example", "Accept: */*"), status("192.0.2.1:8", "Origin: http://192.0.2.1:8")], [200; 2]);
    assert_eq!(["box.example", "evil.example"].map(|host| status(host, "Origin: http://evil.example")), [403; 2]);
}

#[test]
fn a_silent_or_slow_connection_is_ended() {
    let server = start(&["--idle-timeout", "1"]);
    let head = "POST /completion HTTP/1.1\r\nHost: localhost\r\n";
    assert!(["", head].iter().all(|begun| !exchange(&server, begun).contains("200")));
    assert!(exchange(&server, "GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n").starts_with("HTTP/1.1 200"));
    assert!(exchange(&server, &format!("{head}Content-Length: 9\r\n\r\n{{")).starts_with("HTTP/1.1 408"));
    assert!(exchange(&server, &format!("{head}Content-Length: 999999999\r\n\r\n")).starts_with("HTTP/1.1 413"));
}

#[test]
fn past_each_limit_comes_a_refusal_that_names_it() {
    let server = start(&[]);
    let message = json!({"role": "user", "content": "Hi"});
    let picture = json!({"type": "image_url", "image_url": fixtures::PIXEL});
    let nested = |depth| (0..depth).fold(json!({}), |inner, _| json!({"items": inner}));
    let chained = serde_json::Map::from_iter(
        (0..20_000).map(|index| (index.to_string(), json!({"items": {"$ref": format!("#/$defs/{}", index + 1)}}))),
    );
    for (fields, words) in [
        (json!({"messages": vec![&message; 32_769]}), "the most is 32768"),
        (json!({"messages": [{"role": "user", "content": vec![picture; 257]}]}), "the most is 256"),
        (json!({"tools": vec![json!({"function": {"name": "f"}}); 1025]}), "the most is 1024"),
        (json!({"n": 257}), "256"),
        (json!({"tools": vec![0; 1 << 21]}), "more than 2097152 values"),
        (json!({"stop": vec!["x"; 257]}), "the most is 256"),
        (json!({"json_schema": nested(130)}), "recursion limit"),
        (json!({"json_schema": {"$defs": chained, "$ref": "#/$defs/0"}}), "cannot be enforced"),
        (json!({"grammar": " ".repeat(1 << 20) + "root ::= \"a\""}), "1 MiB"),
        (json!({"messages": [{"role": "user", "content": "a".repeat(1 << 20)}]}), "maximum context length"),
    ] {
        let error =
            server.post("/v1/chat/completions", &with(&json!({"messages": [message]}), fields)).json(400).to_string();
        assert!(error.contains(words), "{error}");
    }
    assert!(
        server
            .post_bytes("/completion", "text/plain", &vec![b' '; (64 << 20) + 1])
            .json(413)
            .to_string()
            .contains("64 MiB")
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}").unwrap();
    let looping = start(&["--chat-template-file", file.path().to_str().unwrap()]);
    assert!(
        looping
            .post("/v1/chat/completions", &json!({"messages": [message]}))
            .json(400)
            .to_string()
            .contains("too many steps")
    );
}

#[test]
fn json_logs_carry_the_requests_id_and_timings_and_no_prompt_or_key() {
    let server = start(&["--log-format", "json", "--api-key", "sesame", "-v"]);
    let body = json!({"messages": [{"role": "user", "content": "rosebud"}], "max_tokens": 2, "stream": true});
    let reply = server.post("/v1/chat/completions?key=sesame", &body);
    server.post("/rosebud?key=sesame", &body).json(404);
    server.post("/completion?key=sesame", &json!({"prompt": "rosebud", "n": "rosebud"})).json(400);
    let line: Value = serde_json::from_str(&server.logged("answered")).unwrap();
    assert!(
        line["span"]["id"] == reply.headers["x-request-id"].to_str().unwrap() && line["prompt_ms"].is_number(),
        "{line}"
    );
    server.logged("\"status\":400");
    let log = server.log();
    assert!(
        log.lines().all(|line| serde_json::from_str::<Value>(line).is_ok())
            && !log.contains("rosebud")
            && !log.contains("sesame"),
        "{log}"
    );
}
