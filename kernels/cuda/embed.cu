// Looking up rows of a matrix that is packed for the tensor cores, so that a tied table is held only once.
#include "formats.cuh"

struct EmbedArgs {
    float* out;
    const u32* rows;
    Matrix table;
    int width;
    float scale;
};

// Grid: [token][set of groups]. Four threads take a group, and load what the quad that holds the row would in a matmul.
KERNEL(embed, EmbedArgs) {
    const int group = (blockIdx.y * blockDim.x + threadIdx.x) / 4;
    if (!WITHIN(group < a.table.groups)) return;
    const int row = a.rows[blockIdx.x];
    const int holder = row % 8 * 4 + in_quad();
    const u8* strip = a.table.weights + (long long)(row / STRIP) * a.table.strip_bytes;
    const u8* chunk = strip + group / a.table.chunk_groups * a.table.chunk_bytes;

    float values[SLOTS][8];
    with_coding(a.table.coding, [&](auto coding) {
        using Coding = decltype(coding);
        const auto head = Coding::load_chunk_head(chunk, holder);
        Coding::decode(a.table, Coding::load_group(chunk, group % a.table.chunk_groups, holder, head), values);
    });
    UNROLL for (int at = 0; at < 8; at++) {
        float value = 0;
        UNROLL for (int slot = 0; slot < SLOTS; slot++) value = slot == row % STRIP / 8 ? values[slot][at] : value;
        const int column = group * GROUP + at / 4 * 16 + 4 * in_quad() + at % 4;
        if (WITHIN(column < a.width)) a.out[(long long)blockIdx.x * a.width + column] = value * a.scale;
    }
}
