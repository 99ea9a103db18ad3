// Writing one layer's keys and values to their pages.
#include "../heads.cuh"

struct StoreArgs {
    f16* pool;
    const float* k;
    const float* v;
    const u32* step;
    const Rotary* rotaries;
    Heads heads;
    Rope rope;
};

// Rotates each token's key, and writes it and its value. Grid: [token][part of its row].
KERNEL(store, StoreArgs) {
    const int at = blockIdx.y * blockDim.x + threadIdx.x, width = a.heads.key_width, keys = a.heads.count * width;
    const long long index = blockIdx.x;
    const Token token = reinterpret_cast<const Token*>(a.step)[index];
    if (WITHIN(at < a.heads.row_len())) {
        const float value = at < keys ? a.rope.turned(a.k + index * keys + at / width * width, at % width, a.rotaries, token.rope)
                                      : a.v[index * (a.heads.row_len() - keys) + at - keys];
        a.pool[a.heads.row(a.step + token.table, token.position) + at] = narrow(value);
    }
}
