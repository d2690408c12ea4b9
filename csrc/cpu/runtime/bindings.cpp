// The Python module. It reads tensors through their Python attributes, so one build serves every
// torch version. The operations are in a shared library for each instruction set: with nothing
// linked across them, no inline function can carry wide instructions to a CPU that lacks them.
#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <deque>
#include <stdexcept>
#include <string>

#include "interface.h"

namespace py = pybind11;
using namespace lantern;

namespace {

constexpr int kMaxArguments = 48, kMaxExtents = 512;
constexpr int64_t kZeros[8] = {};

// Interned names and torch's objects, which live as long as the process.
struct {
  py::handle data_ptr, dtype, shape, stride, is_cpu, is_neg, dispatch, fields, dtypes, threads;
  py::handle tensor_type, plain_dispatch;
} known;

py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

int64_t integer(py::handle object) {
  const int64_t value = PyLong_AsLongLong(object.ptr());
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

// Whether a tensor's values are the numbers at its address. A wrapper has none there, and a lazily
// negated view has their opposites.
bool is_plain(PyObject* tensor) {
  PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
  if (type != known.tensor_type.ptr() &&
      !owned(PyObject_GetAttr(type, known.dispatch.ptr())).is(known.plain_dispatch))
    return false;
  return owned(PyObject_CallMethodNoArgs(tensor, known.is_neg.ptr())).ptr() == Py_False;
}

// One call's arguments, and the numbers that they point to.
class Frame {
 public:
  Frame() {}

  // Starts with the arguments of `shared`, which must outlive it.
  explicit Frame(const Frame* shared) : count_(shared->count_) {
    std::copy_n(shared->arguments_, count_, arguments_);
  }

  void add_fields(PyObject* tuple) {
    const auto fields = owned(PyObject_GetAttr(tuple, known.fields.ptr()));
    if (!PyTuple_Check(tuple) || py::len(fields) != py::len(tuple))
      throw py::type_error("only a NamedTuple may be passed by position");
    add(fields.ptr(), PySequence_Fast_ITEMS(tuple));
  }

  // `names` is a tuple of strings, which must outlive the call.
  void add(PyObject* names, PyObject* const* values) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(names); ++i) {
      const char* name = PyUnicode_AsUTF8(PyTuple_GET_ITEM(names, i));
      if (!name) throw py::error_already_set();
      add(name, values[i]);
    }
  }

  Call call(int threads) const { return {arguments_, count_, threads}; }

 private:
  void add(const char* name, py::handle object) {
    if (count_ == kMaxArguments) throw py::type_error("too many arguments");
    Strided value{reinterpret_cast<char*>(&numbers_[count_]), kZeros, kZeros, 0, kInt64, true};
    if (object.is_none()) {
      numbers_[count_].whole = 0;
      value.given = false;
    } else if (PyLong_Check(object.ptr())) {
      numbers_[count_].whole = integer(object);
    } else if (PyFloat_Check(object.ptr())) {
      numbers_[count_].real = PyFloat_AS_DOUBLE(object.ptr());
      value.dtype = kFloat64;
    } else {
      value = tensor(name, object.ptr());
    }
    arguments_[count_++] = {name, value};
  }

  Strided tensor(const char* name, PyObject* object) {
    const auto dtype = owned(PyObject_GetAttr(object, known.dtype.ptr()));
    PyObject* code = PyDict_GetItem(known.dtypes.ptr(), dtype.ptr());
    if (!code || owned(PyObject_GetAttr(object, known.is_cpu.ptr())).ptr() != Py_True)
      throw py::type_error(std::string(name) + " is not a CPU tensor of a supported dtype");
    if (!is_plain(object)) {
      PyErr_Format(PyExc_NotImplementedError, "the cpu back end cannot read the memory of %s",
                   name);
      throw py::error_already_set();
    }
    const py::tuple sizes = owned(PyObject_GetAttr(object, known.shape.ptr()));
    const py::tuple strides = owned(PyObject_CallMethodNoArgs(object, known.stride.ptr()));
    const int64_t address = integer(owned(PyObject_CallMethodNoArgs(object, known.data_ptr.ptr())));
    const int ndim = sizes.size();
    char* data = reinterpret_cast<char*>(address);
    if (ndim == 0) return {data, kZeros, kZeros, 0, Dtype(integer(code)), true};
    return {data, keep(sizes), keep(strides), ndim, Dtype(integer(code)), true};
  }

