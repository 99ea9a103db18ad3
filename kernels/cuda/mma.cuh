// The tensor cores' instructions: c (16×8) += a (16×k) · b (k×8), where a warp holds each matrix in *fragments*.
//
// A register of `a` or `b` holds n neighbours along k: 4 bytes, 2 halves or 1 TF32. With g = lane / 4 and t = lane % 4:
//
//   a[0]  row g,     k from n·t          b[0]  column g, k from n·t          c[0], c[1]  row g,     columns 2t, 2t + 1
//   a[1]  row g + 8, k from n·t          b[1]  column g, k from n·(t + 4)    c[2], c[3]  row g + 8, columns 2t, 2t + 1
//   a[2]  row g,     k from n·(t + 4)
//   a[3]  row g + 8, k from n·(t + 4)
//
// These are the layouts that CUTLASS's `MMA_Traits` give for sm_80.
#pragma once

#include "common.cuh"

#ifdef __CUDACC__
DEVICE void mma_f16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// A TF32 is a float whose lowest 13 bits are ignored.
DEVICE void mma_tf32(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// c = start + a · b, for signed bytes and k = 32.
DEVICE void mma_s8(u32 (&c)[4], u32 start, const u32 (&a)[4], const u32 (&b)[2]) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%10,%10,%10};"
                 : "=r"(c[0]), "=r"(c[1]), "=r"(c[2]), "=r"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(start));
}

// The same for k = 16, which takes the first half of the registers.
DEVICE void mma_s8_half(u32 (&c)[4], u32 start, u32 upper, u32 lower, u32 b) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%7,%7,%7,%7};"
                 : "=r"(c[0]), "=r"(c[1]), "=r"(c[2]), "=r"(c[3])
                 : "r"(upper), "r"(lower), "r"(b), "r"(start));
}
#else
#include "host/mma.h"
#endif

// The g and t of the table above.
DEVICE int quad() { return lane() / 4; }
DEVICE int in_quad() { return lane() % 4; }
