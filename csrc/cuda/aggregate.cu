// Bounded aggregation, a block a token.
#include "launch.cuh"
#include "pool.cuh"

namespace lantern {
namespace {

__global__ void __launch_bounds__(kThreads)
    aggregate_kernel(const __grid_constant__ AggregateParams p) {
  Block block(*reinterpret_cast<BlockStorage*>(shared_memory));
  const int line = blockIdx.x / p.candidates, request = line / p.rows, row = line % p.rows;
  const int64_t token =
      load_index(address(p.tokens, request, row, blockIdx.x % p.candidates), p.tokens.dtype);
  const float value = setting(p.rule.value, request);
  float mass = 0;
  int count = 0;
  if (!valid_budget(p.rule, value)) {
    mass = NAN;
  } else if (token >= 0 && token < p.width) {
    const Line probs(p.probs, request, row, 0, p.width);
    const Neighbors neighbors(p.rule, Neighbors::row_of(p.rule, static_cast<int>(token)));
    mass = probs[static_cast<int>(token)];
    if (neighbors) {
      const float budget = budget_of(p.rule, value, mass, 1);
      const Share share = pool(block, p.rule, neighbors, static_cast<int>(token), p.width, budget,
                               [&](int column) { return probs[column]; });
      mass += share.mass(block), count = min(block.max(share.count), p.rule.k);
    }
  }
  if (thread() == 0) p.mass[blockIdx.x] = mass, p.count[blockIdx.x] = count;
}

}  // namespace

const char* aggregate(const AggregateParams& p, Place place) {
  const int64_t blocks = int64_t(p.batch) * p.rows * p.candidates;
  return on_device(place.device, [&] {
    return launch(aggregate_kernel, p, blocks, sizeof(BlockStorage), place);
  });
}

}  // namespace lantern
