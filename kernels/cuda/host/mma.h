// The tensor cores' instructions for the host, with the fragments that `mma.cuh` draws.
#pragma once

namespace emulator {
// Adds to each of a lane's four results the `product` of every register of its row of `a` with the one of its column of
// `b` that has the same k. Each row is `halves` registers in each lane of a quad.
//
// It touches only the emulator's own memory, and would take most of a test's time if that were checked.
template <typename Result, typename Product>
__attribute__((no_sanitize("address", "alignment"))) void mma(Result* c, const Lane& own, int halves, Product product) {
    const Lane* lanes = exchange(own);
    const int lane = thread.x % 32;
    for (int at = 0; at < 4; at++) {
        const Lane* row = lanes + lane / 4 * 4;
        const Lane* column = lanes + (lane % 4 * 2 + at % 2) * 4;
        Result sum = c[at];
        for (int half = 0; half < halves; half++) {
            for (int t = 0; t < 4; t++) sum += product(row[t][at / 2 + 2 * half], column[t][4 + half]);
        }
        c[at] = sum;
    }
}

struct Halves {
    __attribute__((always_inline)) float operator()(u32 a, u32 b) const { return half(a) * half(b) + half(a >> 16) * half(b >> 16); }
    __attribute__((always_inline)) static float half(f16 bits) { return __builtin_bit_cast(_Float16, bits); }
};

struct Tf32 {
    __attribute__((always_inline)) float operator()(u32 a, u32 b) const {
        return __builtin_bit_cast(float, a & ~0x1fffu) * __builtin_bit_cast(float, b & ~0x1fffu);
    }
};

struct Bytes {
    __attribute__((always_inline)) u32 operator()(u32 a, u32 b) const {
        int sum = 0;
        for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
        return sum;
    }
};
}  // namespace emulator

inline void mma_f16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    emulator::mma(c, {a[0], a[1], a[2], a[3], b[0], b[1]}, 2, emulator::Halves{});
}

inline void mma_tf32(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    emulator::mma(c, {a[0], a[1], a[2], a[3], b[0], b[1]}, 2, emulator::Tf32{});
}

inline void mma_s8(u32 (&c)[4], u32 start, const u32 (&a)[4], const u32 (&b)[2]) {
    std::fill_n(c, 4, start);
    emulator::mma(c, {a[0], a[1], a[2], a[3], b[0], b[1]}, 2, emulator::Bytes{});
}

inline void mma_s8_half(u32 (&c)[4], u32 start, u32 upper, u32 lower, u32 b) {
    std::fill_n(c, 4, start);
    emulator::mma(c, {upper, lower, 0, 0, b, 0}, 1, emulator::Bytes{});
}
