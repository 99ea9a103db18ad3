//! `tallow serve`.

use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use clap::ArgMatches;
use clap::parser::ValueSource;
use tallow::{Catalog, CatalogOptions, Machine, Offer, Options, Speculation, Stay};

use super::access::AccessFlags;
use super::connections::{self, Signals, Timeouts};
use super::flags::{self, AnswerFlags, LoadFlags, StreamFlags};
use super::listen::listen;
use super::request_flags::RequestFlags;
use super::{ollama_env, template_flags};
use crate::api::{self, App, Policy};

/// llama-server keeps one batch of tokens around the cursor, and this is the size of its batch by default.
const INFILL_TOKENS: usize = 2048;

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a transformers folder, owner/name[:quant], or Ollama's name:tag (also -hf); may be repeated
    #[arg(short, long, alias = "hf-repo")]
    model: Vec<String>,
    /// One GGUF file of the repository before it (also -hff)
    #[arg(long, value_name = "FILE")]
    hf_file: Vec<String>,
    /// Names for the model before it, separated by commas [default: its file or repository name]
    #[arg(short, long, value_name = "NAME", value_delimiter = ',')]
    alias: Vec<String>,
    /// Offer the models in this folder too; may be repeated
    #[arg(long, value_name = "DIR")]
    models_dir: Vec<PathBuf>,
    /// The most models in memory at once
    #[arg(long, alias = "models-max", value_name = "N", default_value = "3")]
    max_loaded_models: std::num::NonZeroUsize,
    /// How long an idle model stays, as in 30s or 5m; -1 is for good [default: -1 for a -m, else 5m]
    #[arg(long, value_name = "TIME", value_parser = api::ollama::keep_alive, allow_hyphen_values = true)]
    keep_alive: Option<Duration>,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 11434)]
    port: u16,
    /// Requests that may wait for a slot before the next gets 503
    #[arg(long, value_name = "N", default_value_t = Options::default().max_queue)]
    max_queue: usize,
    /// Memory that waiting requests may hold before the next gets 503 [default: 256M, or 1/64 of memory if that is less]
    #[arg(long, value_name = "SIZE", value_parser = flags::size)]
    max_queue_memory: Option<u64>,
    /// Memory for the recent responses that /v1/responses can refer to [default: a quarter of --max-queue-memory]
    #[arg(long, value_name = "SIZE", value_parser = flags::size)]
    response_memory: Option<u64>,
    /// How long a client that has stopped reading keeps its slot (also -to)
    #[arg(long, value_name = "SECONDS", default_value_t = Options::default().stall_timeout.as_secs() as u32)]
    timeout: u32,
    /// How long a connection may wait for its next request, or pause inside one
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    idle_timeout: std::num::NonZeroU16,
    /// How long running requests may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    shutdown_timeout: u32,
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
    /// Put the suffix before the prefix in the prompts of /infill
    #[arg(long)]
    spm_infill: bool,
    /// The folder in which slots are saved, and from which they are restored
    #[arg(long, value_name = "DIR")]
    slot_save_path: Option<PathBuf>,
    #[command(flatten)]
    access: AccessFlags,
    #[command(flatten)]
    load: LoadFlags,
    #[command(flatten)]
    streams: StreamFlags,
    #[command(flatten)]
    answers: AnswerFlags,
    #[command(flatten)]
    requests: RequestFlags,
}

impl Args {
    fn options(&self) -> Result<Options> {
        let mut options = self.load.options();
        self.streams.apply(&mut options);
        self.answers.apply(&mut options)?;
        if self.streams.parallel.is_none() {
            options.parallel = ollama_env::parallel().unwrap_or(options.parallel);
        }
        if options.window.is_none() {
            options.default_window = ollama_env::context_length();
        }
        // A template, a draft model and token ids suit only one family of models. So if there is a -m, they go in its
        // offer, and not in the options that all models share.
        if !self.model.is_empty() {
            options.chat_template = None;
            options.speculation = self.load.spec_type();
            options.sampling.logit_bias.clear();
        }
        options.max_queue = self.max_queue;
        // Models leave a sixteenth of memory free. Waiting requests, their bodies and what is parsed from those must
        // fit in that, so the default is at most a quarter of it.
        let usual = (options.max_queued_bytes as u64).min(Machine::available_memory() / 64);
        options.max_queued_bytes = self.max_queue_memory.unwrap_or(usual) as usize;
        options.stall_timeout = Duration::from_secs(self.timeout.into());
        options.cache_reuse = self.cache_reuse;
        Ok(options)
    }

