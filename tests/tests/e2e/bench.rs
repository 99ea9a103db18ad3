//! The researchers' tools. No test here depends on how long anything takes.

use std::collections::BTreeSet;
use std::fs;

use safetensors::SafeTensors;
use serde_json::Value;
use tallow_tests::command::run;
use tallow_tests::retrieval::Retriever;
use tallow_tests::{fixtures, items};

fn bench(line: &str) -> Value {
    let output = run(&Vec::from_iter(["bench", "--json"].into_iter().chain(line.split(' '))), "").success();
    serde_json::from_str::<Value>(&output).unwrap()[0]["results"].clone()
}

#[test]
fn a_benchmark_counts_every_op_and_writes_its_trace_and_roofline() {
    let model = fixtures::model("llama3");
    let folder = tempfile::tempdir().unwrap();
    let [trace, chart] = ["trace.json", "roofline.svg"].map(|name| folder.path().join(name));
    let files = format!("{} --trace {} --roofline {}", model.display(), trace.display(), chart.display());
    let results = bench(&format!("{files} -p 300 -n 8 -d 0,40 -r 2 -t 2 --ops"));
    let names = Vec::from_iter(items(&results).iter().map(|result| result["test"].as_str().unwrap()));
    assert_eq!(names, ["pp300", "tg8", "pp300 @ d40", "tg8 @ d40"]);
    // Two runs of two layers: one step for a prompt, and nine for a token and the eight after it.
    for (result, calls) in items(&results).iter().zip([4, 36, 4, 36]) {
        assert_eq!(items(&result["ops"]).iter().find(|op| op["op"] == "attention").unwrap()["calls"], calls);
    }
    let trace: Value = serde_json::from_slice(&fs::read(trace).unwrap()).unwrap();
    let tracks = |phase: &str| {
        BTreeSet::from_iter(
            items(&trace["traceEvents"]).iter().filter(|event| event["ph"] == phase).map(|event| event["tid"].as_u64()),
        )
    };
    assert!(tracks("X").contains(&Some(1)) && tracks("X") == tracks("M"));
    let chart = fs::read_to_string(chart).unwrap();
    assert!(chart.contains("<title>matmul Q8_0") && chart.contains(">llama3 on "));
    let ops: usize = items(&results).iter().map(|result| items(&result["ops"]).len()).sum();
    assert_eq!(chart.matches("of the time</text>").count(), ops);
}

#[test]
fn an_embedder_is_named_as_in_llama_bench_and_has_only_prefill() {
    for name in ["mpnet", "xlm-roberta-reranker"] {
        let retriever = Retriever::named(name);
        let results = bench(&format!("-m {} -p 24 -r 1 -t 1 --streams 2", retriever.folder.display()));
        assert_eq!((items(&results).len(), &results[0]["test"]), (1, &"pp24 x2".into()));
        assert!(results[0]["tokens_per_second"].as_f64().unwrap() > 0.0);
    }
}

#[test]
fn a_speed_is_the_median_of_its_runs() {
    let model = fixtures::model("llama3");
    for runs in [2, 3] {
        let result = &bench(&format!("{} -p 40 -n 0 -t 1 -r {runs}", model.display()))[0];
        let samples = Vec::from_iter(items(&result["samples"]).iter().map(|speed| speed.as_f64().unwrap()));
        assert!(samples.len() == runs && samples.is_sorted(), "{samples:?}");
        let median = if runs == 2 { (samples[0] + samples[1]) / 2.0 } else { samples[1] };
        assert_eq!(result["tokens_per_second"], median);
    }
}

#[test]
fn one_op_is_timed_in_every_variant_without_a_model() {
    let results = bench("--op matmul --shape 2,64,256 --format q4_k -t 1");
    assert!(
        ["matmul=tiled", "matmul=plain"]
            .iter()
            .all(|name| items(&results).iter().any(|result| result["kernel"] == *name))
    );
    for (op, shape, words) in
        [("softmax", "1,1,1", "matmul=tiled"), ("matmul", "1,2", "three"), ("attention", "1,1,9999", "9999")]
    {
        run(&["bench", "--op", op, "--shape", shape, "-t", "1"], "").assert_failure(&[words]);
    }
}

#[test]
fn dumps_of_two_variants_part_at_the_op_that_differs() {
    let model = fixtures::model("llama3");
    let dump = |kernel: &str| {
        let folder = tempfile::tempdir().unwrap();
        let flags = [
            "-n",
            "2",
            "-t",
            "1",
            "--temp",
            "0",
            "--kernel",
            kernel,
            "--dump-tensors",
            folder.path().to_str().unwrap(),
        ];
        run(&[&["run", model.to_str().unwrap(), "Hi"], &flags[..]].concat(), "").success();
        assert_eq!(folder.path().read_dir().unwrap().count(), 2);
        fs::read(folder.path().join("step-00000.safetensors")).unwrap()
    };
    let usual = dump("matmul=tiled");
    for (kernel, first) in
        [("matmul=direct", None), ("matmul=plain", Some("00002.matmul")), ("attention=plain", Some("00005.attention"))]
    {
        let other = dump(kernel);
        let [usual, other] = [&usual, &other].map(|bytes| SafeTensors::deserialize(bytes).unwrap());
        let differs = |name: &&str| usual.tensor(name).unwrap() != other.tensor(name).unwrap();
        assert_eq!(usual.names().into_iter().filter(differs).min(), first, "{kernel}");
    }
}
