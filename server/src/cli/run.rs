//! `tallow run`.

use std::io::{IsTerminal, Write, stderr, stdin};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use futures_util::StreamExt;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use tallow::ollama::may_be_ollamas;
use tallow::{
    Catalog, CatalogOptions, Chat, Error, Event, Image, Message, Model, Offer, Prompt, Request, Role, Stay, Stream,
};

use super::dump::Dump;
use super::flags::{AnswerFlags, LoadFlags};
use super::request_flags::RequestFlags;
use super::{note, print};

/// What a shell reports for a command that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a transformers folder, owner/name[:quant], a name that `tallow list` shows, or one to pull from Ollama's registry
    model: String,
    /// What to ask. It follows the file and any piped input. With none of the three, a chat opens
    prompt: Vec<String>,
    /// Read the prompt from a file
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Show the model an image before the first question; may be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// The system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Continue the prompt as plain text, with no chat template. A model that has no template always does
    #[arg(long, conflicts_with = "system")]
    raw: bool,
    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT")]
    stop: Vec<String>,
    /// Write each node's output to this folder, in one safetensors file for each step
    #[arg(long, value_name = "DIR")]
    dump_tensors: Option<PathBuf>,
    #[command(flatten)]
    load: LoadFlags,
    #[command(flatten)]
    answers: AnswerFlags,
    #[command(flatten)]
    requests: RequestFlags,
}

/// The text that the command was given.
struct Input {
    /// The file, and then standard input.
    documents: Vec<String>,
    arguments: String,
}

impl Input {
    /// Returns `None` if no text was given, in which case an interactive chat opens.
    fn read(args: &Args) -> Result<Option<Input>> {
        let mut documents = Vec::from_iter(args.file.as_ref().map(tallow::read_text).transpose()?);
        if !stdin().is_terminal() {
            documents.push(super::read_stdin()?.trim_start_matches('\u{feff}').replace("\r\n", "\n"));
        }
        if documents.is_empty() && args.prompt.is_empty() {
            return Ok(None);
        }
        let input = Input { documents, arguments: args.prompt.join(" ") };
        let is_blank = input.message().is_empty();
        ensure!(!is_blank, "the prompt is empty. Give it after the model, with -f, or on standard input.");
        Ok(Some(input))
    }

    /// The input as a user's message, with a blank line between its parts.
    fn message(&self) -> String {
        let parts = self.documents.iter().chain([&self.arguments]);
        let parts = parts.map(|part| part.trim_end_matches('\n')).filter(|part| !part.trim().is_empty());
        Vec::from_iter(parts).join("\n\n")
    }

    /// The input as text to continue, in which white space matters. Only the line break that ends the last document is
    /// dropped, since editors and `echo` add one.
    fn raw(&self) -> String {
        let documents = self.documents.concat();
        if self.arguments.is_empty() {
            return documents.strip_suffix('\n').unwrap_or(&documents).to_owned();
        }
        documents + &self.arguments
    }
}

/// Gives a name in Ollama's registry its default tag, since a catalog takes a name without one for a mistyped path.
fn with_default_tag(model: String) -> String {
    let is_name = !model.contains(':') && !Path::new(&model).exists() && may_be_ollamas(&model, Path::new("."));
    let is_listed = || super::store::catalog().is_ok_and(|catalog| catalog.find(&model).is_ok());
    if is_name && !is_listed() { format!("{model}:latest") } else { model }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let input = Input::read(&args)?;
    let images = args.image.iter().map(Image::open).collect::<Result<_, _>>()?;
    let mut defaults = args.requests.request()?;
    defaults.stop.extend(args.stop);
    let mut options = args.load.options();
    args.answers.apply(&mut options)?;
    let dump = args.dump_tensors.as_deref().map(Dump::new).transpose()?;
    options.observer = dump.as_ref().map(Dump::observer);
    let mut settings = CatalogOptions::default();
    let runtime = super::async_runtime()?;
    let mut offer = Offer::new(with_default_tag(args.model));
    offer.projector = options.projector.take();
    offer.loras = options.loras.clone();
    settings.models = vec![offer];
    settings.options = options;
    let catalog = Catalog::open(settings)?;
    let model = runtime.block_on(catalog.acquire(&catalog.given()[0], Stay::default()))?;
    let has_template = model.can_chat();
    if !has_template && !args.raw {
        ensure!(
            args.system.is_none(),
            "the model has no chat template, so there is no place for a system message. Leave out --system, or give \
             a template with --chat-template-file."
        );
        tracing::info!("the model has no chat template, so it continues the prompt as plain text");
    }
    let mut conversation = Conversation {
        model,
        raw: args.raw || !has_template,
        messages: Vec::from_iter(args.system.map(Message::system)),
        images,
        defaults,
        runtime,
    };
    let ending = match input {
        Some(input) if conversation.raw => conversation.ask(input.raw())?,
        Some(input) => conversation.ask(input.message())?,
        None => chat(&mut conversation).map(|()| Ending::Finished)?,
    };
    dump.map(Dump::finish).transpose()?;
    Ok(match ending {
        Ending::Finished => ExitCode::SUCCESS,
        Ending::Interrupted => ExitCode::from(INTERRUPTED),
    })
}

