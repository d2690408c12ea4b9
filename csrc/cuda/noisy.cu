// The best tokens under shared noise, and the walk along a tree that follows them. The walk has
// the two schedules of verify.cu.
#include "launch.cuh"
#include "pick.cuh"
#include "ticket.cuh"
#include "tree.cuh"

namespace lantern {
namespace {

struct alignas(16) WalkStorage {
  PickStorage pick;
  TreeStorage tree;
  int last;
};

// Leaves a row's k best in `s.best`. `memory` is for the row or its window.
template <bool kHeld>
DEVICE void pick(Block& block, PickStorage& s, float4* memory, const Logits& logits, Kept kept,
                 int request, int index, uint64_t position, int k) {
  const Filters filters(logits, request);
  const Row<kHeld> row(logits, request, index, filters.cfg_scale, memory);
  Range range;
  const bool sound = row.read(block, range) && filters.valid(logits.uncond.data);
  if (thread() < k) s.best[thread()] = {sound ? -INFINITY : NAN, kUnsound};
  if (!sound) return __syncthreads();
  const float floor = softmax(block, s.select, row, range, filters).floor;
  const NoiseRow noise(load_index(address(kept.seeds, request), kept.seeds.dtype), position);
  const float rate = filters.greedy() ? 1 : fminf(__fdiv_rn(1, filters.temperature), FLT_MAX);
  const Scorer scorer = {noise, logits.first, range.high, rate, filters.greedy() ? 0 : kMostNoise};
  Picker<Row<kHeld>>{s, row, scorer, floor, k}.run(floor > range.low);
}

// Fills this block's row of the results, which is empty unless it was `picked`.
DEVICE void store_best(const PickStorage& s, Kept kept, int first, bool picked) {
  if (thread() >= kept.k) return;
  const Choice choice = picked ? s.best[thread()] : Choice{-INFINITY, kUnsound};
  const int64_t at = int64_t(blockIdx.x) * kept.k + thread();
  kept.tokens[at] = choice.column == kUnsound ? -1 : first + choice.column;
  kept.scores[at] = choice.score;
}

template <bool kHeld>
__global__ void __launch_bounds__(kThreads, 1)
    noisy_top_k_kernel(const __grid_constant__ NoisyTopKParams p) {
  PickStorage& s = *reinterpret_cast<PickStorage*>(shared_memory);
  Block block(s.block);
  const int request = blockIdx.x / p.logits.rows, index = blockIdx.x % p.logits.rows;
  const View& positions = p.kept.positions;
  const int64_t position = load_index(address(positions, request, index), positions.dtype);
  if (position >= 0) {
    pick<kHeld>(block, s, reinterpret_cast<float4*>(&s + 1), p.logits, p.kept, request, index,
                position, p.kept.k);
  }
  store_best(s, p.kept, p.logits.first, position >= 0);
}

template <bool kHeld>
__global__ void __launch_bounds__(kThreads, 1)
    verify_with_noise_kernel(const __grid_constant__ NoisyVerifyParams p) {
  WalkStorage& s = *reinterpret_cast<WalkStorage*>(shared_memory);
  TreeStorage& tree = s.tree;
  Block block(s.pick.block);
  const bool per_node = p.scratch != nullptr;
  const int nodes = p.logits.rows, n = thread();
  const int request = per_node ? blockIdx.x / nodes : blockIdx.x;
  const int own = per_node ? blockIdx.x % nodes : 0;
  Ticket ticket(per_node ? p.scratch + request : nullptr);
  const int64_t position = load_index(address(p.kept.positions, request), p.kept.positions.dtype);
  const bool valid = Filters(p.logits, request).valid(p.logits.uncond.data) && position >= 0;
  const int status = read_tree(block, tree, p, request, valid);
  const bool judged = status == kOk && tree.live[own];
  if (per_node) ticket.open();

  int heir = nodes, best = kUnsound;  // the first child that holds a node's best column
  for (int node = judged ? own : nodes; node < nodes; node = per_node ? nodes : heir) {
    uint64_t ahead = position;
    for (int above = node; above > 0; above = tree.parent[above]) ++ahead;
    pick<kHeld>(block, s.pick, reinterpret_cast<float4*>(&s + 1), p.logits, p.kept, request, node,
                ahead, max(p.kept.k, 1));
    best = s.pick.best[0].column;
    heir = block.min(n < nodes && tree.parent[n] == node && tree.column[n] == best ? n : nodes);
    if (n == node) tree.fresh[n] = best;
    if (n == heir && n < nodes && !per_node) tree.outcome[n] = kAccepted;
  }
  store_best(s.pick, p.kept, p.logits.first, judged);

  if (per_node) {
    int* heirs = reinterpret_cast<int*>(p.scratch + p.logits.batch + int64_t(request) * nodes);
    if (n == 0) heirs[own] = heir, heirs[nodes + own] = best;
    if (!ticket.take(nodes, s.last)) return;
    if (n < nodes) {
      tree.fresh[n] = __ldcg(heirs + nodes + n);
      if (tree.parent[n] >= 0 && __ldcg(heirs + tree.parent[n]) == n) tree.outcome[n] = kAccepted;
    }
  }
  __syncthreads();
  write_verdict(block, tree, p, request, status);
}

}  // namespace

const char* noisy_top_k(const NoisyTopKParams& p, Place place) {
  return launch_rows(noisy_top_k_kernel<true>, noisy_top_k_kernel<false>, p,
                     int64_t(p.logits.batch) * p.logits.rows, sizeof(PickStorage), place);
}

const char* verify_with_noise(const NoisyVerifyParams& p, Place place) {
  const int64_t blocks = int64_t(p.logits.batch) * (p.scratch ? p.logits.rows : 1);
  return launch_rows(verify_with_noise_kernel<true>, verify_with_noise_kernel<false>, p, blocks,
                     sizeof(WalkStorage), place);
}

}  // namespace lantern
