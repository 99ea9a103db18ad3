// Runs launches on the host: `emulator forward|backward|shuffled [FILE:LINE]`. The second leaves out a barrier or check.
//
// It reads a launch from standard input, and answers with its first two buffers, which a kernel may write.
// In little-endian u64s:
//
//   [name's length][grid x, y, z][threads][shared bytes][buffers][numbers' length]  name  numbers  ([length] bytes)…
//
// Each buffer and the shared memory is an allocation of exactly its size, so AddressSanitizer sees a stray index. A warp
// runs as far as it can before the next one starts, so a missing barrier shows as a wrong result.
#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "../common.cuh"

namespace emulator {
Index thread, block, threads, blocks;
float* shared;

namespace {
constexpr std::size_t STACK_BYTES = 32 << 10;
// What every GPU from sm_80 on can give a block.
constexpr std::size_t MOST_SHARED_BYTES = 99 << 10;

struct Kernel {
    void (*run)(const void*);
    std::size_t args_bytes;
};

enum class State { Ready, AtBarrier, AtExchange, Done };

struct Fiber {
    ucontext_t context;
    std::vector<char> stack = std::vector<char>(STACK_BYTES);
    State state;
    unsigned exchanges;
};

std::map<std::string, Kernel>& kernels() {
    static std::map<std::string, Kernel> all;
    return all;
}

std::string order, omitted;
std::mt19937 dice;
std::vector<Fiber> fibers(128);
// Two sets take turns, since a lane may reach its next exchange before another has read this one.
Lane exchanged[2][128];
ucontext_t scheduler;
const void* scheduler_stack;
std::size_t scheduler_stack_bytes;
Kernel kernel;
const void* args;

[[noreturn]] void fail(const std::string& cause) {
    std::fprintf(stderr, "emulator: %s\n", cause.c_str());
    std::exit(1);
}

void switch_to(ucontext_t& from, ucontext_t& to, const void* stack, std::size_t bytes) {
    // Unlike swapcontext, this pair leaves the sanitizer's marks on the stacks alone.
    volatile bool back = false;
    void* saved;
    getcontext(&from);
    if (!back) {
        back = true;
        __sanitizer_start_switch_fiber(&saved, stack, bytes);
        setcontext(&to);
    }
    __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
}

void wait(State state) {
    fibers[thread.x].state = state;
    switch_to(fibers[thread.x].context, scheduler, scheduler_stack, scheduler_stack_bytes);
}

void live() {
    __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_stack_bytes);
    for (;;) {
        kernel.run(args);
        wait(State::Done);
    }
}

std::vector<unsigned> in_order(unsigned count) {
    std::vector<unsigned> indices(count);
    std::iota(indices.begin(), indices.end(), 0);
    if (order == "backward") std::reverse(indices.begin(), indices.end());
    if (order == "shuffled") std::shuffle(indices.begin(), indices.end(), dice);
    return indices;
}

// Until each of its lanes is at a barrier or done.
void run_warp(unsigned warp) {
    for (const auto lanes = in_order(WARP);;) {
        int exchanging = 0;
        for (unsigned lane : lanes) {
            thread.x = warp * WARP + lane;
            Fiber& fiber = fibers[thread.x];
            if (fiber.state == State::Ready || fiber.state == State::AtExchange) {
                switch_to(scheduler, fiber.context, fiber.stack.data(), STACK_BYTES);
            }
            exchanging += fiber.state == State::AtExchange;
        }
        if (exchanging == 0) return;
        if (exchanging != WARP) fail("only some lanes of a warp reach a shuffle or mma");
    }
}

void run_block() {
    for (unsigned waiting = threads.x; waiting > 0;) {
        if (waiting != threads.x) fail("only some threads of a block reach a barrier");
        for (Fiber& fiber : fibers) fiber.state = State::Ready, fiber.exchanges = 0;
        for (unsigned warp : in_order(threads.x / WARP)) run_warp(warp);
        waiting = std::count_if(fibers.begin(), fibers.end(), [](Fiber& one) { return one.state == State::AtBarrier; });
    }
}

std::vector<char> read(std::size_t len) {
    std::vector<char> bytes(len);
    if (std::fread(bytes.data(), 1, len, stdin) != len) std::exit(0);
    return bytes;
}

std::uint64_t read_number() { return *reinterpret_cast<const std::uint64_t*>(read(8).data()); }

void launch() {
    std::uint64_t head[8];
    for (auto& number : head) number = read_number();
    const auto [name_len, x, y, z, count, shared_bytes, buffer_count, numbers_len] = head;
    const std::string name(read(name_len).data(), name_len);
    const std::vector<char> numbers = read(numbers_len);
    std::vector<std::vector<char>> buffers(buffer_count);
    std::vector<char*> packed(buffer_count + (numbers_len + 7) / 8);
    for (std::size_t at = 0; at < buffer_count; at++) packed[at] = (buffers[at] = read(read_number())).data();
    std::memcpy(packed.data() + buffer_count, numbers.data(), numbers_len);

    if (!kernels().count(name)) fail("there is no kernel " + name);
    kernel = kernels()[name], args = packed.data();
    if (kernel.args_bytes != 8 * packed.size()) fail("the arguments of " + name + " have another size");
    if (!x || !y || !z || std::max(y, z) > 65535 || count % WARP || count > fibers.size() || shared_bytes > MOST_SHARED_BYTES) {
        fail("a GPU would refuse this launch of " + name);
    }
    blocks = {unsigned(x), unsigned(y), unsigned(z)}, threads = {unsigned(count), 1, 1};
    for (unsigned index : in_order(x * y * z)) {
        // Until it is written, shared memory reads as NaN.
        std::vector<char> memory(shared_bytes, char(0xff));
        shared = reinterpret_cast<float*>(memory.data());
        block = {index % blocks.x, index / blocks.x % blocks.y, index / blocks.x / blocks.y};
        run_block();
    }
    for (int at = 0; at < 2; at++) std::fwrite(buffers[at].data(), 1, buffers[at].size(), stdout);
    std::fflush(stdout);
}
}  // namespace

bool add(const char* name, void (*run)(const void*), std::size_t args_bytes) {
    return kernels().emplace(name, Kernel{run, args_bytes}).second;
}

bool left_out(const char* file, int line) { return !omitted.empty() && omitted == file + (":" + std::to_string(line)); }

void barrier(const char* file, int line) {
    if (!left_out(file, line)) wait(State::AtBarrier);
}

const Lane* exchange(const Lane& own) {
    Lane* lanes = exchanged[fibers[thread.x].exchanges++ % 2];
    std::memcpy(lanes[thread.x], own, sizeof own);
    wait(State::AtExchange);
    return lanes + thread.x / WARP * WARP;
}
}  // namespace emulator

int main(int count, char** words) {
    using namespace emulator;
    order = count > 1 ? words[1] : "forward", omitted = count > 2 ? words[2] : "";
    for (Fiber& fiber : fibers) {
        getcontext(&fiber.context);
        fiber.context.uc_stack = {fiber.stack.data(), 0, STACK_BYTES};
        makecontext(&fiber.context, live, 0);
    }
    for (;;) launch();
}
