//! A `tallow serve` process on a free loopback port, and a client for it.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::Value;
use ureq::http::{HeaderMap, Response};

use crate::command::tallow;

/// Turns a hang into a failure. Long enough for a first download on a slow line.
const PATIENCE: Duration = Duration::from_secs(600);

/// Polls until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A whole HTTP response.
#[derive(Debug)]
pub struct Reply {
    /// The status code.
    pub status: u16,
    /// The headers.
    pub headers: HeaderMap,
    /// The body.
    pub text: String,
}

impl Reply {
    fn read(response: Response<ureq::Body>) -> Self {
        let (head, body) = response.into_parts();
        let text = body.into_with_config().read_to_string().unwrap();
        Self { status: head.status.as_u16(), headers: head.headers, text }
    }

    /// The JSON body of a response that must have this status.
    #[track_caller]
    pub fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        serde_json::from_str(&self.text).unwrap()
    }

    /// The lines of Ollama's kind of stream.
    #[track_caller]
    pub fn lines(&self) -> Vec<Value> {
        assert_eq!(self.status, 200, "{}", self.text);
        assert_eq!(self.headers["content-type"], "application/x-ndjson");
        self.text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The payloads of an event stream, without OpenAI's closing `[DONE]`.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        assert_eq!(self.status, 200, "{}", self.text);
        assert_eq!(self.headers["content-type"], "text/event-stream");
        let payloads = self.text.lines().filter_map(|line| line.strip_prefix("data: "));
        payloads.filter(|payload| *payload != "[DONE]").map(|payload| serde_json::from_str(payload).unwrap()).collect()
    }
}

/// A running server, killed on drop.
pub struct Server {
    child: Child,
    log: Arc<Mutex<String>>,
    agent: ureq::Agent,
    /// Where it listens.
    pub address: SocketAddr,
}

impl Server {
    /// Serves `model` and waits until it is loaded. Tests run side by side, so it has one thread unless `flags` say `-t`.
    pub fn start(model: impl AsRef<OsStr>, flags: &[&str]) -> Self {
        let mut server = Self::spawn(tallow().args(["serve", "-t", "1", "-m"]).arg(model).args(flags));
        server.wait_until_loaded();
        server
    }

    /// Runs a `tallow serve` command on a free port, and returns as soon as it listens.
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.args(["--port", "0"]).stdin(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        let mut log = String::new();
        let address = lines.find_map(|line| {
            log += &format!("{line}\n");
            line.split_once("listening on http://")?.1.split('"').next()?.parse().ok()
        });
        let address = address.unwrap_or_else(|| panic!("the server ended without listening:\n{log}"));
        let log = Arc::new(Mutex::new(log));
        let sink = Arc::clone(&log);
        std::thread::spawn(move || lines.for_each(|line| *sink.lock().unwrap() += &format!("{line}\n")));
        let config =
            ureq::Agent::config_builder().http_status_as_error(false).proxy(None).timeout_global(Some(PATIENCE));
        Self { child, log, agent: config.build().into(), address }
    }

    /// Waits until `/health` answers 200.
    pub fn wait_until_loaded(&mut self) {
        wait_until("the model is loaded", || {
            assert!(self.child.try_wait().unwrap().is_none(), "the server ended while loading");
            self.agent.get(self.url("/health")).call().is_ok_and(|response| response.status() == 200)
        });
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    /// Sends a GET.
    pub fn get(&self, path: &str) -> Reply {
        Reply::read(self.agent.get(self.url(path)).call().unwrap())
    }

    /// Posts JSON.
    pub fn post(&self, path: &str, body: &Value) -> Reply {
        self.post_bytes(path, "application/json", body.to_string().as_bytes())
    }

    /// Sends JSON with a DELETE.
    pub fn delete(&self, path: &str, body: &Value) -> Reply {
        Reply::read(self.agent.delete(self.url(path)).force_send_body().send(body.to_string()).unwrap())
    }

    /// Posts anything.
    pub fn post_bytes(&self, path: &str, content_type: &str, body: &[u8]) -> Reply {
        Reply::read(self.agent.post(self.url(path)).content_type(content_type).send(body).unwrap())
    }

    /// Posts JSON, and returns the JSON of an answer that must be a 200.
    #[track_caller]
    pub fn ok(&self, path: &str, body: &Value) -> Value {
        self.post(path, body).json(200)
    }

    /// Posts JSON and leaves the answer unread. Dropping the connection hangs up.
    pub fn open(&self, path: &str, body: &Value) -> TcpStream {
        let mut connection = TcpStream::connect(self.address).unwrap();
        let body = body.to_string();
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        let head = format!("POST {path} HTTP/1.1\r\nHost: {}\r\nContent-Length: {}", self.address, body.len());
        connection.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
        connection
    }

    /// The value of one series of `/metrics`, named with its labels.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let text = self.get("/metrics").text;
        let value = text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok());
        value.unwrap_or_else(|| panic!("no {series} in:\n{text}"))
    }

    /// Waits until this many requests are running and this many queued.
    #[track_caller]
    pub fn wait_for_load(&self, running: u32, queued: u32) {
        wait_until(&format!("{running} requests run and {queued} wait"), || {
            self.metric("llamacpp:requests_processing") == f64::from(running)
                && self.metric("llamacpp:requests_deferred") == f64::from(queued)
        });
    }

    /// Waits for a line of the log that has `words`, and returns it.
    #[track_caller]
    pub fn logged(&self, words: &str) -> String {
        let find = || self.log.lock().unwrap().lines().find(|line| line.contains(words)).map(str::to_owned);
        wait_until(&format!("{words:?} is logged"), || find().is_some());
        find().unwrap()
    }

    /// The log so far.
    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// Waits for it to end. None if a signal did that.
    pub fn exit_code(&mut self) -> Option<i32> {
        wait_until("the server ends", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
        if std::thread::panicking() {
            let log = self.log.lock().unwrap();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("the server's log ended:\n{}", lines[lines.len().saturating_sub(20)..].join("\n"));
        }
    }
}
