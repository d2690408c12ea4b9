// All that an operation's file needs. uniforms.cpp is the shortest example.
#pragma once

#include <new>

#include "tensor.h"

namespace lantern {

// The base of an operation's arguments, whose members fetch themselves by their Python keywords.
class Named {
 public:
  Named(const Call& call);
  Tensor get(const char* name) const;
  int64_t integer(const char* name) const { return get(name).integer(); }
  float real(const char* name) const { return get(name).real(); }

 private:
  const Call& call_;
};

struct Registration : Operation {
  Registration(const char* name, void (*run)(const Call&));
};

// Makes `void name(const Arguments&)` callable from Python, without the GIL.
#define LANTERN_OPERATION(name) \
  const Registration name##_registration(#name, [](const Call& call) { name({call}); })

// Raises RuntimeError in Python unless `condition` holds.
void require(bool condition, const char* message);

// torch.get_num_threads(), or 1 inside a parallel loop.
int threads();

void run_ranges(int64_t count, int64_t work, void (*body)(const void*, int64_t, int64_t),
                const void* context);

// Calls `body(begin, end)` at most once a thread, on ranges that cover `count` items. `work` is
// roughly the elements that an item touches: a small loop stays on the calling thread.
template <class Body>
void parallel_for(int64_t count, int64_t work, const Body& body) {
  const auto call = [](const void* context, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(context))(begin, end);
  };
  run_ranges(count, work, call, &body);
}

// Uninitialised scratch memory, with room for a whole vector from any of its elements or its end.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count)
      : data_(static_cast<T*>(::operator new((count + kLanes) * sizeof(T), kAlignment))) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { ::operator delete(data_, kAlignment); }
  operator T*() const { return data_; }
  T* data() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  T* data_;
};

}  // namespace lantern
