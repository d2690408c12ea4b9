// Launching on a given device and stream.
#pragma once

#include <atomic>

#include "row.cuh"

namespace lantern {

constexpr int kMaxDevices = 64;

inline const char* describe(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();  // so that it is reported once
  return cudaGetErrorString(error);
}

// Runs `work` with `device` current, and puts the caller's device back.
template <class Work>
const char* on_device(int device, Work work) {
  if (device < 0 || device >= kMaxDevices) return "the device index is out of range";
  int current = 0;
  cudaError_t error = cudaGetDevice(&current);
  if (error == cudaSuccess && current != device) error = cudaSetDevice(device);
  if (error != cudaSuccess) return describe(error);
  error = work();
  if (current != device) cudaSetDevice(current);
  return describe(error);
}

template <class Params>
cudaError_t launch(void (*kernel)(Params), Params params, int64_t blocks, int bytes, Place place,
                   int threads = kThreads) {
  if (blocks == 0) return cudaSuccess;
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  void* arguments[] = {&params};
  return cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(threads), arguments,
                          bytes, static_cast<cudaStream_t>(place.stream));
}

// Launches `held` if the row fits beside `bytes` in shared memory, and `streamed` otherwise.
template <class Params>
const char* launch_rows(void (*held)(Params), void (*streamed)(Params), const Params& params,
                        int64_t blocks, int bytes, Place place) {
  static std::atomic<int> limits[kMaxDevices];  // one array for each operation's Params
  return on_device(place.device, [&]() -> cudaError_t {
    int limit = limits[place.device];
    if (limit == 0) {
      cudaError_t error =
          cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, place.device);
      for (auto kernel : {held, streamed}) {
        if (error != cudaSuccess) return error;
        error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit);
      }
      if (error != cudaSuccess) return error;
      limits[place.device] = limit;
    }
    const int row_bytes = 16 * groups_of(params.logits.width);
    if (bytes + row_bytes > limit)
      return launch(streamed, params, blocks, bytes + window_bytes(params.logits.width), place);
    return launch(held, params, blocks, bytes + row_bytes, place);
  });
}

}  // namespace lantern
