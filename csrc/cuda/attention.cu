// Tree attention on tensor cores. A block takes 64 queries of one KV head, 16 to a warp, and one
// split of that head's keys, 64 at a time.
//
// The heads that share a KV head share a tile of queries, so keys are read once. Lengths are read
// on the device and the splits divide what is in use, so one graph serves a growing prefix.
#include "launch.cuh"
#include "ticket.cuh"
#include "visible.cuh"

namespace lantern {
namespace {

// Tiles of keys and of values in shared memory: one pair in use, and the rest on their way.
constexpr int kStages = 3;

template <int kColumns>
constexpr int kStageBytes = 2 * TileAccess<kColumns>::kBytes;

static_assert(kStages * kStageBytes<128> <= 99 * 1024, "sm_86 and sm_89 allow a block no more");

__host__ DEVICE unsigned tiles_of(unsigned rows) { return (rows + kTileRows - 1) / kTileRows; }

// A block's share of the call. A KV head's queries are numbered by node, then by head.
struct Work {
  unsigned query_tile;  // among all of the call's
  unsigned split;
  unsigned request;
  unsigned kv_head;
  int first_query;
  int queries;  // of the KV head

  DEVICE explicit Work(const AttentionParams& p) {
    queries = p.group * p.queries;
    query_tile = blockIdx.x / p.splits;
    split = blockIdx.x - query_tile * p.splits;
    const unsigned head = query_tile / tiles_of(queries);
    first_query = (query_tile - head * tiles_of(queries)) * kTileRows;
    request = head / p.kv_heads;
    kv_head = head - request * p.kv_heads;
  }

  DEVICE bool warp_has_queries() const { return first_query + 16 * warp() < queries; }
};

// A row of the block's tile of queries. Spare rows repeat the last query.
struct Query {
  bool spare;
  int position;  // among q's M nodes
  int head;
  int node;

  DEVICE Query(const AttentionParams& p, const Work& work, int row) {
    spare = work.first_query + row >= work.queries;
    const unsigned index = min(work.first_query + row, work.queries - 1);
    position = index / p.group;
    head = (work.kv_head - position) * p.group + index;
    node = p.nodes - p.queries + position;
  }
};

// The row that is this lane's `half` in every fragment.
DEVICE int fragment_row(int half) { return 16 * warp() + 8 * half + lane() / 4; }

// Streams the keys and values from tile `begin` to tile `end` - 1 into shared memory. Low lanes
// find the keys' rows and high lanes the values', a tile before they are copied.
template <int kColumns>
class Stream {
 public:
  int missing_pages = 0;  // that this thread met

  DEVICE Stream(const AttentionParams& p, const Work& work, const Span& span, int begin, int end)
      : p_(p),
        request_(work.request),
        head_(is_high_lane() ? CacheHead(p.v, work.kv_head) : CacheHead(p.k, work.kv_head)),
        slot_(span.first + begin * kTileRows + supplied_row()),
        last_slot_(max(span.first + span.keys - 1, 0)),
        tiles_left_(end - begin),
        next_(locate()) {}

  // Starts the next tile's copies, as one group. Past the end the group is empty.
  DEVICE void fetch(const TileAccess<kColumns>& access, unsigned stage) {
    if (tiles_left_ > 0) {
      const bool exists = next_.exists(p_.pages);
      missing_pages += !exists;
      const uint16_t* row = head_.row(exists ? next_.page : 0, next_.entry);
      access.template fetch<false>(stage, row, p_.k, p_.width);
      access.template fetch<true>(stage + access.kBytes, row, p_.v, p_.width);
      --tiles_left_;
      slot_ += kTileRows;
      next_ = locate();
    }
    commit_copies();
  }

 private:
  // The slots after the tree may hold NaN, which a weight of 0 would not remove. So a tile that
  // passes the tree's end repeats its last slot, and the mask hides the repeats.
  DEVICE Location locate() const { return Location(p_.pages, request_, min(slot_, last_slot_)); }

