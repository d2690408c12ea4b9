// What passes between the Python module and a library of operations. It is plain data, because the
// two are compiled for different instruction sets.
#pragma once

#include <cstdint>

#include "../../common/constants.h"

namespace lantern {

// A tensor. A Python number has no dimensions and repeats at every index; None also reads as 0.
struct Strided {
  char* data;
  const int64_t* sizes;
  const int64_t* strides;  // in elements
  int ndim;
  Dtype dtype;
  bool given;  // not None
};

struct Argument {
  const char* name;
  Strided value;
};

struct Call {
  const Argument* arguments;
  int count, threads;
};

struct Operation {
  const char* name;
  void (*run)(const Call&);
  const Operation* next;
};

}  // namespace lantern

// A library's only export: the head of its list of operations.
extern "C" __attribute__((visibility("default"))) const lantern::Operation* lantern_operations();
