// CUDA's built-ins for the host. `emulator.cpp` runs each thread of a block as a fiber.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>

using std::min;

struct Index {
    unsigned x, y, z;
};

namespace emulator {
extern Index thread, block, threads, blocks;
extern float* shared;

bool add(const char* name, void (*run)(const void* args), std::size_t args_bytes);
void barrier(const char* file, int line);
// Whether the barrier or check on this line is to be left out.
bool left_out(const char* file, int line);

constexpr int LANE_WORDS = 6;
using Lane = unsigned[LANE_WORDS];
// Gives this lane's words to its warp, waits for the other 31, and returns those of all.
const Lane* exchange(const Lane& own);
}  // namespace emulator

#define threadIdx emulator::thread
#define blockIdx emulator::block
#define blockDim emulator::threads
#define gridDim emulator::blocks
#define __device__
#define __forceinline__ inline
#define __syncthreads() emulator::barrier(__FILE__, __LINE__)
#define SHARED(name) float* name = emulator::shared
#define WITHIN(condition) ((condition) || emulator::left_out(__FILE__, __LINE__))
#define UNROLL
#define KERNEL(name, Args)                                                                                         \
    static void name(const Args a);                                                                                \
    static const bool name##_added =                                                                               \
        emulator::add(#name, [](const void* args) { name(*static_cast<const Args*>(args)); }, sizeof(Args)); \
    static void name(const Args a)

inline float widen(f16 bits) {
    _Float16 value;
    std::memcpy(&value, &bits, sizeof bits);
    return value;
}

inline f16 nearest(float value) {
    const _Float16 rounded = value;
    f16 bits;
    std::memcpy(&bits, &rounded, sizeof bits);
    return bits;
}

inline float __shfl_xor_sync(unsigned, float value, int step) {
    emulator::Lane own = {};
    std::memcpy(own, &value, sizeof value);
    const emulator::Lane* lanes = emulator::exchange(own);
    std::memcpy(&value, lanes[threadIdx.x % 32 ^ step], sizeof value);
    return value;
}

// mma.m16n8k16, with the fragments that `common.cuh` draws.
inline void mma(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    const emulator::Lane* lanes = emulator::exchange({a[0], a[1], a[2], a[3], b[0], b[1]});
    const int lane = threadIdx.x % 32;
    for (int at = 0; at < 4; at++) {
        const int row = lane / 4 + at / 2 * 8, column = lane % 4 * 2 + at % 2;
        for (int k = 0; k < 16; k++) {
            const u32 left = lanes[row % 8 * 4 + k % 8 / 2][row / 8 + k / 8 * 2], right = lanes[column * 4 + k % 8 / 2][4 + k / 8];
            c[at] += widen(left >> k % 2 * 16) * widen(right >> k % 2 * 16);
        }
    }
}
