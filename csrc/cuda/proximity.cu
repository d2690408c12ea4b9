// Nearest codes: one kernel writes the distances of a slab of rows, and another gives each row a
// block, which selects the k nearest and sorts them.
//
// Distances are sums of squared differences. Tensor cores would need |a|² - 2ab + |b|², which
// cancels for the nearest codes.
#include "proximity.h"

#include "launch.cuh"
#include "softmax.cuh"

namespace lantern {
namespace {

// A block of the distance kernel compares 64 codes with 128, 16 axes at a time. A thread has 8
// consecutive rows, which half of its warp shares, and 8 columns, 16 apart.
constexpr int kDistanceThreads = 128;
constexpr int kBlockRows = 64;
constexpr int kBlockColumns = 128;
constexpr int kAxisGroups = 4;  // of four axes

// The rows' codes, then the columns'. Eight lanes store two codes' groups at once, and the two
// spare entries put those in different banks.
using StagedCodes = float4[kAxisGroups][kBlockRows + kBlockColumns + 2];

// Axes past the last are 0. For cosine distances the code has length 1, and a zero code has an
// axis of its own, after the others.
DEVICE float4 axes_of(const ProximityParams& p, int code, int group) {
  float4 axes = make_float4(0, 0, 0, 0);
  if (4 * group < p.dims) axes = Line(p.codes, 0, code, 0, p.dims).group(group, 0);
  if (!p.norms) return axes;
  const float norm = __ldg(p.norms + code);
  const auto unit = [&](float value, int axis) {
    return 4 * group + axis == p.dims ? float(norm == INFINITY) : value / norm;
  };
  return make_float4(unit(axes.x, 0), unit(axes.y, 1), unit(axes.z, 2), unit(axes.w, 3));
}

DEVICE float add_square(float sum, float difference) { return fmaf(difference, difference, sum); }

DEVICE void add_group(float (&sums)[8][8], const float4* rows, const float4* columns) {
  float4 theirs[8];
#pragma unroll
  for (int j = 0; j < 8; ++j) theirs[j] = columns[16 * j];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float4 mine = rows[i];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      sums[i][j] = add_square(sums[i][j], mine.x - theirs[j].x);
      sums[i][j] = add_square(sums[i][j], mine.y - theirs[j].y);
      sums[i][j] = add_square(sums[i][j], mine.z - theirs[j].z);
      sums[i][j] = add_square(sums[i][j], mine.w - theirs[j].w);
    }
  }
}

__host__ DEVICE unsigned row_blocks(unsigned rows) { return (rows + kBlockRows - 1) / kBlockRows; }

__global__ void __launch_bounds__(kDistanceThreads, 3)
    distance_kernel(const __grid_constant__ ProximityParams p) {
  StagedCodes& staged = *reinterpret_cast<StagedCodes*>(shared_memory);
  // Blocks that run together share their columns, so each code leaves memory once a slab.
  const int top = blockIdx.x % row_blocks(p.rows) * kBlockRows;
  const int left = blockIdx.x / row_blocks(p.rows) * kBlockColumns;
  const int groups = (p.dims + (p.norms != nullptr) + 3) / 4;
  const int my_row = threadIdx.x / 16 * 8;
  const int my_column = threadIdx.x % 16;

  float sums[8][8] = {};
  for (int done = 0; done < groups; done += kAxisGroups) {
    const int group = threadIdx.x % kAxisGroups;
#pragma unroll 1
    for (int i = threadIdx.x / kAxisGroups; i < kBlockRows + kBlockColumns;
         i += kDistanceThreads / kAxisGroups) {
      const int code = i < kBlockRows ? p.first + top + i : left + i - kBlockRows;
      staged[group][i] = axes_of(p, min(code, p.count - 1), done + group);
    }
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < min(groups - done, kAxisGroups); ++i) {
      add_group(sums, staged[i] + my_row, staged[i] + kBlockRows + my_column);
    }
    __syncthreads();
  }

  // A code is no neighbor of itself, and one that is not finite comes after all that are.
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = top + my_row + i;
    float* out = p.distances + int64_t(row) * p.pitch + left + my_column;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const int column = left + my_column + 16 * j;
      const bool absent = column == p.first + row || column >= p.count;
      out[16 * j] = absent ? INFINITY : fminf(sums[i][j], FLT_MAX);
    }
  }
}

// A row of distances as `select` reads one: it finds the highest of score(id, distance).
template <class Score>
struct ScoredRow {
  const float* distances;
  int width;  // a multiple of 4
  Score score;

  template <class Visit>
  DEVICE void each_group(Visit visit) const {
#pragma unroll 4
    for (int group = thread(); group < width / 4; group += kThreads) {
      const float4 four = __ldg(reinterpret_cast<const float4*>(distances) + group);
      const int id = 4 * group;
      visit(group, make_float4(score(id, four.x), score(id + 1, four.y), score(id + 2, four.z),
                               score(id + 3, four.w)));
    }
  }

  template <class Visit>
  DEVICE void each(Visit visit) const {
    each_group([&](int group, float4 scores) { spread(group, scores, visit); });
  }
};

// A distance's bits, then the code's id: no two are equal, and a tie goes to the lower id.
using Key = unsigned long long;

DEVICE Key key_of(float distance, int id) { return Key(__float_as_uint(distance)) << 32 | id; }