fn chat(conversation: &mut Conversation) -> Result<()> {
    let mut editor = DefaultEditor::with_config(rustyline::Config::builder().auto_add_history(true).build())?;
    note("Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D or /bye leaves.");
    loop {
        let line = match editor.readline("> ") {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        match line.trim() {
            "" => {}
            "/bye" => return Ok(()),
            "/clear" => conversation.messages.retain(|message| message.role == Role::System),
            _ => match conversation.ask(line) {
                Ok(_) => print("\n")?,
                Err(error) => note(format_args!("error: {}", error.downcast::<Error>()?)),
            },
        }
    }
}

enum Ending {
    Finished,
    Interrupted,
}

/// An answer that has been printed.
struct Printed {
    text: String,
    ending: Ending,
}

struct Conversation {
    model: Model,
    /// Whether each prompt is continued as plain text, on its own.
    raw: bool,
    /// The system message, if any, and then whole pairs of a question and its answer.
    messages: Vec<Message>,
    /// The images that go before the first question.
    images: Vec<Image>,
    /// What each request starts from.
    defaults: Request,
    runtime: tokio::runtime::Runtime,
}

impl Conversation {
    /// Prints the answer as it comes. After an error, the conversation is as it was.
    fn ask(&mut self, question: String) -> Result<Ending> {
        if self.raw {
            return self.complete(question);
        }
        let mut asked = Message::user("");
        let is_first = self.messages.iter().all(|message| message.role == Role::System);
        if is_first {
            for image in &self.images {
                asked.push_image(image.clone());
            }
        }
        asked.content = question;
        let mut messages = [&self.messages[..], &[asked]].concat();
        let stream = self.start(&messages)?;
        let answer = self.runtime.block_on(print_answer(stream, self.model.info().trained_window))?;
        messages.push(Message::assistant(answer.text));
        self.messages = messages;
        Ok(answer.ending)
    }

    fn complete(&self, text: String) -> Result<Ending> {
        let prompt = if self.images.is_empty() { Prompt::Text(text) } else { Prompt::Media(text, self.images.clone()) };
        let mut request = self.defaults.clone();
        request.prompt = prompt;
        let stream = self.model.generate(request)?;
        let answer = self.runtime.block_on(print_answer(stream, self.model.info().trained_window))?;
        Ok(answer.ending)
    }

    fn start(&self, messages: &[Message]) -> Result<Stream> {
        let mut request = self.defaults.clone();
        request.prompt = Prompt::Chat(Chat::new(messages.to_vec()));
        request.drop_oldest = true;
        Ok(self.model.generate(request)?)
    }
}

/// Prints an answer until it ends or Ctrl-C stops it. Reasoning goes to standard error, so that a pipe gets only the
/// answer.
async fn print_answer(mut stream: Stream, trained_window: usize) -> Result<Printed> {
    let mut interrupt = std::pin::pin!(tokio::signal::ctrl_c());
    let mut answer = String::new();
    let mut filled_window = None;
    let mut thinking = false;
    let ending = loop {
        let event = tokio::select! {
            biased;
            Ok(()) = &mut interrupt => break Ending::Interrupted,
            event = StreamExt::next(&mut stream) => event.transpose()?,
        };
        match event {
            Some(Event::Done(summary)) => {
                let is_full =
                    summary.prompt_tokens + summary.generated_tokens >= summary.window + summary.discarded_tokens;
                filled_window = is_full.then_some(summary.window);
            }
            Some(event) => {
                if let Event::Token(token) = &event
                    && (!token.reasoning.is_empty() || thinking && !token.text.is_empty())
                {
                    thinking = token.text.is_empty();
                    write!(stderr(), "{}{}", token.reasoning, if thinking { "" } else { "\n\n" }).ok();
                }
                print(event.text())?;
                answer.push_str(event.text());
            }
            None => break Ending::Finished,
        }
    };
    print("\n")?;
    if let Some(window) = filled_window {
        let way_out = if window < trained_window { "-c sets a larger one" } else { "The model was trained on no more" };
        note(format_args!("(The answer filled the window of {window} tokens. {way_out}.)"));
    }
    Ok(Printed { text: answer, ending })
}
