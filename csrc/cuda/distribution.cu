// The target distribution, a block a row.
#include "launch.cuh"
#include "softmax.cuh"

namespace lantern {
namespace {

struct DistributionStorage {
  BlockStorage block;
  SelectStorage select;
  // Then the row or its window.
};

template <bool kHeld>
__global__ void __launch_bounds__(kThreads, kHeld ? 2 : 1)
    distribution_kernel(const __grid_constant__ DistributionParams p) {
  DistributionStorage& storage = *reinterpret_cast<DistributionStorage*>(shared_memory);
  Block block(storage.block);
  const int request = blockIdx.x / p.logits.rows, first = p.logits.first, width = p.logits.width;
  const Filters filters(p.logits, request);
  const Row<kHeld> row(p.logits, request, blockIdx.x % p.logits.rows, filters.cfg_scale,
                       reinterpret_cast<float4*>(&storage + 1));
  float* out = p.out + int64_t(blockIdx.x) * p.vocabulary;

  Range range;
  if (!filters.valid(p.logits.uncond.data) || !row.read(block, range)) {
    for (int i = thread(); i < p.vocabulary; i += kThreads) out[i] = NAN;
    return;
  }
  const Weight weight = softmax(block, storage.select, row, range, filters);
  const float share = 1 / total_weight(block, row, weight);

  for (int i = thread(); i < first; i += kThreads) out[i] = 0;
  for (int i = first + width + thread(); i < p.vocabulary; i += kThreads) out[i] = 0;
  out += first;
  const int vectors = reinterpret_cast<uintptr_t>(out) % 16 == 0 ? width / 4 : 0;
  row.each_group([&](int group, float4 z) {
    const float4 probs = make_float4(weight(z.x) * share, weight(z.y) * share, weight(z.z) * share,
                                     weight(z.w) * share);
    if (group < vectors) {
      reinterpret_cast<float4*>(out)[group] = probs;
    } else {
      spread(group, probs, [&](int column, float value) {
        if (column < width) out[column] = value;
      });
    }
  });
}

}  // namespace

const char* distribution(const DistributionParams& p, Place place) {
  return launch_rows(distribution_kernel<true>, distribution_kernel<false>, p,
                     int64_t(p.logits.batch) * p.logits.rows, sizeof(DistributionStorage), place);
}

}  // namespace lantern
