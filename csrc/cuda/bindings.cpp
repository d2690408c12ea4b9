// The Python module. It knows nothing of torch: lantern_kernels/cuda describes each tensor with
// plain numbers, so one build serves every torch version.
#include <pybind11/pybind11.h>

#include <stdexcept>
#include <string>

#include "../common/params.h"
#include "attention.h"
#include "proximity.h"

namespace py = pybind11;
using namespace lantern;

namespace {

template <class T>
T item(py::handle tuple, Py_ssize_t index) {
  PyObject* found = PyTuple_GetItem(tuple.ptr(), index);
  if (!found) throw py::error_already_set();
  return py::handle(found).cast<T>();
}

// None, a number, or (address, dtype, strides).
View view(py::handle object) {
  View result{};
  if (PyTuple_Check(object.ptr())) {
    result.data = reinterpret_cast<const char*>(item<uintptr_t>(object, 0));
    result.dtype = item<int>(object, 1);
    const auto strides = item<py::tuple>(object, 2);
    for (size_t i = 0; i < strides.size() && i < 3; ++i)
      result.stride[i] = item<int64_t>(strides, i);
  } else if (!object.is_none()) {
    result.number = object.cast<float>();
  }
  return result;
}

View view(py::handle tuple, Py_ssize_t index) { return view(item<py::object>(tuple, index)); }

// The tuples list each struct's fields in order.
Logits logits_of(const py::tuple& t) {
  return {view(t, 0), view(t, 1),      view(t, 2),      view(t, 3),      view(t, 4),
          view(t, 5), item<int>(t, 6), item<int>(t, 7), item<int>(t, 8), item<int>(t, 9)};
}

Rule rule_of(const py::tuple& t) {
  return {view(t, 0),      view(t, 1),      item<int>(t, 2),
          item<int>(t, 3), item<int>(t, 4), item<int>(t, 5)};
}

Kept kept_of(const py::tuple& t) {
  return {view(t, 0), view(t, 1), item<int>(t, 2),
          reinterpret_cast<int64_t*>(item<uintptr_t>(t, 3)),
          reinterpret_cast<float*>(item<uintptr_t>(t, 4))};
}

Heads heads_of(const py::tuple& t) {
  Heads heads{reinterpret_cast<const uint16_t*>(item<uintptr_t>(t, 0)), {}, item<int>(t, 2)};
  const auto strides = item<py::tuple>(t, 1);
  for (int i = 0; i < 4; ++i) heads.stride[i] = item<int64_t>(strides, i);
  return heads;
}

Slot slot_of(const py::tuple& t) { return {view(t, 0), item<int>(t, 1)}; }

Place place_of(const py::tuple& t) {
  return {item<int>(t, 0), reinterpret_cast<void*>(item<uintptr_t>(t, 1))};
}

void check(const char* operation, const char* error) {
  if (error) throw std::runtime_error(std::string(operation) + " could not launch: " + error);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("probe", [](int device) {
    const char* error = probe(device);
    return std::string(error ? error : "");
  });

  module.def("verify",
             [](py::tuple logits, py::tuple rule, py::object tokens, py::object parents,
                py::object uniforms, py::object draft_probs, int max_depth, int max_children,
                uintptr_t out, uintptr_t scratch, uintptr_t spent, py::tuple place) {
               const VerifyParams params{logits_of(logits),
                                         rule_of(rule),
                                         view(tokens),
                                         view(parents),
                                         view(uniforms),
                                         view(draft_probs),
                                         max_depth,
                                         max_children,
                                         reinterpret_cast<int64_t*>(out),
                                         reinterpret_cast<unsigned long long*>(scratch),
                                         reinterpret_cast<float*>(spent)};
               check("verify", verify(params, place_of(place)));
             });

  module.def("noisy_top_k", [](py::tuple logits, py::tuple kept, py::tuple place) {
    check("noisy_top_k", noisy_top_k({logits_of(logits), kept_of(kept)}, place_of(place)));
  });

  module.def("verify_with_noise", [](py::tuple logits, py::tuple kept, py::object tokens,
                                     py::object parents, int max_depth, int max_children,
                                     uintptr_t out, uintptr_t scratch, py::tuple place) {
    NoisyVerifyParams params{};
    params.logits = logits_of(logits), params.kept = kept_of(kept);
    params.tokens = view(tokens), params.parents = view(parents);
    params.max_depth = max_depth, params.max_children = max_children;
    params.out = reinterpret_cast<int64_t*>(out);
    params.scratch = reinterpret_cast<unsigned long long*>(scratch);
    check("verify_with_noise", verify_with_noise(params, place_of(place)));
  });

  module.def("distribution", [](py::tuple logits, int vocabulary, uintptr_t out, py::tuple place) {
    const DistributionParams params{logits_of(logits), vocabulary, reinterpret_cast<float*>(out)};
    check("distribution", distribution(params, place_of(place)));
  });

  module.def("aggregate",
             [](py::object probs, py::object tokens, py::tuple rule, int batch, int rows, int width,
                int candidates, uintptr_t mass, uintptr_t count, py::tuple place) {
               const AggregateParams params{view(probs),
                                            view(tokens),
                                            rule_of(rule),
                                            batch,
                                            rows,
                                            width,
                                            candidates,
                                            reinterpret_cast<float*>(mass),
                                            reinterpret_cast<int64_t*>(count)};
               check("aggregate", aggregate(params, place_of(place)));
             });

  module.def("tree_attention",
             [](py::tuple qkv, py::object ancestors, py::tuple pages, py::tuple prefix,
                py::tuple start, bool half, py::tuple sizes, float scale, uintptr_t out,
                uintptr_t tickets, uintptr_t partials, py::tuple place) {
               AttentionParams params{};
               params.q = heads_of(item<py::tuple>(qkv, 0));
               params.k = heads_of(item<py::tuple>(qkv, 1));
               params.v = heads_of(item<py::tuple>(qkv, 2));
               params.ancestors = view(ancestors);
               params.pages = {view(pages, 0), item<int>(pages, 1), item<int>(pages, 2)};
               params.prefix = slot_of(prefix);
               params.start = slot_of(start);
               params.dtype = half ? kFloat16 : kBFloat16;
               params.batch = item<int>(sizes, 0);
               params.kv_heads = item<int>(sizes, 1);
               params.group = item<int>(sizes, 2);
               params.queries = item<int>(sizes, 3);
               params.nodes = item<int>(sizes, 4);
               params.slots = item<int>(sizes, 5);
               params.width = item<int>(sizes, 6);
               params.splits = item<int>(sizes, 7);
               params.scale = scale;
               params.out = reinterpret_cast<uint16_t*>(out);
               params.tickets = reinterpret_cast<unsigned long long*>(tickets);
               params.partials = reinterpret_cast<float*>(partials);
               check("tree_attention", tree_attention(params, place_of(place)));
             });

  module.def("proximity_table",
             [](int first, int rows, py::object codes, uintptr_t norms, int count, int dims, int k,
                int pitch, uintptr_t distances, uintptr_t table, py::tuple place) {
               const ProximityParams params{view(codes),
                                            reinterpret_cast<const float*>(norms),
                                            count,
                                            dims,
                                            k,
                                            first,
                                            rows,
                                            pitch,
                                            reinterpret_cast<float*>(distances),
                                            reinterpret_cast<int*>(table)};
               check("proximity_table", proximity_table(params, place_of(place)));
             });
}