  const AttentionParams& p_;
  int request_;
  CacheHead head_;
  int slot_;
  int last_slot_;
  int tiles_left_;
  Location next_;
};

// A warp's queries, which stay in registers.
template <int kDtype, int kColumns>
class QueryFragments {
 public:
  DEVICE QueryFragments(const TileAccess<kColumns>& access, unsigned tile, bool negate) {
#pragma unroll
    for (int across = 0; across < kColumns / 16; ++across) {
      access.queries(blocks_[across], tile, warp(), across);
    }
    if (!negate) return;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) blocks_[i / 4][i % 4] ^= 0x80008000u;
  }

  DEVICE void multiply(const TileAccess<kColumns>& access, unsigned keys, Scores& scores) const {
#pragma unroll
    for (int across = 0; across < kColumns / 16; ++across) {
#pragma unroll
      for (int down = 0; down < kTileRows / 16; ++down) {
        unsigned blocks[4];
        access.keys(blocks, keys, down, across);
        multiply_add<kDtype>(scores[2 * down], blocks_[across], blocks[0], blocks[1]);
        multiply_add<kDtype>(scores[2 * down + 1], blocks_[across], blocks[2], blocks[3]);
      }
    }
  }

 private:
  unsigned blocks_[kColumns / 16][4];
};

// The block's queries against its split of the keys.
template <int kDtype, int kColumns>
DEVICE OnlineSoftmax<kDtype, kColumns> attend(const AttentionParams& p, const Work& work,
                                              const Span& span) {
  constexpr int kStage = kStageBytes<kColumns>;
  const unsigned first_stage = shared_address(shared_memory);
  const unsigned last_stage = first_stage + (kStages - 1) * kStage;
  const TileAccess<kColumns> access;

  // The queries pass through the last stage, which the first tiles do not need.
  const Query supplied(p, work, supplied_row());
  const uint16_t* row = p.q.data + work.request * p.q.stride[0] + supplied.head * p.q.stride[1] +
                        supplied.position * p.q.stride[2];
  access.template fetch<false>(last_stage, row, p.q, p.width);
  commit_copies();

  // The last split also applies the tree's mask, which costs about a tile, so it gets one fewer.
  const unsigned tiles = tiles_of(span.keys);
  const int begin = (tiles + 1) * work.split / p.splits;
  const int end = min((tiles + 1) * (work.split + 1) / p.splits, tiles);
  Stream<kColumns> stream(p, work, span, begin, end);
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage)
    stream.fetch(access, first_stage + stage * kStage);

  await_copies<kStages - 1>();
  __syncthreads();
  // The softmax needs a positive rate, so the scale's sign goes to the queries. At the least rate,
  // all weights are 1 and a masked score is still -inf.
  const QueryFragments<kDtype, kColumns> queries(access, last_stage, p.scale < 0);
  const float rate = fminf(fmaxf(fabsf(p.scale) * 1.44269504f, FLT_MIN), FLT_MAX);
  const int nodes[2] = {Query(p, work, fragment_row(0)).node, Query(p, work, fragment_row(1)).node};

  OnlineSoftmax<kDtype, kColumns> softmax;
  unsigned current = first_stage;
  unsigned previous = last_stage;
#pragma unroll 1
  for (int tile = begin; tile < end; ++tile) {
    const int lowest = tile * kTileRows - span.before;
    const bool masked = lowest + kTileRows > 0;
    TileMask masks[2];
    if (masked) {
      masks[0].fetch(p, work.request, nodes[0], lowest);
      masks[1].fetch(p, work.request, nodes[1], lowest);
    }
    await_copies<kStages - 2>();
    __syncthreads();  // this tile has arrived, and every warp has left the previous stage
    stream.fetch(access, previous);
    if (work.warp_has_queries()) {
      Scores scores = {};
      queries.multiply(access, current, scores);
      if (masked) {
        masks[0].apply(scores, 0, lowest);
        masks[1].apply(scores, 1, lowest);
      }
      softmax.add(scores, rate, access, kept(current + access.kBytes));
    }
    previous = current;
    current = current == last_stage ? first_stage : current + kStage;
  }
  if (__syncthreads_or(stream.missing_pages > 0 || !span.fits)) softmax.invalidate();
  return softmax;
}

