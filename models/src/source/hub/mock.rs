//! A hub on loopback that serves the repository `owner/name`, and misbehaves when told to.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::source::hex;

const FILES_PER_PAGE: usize = 3;

#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    pub authorization: Option<String>,
    pub start: Option<usize>,
    pub arrived: Instant,
}

/// What to answer in place of the right response.
pub struct Refusal {
    /// Only requests with this in their path are refused.
    pub path: &'static str,
    /// How many more of them are.
    pub times: usize,
    pub status: u16,
    /// Each ends in CRLF.
    pub headers: &'static str,
    pub body: String,
}

impl Refusal {
    /// Refuses every request, and gives no reason.
    pub fn always(status: u16) -> Refusal {
        Refusal { path: "/", times: usize::MAX, status, headers: "", body: String::new() }
    }
}

#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    pub requests: Vec<Request>,
    /// Answers everything with this status, or hangs up if it is 0.
    pub status: Option<u16>,
    pub refusal: Option<Refusal>,
    /// Sends no byte of a file from this one on.
    pub stop_at: Option<usize>,
    /// Hangs up after this many bytes of each answer with a file.
    pub bytes_per_answer: Option<usize>,
    pub ignore_range: bool,
    pub flip_a_bit: bool,
    /// Listed as the hash of every large file.
    pub false_hash: Option<&'static str>,
    /// Sends downloads on to `/moved/…` under this address.
    pub redirect: Option<String>,
}

pub struct Mock {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    /// Each file holds [`content`].
    pub fn serving(files: &[&str]) -> Mock {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let files = files.iter().map(|&file| (file.to_owned(), content(file))).collect();
        let state = Arc::new(Mutex::new(State { commit: "a".repeat(40), files, ..State::default() }));
        let mock = Mock { url: format!("http://{}", listener.local_addr().unwrap()), state: state.clone() };
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| serve(stream, &state)));
        mock
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The name and first byte of each download since the last call.
    pub fn downloads(&self) -> Vec<(String, usize)> {
        let requests = std::mem::take(&mut self.state().requests).into_iter();
        requests.filter_map(|request| Some((file_of(&request.path)?, request.start.unwrap_or(0)))).collect()
    }
}

pub fn content(file: &str) -> Vec<u8> {
    match file {
        "config.json" => br#"{"model_type": "llama"}"#.to_vec(),
        "tokenizer.json" => br#"{"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}}"#.to_vec(),
        _ => (0..).flat_map(|line| format!("{file} {line}\n").into_bytes()).take(1000).collect(),
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes))
}

fn file_of(path: &str) -> Option<String> {
    Some(path.split_once("/resolve/")?.1.split_once('/')?.1.replace("%20", " ").replace("%23", "#"))
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
    let request = Request {
        path: lines[0].split(' ').nth(1).unwrap().to_owned(),
        authorization: header("authorization: ").map(str::to_owned),
        start: header("range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap()),
        arrived: Instant::now(),
    };
    let mut state = state.lock().unwrap();
    stream.write_all(&state.answer(&request)).ok();
    state.requests.push(request);
}

fn head(status: u16, extra: &str, len: usize) -> Vec<u8> {
    format!("HTTP/1.1 {status} Mock\r\nConnection: close\r\nContent-Length: {len}\r\n{extra}\r\n").into_bytes()
}

impl State {
    fn answer(&mut self, request: &Request) -> Vec<u8> {
        let path = &request.path;
        let json = |extra: &str, body: String| [head(200, extra, body.len()), body.into_bytes()].concat();
        if let Some(status) = self.status {
            return if status == 0 { Vec::new() } else { head(status, "", 0) };
        }
        if let Some(refusal) = self.refusal.as_mut().filter(|one| one.times > 0 && path.contains(one.path)) {
            refusal.times -= 1;
            return [head(refusal.status, refusal.headers, refusal.body.len()), refusal.body.clone().into()].concat();
        }
        if path == "/api/models/owner/name/revision/main" {
            return json("", json!({"sha": self.commit}).to_string());
        }
        if let Some(query) = path.strip_prefix(&format!("/api/models/owner/name/tree/{}?recursive=true", self.commit)) {
            let first = query.strip_prefix("&cursor=").map_or(0, |cursor| cursor.parse().unwrap());
            let page: Vec<_> =
                self.files.keys().skip(first).take(FILES_PER_PAGE).map(|file| self.entry(file)).collect();
            let link = format!("Link: </tree?recursive=true&cursor={}>; rel=\"next\"\r\n", first + FILES_PER_PAGE);
            return json(if page.len() == FILES_PER_PAGE { &link } else { "" }, json!(page).to_string());
        }
        let Some(mut bytes) = file_of(path).and_then(|file| self.files.get(&file).cloned()) else {
            return head(404, "", 0);
        };
        if let Some(address) = self.redirect.as_ref().filter(|_| !path.starts_with("/moved")) {
            return head(302, &format!("Location: {address}/moved{path}\r\n"), 0);
        }
        bytes[0] ^= u8::from(self.flip_a_bit);
        let start = request.start.filter(|_| !self.ignore_range).unwrap_or(0);
        let limits = [self.stop_at, self.bytes_per_answer.map(|bytes| start + bytes)];
        let end = limits.into_iter().flatten().fold(bytes.len(), usize::min);
        [head(if start > 0 { 206 } else { 200 }, "", bytes.len() - start), bytes[start..end].to_vec()].concat()
    }

    fn entry(&self, file: &str) -> serde_json::Value {
        let bytes = &self.files[file];
        let git = hex(&Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat()));
        let large = json!({"oid": self.false_hash.map_or(sha256(bytes), str::to_owned)});
        let lfs = (!file.ends_with(".json")).then_some(large);
        json!({"type": "file", "path": file, "size": bytes.len(), "oid": git, "lfs": lfs})
    }
}
