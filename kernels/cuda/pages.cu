// Writing and copying one layer's KV pages.
#include "common.cuh"

struct StoreArgs {
    f16* pool;
    const float* k;
    const float* v;
    const u32* step;
    const float* frequencies;
    Heads heads;
    Rope rope;
};

// Rotates each token's key, and writes it and its value. Grid: [token][part of its row].
KERNEL(store, StoreArgs) {
    const int at = blockIdx.y * blockDim.x + threadIdx.x, width = a.heads.key_width, keys = a.heads.count * width;
    const long long index = blockIdx.x;
    const Token token = reinterpret_cast<const Token*>(a.step)[index];
    if (WITHIN(at < a.heads.row_len())) {
        const float value = at < keys ? a.rope.turned(a.k + index * keys + at / width * width, at % width, a.frequencies, token.position)
                                      : a.v[index * (a.heads.row_len() - keys) + at - keys];
        a.pool[a.heads.row(a.step + token.table, token.position) + at] = narrow(value);
    }
}

struct CopyArgs {
    f16* pool;
    const float* frequencies;
    Heads heads;
    Rope rope;
    // Rows of the pool, in different pages.
    int from, to;
    int shift;
};

// Copies tokens, and rotates their keys by `shift` positions. With no shift, the copy is exact.
// Grid: [token][part of its row].
KERNEL(copy, CopyArgs) {
    const int at = blockIdx.y * blockDim.x + threadIdx.x, element = at % a.heads.key_width;
    const f16* from = a.pool + (long long)(a.from + blockIdx.x) * a.heads.row_len();
    f16* to = a.pool + (long long)(a.to + blockIdx.x) * a.heads.row_len();
    if (a.shift != 0 && at < a.heads.value(0) && element < 2 * a.rope.pairs) {
        to[at] = narrow(a.rope.turned(from + at - element, element, a.frequencies, a.shift));
    } else if (WITHIN(at < a.heads.row_len())) {
        to[at] = from[at];
    }
}
