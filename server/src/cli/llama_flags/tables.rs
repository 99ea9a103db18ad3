//! What becomes of each of llama-server's flags that is not one of Tallow's own.

/// Flags that Tallow has under another name.
pub const RENAMED: [(&str, &str); 23] = [
    ("-ngl", "--gpu-layers"),
    ("-cmoe", "--cpu-moe"),
    ("-ncmoe", "--n-cpu-moe"),
    ("-ctk", "--cache-type-k"),
    ("-ctv", "--cache-type-v"),
    ("-md -hfd -hfrd --spec-draft-hf --hf-repo-draft", "--model-draft"),
    ("-mm", "--mmproj"),
    ("-ctxcp", "--ctx-checkpoints"),
    ("-np", "--parallel"),
    ("-hf -hfr", "--model"),
    ("-hff", "--hf-file"),
    ("-to", "--timeout"),
    ("-dev", "--device"),
    ("-rea", "--reasoning"),
    ("-jf", "--json-schema-file"),
    ("--usage", "--help"),
    ("--log-verbose", "--verbose"),
    ("--log-jsonl", "--log-format=json"),
    ("--no-log-jsonl", "--log-format=text"),
    ("--cors-origins", "--allow-origin"),
    ("--sleep-idle-seconds", "--keep-alive"),
    ("--kv-unified-per-slot", "--ctx-size"),
    ("--spec-default", "--spec-type=auto"),
];

/// Flags without a value that change no answer, or that ask for what Tallow does anyway.
pub const IGNORED_SWITCHES: &str = "--jinja --no-jinja --metrics --slots --no-slots --props --mlock \
    --warmup --no-warmup -cb --cont-batching -nocb --no-cont-batching -kvu --kv-unified -no-kvu --no-kv-unified -kvo \
    --kv-offload -nkvo --no-kv-offload --repack -nr --no-repack --op-offload --no-op-offload -dio --direct-io -ndio \
    --no-direct-io --no-host --swa-full --cache-idle-slots --no-cache-idle-slots --webui --no-webui --ui --no-ui \
    --mmproj-auto --mmproj-offload --no-mmproj-offload --perf --no-perf --check-tensors \
    --log-disable --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps --embedding --embeddings --rerank \
    --reranking -e --escape -bs --backend-sampling --no-cors-credentials --no-ui-mcp-proxy --no-webui-mcp-proxy -no-ag \
    --no-agent --models-autoload --no-skip-chat-parsing --no-prefill-assistant --spec-draft-cpu-moe -cmoed \
    --cpu-moe-draft --spec-draft-backend-sampling --no-spec-draft-backend-sampling";

/// The same, with a value. They tune threads, memory, logs and speculation, or a feature that is refused below.
pub const IGNORED_WITH_VALUE: &str = "-ub --ubatch-size -tb --threads-batch --threads-http -C --cpu-mask -Cr \
    --cpu-range --cpu-strict -Cb --cpu-mask-batch -Crb --cpu-range-batch --cpu-strict-batch --numa --prio --prio-batch \
    --poll --poll-batch \
    -sm --split-mode -ts --tensor-split -mg --main-gpu -ot --override-tensor -fitt --fit-target -fitc --fit-ctx -dt \
    --defrag-thold -cram --cache-ram -lm --load-mode -lzm --lazy-mode --moe-cache-mib --moe-cache-cpu-share -ncffn \
    --n-cpu-ffn -cms --checkpoint-min-step -sps --slot-prompt-similarity --models-memory-margin -mmdev --mmproj-device \
    -cpent --checkpoint-every-n-tokens \
    -lv --verbosity --log-verbosity --log-prompts-dir --tags --sse-ping-interval --ui-config --webui-config \
    --ui-config-file --webui-config-file \
    --mtmd-batch-max-tokens --video-fps --video-timestamp-interval --video-ffmpeg-dir \
    --mirostat-lr --mirostat-ent --dynatemp-exp --adaptive-decay \
    -ctkd --spec-draft-type-k --cache-type-k-draft -ctvd --spec-draft-type-v --cache-type-v-draft -td \
    --spec-draft-threads --threads-draft -tbd --spec-draft-threads-batch --threads-batch-draft -Cd \
    --spec-draft-cpu-mask --cpu-mask-draft -Crd --spec-draft-cpu-range --cpu-range-draft --spec-draft-cpu-strict \
    --cpu-strict-draft --spec-draft-prio --prio-draft --spec-draft-poll --poll-draft -Cbd --spec-draft-cpu-mask-batch \
    --cpu-mask-batch-draft --spec-draft-cpu-strict-batch --cpu-strict-batch-draft --spec-draft-prio-batch \
    --prio-batch-draft --spec-draft-poll-batch --poll-batch-draft -otd --spec-draft-override-tensor \
    --override-tensor-draft -ncmoed --spec-draft-n-cpu-moe --spec-draft-ncmoe --n-cpu-moe-draft -devd \
    --spec-draft-device --device-draft -ngld --spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft \
    --spec-draft-n-min --draft-min --draft-n-min --spec-draft-n-ubatch --spec-draft-p-split --draft-p-split \
    --spec-draft-p-min --draft-p-min --spec-draft-sampling -lcs --lookup-cache-static -lcd --lookup-cache-dynamic \
    --spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match --spec-ngram-simple-size-n \
    --spec-ngram-simple-size-m --spec-ngram-simple-min-hits --spec-ngram-map-k-size-n --spec-ngram-map-k-size-m \
    --spec-ngram-map-k-min-hits --spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-size-m --spec-ngram-map-k4v-min-hits \
    --spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits";

