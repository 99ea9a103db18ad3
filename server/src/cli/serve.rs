//! `tallow serve`.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use axum::serve::ListenerExt;
use tallow::{Model, Options};
use tokio::net::{TcpListener, TcpSocket};

use super::flags::{self, AnswerFlags, LoadFlags, StreamFlags};
use crate::api::{self, App, Policy, Served};

/// Connections that may wait to be accepted. With the usual 128, the rest of a burst would retry a second later.
const BACKLOG: u32 = 4096;

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a transformers folder, or owner/name[:quant] (also -hf)
    #[arg(short, long, alias = "hf-repo")]
    model: String,
    /// One GGUF file of the repository (also -hff)
    #[arg(long, value_name = "FILE")]
    hf_file: Option<String>,
    /// The model's name in the API; several are separated by commas [default: its file or repository name]
    #[arg(short, long, value_name = "NAME", value_delimiter = ',')]
    alias: Vec<String>,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 11434)]
    port: u16,
    /// Requests that may wait for a slot before the next gets 503
    #[arg(long, value_name = "N", default_value_t = Options::default().max_queue)]
    max_queue: usize,
    /// Memory that waiting requests may hold before the next gets 503 [default: 256M]
    #[arg(long, value_name = "SIZE", value_parser = flags::size)]
    max_queue_memory: Option<u64>,
    /// How long a client that has stopped reading keeps its slot (also -to)
    #[arg(long, value_name = "SECONDS", default_value_t = Options::default().stall_timeout.as_secs() as u32)]
    timeout: u32,
    /// Where text was removed from a slot's last prompt, shift and reuse runs of at least N tokens; 0 is off
    #[arg(long, value_name = "N", default_value_t)]
    cache_reuse: usize,
    /// Bypass the prefix cache, unless a request asks for it
    #[arg(long, overrides_with = "cache_prompt")]
    no_cache_prompt: bool,
    #[arg(long, hide = true)]
    cache_prompt: bool,
    /// Never end an answer with an end-of-turn token, unless a request says otherwise
    #[arg(long)]
    ignore_eos: bool,
    /// The folder in which slots are saved, and from which they are restored
    #[arg(long, value_name = "DIR")]
    slot_save_path: Option<PathBuf>,
    #[command(flatten)]
    load: LoadFlags,
    #[command(flatten)]
    streams: StreamFlags,
    #[command(flatten)]
    answers: AnswerFlags,
}

impl Args {
    fn options(&self) -> Result<Options> {
        let mut options = self.load.options();
        self.streams.apply(&mut options);
        self.answers.apply(&mut options)?;
        options.max_queue = self.max_queue;
        options.max_queued_bytes = self.max_queue_memory.map_or(options.max_queued_bytes, |bytes| bytes as usize);
        options.stall_timeout = Duration::from_secs(self.timeout.into());
        options.cache_reuse = self.cache_reuse;
        Ok(options)
    }

    fn policy(&self) -> Result<Policy> {
        if let Some(folder) = &self.slot_save_path {
            std::fs::create_dir_all(folder).with_context(|| format!("cannot save slots in {}", folder.display()))?;
        }
        Ok(Policy {
            cache_prompt: !self.no_cache_prompt,
            ignore_eos: self.ignore_eos,
            slot_folder: self.slot_save_path.clone(),
        })
    }

    /// What to load. A file's whole stem works as a repository's tag.
    fn source(&self) -> String {
        match self.hf_file.as_deref().and_then(|file| Path::new(file).file_stem()) {
            Some(stem) => format!("{}:{}", self.model.split(':').next().unwrap_or_default(), stem.display()),
            None => self.model.clone(),
        }
    }

    /// The model's name in the API, and its other names.
    fn names(&self) -> (String, Vec<String>) {
        let mut aliases = self.alias.iter().map(|alias| alias.trim().to_owned()).filter(|alias| !alias.is_empty());
        let path = Path::new(&self.model);
        let file_name = || path.file_name().filter(|_| path.exists()).map(|name| name.to_string_lossy().into_owned());
        (aliases.next().or_else(file_name).unwrap_or_else(|| self.model.clone()), aliases.collect())
    }
}

pub fn run(args: Args) -> Result<()> {
    let (options, app) = (args.options()?, Arc::new(App::new(args.policy()?)));
    super::async_runtime()?.block_on(async {
        // Listening comes first, so that a port in use fails at once and /health can say that the model is loading.
        let listener = listen(&args.host, args.port).await?;
        // Without this, a token can wait for the acknowledgement of the one before.
        let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
        let serving = tokio::spawn(axum::serve(listener, api::router(Arc::clone(&app))).into_future());
        app.offer(tokio::task::spawn_blocking(move || load(&args, options)).await??);
        serving.await?.context("the server stopped")
    })
}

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

async fn listen(host: &str, port: u16) -> Result<TcpListener> {
    let listener = bind(host, port).await.map_err(|cause| match cause.kind() {
        io::ErrorKind::AddrInUse => {
            anyhow!("port {port} on {host} is already in use. Stop the program that has it, or choose another --port.")
        }
        _ => anyhow!("cannot listen on port {port} of {host}: {cause}. Check --host and --port."),
    })?;
    tracing::info!("listening on http://{}", listener.local_addr()?);
    Ok(listener)
}

fn load(args: &Args, options: Options) -> Result<Served> {
    let (start, source, (name, aliases)) = (Instant::now(), args.source(), args.names());
    let model = Model::load(&source, options)?;
    tracing::info!("plan: {}", model.plan());
    tracing::info!("{name:?} is ready after {:.2} s", start.elapsed().as_secs_f64());
    Ok(Served { model, name, aliases, source, created: api::unix_time() })
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::cli::{Cli, Command};

    #[test]
    fn a_repositorys_file_becomes_its_tag() {
        let line = "tallow serve --hf-repo a/b:Q8_0 --hf-file big/b-1.5b.Q4_K_M.gguf";
        let Command::Serve(args) = Cli::parse_from(line.split(' ')).command else { panic!("not serve") };
        assert_eq!(args.source(), "a/b:b-1.5b.Q4_K_M");
    }

    #[cfg(target_os = "linux")]
    #[tokio::test]
    async fn a_burst_of_connections_can_wait_to_be_accepted() {
        let listener = bind("127.0.0.1", 0).await.unwrap();
        // None is ever accepted, so one beyond the backlog would never connect.
        let connect = |_| std::net::TcpStream::connect_timeout(&listener.local_addr()?, Duration::from_secs(10));
        assert_eq!((0..300).map(connect).collect::<io::Result<Vec<_>>>().unwrap().len(), 300);
    }
}
