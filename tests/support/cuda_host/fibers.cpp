// Runs a block as one fiber a thread. A warp runs as far as it can before the next one starts,
// and every other launch reverses the order of blocks, warps and lanes, so a missing barrier
// changes the result. A barrier that not all threads reach, a write past the shared memory that the
// launch asked for, or a copy that nobody awaits, ends the process.
#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <deque>
#include <memory>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx;

namespace lantern {
float4 shared_memory[host::kSharedBytes / 16 + 256];
}

namespace host {
namespace {

enum State { kReady, kAtWarp, kAtBlock, kDone };

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
  int group;
};

struct Fiber {
  jmp_buf resume;  // swapcontext would make a system call at every switch
  std::unique_ptr<char[]> stack;
  State state;
  int turn;
  std::deque<Copy> copies;
  int groups;  // of copies, committed so far
};

constexpr size_t kStackBytes = 64 * 1024;
constexpr unsigned char kPoison = 0xfb;
Fiber fibers[1024];
alignas(16) char lanes[32][2][32 * kMostExchanged];
size_t shared_size;
bool votes;    // at the barrier that threads are reaching
bool outcome;  // of the one before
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
    if (!fibers[threadIdx.x].copies.empty()) fail("a copy is still on its way");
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

bool block_barrier(bool vote) {
  votes |= vote;
  pause_as(kAtBlock);
  return outcome;
}

const void* exchange_bytes(const void* value, size_t bytes) {
  char* values = lanes[threadIdx.x / 32][fibers[threadIdx.x].turn ^= 1];
  std::memcpy(values + threadIdx.x % 32 * bytes, value, bytes);
  pause_as(kAtWarp);
  return values;
}

void* shared_at(unsigned offset, size_t bytes) {
  if (offset >= shared_size) fail("an address outside shared memory");
  if (offset % bytes) fail("a misaligned address in shared memory");
  return reinterpret_cast<char*>(lantern::shared_memory) + offset;
}

void start_copy(void* to, const void* from, size_t bytes) {
  Fiber& fiber = fibers[threadIdx.x];
  std::memset(to, 0xff, bytes);
  fiber.copies.push_back({to, from, bytes, fiber.groups});
}

void commit_copies() { ++fibers[threadIdx.x].groups; }

void await_copies(int pending_groups) {
  Fiber& fiber = fibers[threadIdx.x];
  while (!fiber.copies.empty() && fiber.copies.front().group < fiber.groups - pending_groups) {
    const Copy& copy = fiber.copies.front();
    std::memset(copy.to, 0, copy.bytes);
    if (copy.from) std::memcpy(copy.to, copy.from, copy.bytes);
    fiber.copies.pop_front();
  }
}

void run(unsigned blocks, unsigned threads, size_t shared_bytes, std::function<void()> kernel) {
  body = std::move(kernel);
  reverse = !reverse;
  shared_size = shared_bytes;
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
      outcome = votes;
      votes = false;
    }
    for (size_t i = shared_bytes; i < watched; ++i) {
      if (shared[i] != kPoison) fail("a write past the end of shared memory");
    }
  }
}

}  // namespace host
