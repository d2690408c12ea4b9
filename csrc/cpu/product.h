// Pieces of matrix products: a transpose, sums across lanes, and a small product whose right side
// is a panel of `wide` vectors a row.
#pragma once

#include "runtime/vector.h"

namespace lantern {

// Entry (i, k) of a left side is data[i * row_step + k * inner_step].
struct Matrix {
  const float* data;
  int64_t row_step, inner_step;
};

// Copies a square of kLanes rows and columns, transposed.
inline void transpose(const float* from, int64_t from_step, float* to, int64_t to_step) {
#if defined(LANTERN_AVX2)
  for (int half = 0; half < 8; half += 4) {
    Floats x[4];  // rows i and i + 4 side by side, so that each side is a square of four
    for (int i = 0; i < 4; ++i)
      x[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(from + i * from_step + half)),
                                  _mm_loadu_ps(from + (i + 4) * from_step + half), 1);
    const Floats low[] = {_mm256_unpacklo_ps(x[0], x[2]), _mm256_unpacklo_ps(x[1], x[3])};
    const Floats high[] = {_mm256_unpackhi_ps(x[0], x[2]), _mm256_unpackhi_ps(x[1], x[3])};
    store(to + (half + 0) * to_step, _mm256_unpacklo_ps(low[0], low[1]));
    store(to + (half + 1) * to_step, _mm256_unpackhi_ps(low[0], low[1]));
    store(to + (half + 2) * to_step, _mm256_unpacklo_ps(high[0], high[1]));
    store(to + (half + 3) * to_step, _mm256_unpackhi_ps(high[0], high[1]));
  }
#else
  for (int i = 0; i < kLanes; ++i)
    store(to + i * to_step, gather(from + i, lane_ids() * int(from_step)));
#endif
}

typedef float Quad __attribute__((vector_size(16)));

inline Quad fold(Floats x) {
  Quad parts[kLanes / 4];
  std::memcpy(parts, &x, sizeof x);
  for (int i = 1; i < kLanes / 4; ++i) parts[0] += parts[i];
  return parts[0];
}

// The totals of four vectors. Each is summed in the same order.
inline void store_totals(float* to, const Floats* x) {
  const Quad a = fold(x[0]);
  const Quad b = fold(x[1]);
  const Quad c = fold(x[2]);
  const Quad d = fold(x[3]);
  const Quad ab = Quad{a[0], b[0], a[1], b[1]} + Quad{a[2], b[2], a[3], b[3]};
  const Quad cd = Quad{c[0], d[0], c[1], d[1]} + Quad{c[2], d[2], c[3], d[3]};
  const Quad totals = Quad{ab[0], ab[1], cd[0], cd[1]} + Quad{ab[2], ab[3], cd[2], cd[3]};
  std::memcpy(to, &totals, sizeof totals);
}

// The same totals of eight vectors: four to `low`, and four to `high`.
inline void store_totals(float* low, float* high, const Floats* x) {
#if defined(LANTERN_AVX2)
  Floats y[4];  // x[i] folded, beside x[i + 4] folded
  for (int i = 0; i < 4; ++i)
    y[i] = _mm256_blend_ps(x[i], x[i + 4], 0xf0) + _mm256_permute2f128_ps(x[i], x[i + 4], 0x21);
  const Floats ab = _mm256_unpacklo_ps(y[0], y[1]) + _mm256_unpackhi_ps(y[0], y[1]);
  const Floats cd = _mm256_unpacklo_ps(y[2], y[3]) + _mm256_unpackhi_ps(y[2], y[3]);
  const Floats totals = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
  _mm_storeu_ps(low, _mm256_castps256_ps128(totals));
  _mm_storeu_ps(high, _mm256_extractf128_ps(totals, 1));
#else
  store_totals(low, x);
  store_totals(high, x + 4);
#endif
}

// `rows` by `wide` sums stay in registers.
template <int rows, int wide, class Term, class Finish>
inline void multiply_tile(Matrix left, const float* panel, int inner, int first, const Term& term,
                          const Finish& finish) {
  Floats sums[rows][wide] = {};
  const float* column = left.data + first * left.row_step;
  for (int k = 0; k < inner; ++k, column += left.inner_step, panel += wide * kLanes) {
    Floats right[wide];
#pragma GCC unroll 4
    for (int j = 0; j < wide; ++j) right[j] = load(panel + j * kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < rows; ++i) {
      const Floats entry = splat(column[i * left.row_step]);
#pragma GCC unroll 4
      for (int j = 0; j < wide; ++j) sums[i][j] = term(entry, right[j], sums[i][j]);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < rows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < wide; ++j) finish(first + i, j, sums[i][j]);
  }
}

// Calls `finish(i, j, sum)` for vector j of each of the product's `rows`. A sum starts at 0, and
// `term(left entry, panel vector, sum)` adds to it.
template <int wide, int tall, class Term, class Finish>
inline void multiply(Matrix left, const float* panel, int rows, int inner, const Term& term,
                     const Finish& finish) {
  int i = 0;
  for (; i + tall <= rows; i += tall)
    multiply_tile<tall, wide>(left, panel, inner, i, term, finish);
  if (i + 4 <= rows) multiply_tile<4, wide>(left, panel, inner, i, term, finish), i += 4;
  for (; i < rows; ++i) multiply_tile<1, wide>(left, panel, inner, i, term, finish);
}

}  // namespace lantern
