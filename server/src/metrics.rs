//! A snapshot in Prometheus's text format.
//!
//! It is written by hand, because prometheus-client writes OpenMetrics, which cannot express the names of
//! llama-server's counters.

use std::fmt::{self, Display, Formatter};

use tallow::Snapshot;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub struct Metrics(pub Snapshot);

/// `amount` over `whole`, or 0 before there is anything to divide by.
pub fn ratio(amount: f64, whole: f64) -> f64 {
    if whole > 0.0 { amount / whole } else { 0.0 }
}

fn describe(f: &mut Formatter, name: &str, kind: &str, help: &str) -> fmt::Result {
    writeln!(f, "# HELP {name} {help}\n# TYPE {name} {kind}")
}

impl Metrics {
    fn scalars(&self, f: &mut Formatter) -> fmt::Result {
        let now = &self.0;
        let prompt = now.prompt_tokens as f64;
        let prompt_time = now.prompt_time.as_secs_f64();
        let generated = now.generated_tokens as f64;
        let generation_time = now.generation_time.as_secs_f64();
        let streams_per_step = ratio(now.stream_steps as f64, now.steps as f64);
        let counters = [
            ("llamacpp:prompt_tokens_total", "Prompt tokens computed.", prompt),
            ("llamacpp:prompt_tokens_cached_total", "Prompt tokens taken from the cache.", now.cached_tokens as f64),
            ("llamacpp:prompt_seconds_total", "Time in steps that computed prompt tokens.", prompt_time),
            ("llamacpp:tokens_predicted_total", "Tokens generated.", generated),
            ("llamacpp:tokens_predicted_seconds_total", "Time in steps that generated tokens.", generation_time),
            ("llamacpp:n_decode_total", "Steps run.", now.steps as f64),
            ("llamacpp:n_tokens_max", "The most tokens that a stream has held.", now.longest_stream as f64),
            ("llamacpp:spec_decode_num_drafts_total", "Drafts that were checked.", now.drafts as f64),
            ("llamacpp:spec_decode_num_draft_tokens_total", "Tokens in those.", now.drafted_tokens as f64),
            ("llamacpp:spec_decode_num_accepted_tokens_total", "Those that were right.", now.accepted_tokens as f64),
            ("tallow_cache_hits_total", "Requests that found part of their prompt cached.", now.cache_hits as f64),
            ("tallow_cached_tokens_total", "Prompt tokens taken from the cache.", now.cached_tokens as f64),
            ("tallow_shifted_tokens_total", "Cached tokens shifted to new positions.", now.shifted_tokens as f64),
            ("tallow_disk_cache_hits_total", "Prefixes loaded from the cache on disk.", now.disk_hits as f64),
            ("tallow_disk_cache_tokens_total", "Tokens in those.", now.disk_tokens as f64),
            ("tallow_disk_cache_read_bytes_total", "Bytes read from it.", now.disk_read_bytes as f64),
            ("tallow_disk_cache_written_bytes_total", "Bytes written to it.", now.disk_written_bytes as f64),
            ("tallow_disk_cache_failed_reads_total", "Files that were damaged or gone.", now.disk_failed_reads as f64),
            ("tallow_image_tiles_encoded_total", "Tiles that the encoder computed.", now.encoded_tiles as f64),
            ("tallow_image_tiles_cached_total", "Tiles taken from its earlier outputs.", now.cached_tiles as f64),
            ("tallow_preemptions_total", "Times that a stream gave up its pages.", now.preemptions as f64),
        ];
        let gauges = [
            ("llamacpp:prompt_tokens_seconds", "Mean prompt tokens a second.", ratio(prompt, prompt_time)),
            ("llamacpp:predicted_tokens_seconds", "Mean generated tokens a second.", ratio(generated, generation_time)),
            ("llamacpp:requests_processing", "Requests that hold a slot.", now.running as f64),
            ("llamacpp:requests_deferred", "Requests that wait for a slot.", now.queued as f64),
            ("llamacpp:n_busy_slots_per_decode", "Mean streams in a step.", streams_per_step),
            ("tallow_kv_pages_used", "KV pages that running streams hold.", now.pages_used as f64),
            ("tallow_kv_pages_cached", "KV pages that only the cache holds.", now.pages_cached as f64),
            ("tallow_kv_pages_free", "The rest of the pool of KV pages.", now.pages_free as f64),
            ("tallow_disk_cache_backlog", "Pages and checkpoints on their way to the disk.", now.disk_backlog as f64),
        ];
        for (kind, series) in [("counter", &counters[..]), ("gauge", &gauges[..])] {
            for (name, help, value) in series {
                describe(f, name, kind, help)?;
                writeln!(f, "{name} {value}")?;
            }
        }
        Ok(())
    }

    fn labelled(&self, f: &mut Formatter) -> fmt::Result {
        let Snapshot { finished, cancelled, failed, refused, loads, reloads, merged_chats, folded_chats, .. } = self.0;
        let outcomes = [("finished", finished), ("cancelled", cancelled), ("failed", failed), ("refused", refused)];
        let loads = [("loaded", loads), ("reloaded", reloads)];
        let repairs = [("merged", merged_chats), ("folded_system", folded_chats), ("reshaped", self.0.reshaped_chats)];
        for (name, help, label, counts) in [
            ("tallow_requests_total", "Requests, by how they ended.", "outcome", &outcomes[..]),
            ("tallow_model_loads_total", "Loads of a model, and of its plan for another window.", "reason", &loads),
            ("tallow_chat_repairs_total", "Chats that were reshaped for their template.", "kind", &repairs),
        ] {
            describe(f, name, "counter", help)?;
            for (value, count) in counts {
                writeln!(f, "{name}{{{label}=\"{value}\"}} {count}")?;
            }
        }
        Ok(())
    }

    fn histograms(&self, f: &mut Formatter) -> fmt::Result {
        for (name, help, histogram) in [
            ("tallow_time_to_first_token_seconds", "From arrival to the first token.", &self.0.time_to_first_token),
            ("tallow_inter_token_time_seconds", "From each generated token to the next.", &self.0.inter_token_time),
            ("tallow_queue_time_seconds", "From arrival to getting a slot.", &self.0.queue_time),
            ("tallow_disk_cache_load_seconds", "How long each prefix took to load from disk.", &self.0.disk_load_time),
        ] {
            describe(f, name, "histogram", help)?;
            let mut so_far = 0;
            for (bound, count) in histogram.buckets() {
                so_far += count;
                let bound: &dyn Display = if bound.is_finite() { &bound } else { &"+Inf" };
                writeln!(f, "{name}_bucket{{le=\"{bound}\"}} {so_far}")?;
            }
            writeln!(f, "{name}_sum {}\n{name}_count {}", histogram.sum().as_secs_f64(), histogram.count())?;
        }
        Ok(())
    }
}

impl Display for Metrics {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        self.scalars(f)?;
        self.labelled(f)?;
        self.histograms(f)
    }
}

/// The bytes that count against the server's budget for requests, whatever model they are for.
pub struct RequestMemory(pub usize);

impl Display for RequestMemory {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let name = "tallow_request_memory_bytes";
        describe(f, name, "gauge", "Memory that requests hold, of --max-queue-memory.")?;
        writeln!(f, "{name} {}", self.0)
    }
}
