// Prints the logits of a model's MTP head, as llama.cpp computes them. `mtp.py` builds and runs it.
//
//     mtp_logits MODEL.gguf FIRST GUESSES TOKEN...
//
// For each position from FIRST on, it prints a line for each of GUESSES guesses. Every guess is taken to be right.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "llama.h"

using Row = std::vector<float>;

// Decodes one token, and returns its hidden state. A head takes the `hidden` state of the token before.
static Row decode(llama_context* context, llama_token token, llama_pos position, const Row* hidden) {
    llama_batch_ext* batch = llama_batch_ext_init(context);
    const int index = llama_batch_ext_add_token(batch, 0, token);
    const llama_pos on_each_axis[] = {position, position, position, position};
    llama_batch_ext_set_pos(batch, index, on_each_axis);
    llama_batch_ext_set_output_logits(batch, index, true);
    if (hidden) llama_batch_ext_set_embd_state(batch, index, {hidden->data(), 1, hidden->size()});
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) != 0) exit(1);
    llama_batch_ext_free(batch);
    const float* own = llama_get_embeddings_nextn_ith(context, 0);
    return Row(own, own + llama_model_n_embd_out(llama_get_model(context)));
}

int main(int argc, char** argv) {
    const int first = atoi(argv[2]);
    const int guesses = atoi(argv[3]);
    std::vector<llama_token> tokens;
    for (int index = 4; index < argc; index++) tokens.push_back(atoi(argv[index]));

    llama_backend_init();
    llama_model_params loading = llama_model_default_params();
    loading.load_mtp = true;
    llama_model* model = llama_model_load_from_file(argv[1], loading);
    if (!model) return 1;
    llama_context_params running = llama_context_default_params();
    running.n_threads = running.n_threads_batch = 1;
    llama_context* trunk = llama_init_from_model(model, running);
    running.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    llama_context* head = llama_init_from_model(model, running);
    llama_set_embeddings_nextn(trunk, true, false);
    llama_set_embeddings_nextn(head, true, true);
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));

    Row earlier(llama_model_n_embd_out(model), 0);
    for (int position = 0; position + guesses <= (int)tokens.size(); position++) {
        Row hidden = earlier;
        for (int guess = 0; guess < (position < first ? 1 : guesses); guess++) {
            hidden = decode(head, tokens[position + guess], position + guess, &hidden);
            if (position < first) continue;
            const float* logits = llama_get_logits_ith(head, 0);
            for (int token = 0; token < vocabulary; token++) printf("%g ", logits[token]);
            printf("\n");
        }
        // Only the first guess had the model's own hidden state, so only its keys stay.
        llama_memory_seq_rm(llama_get_memory(head), 0, position + 1, -1);
        earlier = decode(trunk, tokens[position], position, nullptr);
    }
}
