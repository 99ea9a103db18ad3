//! `tallow run`.

use std::io::{IsTerminal, Write, stderr, stdin};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use futures_util::StreamExt;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use tallow::{Catalog, CatalogOptions, Error, Event, Image, Message, Model, Offer, Request, Role, Stay, Stream};

use super::dump::Dump;
use super::flags::{AnswerFlags, LoadFlags};
use super::{note, print};

/// What a shell reports for a command that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a transformers folder, owner/name[:quant], or a name that `tallow list` shows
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
}

impl Args {
    /// The one prompt to answer, or None for a chat.
    fn whole_prompt(&self) -> Result<Option<String>> {
        let mut parts = Vec::from_iter(self.file.as_ref().map(tallow::read_text).transpose()?);
        if !stdin().is_terminal() {
            parts.push(super::read_stdin()?.trim_start_matches('\u{feff}').replace("\r\n", "\n"));
        }
        if parts.is_empty() && self.prompt.is_empty() {
            return Ok(None);
        }
        parts.push(self.prompt.join(" "));
        let parts = parts.iter().map(|part| part.trim_end_matches('\n')).filter(|part| !part.trim().is_empty());
        let prompt = Vec::from_iter(parts).join("\n\n");
        ensure!(!prompt.is_empty(), "the prompt is empty. Give it after the model, with -f, or on standard input.");
        Ok(Some(prompt))
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (prompt, images) = (args.whole_prompt()?, args.image.iter().map(Image::open).collect::<Result<_, _>>()?);
    let mut options = args.load.options();
    args.answers.apply(&mut options)?;
    let dump = args.dump_tensors.as_deref().map(Dump::new).transpose()?;
    options.observer = dump.as_ref().map(Dump::observer);
    let (mut settings, runtime) = (CatalogOptions::default(), super::async_runtime()?);
    let mut offer = Offer::new(args.model);
    (offer.projector, offer.loras) = (options.projector.take(), options.loras.clone());
    (settings.models, settings.options) = (vec![offer], options);
    let catalog = Catalog::open(settings)?;
    let mut conversation = Conversation {
        model: runtime.block_on(catalog.acquire(&catalog.given()[0], Stay::default()))?,
        messages: Vec::from_iter(args.system.map(Message::system)),
        images,
        stop: args.stop,
        runtime,
    };
    let ending = match prompt {
        Some(prompt) => conversation.ask(prompt)?,
        None => chat(&mut conversation).map(|()| Ending::Whole)?,
    };
    dump.map(Dump::finish).transpose()?;
    Ok(match ending {
        Ending::Whole => ExitCode::SUCCESS,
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
    Whole,
    Interrupted,
}

struct Conversation {
    model: Model,
    /// The system message, if any, and then whole pairs of a question and its answer.
    messages: Vec<Message>,
    /// They go before the first question.
    images: Vec<Image>,
    stop: Vec<String>,
    runtime: tokio::runtime::Runtime,
}

impl Conversation {
    /// Prints the answer as it comes. After an error, the conversation is as it was.
    fn ask(&mut self, question: String) -> Result<Ending> {
        let (mut asked, is_first) = (Message::user(""), self.messages.iter().all(|one| one.role == Role::System));
        self.images.iter().filter(|_| is_first).for_each(|image| asked.push_image(image.clone()));
        asked.content = question;
        let mut messages = [&self.messages[..], &[asked]].concat();
        let stream = self.start(&messages)?;
        let (answer, ending) = self.runtime.block_on(show(stream))?;
        messages.push(Message::assistant(answer));
        self.messages = messages;
        Ok(ending)
    }

    fn start(&self, messages: &[Message]) -> Result<Stream> {
        let mut request = Request::chat(messages.to_vec());
        (request.stop, request.drop_oldest) = (self.stop.clone(), true);
        Ok(self.model.generate(request)?)
    }
}

/// Reasoning goes to standard error, so that a pipe gets only the answer.
async fn show(mut stream: Stream) -> Result<(String, Ending)> {
    let mut interrupt = std::pin::pin!(tokio::signal::ctrl_c());
    let (mut answer, mut filled, mut thinking) = (String::new(), None, false);
    let ending = loop {
        let event = tokio::select! {
            biased;
            Ok(()) = &mut interrupt => break Ending::Interrupted,
            event = StreamExt::next(&mut stream) => event.transpose()?,
        };
        match event {
            Some(Event::Done(summary)) => {
                filled =
                    Some(summary.window).filter(|&window| summary.prompt_tokens + summary.generated_tokens >= window);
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
            None => break Ending::Whole,
        }
    };
    print("\n")?;
    if let Some(window) = filled {
        note(format_args!("(The answer filled the window of {window} tokens. -c sets a larger one.)"));
    }
    Ok((answer, ending))
}
