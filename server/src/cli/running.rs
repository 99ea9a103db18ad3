//! `tallow ps` and `stop`, which talk to a running server through Ollama's API.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use indicatif::DecimalBytes;
use serde::Deserialize;
use serde_json::{Value, json};

use super::note;
use super::terminal::print_table;

const TIMEOUT: Duration = Duration::from_secs(30);
/// A model that expires later than this stays for good.
const FOR_GOOD: jiff::SignedDuration = jiff::SignedDuration::from_hours(24 * 365 * 20);

#[derive(clap::Args)]
pub struct Server {
    /// The server's address
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The server's port
    #[arg(long, default_value_t = 11434)]
    port: u16,
    /// The server's key, if it asks for one
    #[arg(long, value_name = "KEY", value_delimiter = ',', hide_env_values = true)]
    api_key: Vec<String>,
}

#[derive(clap::Args)]
pub struct Stop {
    /// The model's name or digest
    name: String,
    #[command(flatten)]
    server: Server,
}

#[derive(Deserialize)]
struct Running {
    name: String,
    digest: String,
    size: u64,
    size_vram: u64,
    context_length: usize,
    expires_at: String,
}

impl Server {
    fn url(&self) -> String {
        // A server that listens on every address is reached on loopback.
        match self.host.trim_matches(['[', ']']) {
            "0.0.0.0" => format!("http://127.0.0.1:{}", self.port),
            "::" => format!("http://[::1]:{}", self.port),
            host if host.contains(':') => format!("http://[{host}]:{}", self.port),
            host => format!("http://{host}:{}", self.port),
        }
    }

    /// A POST if there is a body, and else a GET.
    fn call(&self, path: &str, body: Option<Value>) -> Result<Value> {
        let url = self.url();
        let config = ureq::Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        let agent = config.timeout_global(Some(TIMEOUT)).build().new_agent();
        let key = format!("Bearer {}", self.api_key.first().map_or("", |key| key.trim()));
        let sent = match body {
            Some(body) => agent.post(format!("{url}{path}")).header("authorization", key).send(body.to_string()),
            None => agent.get(format!("{url}{path}")).header("authorization", key).call(),
        };
        let unreachable = || format!("no server answers at {url}. Start `tallow serve`, or give --host and --port");
        let text = sent.and_then(|mut response| response.body_mut().read_to_string()).with_context(unreachable)?;
        let answer: Value = serde_json::from_str(&text).with_context(|| format!("{url} is not a Tallow server"))?;
        if let Some(error) = answer["error"].as_str() {
            bail!("{error}");
        }
        Ok(answer)
    }
}

impl Running {
    fn row(self) -> Result<[String; 6]> {
        let processor = match (self.size_vram * 100).checked_div(self.size).unwrap_or(0) {
            0 => "CPU".to_owned(),
            share => format!("{share}% GPU"),
        };
        let left = self.expires_at.parse::<jiff::Timestamp>()?.duration_since(jiff::Timestamp::now());
        let left_seconds = jiff::SignedDuration::from_secs(left.as_secs().max(0));
        let until = if left > FOR_GOOD { "for good".to_owned() } else { format!("{left_seconds:#}") };
        let name = self.name.escape_debug().to_string();
        let size = DecimalBytes(self.size).to_string();
        Ok([name, format!("{:.12}", self.digest), size, processor, self.context_length.to_string(), until])
    }
}

pub fn list(server: Server) -> Result<()> {
    let models: Vec<Running> = serde_json::from_value(server.call("/api/ps", None)?["models"].take())?;
    let mut rows = vec![["NAME", "ID", "SIZE", "PROCESSOR", "CONTEXT", "STAYS"].map(String::from)];
    for model in models {
        rows.push(model.row()?);
    }
    print_table(&rows)
}

pub fn stop(Stop { name, server }: Stop) -> Result<()> {
    server.call("/api/generate", Some(json!({ "model": name, "keep_alive": 0 })))?;
    note(format_args!("{} is unloaded as soon as it is idle", name.escape_debug()));
    Ok(())
}
