// Runs a block as one fiber a thread. A warp runs as far as it can before the next one starts,
// and every other launch reverses the order of blocks, warps and lanes, so a missing barrier
// changes the result. A barrier that not all threads reach, or a write past the shared memory
// that the launch asked for, ends the process.
#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <memory>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx;

namespace lantern {
float4 shared_memory[host::kSharedBytes / 16 + 256];
}

namespace host {
namespace {

enum State { kReady, kAtWarp, kAtBlock, kDone };

struct Fiber {
  jmp_buf resume;  // swapcontext would make a system call at every switch
  std::unique_ptr<char[]> stack;
  State state;
  int turn;
};

constexpr size_t kStackBytes = 64 * 1024;
constexpr unsigned char kPoison = 0xfb;
Fiber fibers[1024];
unsigned lanes[32][2][32];
jmp_buf scheduler;
std::function<void()> body;
bool reverse = false;

__attribute__((noinline)) void transfer(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

void pause_as(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  transfer(fiber.resume, scheduler);
}

void fiber_main() {
  for (;;) {
    pause_as(kDone);
    body();
  }
}

void create(unsigned thread) {
  fibers[thread].stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fibers[thread].stack.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  threadIdx = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

unsigned ordered(unsigned i, unsigned count) { return reverse ? count - 1 - i : i; }

State run_warp(unsigned warp) {
  for (;;) {
    for (unsigned i = 0; i < 32; ++i) {
      threadIdx = 32 * warp + ordered(i, 32);
      transfer(scheduler, fibers[threadIdx.x].resume);
    }
    const State state = fibers[32 * warp].state;
    for (unsigned i = 1; i < 32; ++i) {
      if (fibers[32 * warp + i].state != state) fail("a warp's lanes wait at different places");
    }
    if (state != kAtWarp) return state;
  }
}

}  // namespace

void fail(const char* why) {
  std::fprintf(stderr, "block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, why);
  std::abort();
}

void block_barrier() { pause_as(kAtBlock); }

const unsigned* exchange(unsigned value) {
  unsigned* values = lanes[threadIdx.x / 32][fibers[threadIdx.x].turn ^= 1];
  values[threadIdx.x % 32] = value;
  pause_as(kAtWarp);
  return values;
}

void run(unsigned blocks, unsigned threads, size_t shared_bytes, std::function<void()> kernel) {
  body = std::move(kernel);
  reverse = !reverse;
  for (unsigned thread = 0; thread < threads; ++thread) {
    if (!fibers[thread].stack) create(thread);
  }
  auto* shared = reinterpret_cast<unsigned char*>(lantern::shared_memory);
  const size_t watched = shared_bytes + 4096;
  for (unsigned block = 0; block < blocks; ++block) {
    blockIdx = ordered(block, blocks);
    std::memset(shared, kPoison, watched);
    for (State state = kReady; state != kDone;) {
      state = run_warp(ordered(0, threads / 32));
      for (unsigned warp = 1; warp < threads / 32; ++warp) {
        if (run_warp(ordered(warp, threads / 32)) != state) fail("not all warps reach a barrier");
      }
    }
    for (size_t i = shared_bytes; i < watched; ++i) {
      if (shared[i] != kPoison) fail("a write past the end of shared memory");
    }
  }
}

}  // namespace host
