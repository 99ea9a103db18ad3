// What the kernels share. It needs no header of the toolkit, so the same source compiles for the host's emulator.
//
// Each kernel takes one struct: the buffer that it writes, the buffers that it reads, and then 32-bit numbers.
// `kernels/src/cuda/ops.rs` fills them in the same order.
#pragma once

typedef unsigned short f16;
typedef unsigned int u32;

#ifdef __CUDACC__
#define KERNEL(name, Args) extern "C" __global__ void __launch_bounds__(128) name(const Args a)
#define SHARED(name) extern __shared__ __align__(16) float name[]
// Marks a check that keeps an index inside a buffer. The emulator can leave one out, to show that a test needs it.
#define WITHIN(condition) (condition)
#define UNROLL _Pragma("unroll")

__device__ __forceinline__ float widen(f16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ __forceinline__ f16 nearest(float value) {
    f16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// c (16×8) += a (16×16) · b (16×8), on the tensor cores. With g = lane / 4 and t = 2 × (lane % 4), a lane holds
//   a: [g][t, t+1]  [g+8][t, t+1]  [g][t+8, t+9]  [g+8][t+8, t+9]
//   b: [t, t+1][g]  [t+8, t+9][g]
//   c: [g][t]  [g][t+1]  [g+8][t]  [g+8][t+1]
__device__ __forceinline__ void mma(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#else
#include "host/emulation.h"
#endif

constexpr int PAGE = 32;
constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;
// The score of a key that is not seen. It is finite, so that the difference of two is 0.
constexpr float HIDDEN = -1e30f;

// One load of 16 bytes. A head's width is a multiple of 8, so every head starts on one.
struct alignas(16) Eight {
    f16 at[8];
};

// Pages hold finite numbers only, so that a weight of 0 always hides a key.
__device__ __forceinline__ f16 narrow(float value) { return nearest(fminf(fmaxf(value, -65504.0f), 65504.0f)); }

// Gives each lane the sum over its group of `lanes` neighbouring lanes.
__device__ __forceinline__ float lanes_sum(float value, int lanes) {
    for (int step = lanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

__device__ __forceinline__ float lanes_max(float value, int lanes) {
    for (int step = lanes / 2; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

// One layer's pool is [page][32 tokens][every head's key, then every head's value].
struct Heads {
    int count, key_width, value_width;

    __device__ int row_len() const { return count * (key_width + value_width); }
    __device__ int key(int head) const { return head * key_width; }
    __device__ int value(int head) const { return count * key_width + head * value_width; }
    // Where the row of a stream's position starts.
    __device__ long long row(const u32* table, int position) const {
        return ((long long)table[position / PAGE] * PAGE + position % PAGE) * row_len();
    }
};

// A step's description begins with one of these for each token of the batch.
struct Token {
    int position;
    // The position after the last key that it sees.
    int horizon;
    // Where in the description its stream's page table starts.
    int table;
};

__device__ inline float widen(float value) { return value; }

struct Rope {
    int pairs;
    // Whether element 2i is paired with 2i + 1, rather than i with i + pairs.
    int adjacent;

    __device__ int first(int pair) const { return adjacent ? 2 * pair : pair; }
    __device__ int second(int pair) const { return adjacent ? 2 * pair + 1 : pair + pairs; }

    // One element of a head, after RoPE for `position`.
    template <typename Element>
    __device__ float turned(const Element* head, int element, const float* frequencies, int position) const {
        if (element >= 2 * pairs) return widen(head[element]);
        const int pair = adjacent ? element / 2 : element % pairs;
        const float x = widen(head[first(pair)]), y = widen(head[second(pair)]);
        float sine, cosine;
        sincosf(frequencies[pair] * position, &sine, &cosine);
        return element == first(pair) ? x * cosine - y * sine : y * cosine + x * sine;
    }
};

struct AttentionArgs {
    float* out;
    const float* q;
    const f16* pool;
    const u32* step;
    const float* frequencies;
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
