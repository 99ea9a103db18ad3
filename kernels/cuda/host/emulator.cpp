// Runs launches on the host: `emulator forward|backward|shuffled [FAULT]`. The fault is FILE:LINE, which leaves out the
// barrier or check on that line, or `capture`, which refuses to capture graphs.
//
// It reads a launch from standard input. Numbers are little-endian u64s:
//
//   launch   [name's length][grid x, y, z][threads][shared bytes][struct's length][buffers]  name  struct  buffer…
//   buffer   [where its address goes in the struct][its address modulo 16][whether it is written][length]  bytes
//
// It answers with a byte of 1, and then the buffers that are written. A launch with no name asks whether a graph can be
// captured, and the byte is the answer.
//
// Each buffer and the shared memory is an allocation of exactly its size, so AddressSanitizer sees a stray index. A warp
// runs as far as it can before the next one starts, so a missing barrier shows as a wrong result.
#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "../common.cuh"

namespace emulator {
Index thread, block, threads, blocks;
float* shared;

namespace {
constexpr std::size_t STACK_BYTES = 64 << 10;
constexpr unsigned MOST_THREADS = 256;
// What every GPU from sm_80 on can give a block.
constexpr std::size_t MOST_SHARED_BYTES = 99 << 10;

struct Kernel {
    void (*run)(const void*);
    std::size_t args_bytes;
};

enum class State { Ready, AtBarrier, AtExchange, Done };

// Where a fiber, or the scheduler, goes on.
struct Context {
    void* registers[5];
};

struct Copy {
    void* to;
    const void* from;
};

struct Fiber {
    Context context;
    std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(STACK_BYTES);
    State state;
    unsigned exchanges;
    std::vector<Copy> copies;
};

struct Buffer {
    std::vector<char> memory;
    // The bytes before it in `memory`, which give it the alignment that it has on the device.
    std::size_t skew;
    bool is_written;
};

std::map<std::string, Kernel>& kernels() {
    static std::map<std::string, Kernel> all;
    return all;
}

std::string order, omitted;
int omitted_line;
std::mt19937 dice;
std::vector<Fiber> fibers(MOST_THREADS);
// Two sets take turns, since a lane may reach its next exchange before another has read this one.
Lane exchanged[2][MOST_THREADS];
Context scheduler;
const void* scheduler_stack;
std::size_t scheduler_stack_bytes;
Kernel kernel;
const void* args;
// How many fences the running block has passed.
unsigned fences;

[[noreturn]] void fail(const std::string& cause) {
    std::fprintf(stderr, "emulator: %s\n", cause.c_str());
    std::exit(1);
}

// The C library's ways to switch make a system call each time, and clear the sanitizer's marks on the stack.
#define UNCHECKED __attribute__((no_sanitize("address", "alignment"), noinline))

UNCHECKED void jump_to(Context& to) { __builtin_longjmp(to.registers, 1); }

UNCHECKED void switch_to(Context& from, Context& to, const void* stack, std::size_t bytes) {
    __sanitizer_start_switch_fiber(nullptr, stack, bytes);
    if (__builtin_setjmp(from.registers) == 0) jump_to(to);
    __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
}

void wait(State state) {
    fibers[thread.x].state = state;
    switch_to(fibers[thread.x].context, scheduler, scheduler_stack, scheduler_stack_bytes);
}

void live() {
    __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_stack_bytes);
    for (;;) {
        wait(State::Done);
        kernel.run(args);
    }
}

// Runs a fiber on its own stack until it waits for its first kernel.
UNCHECKED void start(Fiber& fiber) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fiber.stack.get(), 0, STACK_BYTES};
    makecontext(&context, live, 0);
    __sanitizer_start_switch_fiber(nullptr, fiber.stack.get(), STACK_BYTES);
    if (__builtin_setjmp(scheduler.registers) == 0) setcontext(&context);
    __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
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
                switch_to(scheduler, fiber.context, fiber.stack.get(), STACK_BYTES);
            }
            exchanging += fiber.state == State::AtExchange;
        }
        if (exchanging == 0) return;
        if (exchanging != WARP) fail("only some lanes of a warp reach a shuffle or mma");
    }
}