// The result of a node before `start`, which sees only itself. Four lanes share the row.
DEVICE void copy_own_value(const AttentionParams& p, const Work& work, int slot, bool valid,
                           uint16_t* out) {
  constexpr uint16_t kNan = 0x7fff;  // in fp16 and in bf16
  const Location own(p.pages, work.request, slot);
  const bool readable = valid && own.exists(p.pages);
  const uint16_t* row = CacheHead(p.v, work.kv_head).row(readable ? own.page : 0, own.entry);
#pragma unroll 1
  for (int column = lane() % 4; column < p.width; column += 4) {
    out[column] = readable ? __ldg(row + column * p.v.stride[3]) : kNan;
  }
}

template <int kDtype, int kColumns>
__global__ void __launch_bounds__(kTileThreads)
    attention_kernel(const __grid_constant__ AttentionParams p) {
  using Softmax = OnlineSoftmax<kDtype, kColumns>;
  const Work work(p);
  Ticket ticket(p.splits > 1 ? p.tickets + work.query_tile : nullptr);
  const Span span(p, work.request);
  Softmax softmax = attend<kDtype, kColumns>(p, work, span);

  if (p.splits > 1) {
    constexpr int kSaved = Softmax::kSavedFragments * kTileThreads;
    float4* saved = reinterpret_cast<float4*>(p.partials) + thread();
    saved += int64_t(work.query_tile) * p.splits * kSaved;
    ticket.open();
    if (work.warp_has_queries()) softmax.save(saved + work.split * kSaved);
    if (!ticket.take(p.splits, *reinterpret_cast<int*>(shared_memory))) return;
    if (!work.warp_has_queries()) return;
    softmax = Softmax();  // in a fixed order, whichever split finished last
#pragma unroll 1
    for (int split = 0; split < p.splits; ++split) softmax.merge(saved + split * kSaved);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Query query(p, work, fragment_row(half));
    if (query.spare) continue;
    const int64_t token = int64_t(work.request) * p.queries + query.position;
    uint16_t* out = p.out + (token * (p.kv_heads * p.group) + query.head) * (p.width + p.width % 2);
    const int key = span.before + query.node;
    if (key < 0) {
      copy_own_value(p, work, span.first + key, softmax.valid(half), out);
    } else {
      softmax.write(half, out, p.width);
    }
  }
}

template <int kDtype, int kColumns>
cudaError_t launch_attention(const AttentionParams& p, Place place) {
  constexpr int kBytes = kStages * kStageBytes<kColumns>;
  const auto kernel = attention_kernel<kDtype, kColumns>;
  static std::atomic<bool> allowed[kMaxDevices];  // a kernel must ask for more than 48 KB
  if (!allowed[place.device]) {
    const cudaError_t error =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
    if (error != cudaSuccess) return error;
    allowed[place.device] = true;
  }
  const int64_t blocks = int64_t(p.batch) * p.kv_heads * tiles_of(p.group * p.queries) * p.splits;
  return launch(kernel, p, blocks, kBytes, place, kTileThreads);
}

template <int kDtype>
cudaError_t launch_attention(const AttentionParams& p, Place place) {
  if (p.width <= 64) return launch_attention<kDtype, 64>(p, place);
  return launch_attention<kDtype, 128>(p, place);
}

}  // namespace

const char* tree_attention(const AttentionParams& p, Place place) {
  return on_device(place.device, [&] {
    if (p.dtype == kFloat16) return launch_attention<kFloat16>(p, place);
    return launch_attention<kBFloat16>(p, place);
  });
}

}  // namespace lantern
