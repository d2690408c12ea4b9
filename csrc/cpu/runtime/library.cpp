// What each library of operations holds once: their list, and the threads.
#include <cstdio>
#include <exception>
#include <future>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#include <pthread.h>
#endif

#include "operation.h"

namespace lantern {
namespace {

const Operation* newest = nullptr;
thread_local int allowed_threads = 1;

#ifdef _OPENMP
// Linux flags a process that was forked and has started no program since. That tells of a fork
// from before this library was loaded.
bool was_forked() {
  char line[1024] = {};
  if (std::FILE* file = std::fopen("/proc/self/stat", "r")) {
    line[std::fread(line, 1, sizeof line - 1, file)] = 0;
    std::fclose(file);
  }
  constexpr unsigned kForkedWithoutExec = 0x40;
  const char* after_name = std::strrchr(line, ')');
  unsigned flags = 0;
  if (after_name) std::sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags);
  return flags & kForkedWithoutExec;
}

// A forked child has none of OpenMP's threads and would wait for them for ever, so it starts its
// own for each loop.
bool use_openmp = !was_forked();
const int fork_handler = pthread_atfork(nullptr, nullptr, [] { use_openmp = false; });
#else
constexpr bool use_openmp = false;
#endif

}  // namespace

Registration::Registration(const char* name, void (*run)(const Call&))
    : Operation{name, run, newest} {
  newest = this;
}

Named::Named(const Call& call) : call_(call) { allowed_threads = call.threads; }

Tensor Named::get(const char* name) const {
  for (int i = 0; i < call_.count; ++i) {
    const Argument& argument = call_.arguments[i];
    if (*argument.name == *name && !std::strcmp(argument.name, name)) return {argument.value};
  }
  throw std::invalid_argument(
      std::string("no argument named ") + name +
      "; the extension is older or newer than the Python code, so reinstall");
}

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

int threads() { return allowed_threads; }

void run_ranges(int64_t count, int64_t work, void (*body)(const void*, int64_t, int64_t),
                const void* context) {
  if (count <= 0) return;
  const int team = allowed_threads;
  // Waking a team costs a few microseconds with OpenMP, and tens without.
  const int64_t work_per_thread = use_openmp ? 1 << 14 : 1 << 18;
  const int64_t parts =
      std::min<double>({1.0 * team, 1.0 * count, 1.0 * count * work / work_per_thread});
  if (parts <= 1) return body(context, 0, count);

  std::exception_ptr failure;
  std::mutex guard;
  const auto run = [&](int64_t part) {
    allowed_threads = 1;  // for a loop inside this one
    try {
      body(context, count * part / parts, count * (part + 1) / parts);
    } catch (...) {
      const std::lock_guard<std::mutex> lock(guard);
      failure = std::current_exception();
    }
  };
  if (use_openmp) {
#ifdef _OPENMP
    // These are torch's own threads. Asking for fewer than it does would end and restart the rest.
#pragma omp parallel num_threads(team)
    for (int64_t part = omp_get_thread_num(); part < parts; part += omp_get_num_threads())
      run(part);
#endif
  } else {
    std::vector<std::future<void> > others;
    for (int64_t part = 1; part < parts; ++part)
      others.push_back(std::async(std::launch::async, run, part));
    run(0);
  }
  allowed_threads = team;
  if (failure) std::rethrow_exception(failure);
}

}  // namespace lantern

const lantern::Operation* lantern_operations() { return lantern::newest; }