    fn policy(&self, options: &Options, matches: &ArgMatches) -> Result<Policy> {
        if let Some(folder) = &self.slot_save_path {
            std::fs::create_dir_all(folder).with_context(|| format!("cannot save slots in {}", folder.display()))?;
        }
        let mut defaults = self.requests.request()?;
        defaults.cache_prompt = !self.no_cache_prompt;
        defaults.ignore_eos = self.ignore_eos;
        let has_batch_size = matches.value_source("batch_size") != Some(ValueSource::DefaultValue);
        Ok(Policy {
            defaults,
            infill_tokens: if has_batch_size { options.batch_size } else { INFILL_TOKENS },
            suffix_first: self.spm_infill,
            slot_folder: self.slot_save_path.clone(),
            idle_timeout: Duration::from_secs(self.idle_timeout.get().into()),
            request_memory: options.max_queued_bytes,
            response_memory: self.response_memory.map_or(options.max_queued_bytes / 4, |bytes| bytes as usize),
        })
    }

    /// One offer for each -m, with the flags that follow it. Flags before the first -m belong to the first.
    fn offers(&self, matches: &ArgMatches) -> Result<Vec<Offer>> {
        let places = |id| matches.indices_of(id).into_iter().flatten();
        let owner = |place| model_before(matches, place);
        let mut offers = Vec::from_iter(self.model.iter().map(Offer::new));
        let owned = ["alias", "hf_file", "mmproj", "lora", "lora_scaled"];
        if let Some(flag) = owned.into_iter().find(|&flag| offers.is_empty() && places(flag).next().is_some()) {
            bail!("--{} is about a model. Give one with -m.", flag.replace('_', "-"));
        }
        for (alias, place) in self.alias.iter().zip(places("alias")).filter(|(alias, _)| !alias.trim().is_empty()) {
            offers[owner(place)].names.push(alias.trim().to_owned());
        }
        for (file, place) in self.hf_file.iter().zip(places("hf_file")) {
            // A file's whole stem works as a repository's tag.
            let model = &mut offers[owner(place)].model;
            let stem = Path::new(file).file_stem().unwrap_or_default();
            *model = format!("{}:{}", model.split(':').next().unwrap_or_default(), stem.display());
        }
        for (file, place) in self.load.mmproj.iter().zip(places("mmproj")) {
            offers[owner(place)].projector = Some(file.clone());
        }
        let lora_places = places("lora").chain(places("lora_scaled"));
        for (lora, place) in self.load.loras().into_iter().zip(lora_places) {
            offers[owner(place)].loras.push(lora);
        }
        for (index, offer) in offers.iter_mut().enumerate() {
            let flags = &self.answers.template;
            let files = values_for(index, matches, "chat_template_file", &flags.chat_template_file);
            let templates = values_for(index, matches, "chat_template", &flags.chat_template);
            offer.chat_template = template_flags::choose(&files, &templates)?;
            let mut drafts = values_for(index, matches, "model_draft", &self.load.model_draft);
            offer.speculation = drafts.pop().map(Speculation::Model);
            let biases = values_for(index, matches, "logit_bias", &self.answers.logit_bias);
            offer.logit_bias = Some(biases).filter(|biases| !biases.is_empty());
        }
        Ok(offers)
    }

