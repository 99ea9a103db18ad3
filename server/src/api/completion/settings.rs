//! The fields that say how to answer, on every completion route.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::api::tools;
use serde::Deserialize;
use serde_json::Value;
use tallow::ollama::{Integer, lenient};
use tallow::{Format, Request, Tokenizer};

use super::guided::GuidedFields;
use super::{BudgetFields, LoraScale};
use crate::api::App;
use crate::api::body::Body;
use crate::api::content::TextOr;
use crate::api::failure::Failure;
use crate::api::settings::Settings;
use crate::sampling::SamplingFields;

#[derive(Deserialize)]
struct Fields {
    model: Option<String>,
    stream: Option<bool>,
    n: Option<usize>,
    n_cmpl: Option<usize>,
    n_predict: Option<i64>,
    max_completion_tokens: Option<i64>,
    max_tokens: Option<i64>,
    stop: Option<TextOr<String>>,
    logit_bias: Option<Biases>,
    ignore_eos: Option<bool>,
    cache_prompt: Option<bool>,
    n_cache_reuse: Option<usize>,
    id_slot: Option<i64>,
    response_format: Option<Value>,
    json_schema: Option<Value>,
    grammar: Option<String>,
    lora: Option<Vec<LoraScale>>,
    post_sampling_probs: Option<bool>,
}

/// The fields that release 0.1.0 ignored.
#[derive(Default, Deserialize)]
#[serde(default)]
struct LenientFields {
    #[serde(deserialize_with = "lenient")]
    stop_token_ids: Option<Vec<u32>>,
    #[serde(deserialize_with = "lenient")]
    return_progress: Option<bool>,
    #[serde(deserialize_with = "lenient")]
    n_keep: Option<Integer>,
    #[serde(deserialize_with = "lenient")]
    n_indent: Option<Integer>,
    #[serde(deserialize_with = "lenient")]
    t_max_predict_ms: Option<Integer>,
    #[serde(deserialize_with = "lenient")]
    reasoning_format: Option<String>,
}

impl LenientFields {
    fn apply(self, request: &mut Request, streamed: bool) {
        request.stop_tokens = self.stop_token_ids.unwrap_or_default();
        request.report_prefill = streamed && self.return_progress == Some(true);
        if let Some(Integer(count)) = self.n_keep {
            // A negative count means the whole prompt.
            request.keep = usize::try_from(count).unwrap_or(usize::MAX);
        }
        request.min_indent = self.n_indent.and_then(Integer::positive).unwrap_or(0);
        let line_millis = self.t_max_predict_ms.and_then(Integer::positive);
        request.line_time_limit = line_millis.map(|millis| Duration::from_millis(millis as u64));
        if let Some(format) = self.reasoning_format {
            request.inline_reasoning = format == "none";
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected an object from token ids to numbers, or an array of [token, number] pairs")]
enum Biases {
    ById(BTreeMap<String, Bias>),
    Pairs(Vec<(Biased, Bias)>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Biased {
    Id(u32),
    /// The bias applies to every token of this text.
    Text(String),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Bias {
    Add(f32),
    Allow(bool),
}

impl Biases {
    /// Lists each token once, with the sum of its biases. That bounds the list, of which every prompt gets a copy.
    fn resolve(self, tokenizer: &Tokenizer) -> Result<Vec<(u32, f32)>, Failure> {
        let pairs = match self {
            Biases::Pairs(pairs) => pairs,
            Biases::ById(map) => {
                map.into_iter().map(|(key, bias)| (key.parse().map_or(Biased::Text(key), Biased::Id), bias)).collect()
            }
        };
        let mut sums = BTreeMap::<u32, f32>::new();
        for (biased, bias) in pairs {
            let bias = match bias {
                Bias::Add(bias) => bias,
                Bias::Allow(true) => continue,
                Bias::Allow(false) => f32::NEG_INFINITY,
            };
            let ids = match biased {
                Biased::Id(id) => vec![id],
                Biased::Text(text) => tokenizer.tokenize(&text, false, true),
            };
            for id in ids {
                *sums.entry(id).or_default() += bias;
            }
        }
        Ok(sums.into_iter().collect())
    }
}

impl Fields {
    fn format(&mut self) -> Result<Option<Format>, Failure> {
        let grammar = self.grammar.take().filter(|grammar| !grammar.is_empty()).map(Format::Grammar);
        let formats = [
            tools::format(&self.response_format.take().unwrap_or_default())?,
            self.json_schema.take().map(Format::Json),
            grammar,
        ];
        let mut formats = formats.into_iter().flatten();
        match (formats.next(), formats.next()) {
            (only, None) => Ok(only),
            _ => Err(Failure::invalid("only one of response_format, json_schema and grammar can hold. Send one.")),
        }
    }

    fn max_tokens(&self) -> Result<Option<usize>, Failure> {
        match self.n_predict.or(self.max_completion_tokens).or(self.max_tokens) {
            // In llama-server, -1 means no limit, and -2 means until the context window is full.
            None | Some(-1 | -2) => Ok(None),
            Some(count) => usize::try_from(count).map(Some).map_err(|_| {
                Failure::invalid(format!("the token limit is {count}, but must be 0 or more, or -1 for no limit."))
            }),
        }
    }
}

impl Settings {
    pub async fn read(app: &App, body: Body) -> Result<Settings, Failure> {
        let mut fields: Fields = body.parse().await?;
        let sampling: SamplingFields = body.parse().await?;
        let lenient: LenientFields = body.parse().await?;
        let budget: BudgetFields = body.parse().await?;
        let guided: GuidedFields = body.parse().await?;
        let charges = body.into_charges();
        let served = app.resolve(fields.model.as_deref()).await?;
        let logit_bias = match fields.logit_bias.take() {
            Some(biases) => {
                let model = served.model.clone();
                app.compute(charges.lane, move || biases.resolve(model.tokenizer())).await?
            }
            None => Vec::new(),
        };
        let loras = fields.lora.take().filter(|listed| !listed.is_empty());
        let lora_scales = loras.map(|listed| LoraScale::resolve(&listed, &served.model)).transpose()?;
        let mut settings = Settings::new(app, charges, served, fields.stream == Some(true));
        let request = &mut settings.request;
        request.sampling = sampling.to_sampling(logit_bias);
        budget.apply(request);
        lenient.apply(request, settings.streamed);
        request.logprobs_after_sampling = fields.post_sampling_probs == Some(true);
        request.lora_scales = lora_scales;
        request.max_tokens = fields.max_tokens()?;
        request.strict_format = fields.response_format.as_ref().is_some_and(tools::is_strict);
        request.format = fields.format()?;
        request.stop = fields.stop.unwrap_or_default().items(|text| text);
        request.ignore_eos = fields.ignore_eos.unwrap_or(request.ignore_eos);
        request.cache_prompt = fields.cache_prompt.unwrap_or(request.cache_prompt);
        request.cache_reuse = fields.n_cache_reuse;
        // A negative id means any slot.
        request.slot = fields.id_slot.and_then(|slot| usize::try_from(slot).ok());
        if request.format.is_none() {
            settings.optional_format = guided.format();
        }
        settings.choices_per_prompt = fields.n.or(fields.n_cmpl).unwrap_or(1);
        Ok(settings)
    }
}
