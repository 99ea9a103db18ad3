//! Llama 3: the whole answer is `{"name": …, "parameters": {…}}`.

use super::*;

const PYTHON_TAG: &str = "<|python_tag|>";

pub static LLAMA: CallFormat = CallFormat {
    name: "llama",
    signs: &["ipython"],
    openers: &[PYTHON_TAG],
    bare_opener: Some("{"),
    closers: &[],
    inner_markers: &[],
    parse: |body| body.named_objects(&[PYTHON_TAG]),
    grammar: |grammar, tools, _| grammar.any_tool(tools, |grammar, tool| grammar.named_object(tool, "parameters")),
    template: TemplateNeeds { one_call_per_turn: true, ..TemplateNeeds::NONE },
    #[cfg(test)]
    spell: |calls, out| {
        for call in out.separated(calls, "; ") {
            call.named_object("parameters");
        }
    },
};
