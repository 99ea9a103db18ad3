// Writing and copying one layer's KV pages.
#include "heads.cuh"

// Queries, keys or values, with the RMS norm that each of their heads takes first.
struct Projection {
    // Null in the keys and values of a layer that reads another's.
    const float* values;
    // Null if the norm has no weight.
    const float* weight;
    int has_norm;
    float epsilon;
};

struct WriteArgs {
    f16* queries;
    f16* pool;
    const Token* tokens;
    const u32* tables;
    const float* frequencies;
    Projection q, k, v;
    Heads heads;
    Rope rope;
    // Query heads for each KV head.
    int group;
};

// One head of one token, after its norm.
struct NormedHead {
    const float* values;
    const float* weight;
    float scale;

    __device__ float operator[](int element) const { return values[element] * scale * (weight ? weight[element] : 1); }
};

DEVICE NormedHead normed(const Projection& projection, long long head, int width) {
    const float* values = projection.values + head * width;
    if (!projection.has_norm) return {values, nullptr, 1};
    float squares = 0;
    for (int element = lane(); element < width; element += WARP) squares = fmaf(values[element], values[element], squares);
    return {values, projection.weight, 1 / sqrtf(lanes_sum(squares, WARP) / width + projection.epsilon)};
}

// Norms and rotates each head. Queries go to `queries`, and keys and values to their pages.
// Grid: [token][set of heads]. A warp takes one head, of the queries, then the keys, then the values.
KERNEL(pages_write, WriteArgs) {
    const Token token = a.tokens[blockIdx.x];
    if (!WITHIN(token.horizon > 0)) return;
    const long long index = blockIdx.x;
    const int kv_heads = a.heads.count;
    const int query_heads = kv_heads * a.group;
    const int head = blockIdx.y * warps() + warp();
    const int key_head = head - query_heads;
    const int value_head = key_head - kv_heads;
    if (!WITHIN(head < query_heads + (a.k.values ? 2 * kv_heads : 0))) return;

    f16* row = a.pool + a.heads.row(a.tables + token.table, token.position);
    if (value_head >= 0) {
        const NormedHead value = normed(a.v, index * kv_heads + value_head, a.heads.value_width);
        f16* out = row + a.heads.value(value_head);
        for (int element = lane(); element < a.heads.value_width; element += WARP) out[element] = narrow(value[element]);
        return;
    }
    const int width = a.heads.key_width;
    const bool is_key = key_head >= 0;
    const NormedHead source = is_key ? normed(a.k, index * kv_heads + key_head, width) : normed(a.q, index * query_heads + head, width);
    f16* out = is_key ? row + a.heads.key(key_head) : a.queries + (index * query_heads + head) * width;
    for (int element = lane(); element < width; element += WARP) {
        out[element] = narrow(a.rope.turned(source, element, a.frequencies, token.position));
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
KERNEL(pages_copy, CopyArgs) {
    const int at = blockIdx.y * blockDim.x + threadIdx.x, element = at % a.heads.key_width;
    const f16* from = a.pool + (long long)(a.from + blockIdx.x) * a.heads.row_len();
    f16* to = a.pool + (long long)(a.to + blockIdx.x) * a.heads.row_len();
    if (a.shift != 0 && at < a.heads.value(0) && element < 2 * a.rope.pairs) {
        to[at] = narrow(a.rope.turned(from + at - element, element, a.frequencies, a.shift));
    } else if (WITHIN(at < a.heads.row_len())) {
        to[at] = from[at];
    }
}
