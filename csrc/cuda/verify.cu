// One launch for a batch of trees, on either of two schedules. With a block per node, all nodes
// are judged at once and the last block to finish follows the outcomes. With a block per request,
// only the nodes that the walk reaches are judged, one after another.
#include "launch.cuh"
#include "node.cuh"
#include "ticket.cuh"

namespace lantern {
namespace {

// Passes one node's results to the request's last block. Returns whether that is this one.
DEVICE bool gather(VerifyStorage& storage, const VerifyParams& p, int request, int node,
                   Ticket& ticket) {
  TreeStorage& s = storage.tree;
  const int n = thread(), nodes = p.logits.rows;
  int* outcome = reinterpret_cast<int*>(p.scratch + p.logits.batch + 2 * int64_t(request) * nodes);
  int* fresh = outcome + nodes;
  float* spent = reinterpret_cast<float*>(fresh + nodes);
  if (s.live[node]) {
    if (n < nodes && s.parent[n] == node) outcome[n] = s.outcome[n];
    if (n == 0) fresh[node] = s.fresh[node], spent[node] = s.spent[node];
  }
  if (!ticket.take(nodes, storage.last)) return false;
  if (n < nodes && s.live[n]) {
    if (n > 0) s.outcome[n] = __ldcg(outcome + n);
    s.fresh[n] = __ldcg(fresh + n), s.spent[n] = __ldcg(spent + n);
  }
  __syncthreads();
  return true;
}

// The next node after `node` whose test passed, or `nodes`. Every warp finds it on its own.
DEVICE int next_reached(const TreeStorage& s, int nodes, int node) {
  for (int first = node + 1; first < nodes; first += 32) {
    const int n = first + lane();
    const unsigned bits = __ballot_sync(kAllLanes, n < nodes && s.outcome[n] != kRejected);
    if (bits) return first + __ffs(bits) - 1;
  }
  return nodes;
}

// Two warps that have no part in the tree's bookkeeping ask for a row each.
DEVICE void prefetch_rows(const Logits& logits, int request, int node) {
  if (warp() < kWarps - 2) return;
  const View& view = warp() % 2 ? logits.uncond : logits.cond;
  if (view.data && view.stride[2] == 1) {
    const int bytes = logits.width * bytes_of(view.dtype);
    prefetch(address(view, request, node, logits.first), bytes, lane(), 32);
  }
}

template <bool kHeld>
__global__ void __launch_bounds__(kThreads, 1)
    verify_kernel(const __grid_constant__ VerifyParams p) {
  VerifyStorage& storage = *reinterpret_cast<VerifyStorage*>(shared_memory);
  Block block(storage.block);
  const bool per_node = p.scratch != nullptr;
  const int nodes = p.logits.rows;
  const int request = per_node ? blockIdx.x / nodes : blockIdx.x;
  const int own = per_node ? blockIdx.x % nodes : 0;
  Ticket ticket(per_node ? p.scratch + request : nullptr);
  prefetch_rows(p.logits, request, own);

  const Filters filters(p.logits, request);
  const float value = setting(p.rule.value, request);
  const bool valid = filters.valid(p.logits.uncond.data) && valid_budget(p.rule, value);
  const int status = read_tree(block, storage.tree, p, request, valid);
  if (status == kOk) {
    if (per_node) ticket.open();
    for (int node = storage.tree.live[own] ? own : nodes; node < nodes;) {
      judge<kHeld>(block, storage, p, request, node, filters, value);
      if (per_node) break;
      node = next_reached(storage.tree, nodes, node);
      if (node < nodes) prefetch_rows(p.logits, request, node);
    }
    if (per_node && !gather(storage, p, request, own, ticket)) return;
  } else if (own > 0) {
    return;
  }
  write_verdict(block, storage.tree, p, request, status);
}

}  // namespace

const char* verify(const VerifyParams& p, Place place) {
  const int64_t blocks = int64_t(p.logits.batch) * (p.scratch ? p.logits.rows : 1);
  const int bytes = sizeof(VerifyStorage) + 4 * mask_words(p.logits.width);
  return launch_rows(verify_kernel<true>, verify_kernel<false>, p, blocks, bytes, place);
}

const char* probe(int device) {
  return on_device(device, [] {
    cudaFuncAttributes attributes;  // fails on an old driver, or with no code for this GPU
    return cudaFuncGetAttributes(&attributes, verify_kernel<true>);
  });
}

}  // namespace lantern