    fn catalog(&self, matches: &ArgMatches) -> Result<CatalogOptions> {
        let mut catalog = CatalogOptions::default();
        catalog.models = self.offers(matches)?;
        catalog.folders = self.models_dir.clone();
        catalog.max_loaded = self.max_loaded_models.get();
        catalog.keep_alive = self.keep_alive.or_else(ollama_env::keep_alive);
        catalog.options = self.options()?;
        Ok(catalog)
    }
}

/// The index of the -m that comes before this place on the command line, or else of the first.
fn model_before(matches: &ArgMatches, place: usize) -> usize {
    matches.indices_of("model").into_iter().flatten().filter(|&model| model < place).count().saturating_sub(1)
}

/// The values of `flag` that apply to the -m with this index. If the flag follows several -m, each gets the values that
/// follow it. Otherwise all models get all values.
fn values_for<T: Clone>(index: usize, matches: &ArgMatches, flag: &str, values: &[T]) -> Vec<T> {
    let owners = Vec::from_iter(matches.indices_of(flag).into_iter().flatten().map(|at| model_before(matches, at)));
    let is_shared = owners.first() == owners.last();
    let applying = values.iter().zip(owners).filter(|(_, owner)| is_shared || *owner == index);
    applying.map(|(value, _)| value.clone()).collect()
}

async fn open(app: &App, settings: CatalogOptions) -> Result<()> {
    let catalog = tokio::task::spawn_blocking(move || Catalog::open(settings)).await??;
    // A signal cancels this future. Dropping the catalog then would block until the load has ended.
    let catalog = ManuallyDrop::new(catalog);
    match catalog.given() {
        [only] => drop(catalog.acquire(only, Stay::default()).await?),
        _ => tracing::info!("{} models are on offer, and load on demand", catalog.list().len()),
    }
    app.set_catalog(ManuallyDrop::into_inner(catalog));
    Ok(())
}

pub fn run(args: Args, matches: &ArgMatches) -> Result<()> {
    let settings = args.catalog(matches)?;
    let keys = args.access.keys()?;
    // The process ends with this function, and must not wait for a load or a download.
    let app = ManuallyDrop::new(Arc::new(App::new(args.policy(&settings.options, matches)?)));
    let idle = app.policy.idle_timeout;
    let stall = settings.options.stall_timeout;
    let timeouts = Timeouts { idle, unread: stall + idle, shutdown: Duration::from_secs(args.shutdown_timeout.into()) };
    ManuallyDrop::new(super::async_runtime()?).block_on(async {
        // Listening comes first, so that a port in use fails at once and /health can say that the model is loading.
        let signals = Signals::catch()?;
        let listener = listen(&args.host, args.port).await?;
        let guard = args.access.guard(&keys, listener.local_addr()?.ip());
        let router = api::router(Arc::clone(&app), guard);
        tokio::select! {
            Err(error) = open(&app, settings) => Err(error),
            () = connections::serve(listener, router, timeouts, signals) => {
                finish_writing_cache(&app).await;
                Ok(())
            }
        }
    })
}

/// Gives the last pages a few seconds to reach the cache on disk.
async fn finish_writing_cache(app: &App) {
    let written = async {
        while app.catalog().is_ok_and(|catalog| catalog.snapshot().disk_backlog > 0) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(5), written).await.ok();
}

#[cfg(test)]
mod tests {
    use clap::{Args as _, FromArgMatches};

    use super::*;

    #[test]
    fn names_and_files_go_with_the_model_before_them() {
        let line = "serve -a x -m a/b:Q8_0 --hf-file big/b-1.5b.Q4_K_M.gguf -m c -m d --alias y,z";
        let matches = Args::augment_args(clap::Command::new("serve")).get_matches_from(line.split(' '));
        let offers = Args::from_arg_matches(&matches).unwrap().offers(&matches).unwrap();
        let offers = Vec::from_iter(offers.iter().map(|offer| format!("{} {}", offer.model, offer.names.join("+"))));
        assert_eq!(offers, ["a/b:b-1.5b.Q4_K_M x", "c ", "d y+z"]);
    }
}