/// Ignored flags that may be followed by one of [`STATES`]. They took no value in older versions of llama-server.
pub const IGNORED_WITH_STATE: &str = "-fa --flash-attn -fit --fit --log-colors";
pub const STATES: &str = "on off auto true false enabled disabled 0 1 -1";

/// Flags that Tallow cannot honour, and that would change answers or protect the server.
pub struct Refused {
    pub flags: &'static str,
    /// With one of these values they ask for what Tallow does anyway, and are ignored.
    pub harmless: &'static [f64],
    pub way_out: &'static str,
}

const fn refused(flags: &'static str, way_out: &'static str) -> Refused {
    Refused { flags, harmless: &[], way_out }
}

const OTHER_SAMPLERS: &str = "Use another sampler, such as --min-p or --top-n-sigma";

pub const REFUSED: [Refused; 30] = [
    Refused { flags: "--mirostat --dynatemp-range", harmless: &[0.0], way_out: OTHER_SAMPLERS },
    Refused { flags: "--adaptive-target", harmless: &[-1.0], way_out: OTHER_SAMPLERS },
    Refused {
        flags: "--yarn-ext-factor",
        harmless: &[-1.0, 1.0],
        way_out: "For full interpolation, use --rope-scaling linear",
    },
    Refused {
        flags: "--embd-normalize",
        harmless: &[2.0],
        way_out: "For vectors as they are, send embd_normalize: -1 to /embedding",
    },
    refused("-cl --cache-list", "Run `tallow list`"),
    refused("--license", "Tallow is under the MIT or the Apache-2.0 licence"),
    refused("--list-devices", "Run `tallow doctor`"),
    refused("--completion-bash", "Run `tallow completions bash`"),
    refused("--no-escape", "Write a backslash in a stop string twice"),
    refused("--rpc", "Run the model on one machine"),
    refused("--control-vector --control-vector-scaled --control-vector-layer-range", "Steer the model with --lora"),
    refused("--ple --shard", "Name the shards NAME-00001-of-0000N.gguf, and give the first to -m"),
    refused("-mu --model-url -dr --docker-repo", "Download the file and give it to -m, or name a repository with -hf"),
    refused("-mmu --mmproj-url", "Download the file, and give it to --mmproj"),
    refused("-hft --hf-token", "Set HF_TOKEN"),
    refused("-sp --special", "Ask /completion for return_tokens, and give those to /detokenize"),
    refused("--reuse-port", "Give each server a --port of its own"),
    refused(
        "--path --api-prefix --ssl-key-file --ssl-cert-file --cors-methods --cors-headers --cors-credentials",
        "Put a reverse proxy in front of Tallow",
    ),
    refused("--connect --connect-code", "Reach the server through a tunnel of your own"),
    refused(
        "--tools --tools-runtime --allow-unauthenticated-tools --mcp-servers-config --mcp-servers-json -ag --agent \
         --ui-mcp-proxy --webui-mcp-proxy --ui-mcp-proxy-allow-private-urls",
        "Let the client run the tools",
    ),
    refused("--media-path --media-allow-private-urls", "Send images in the request, as data: URLs"),
    refused("--models-preset", "Give each model its own -m, or its settings with `tallow create`"),
    refused("--no-models-autoload", "Limit the models in memory with --max-loaded-models"),
    refused("--skip-chat-parsing", "Use --reasoning-format none, or /completion with the prompt from /apply-template"),
    refused("--prefill-assistant", "Send continue_final_message: true"),
    refused("--spec-synth-len --spec-synth-rates", "Measure speculation with real prompts"),
    refused(
        "--tts-lang --tts-voice --tts-use-guide-tokens -mv --model-vocoder -hfv -hfrv --hf-repo-v -hffv --hf-file-v",
        "Tallow makes no speech. Leave it out",
    ),
    refused("--embd-gemma-default", "Name an embedding model with -hf"),
    refused(
        "--fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default --fim-qwen-7b-spec --fim-qwen-14b-spec \
         --fim-qwen-30b-default",
        "Name the model, as in -hf ggml-org/Qwen2.5-Coder-3B-Q8_0-GGUF --port 8012 -b 1024 --cache-reuse 256",
    ),
    refused(
        "--gpt-oss-20b-default --gpt-oss-120b-default --vision-gemma-4b-default --vision-gemma-12b-default",
        "Name the model with -hf",
    ),
];