// The power of two that holds k keys, and at least a pair for each lane of a warp.
__host__ DEVICE int room_for(int k) {
  int room = 64;
  while (room < k) room *= 2;
  return room;
}

struct alignas(16) NearestStorage {
  BlockStorage block;
  SelectStorage select;
  int found;
};

// Finds one code's nearest.
class Nearest {
 public:
  DEVICE Nearest(const ProximityParams& p, NearestStorage& storage)
      : p_(p),
        storage_(storage),
        block_(storage.block),
        distances_(p.distances + int64_t(blockIdx.x) * p.pitch),
        keys_(reinterpret_cast<Key*>(&storage + 1)),
        room_(room_for(p.k)) {}

  // Returns keys in shared memory, of which the first k are the nearest, in order.
  DEVICE const Key* find() {
    const float limit = kth_lowest(bound(), [](int, float distance) { return distance; });
    if (!collect(limit, p_.count)) {
      // Too many codes tie for last place, so select again among their ids, which floats hold.
      const float last_id = kth_lowest(p_.count, [=](int id, float distance) {
        return distance < limit ? 0 : distance == limit ? id + 1.0f : INFINITY;
      });
      collect(limit, static_cast<int>(last_id) - 1);
    }
    sort();
    return keys_;
  }

 private:
  // A distance that k codes meet: the farthest of the first k + 1, one of which may be absent.
  DEVICE float bound() {
    float farthest = 0;
    for (int id = thread(); id <= p_.k; id += kThreads) {
      const float distance = __ldg(distances_ + id);
      if (distance < INFINITY) farthest = fmaxf(farthest, distance);
    }
    return __int_as_float(block_.max(__float_as_int(farthest)));
  }

  // Of value(id, distance), which is never negative, and is at most `most` for k codes.
  template <class Value>
  DEVICE float kth_lowest(float most, Value value) {
    const auto score = [=](int id, float distance) { return -value(id, distance); };
    const ScoredRow<decltype(score)> row{distances_, p_.pitch, score};
    const unsigned k = p_.k;
    return -select(
        block_, storage_.select, row, Range{-most, 0}, [](float) { return 1u; },
        [=](unsigned) { return k; });
  }

  // Gathers the codes nearer than `limit`, and those at it up to `last_id`, in any order. Returns
  // whether they all had room. The rest of the room sorts after them.
  DEVICE bool collect(float limit, int last_id) {
    __syncthreads();  // every thread has read the last call's count
    for (int i = thread(); i < room_; i += kThreads) keys_[i] = ~Key(0);
    if (thread() == 0) storage_.found = 0;
    __syncthreads();
    const auto same = [](int, float distance) { return distance; };
    ScoredRow<decltype(same)>{distances_, p_.pitch, same}.each([&](int id, float distance) {
      if (distance > limit || (distance == limit && id > last_id)) return;
      const int place = atomicAdd(&storage_.found, 1);
      if (place < room_) keys_[place] = key_of(distance, id);
    });
    __syncthreads();
    return storage_.found <= room_;
  }

  // A bitonic network. In a step whose gap is at most 32, each warp keeps to its own keys.
  DEVICE void sort() {
    for (int run = 2; run <= room_; run *= 2) {
      for (int gap = run / 2; gap > 0; gap /= 2) {
        if (run > 64 && gap >= 32) {
          __syncthreads();
        } else {
          __syncwarp();
        }
#pragma unroll 1
        for (int pair = thread(); pair < room_ / 2; pair += kThreads) order_pair(pair, gap, run);
      }
    }
    __syncthreads();
  }

  DEVICE void order_pair(int pair, int gap, int run) {
    const int low = pair + (pair & -gap);
    // Sixteen lanes share the banks. Half of them start with their high key, to use all of those.
    const bool high_first = pair & 8;
    const int first = high_first ? low + gap : low;
    const Key one = keys_[first];
    const Key other = keys_[first ^ gap];
    const bool falling = low & run;
    if ((one > other) != (falling != high_first)) {
      keys_[first] = other;
      keys_[first ^ gap] = one;
    }
  }

  const ProximityParams& p_;
  NearestStorage& storage_;
  Block block_;
  const float* distances_;
  Key* keys_;
  int room_;
};

__global__ void __launch_bounds__(kThreads, 2)
    nearest_kernel(const __grid_constant__ ProximityParams p) {
  const Key* keys = Nearest(p, *reinterpret_cast<NearestStorage*>(shared_memory)).find();
  int* out = p.table + int64_t(p.first + blockIdx.x) * p.k;
  for (int i = thread(); i < p.k; i += kThreads) out[i] = static_cast<int>(keys[i]);
}

static_assert(sizeof(NearestStorage) + 4096 * sizeof(Key) <= 48 * 1024, "the most without asking");

}  // namespace

const char* proximity_table(const ProximityParams& p, Place place) {
  return on_device(place.device, [&] {
    const int64_t blocks = int64_t(row_blocks(p.rows)) * (p.pitch / kBlockColumns);
    const cudaError_t error =
        launch(distance_kernel, p, blocks, sizeof(StagedCodes), place, kDistanceThreads);
    if (error != cudaSuccess) return error;
    const int bytes = sizeof(NearestStorage) + room_for(p.k) * sizeof(Key);
    return launch(nearest_kernel, p, p.rows, bytes, place);
  });
}

}  // namespace lantern