  const int64_t* keep(const py::tuple& values) {
    if (used_ + values.size() > kMaxExtents) throw py::type_error("too many dimensions");
    const int64_t* first = extents_ + used_;
    for (py::handle value : values) extents_[used_++] = integer(value);
    return first;
  }

  Argument arguments_[kMaxArguments];
  union {
    int64_t whole;
    double real;
  } numbers_[kMaxArguments];
  int64_t extents_[kMaxExtents];
  int count_ = 0, used_ = 0;
};

// Written against the C API: pybind11's own dispatch would build a dict for the keywords. If the
// first argument is a list of NamedTuples, the operation runs once with each.
PyObject* invoke(PyObject* self, PyObject* const* values, Py_ssize_t positional, PyObject* names) {
  const auto* operation = static_cast<const Operation*>(PyCapsule_GetPointer(self, nullptr));
  try {
    Frame frame;
    const bool repeated = positional && PyList_Check(values[0]);
    for (Py_ssize_t i = repeated; i < positional; ++i) frame.add_fields(values[i]);
    if (names) frame.add(names, values + positional);
    const int threads = integer(owned(PyObject_CallNoArgs(known.threads.ptr())));
    if (repeated) {
      std::deque<Frame> frames;
      for (py::handle tuple : py::handle(values[0]))
        frames.emplace_back(&frame).add_fields(tuple.ptr());
      py::gil_scoped_release release;
      for (const Frame& each : frames) operation->run(each.call(threads));
    } else {
      py::gil_scoped_release release;
      operation->run(frame.call(threads));
    }
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s: %s", operation->name, error.what());
  }
  Py_RETURN_NONE;
}

PyMethodDef invoker = {"operation", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(invoke)),
                       METH_FASTCALL | METH_KEYWORDS, nullptr};

py::dict load(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library ? dlsym(library, "lantern_operations") : nullptr;
  if (!entry) throw py::import_error(dlerror());
  py::dict functions;
  for (auto* at = reinterpret_cast<decltype(&lantern_operations)>(entry)(); at; at = at->next)
    functions[at->name] = owned(PyCFunction_New(&invoker, py::capsule(at).ptr()));
  return functions;
}

// Widest first. setup.py has each one's compiler flags.
py::list instruction_sets() {
  py::list names;
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA also has F16C, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    names.append("avx512");
  if (avx2) names.append("avx2");
#endif
  names.append("baseline");
  return names;
}

}  // namespace

PYBIND11_MODULE(_bindings, module) {
  const auto intern = [](const char* name) { return PyUnicode_InternFromString(name); };
  known.data_ptr = intern("data_ptr");
  known.dtype = intern("dtype");
  known.fields = intern("_fields");
  known.is_neg = intern("is_neg");
  known.dispatch = intern("__torch_dispatch__");
  known.shape = intern("shape");
  known.stride = intern("stride");
  known.is_cpu = intern("is_cpu");

  const auto torch = py::module_::import("torch");
  known.threads = py::object(torch.attr("get_num_threads")).release();
  known.tensor_type = py::object(torch.attr("Tensor")).release();
  known.plain_dispatch = py::object(known.tensor_type.attr(known.dispatch)).release();
  const char* names[] = {"float32", "bfloat16", "float16", "int32",
                         "int64",   "float64",  "bool",    "int16"};
  py::dict dtypes;
  for (int code = kFloat32; code <= kInt16; ++code) dtypes[torch.attr(names[code])] = code;
  known.dtypes = dtypes.release();

  module.def("instruction_sets", instruction_sets, "Those that this CPU has, widest first.");
  module.def("load", load, "The operations of the library at a path, by name.");
}
