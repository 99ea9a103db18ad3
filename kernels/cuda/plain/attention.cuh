// What the two attention kernels of the plain path share.
#pragma once

#include "../heads.cuh"

// One load of 16 bytes. A head's width is a multiple of 8, so every head starts on one.
struct alignas(16) Eight {
    f16 at[8];
};

struct AttentionArgs {
    float* out;
    const float* q;
    const f16* pool;
    const u32* step;
    const Rotary* rotaries;
    Heads heads;
    Rope rope;
    // Query heads for each KV head.
    int group;
    // The most keys that a token sees up to itself.
    int sliding_window;
    // Where in the description this kernel's list of work starts.
    int work;
    float scale;
    // The soft cap: scores become cap × tanh(score / cap). 0 means none.
    float cap;

    __device__ Token token(int index) const { return reinterpret_cast<const Token*>(step)[index]; }
    __device__ int oldest(int position) const { return position < sliding_window ? 0 : position - sliding_window + 1; }
    __device__ float score(float product) const { return cap > 0 ? cap * tanhf(product * scale / cap) : product * scale; }
    __device__ long long query_head(int token, int head, int member) const {
        return ((long long)token * heads.count + head) * group + member;
    }
};
