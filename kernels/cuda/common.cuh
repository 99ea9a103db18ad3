// What all kernels share. It needs no header of the toolkit, so the same source compiles for the host's emulator.
//
// A kernel's name begins with that of its file. It takes one struct, which its launch in `kernels/src/cuda` fills in
// the same order.
//
// The compiler is told to fuse no multiplication with an addition, since it might do that in one kernel and not in its
// twin for another batch size. A fused one is written as `fmaf`.
#pragma once

typedef unsigned char u8;
typedef unsigned short f16;
typedef unsigned int u32;

#ifdef __CUDACC__
#define DEVICE __device__ __forceinline__
// `blocks` of 256 threads must fit a multiprocessor at once, which limits the registers of a thread.
#define BOUNDED_KERNEL(name, Args, blocks) \
    extern "C" __global__ void __launch_bounds__(256, blocks) name(const __grid_constant__ Args a)
#define SHARED(name) extern __shared__ __align__(16) float name[]
// Marks a check that keeps an index inside a buffer. The emulator can leave one out, to show that a test needs it.
#define WITHIN(condition) (condition)
#define UNROLL _Pragma("unroll")
#define UNROLL_8 _Pragma("unroll 8")
#define NO_UNROLL _Pragma("unroll 1")

DEVICE float widen(f16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE f16 nearest(float value) {
    f16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// Starts to bring a line of global memory into the L2 cache.
DEVICE void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(line))); }

// Starts to copy 16 bytes from global to shared memory. They are there once this thread has called `await_copies`.
DEVICE void start_copy(void* to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((u32)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from))
                 : "memory");
}

DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The same value, but the compiler takes it for a new one each time. It would otherwise compute every address that
// follows from the value once, ahead of the loop, and run out of registers to keep them in.
DEVICE int afresh(int value) {
    asm volatile("" : "+r"(value));
    return value;
}
#else
#include "host/emulation.h"
#endif

#define KERNEL(name, Args) BOUNDED_KERNEL(name, Args, 1)

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

DEVICE int lane() { return threadIdx.x % WARP; }
DEVICE int warp() { return threadIdx.x / WARP; }
DEVICE int warps() { return blockDim.x / WARP; }

DEVICE int divide_up(int count, int each) { return (count + each - 1) / each; }

DEVICE float widen(float value) { return value; }

DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// COUNT words that move in one access, and so must be aligned to their size.
template <int COUNT>
struct alignas(4 * COUNT) Words {
    u32 at[COUNT];
};

template <typename Type>
DEVICE Type load(const void* address) { return *static_cast<const Type*>(address); }

// Gives each lane the sum over its group of `lanes` neighbouring lanes.
DEVICE float lanes_sum(float value, int lanes) {
    for (int step = lanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

DEVICE float lanes_max(float value, int lanes) {
    for (int step = lanes / 2; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

// Whether this block is the last of `blocks` to get here, and so can read with `__ldcg` what all of them have written.
// That saves a second launch. `arrivals` is 0 before and after, and `answer` is a word of shared memory.
DEVICE bool arrives_last(u32* arrivals, int blocks, float* answer) {
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        const bool is_last = atomicAdd(arrivals, 1u) == blocks - 1u;
        if (is_last) *arrivals = 0;
        *answer = is_last;
        __threadfence();
    }
    __syncthreads();
    return *answer != 0;
}