void run_block() {
    const std::span own(fibers.data(), threads.x);
    for (Fiber& fiber : own) fiber.copies.clear();
    fences = 0;
    for (unsigned waiting = threads.x; waiting > 0;) {
        if (waiting != threads.x) fail("only some threads of a block reach a barrier");
        for (Fiber& fiber : own) fiber.state = State::Ready, fiber.exchanges = 0;
        for (unsigned warp : in_order(threads.x / WARP)) run_warp(warp);
        waiting = std::count_if(own.begin(), own.end(), [](Fiber& one) { return one.state == State::AtBarrier; });
    }
}

std::vector<char> read(std::size_t len, std::size_t skew = 0) {
    std::vector<char> bytes(skew + len);
    if (std::fread(bytes.data() + skew, 1, len, stdin) != len) std::exit(0);
    return bytes;
}

std::uint64_t read_number() { return *reinterpret_cast<const std::uint64_t*>(read(8).data()); }

Buffer read_buffer(std::vector<char>& arguments) {
    std::uint64_t head[4];
    for (auto& number : head) number = read_number();
    const auto [place, skew, is_written, len] = head;
    Buffer buffer = {read(len, skew), skew, is_written != 0};
    const char* address = buffer.memory.data() + skew;
    std::memcpy(arguments.data() + place, &address, sizeof address);
    return buffer;
}

void launch() {
    std::uint64_t head[8];
    for (auto& number : head) number = read_number();
    const auto [name_len, x, y, z, count, shared_bytes, args_len, buffer_count] = head;
    const std::string name(read(name_len).data(), name_len);
    if (name.empty()) {
        std::putchar(omitted != "capture");
        return;
    }
    std::vector<char> arguments = read(args_len);
    std::vector<Buffer> buffers;
    while (buffers.size() < buffer_count) buffers.push_back(read_buffer(arguments));

    if (!kernels().count(name)) fail("there is no kernel " + name);
    kernel = kernels()[name], args = arguments.data();
    if ((kernel.args_bytes + 7) / 8 * 8 != args_len) fail("the arguments of " + name + " have another size");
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
    std::putchar(1);
    for (const auto& [memory, skew, is_written] : buffers) {
        if (is_written) std::fwrite(memory.data() + skew, 1, memory.size() - skew, stdout);
    }
}
}  // namespace

bool add(const char* name, void (*run)(const void*), std::size_t args_bytes) {
    return kernels().emplace(name, Kernel{run, args_bytes}).second;
}

void fence() { fences++; }

void require_no_partial_fence() {
    if (0 < fences && fences < threads.x) fail("only some threads of a block reach a fence before an atomic addition");
}

bool left_out(const char* file, int line) {
    return line == omitted_line && (std::string("/") + file + ":" + std::to_string(line)).ends_with("/" + omitted);
}

void start_copy(void* to, const void* from) {
    if ((std::uintptr_t(to) | std::uintptr_t(from)) % 16) fail("a copy to shared memory is not aligned");
    std::memset(to, 0xff, 16);
    fibers[thread.x].copies.push_back({to, from});
}

void await_copies() {
    for (const Copy& copy : fibers[thread.x].copies) std::memcpy(copy.to, copy.from, 16);
    fibers[thread.x].copies.clear();
}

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

// Fibers have their frames on their own stacks, where the sanitizer must leave them.
extern "C" const char* __asan_default_options() { return "detect_stack_use_after_return=0:detect_leaks=0"; }

int main(int count, char** words) {
    using namespace emulator;
    order = count > 1 ? words[1] : "forward", omitted = count > 2 ? words[2] : "";
    omitted_line = std::atoi(omitted.c_str() + omitted.find(':') + 1);
    for (thread.x = 0; thread.x < MOST_THREADS; thread.x++) start(fibers[thread.x]);
    for (;;) {
        launch();
        std::fflush(stdout);
    }
}
