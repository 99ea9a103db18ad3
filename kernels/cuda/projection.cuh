// What the kernels that write a step's keys and values share.
#pragma once

#include "heads.cuh"

// Queries, keys or values, with the RMS norm that each of their heads takes first.
struct Projection {
    // Null in the keys and values of a layer that reads another's, and in the values of a latent one.
    const float* values;
    // Null if the norm has no weight.
    const float* weight;
    int has_norm;
    float epsilon;
};

struct WriteArgs {
    f16* queries;
    u8* pool;
    const Token* tokens;
    const u32* tables;
    const Rotary* rotaries;
    Projection q, k, v;
    Heads heads;
    Rope rope;
    // Query heads for each KV head.
    int group;

    DEVICE const Rotary* rotaries_of(const Token& token) const { return rotaries + token.long_rope * rope.pairs; }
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

enum Kind { QUERY, KEY, VALUE };

// The head that a warp takes. The grid is [token][set of heads], with the queries, then the keys, then the values.
struct Assignment {
    Kind kind;
    // Its index among its token's heads of that kind, and among the whole batch's.
    int head;
    long long index;
    bool exists;

    DEVICE Assignment(const WriteArgs& a) {
        const int query_heads = a.heads.count * a.group;
        const int among_all = blockIdx.y * warps() + warp();
        const int among_kv = among_all - query_heads;
        kind = among_kv < 0 ? QUERY : among_kv < a.heads.count ? KEY : VALUE;
        head = kind == QUERY ? among_all : kind == KEY ? among_kv : among_kv - a.heads.count;
        index = (long long)blockIdx.x * (kind == QUERY ? query_heads : a.heads.count) + head;
        exists = among_kv < (a.v.values ? 2 : a.k.values ? 1 : 0) * a.heads.count;
    }

    DEVICE NormedHead source(const WriteArgs& a, const Token& token) const {
        if (kind == VALUE) return normed(a.v, index, a.heads.value_width);
        NormedHead head = normed(kind == KEY ? a.k : a.q, index, a.heads.key_width);
        if (kind == QUERY) head.scale *= token.query_gain;
        return head;
    }
};
