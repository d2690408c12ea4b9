// Lays out a weight as panels.h describes.
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "panels.h"
#include "product.h"

namespace lantern {
namespace {

struct Pack : Named {
  Tensor weight = get("weight");  // [N,K]
  Tensor panels = get("panels");
  Tensor scales = get("scales");  // [N], or None for floats
};

// Huge pages are quicker to fault in, and to stream through. This is advice, and may be ignored.
void prefer_huge_pages([[maybe_unused]] char* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t skipped = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  const int64_t whole = (bytes - skipped) / kHugePage * kHugePage;
  if (whole > 0) madvise(data + skipped, whole, MADV_HUGEPAGE);
#endif
}

// Deals out a panel, given as kPanel rows of words that start `step` words apart.
template <class T>
void deal(const float* rows, int64_t step, const Tensor& panels, int64_t panel) {
  const int64_t lines = kStreams * panels.size(2);
  const int64_t stream_bytes = panels.size(1) * panels.size(2) * kLine;
  char* const first = panels.data + panel * panels.size(2) * kLine;
  for (int64_t line = 0; line < lines; line += kLanes) {
    alignas(kLine) float square[kLanes][kPanel];
    for (int row = 0; row < kPanel; row += kLanes)
      transpose(rows + row * step + line, step, square[0] + row, kPanel);
    for (int64_t i = line; i < std::min(line + kLanes, lines); ++i) {
      char* const to = first + i % kStreams * stream_bytes + i / kStreams * kLine;
      if constexpr (std::is_same_v<T, Half>) {
        const Half* pairs = reinterpret_cast<const Half*>(square[i - line]);
        for (int j = 0; j < 2 * kPanel; ++j)
          reinterpret_cast<Half*>(to)[j % 2 * kPanel + j / 2] = pairs[j];
      } else {
        std::memcpy(to, square[i - line], kLine);
      }
    }
  }
}

template <class T>
void pack_panels(const Pack& a, int64_t begin, int64_t end) {
  const int64_t outputs = a.weight.size(0);
  const int64_t inputs = a.weight.size(1);
  const int64_t step = round_up(inputs, 2 * kLanes) + 2 * kPanel;  // not a multiple of 4 KB
  const Buffer<float> floats(step);
  const Buffer<T> rows(kPanel * step);
  std::fill_n(floats.data(), step, 0.0f);
  std::fill_n(rows.data(), kPanel * step, T{});
  for (int64_t panel = begin; panel < end; ++panel) {
    for (int i = 0; i < kPanel; ++i) {
      const int64_t output = panel * kPanel + i;
      T* const row = rows + i * step;
      if (output >= outputs) {
        std::fill_n(row, step, T{});
      } else if constexpr (std::is_same_v<T, float>) {
        a.weight[output].read(row, inputs);
      } else {
        a.weight[output].read(floats, inputs);
        if constexpr (std::is_same_v<T, int16_t>) {
          a.scales.set_real(quantize(floats, inputs, kWeightNorm, row), output);
        } else {
          convert(row, 1, floats.data(), 1, inputs);
        }
      }
    }
    deal<T>(reinterpret_cast<const float*>(rows.data()), step * sizeof(T) / 4, a.panels, panel);
  }
}

void pack(const Pack& a) {
  require(is_packed(a.panels, a.scales, a.weight.size(0), a.weight.size(1)),
          "the panels do not fit the weight");
  prefer_huge_pages(a.panels.data, kStreams * a.panels.size(1) * a.panels.size(2) * kLine);
  with_packed_type(a.panels.dtype, [&](auto type) {
    parallel_for(a.panels.size(1), kPanel * a.weight.size(1),
                 [&](int64_t begin, int64_t end) { pack_panels<decltype(type)>(a, begin, end); });
  });
}

LANTERN_OPERATION(pack);

}  // namespace
}  // namespace lantern
