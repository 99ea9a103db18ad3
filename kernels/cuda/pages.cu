// Writing and copying one layer's pages of an f16 KV cache.
#include "projection.cuh"

// Norms and rotates each head. Queries go to `queries`, and keys and values to their pages.
KERNEL(pages_write, WriteArgs) {
    const Token token = a.tokens[blockIdx.x];
    const Assignment own(a);
    if (!WITHIN(token.horizon > 0)) return;
    if (!WITHIN(own.exists)) return;
    f16* row = reinterpret_cast<f16*>(a.pool) + a.heads.row(a.tables + token.table, token.position);
    const NormedHead source = own.source(a, token);

    if (own.kind == VALUE) {
        f16* out = row + a.heads.value(own.head);
        for (int element = lane(); element < a.heads.value_width; element += WARP) out[element] = narrow(source[element]);
        return;
    }
    const int width = a.heads.key_width;
    f16* out = own.kind == KEY ? row + a.heads.key(own.head) : a.queries + own.index * width;
    for (int element = lane(); element < width; element += WARP) {
        out[element] = narrow(a.rope.turned(source, element, a.rotaries_of(token), token.rope));
    }
}

struct CopyArgs {
    f16* pool;
    const Rotary* rotaries;
    Heads heads;
    Rope rope;
    // Rows of the pool, in different pages.
    int from, to;
    int shift;
};

// Copies tokens, and rotates their keys by `shift` positions. With no shift, the copy is exact.
// Grid: [token][part of its row].
KERNEL(pages_copy, CopyArgs) {
    const int at = blockIdx.y * blockDim.x + threadIdx.x, element = at % a.heads.key_width;
    const f16* from = a.pool + (long long)(a.from + blockIdx.x) * a.heads.row_len();
    f16* to = a.pool + (long long)(a.to + blockIdx.x) * a.heads.row_len();
    if (a.shift != 0 && at < a.heads.key(a.heads.count) && element < 2 * a.rope.pairs) {
        to[at] = narrow(a.rope.turned(from + at - element, element, a.rotaries, RopePosition::on_all_axes(a.shift)));
    } else if (WITHIN(at < a.heads.row_len())) {
        to[at] = from[at];
    }
}
