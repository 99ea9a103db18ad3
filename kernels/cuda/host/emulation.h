// CUDA's built-ins for the host. `emulator.cpp` runs each thread of a block as a fiber.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>

using std::max;
using std::min;

struct Index {
    unsigned x, y, z;
};

namespace emulator {
extern Index thread, block, threads, blocks;
extern float* shared;

bool add(const char* name, void (*run)(const void* args), std::size_t args_bytes);
void barrier(const char* file, int line);
void fence();
void require_no_partial_fence();
// Whether the barrier or check on this line is to be left out.
bool left_out(const char* file, int line);

constexpr int LANE_WORDS = 6;
using Lane = unsigned[LANE_WORDS];
// Gives this lane's words to its warp, waits for the other 31, and returns those of all.
const Lane* exchange(const Lane& own);

// A copy spoils its destination at once, and fills it only when the thread waits, as a GPU may.
void start_copy(void* to, const void* from);
void await_copies();
}  // namespace emulator

#define threadIdx emulator::thread
#define blockIdx emulator::block
#define blockDim emulator::threads
#define gridDim emulator::blocks
#define __device__
#define DEVICE inline
#define __syncthreads() emulator::barrier(__FILE__, __LINE__)
#define __syncwarp() (emulator::left_out(__FILE__, __LINE__) ? nullptr : emulator::exchange({}))
#define SHARED(name) float* name = emulator::shared
#define WITHIN(condition) ((condition) || emulator::left_out(__FILE__, __LINE__))
#define UNROLL
#define UNROLL_8
#define NO_UNROLL
#define BOUNDED_KERNEL(name, Args, blocks)                                                                   \
    static void name(const Args& a);                                                                         \
    static const bool name##_added =                                                                         \
        emulator::add(#name, [](const void* args) { name(*static_cast<const Args*>(args)); }, sizeof(Args)); \
    static void name(const Args& a)

using emulator::await_copies;
using emulator::start_copy;

inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline float widen(f16 bits) { return __builtin_bit_cast(_Float16, bits); }
inline f16 nearest(float value) { return __builtin_bit_cast(f16, _Float16(value)); }
inline int __float2int_rn(float value) { return std::isnan(value) ? 0 : std::lrint(value); }

inline u32 __byte_perm(u32 low, u32 high, u32 selectors) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    u32 picked = 0;
    for (int at = 0; at < 4; at++) picked |= u32(bytes >> 8 * (selectors >> 4 * at & 7) & 255) << 8 * at;
    return picked;
}

// Blocks run one after another, so the emulator cannot tell whether a fence is missing. It does tell when a block
// counts itself as finished while some of its threads have yet to reach their fence.
inline void __threadfence() { emulator::fence(); }

template <typename Type>
Type __ldcg(const Type* address) { return *address; }

template <typename Type>
Type atomicAdd(Type* address, Type value) {
    emulator::require_no_partial_fence();
    return (*address += value) - value;
}

inline int afresh(int value) { return value; }

// It reads a byte, so that a stray address is seen.
inline void prefetch(const void* line) { (void)*static_cast<const volatile char*>(line); }

inline float __shfl_xor_sync(unsigned, float value, int step) {
    return __uint_as_float(emulator::exchange({__float_as_uint(value)})[threadIdx.x % 32 ^ step][0]);
}

inline u32 __reduce_max_sync(unsigned, u32 value) {
    const emulator::Lane* lanes = emulator::exchange({value});
    for (int lane = 0; lane < 32; lane++) value = std::max(value, lanes[lane][0]);
    return value;
}

inline int __reduce_add_sync(unsigned, int value) {
    const emulator::Lane* lanes = emulator::exchange({u32(value)});
    u32 sum = 0;
    for (int lane = 0; lane < 32; lane++) sum += lanes[lane][0];
    return sum;
}
