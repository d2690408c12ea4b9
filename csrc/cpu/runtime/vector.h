// Vectors as wide as the instruction set, in GCC's and clang's extensions. Operators work lane by
// lane, a scalar operand is repeated, a comparison gives Ints of -1 or 0, and `mask ? a : b`
// selects. Nothing is fused unless it calls `fma`, so plain arithmetic rounds as PyTorch's does.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

// Tests set the width, to run 16 lanes on a CPU without AVX-512.
#if defined(LANTERN_LANES)
#elif defined(__AVX512F__)
#define LANTERN_AVX512
#define LANTERN_LANES 16
#elif defined(__AVX2__)
#define LANTERN_AVX2
#define LANTERN_LANES 8
#else
#define LANTERN_LANES 4
#endif

#if defined(LANTERN_AVX512) || defined(LANTERN_AVX2)
#include <immintrin.h>
#elif LANTERN_LANES == 4 && defined(__SSE2__)
#define LANTERN_SSE2
#include <emmintrin.h>
#elif LANTERN_LANES == 4 && defined(__aarch64__)
#define LANTERN_NEON
#include <arm_neon.h>
#endif

namespace lantern {

constexpr int kLanes = LANTERN_LANES;
constexpr float kInfinity = __builtin_inff(), kNaN = __builtin_nanf("");

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

struct BFloat16 {
  uint16_t bits;
};
struct Half {
  uint16_t bits;
};

template <class To, class From>
inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class Vector>
inline Vector load_bits(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

inline Floats splat(float x) { return x - Floats{}; }
inline Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
inline Ints truncate(Floats x) { return __builtin_convertvector(x, Ints); }
inline int64_t round_up(int64_t count, int64_t step = kLanes) {
  return (count + step - 1) / step * step;
}

// 0, 1, 2, ...
inline Ints lane_ids() {
  static constexpr int32_t ids[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_bits<Ints>(ids);
}

// Conversions of the 16-bit floats, held in the low half of a word. F and W are float and uint32_t,
// or Floats and Words. Narrowing rounds to nearest, ties to even.
template <class F, class W>
inline F widen(W bits, BFloat16) {
  return bit_cast<F>(bits << 16);
}

template <class F, class W>
inline F widen(W bits, Half) {
  const W magnitude = (bits & 0x7fff) << 13, normal = magnitude + (112 << 23);
  const W small = bit_cast<W>(bit_cast<F>(normal + (1 << 23)) - 0x1p-14f);
  const W finite = magnitude < (1 << 23) ? small : normal;
  return bit_cast<F>((magnitude >= (31 << 23) ? normal + (112 << 23) : finite) |
                     (bits >> 15 << 31));
}

template <class W, class F>
inline W narrow(F x, BFloat16) {
  const W bits = bit_cast<W>(x);
  return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : W{} + 0x7fc0;
}

template <class W, class F>
inline W narrow(F x, Half) {
  const W bits = bit_cast<W>(x), magnitude = bits & 0x7fffffff;
  const W small = bit_cast<W>(bit_cast<F>(magnitude) + 0.5f) - (126 << 23);  // the sum rounds
  const W normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const W finite = magnitude < (113 << 23) ? small : normal;
  const W large = x == x ? W{} + 0x7c00 : W{} + 0x7e00;
  return (magnitude >= (143 << 23) ? large : finite) | (bits >> 31 << 15);
}

inline float to_float(float x) { return x; }
template <class T>
inline float to_float(T x) {
  return widen<float>(uint32_t{x.bits}, x);
}

template <class T>
inline T from_float(float x) {
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else {
    return {uint16_t(narrow<uint32_t>(x, T{}))};
  }
}

inline Words load_shorts(const void* from) {
#if defined(LANTERN_AVX512)
  return Words(_mm512_cvtepu16_epi32(load_bits<__m256i>(from)));
#elif defined(LANTERN_AVX2)
  return Words(_mm256_cvtepu16_epi32(load_bits<__m128i>(from)));
#elif defined(LANTERN_SSE2)
  return Words(_mm_unpacklo_epi16(_mm_cvtsi64_si128(load_bits<int64_t>(from)), __m128i{}));
#else
  return __builtin_convertvector(load_bits<Shorts>(from), Words);
#endif
}

// Stores the low 16 bits of each lane of `first`, and then of `second`.
inline void store_shorts(void* to, Words first, Words second) {
#if defined(LANTERN_AVX2)
  const __m256i mixed = _mm256_packus_epi32(__m256i(first & 0xffff), __m256i(second & 0xffff));
  const __m256i both = _mm256_permute4x64_epi64(mixed, 0xd8);
#else
  const Shorts both[] = {__builtin_convertvector(first, Shorts),
                         __builtin_convertvector(second, Shorts)};
#endif
  std::memcpy(to, &both, sizeof both);
}

// Without this, x86 compilers load a vector again for each product that it is in, and reorder
// integer sums until they run out of registers.
template <class Vector>
inline Vector in_register(Vector x) {
#if defined(LANTERN_AVX512) || defined(LANTERN_AVX2) || defined(LANTERN_SSE2)
  asm("" : "+v"(x));
#endif
  return x;
}

// Loads and stores need no alignment.
inline Floats load(const float* from) { return load_bits<Floats>(from); }
inline Ints load(const int32_t* from) { return load_bits<Ints>(from); }
inline Floats load(const BFloat16* from) { return widen<Floats>(load_shorts(from), BFloat16{}); }
inline Floats load(const Half* from) {
#if defined(LANTERN_AVX512)
  return _mm512_cvtph_ps(load_bits<__m256i>(from));
#elif defined(LANTERN_AVX2)
  return _mm256_cvtph_ps(load_bits<__m128i>(from));
#elif defined(LANTERN_NEON)
  return vcvt_f32_f16(load_bits<float16x4_t>(from));
#else
  return widen<Floats>(load_shorts(from), Half{});
#endif
}

inline void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }
inline void store(int32_t* to, Ints x) { std::memcpy(to, &x, sizeof x); }
template <class T>
inline void store(T* to, Floats x) {
  const Shorts bits = __builtin_convertvector(narrow<Words>(x, T{}), Shorts);
  std::memcpy(to, &bits, sizeof bits);
}

// The first `count` lanes, or all if there are fewer. A load gives the other lanes `fill`.
template <class T>
inline Floats load_some(const T* from, int64_t count, float fill = 0) {
  if (count >= kLanes) return load(from);
  T some[kLanes] = {};
  for (int i = 0; i < count; ++i) some[i] = from[i];
  return lane_ids() < int32_t(count) ? load(some) : splat(fill);
}

template <class T, class Vector>
inline void store_some(T* to, Vector x, int64_t count) {
  if (count >= kLanes) return store(to, x);
  T all[kLanes];
  store(all, x);
  for (int i = 0; i < count; ++i) to[i] = all[i];
}

// a * b + c, in one rounding where the CPU can.
inline Floats fma(Floats a, Floats b, Floats c) {
#if defined(LANTERN_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(LANTERN_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(LANTERN_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// These give `b` where either is NaN.
inline Floats max(Floats a, Floats b) {
#if defined(LANTERN_AVX2)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

inline Floats min(Floats a, Floats b) {
#if defined(LANTERN_AVX2)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

inline Floats abs(Floats x) { return Floats(Words(x) & 0x7fffffff); }

// Combines the lanes of Floats or Ints by halves.
template <int lanes = kLanes, class Vector, class Combine>
inline auto reduce(Vector x, Combine combine) {
  using Lane = std::decay_t<decltype(x[0])>;
  if constexpr (lanes == 4) {
    return Lane(combine(combine(x[0], x[2]), combine(x[1], x[3])));
  } else {
    typedef Lane Part __attribute__((vector_size(2 * lanes)));
    Part halves[2];
    std::memcpy(halves, &x, sizeof x);
    return reduce<lanes / 2>(combine(halves[0], halves[1]), combine);
  }
}

template <class Vector>
inline auto sum_of(Vector x) {
  return reduce(x, [](auto a, auto b) { return a + b; });
}

template <class Vector>
inline auto max_of(Vector x) {
  return reduce(x, [](auto a, auto b) { return a > b ? a : b; });
}

template <class Vector>
inline auto min_of(Vector x) {
  return reduce(x, [](auto a, auto b) { return a < b ? a : b; });
}

// A comparison's result, as bit i for lane i.
inline unsigned bits_of(Ints mask) {
#if defined(LANTERN_AVX512)
  return _mm512_movepi32_mask(__m512i(mask));
#elif defined(LANTERN_AVX2)
  return _mm256_movemask_ps(__m256(mask));
#elif defined(LANTERN_SSE2)
  return _mm_movemask_ps(__m128(mask));
#else
  return sum_of(mask & (1 << lane_ids()));
#endif
}

inline int count_bits(unsigned bits) {
  if constexpr (kLanes == 4) return 0x4332322132212110 >> (4 * bits) & 15;  // SSE2 has no popcnt
  return __builtin_popcount(bits);
}

#if defined(LANTERN_AVX2)
// For each mask, the numbers of its set bits.
inline constexpr struct SetBits {
  alignas(32) int32_t of[256][8] = {};
  constexpr SetBits() {
    for (int bits = 0; bits < 256; ++bits)
      for (int lane = 0, count = 0; lane < 8; ++lane)
        if (bits >> lane & 1) of[bits][count++] = lane;
  }
} kSetBits;
#endif

// Stores the lanes named by `bits` side by side. It may write a whole vector.
template <class T, class Vector>
inline void compress(T* to, Vector x, unsigned bits) {
#if defined(LANTERN_AVX512)
  store(to, Vector(_mm512_maskz_compress_ps(bits, __m512(x))));
#elif defined(LANTERN_AVX2)
  store(to, Vector(_mm256_permutevar8x32_ps(__m256(x), __m256i(load(kSetBits.of[bits])))));
#else
  for (int lane = 0; lane < kLanes; ++lane) *to = x[lane], to += bits >> lane & 1;
#endif
}

// `from[index]` for each lane. T is float or int32_t.
template <class T>
inline auto gather(const T* from, Ints index) {
  decltype(load(from)) lanes = {};
#if defined(LANTERN_AVX512)
  lanes = decltype(lanes)(_mm512_i32gather_epi32(__m512i(index), from, 4));
#else
  // AVX2's own gather is no faster on many CPUs, and far slower on some.
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = from[uint32_t(index[lane])];
#endif
  return lanes;
}

// Within two units in the last place, down to the denormals. exp(-inf) is 0 and exp(0) is 1.
inline Floats exp(Floats x) {
  const bool extreme = bits_of(abs(x) > 87.0f);
  const Ints vanishes = x < -104.0f;
  if (extreme) x = min(splat(89.0f), vanishes ? Floats{} : x);
  // x = n ln 2 + r, with ln 2 in two parts. The low bits of `shifted` hold n + 127.
  const Floats magic = splat(0x1.8p23f + 127), shifted = fma(x, splat(1.44269504f), magic);
  const Floats n = shifted - magic;
  const Floats r = fma(n, splat(-1.42860677e-6f), fma(n, splat(-0x1.62e4p-1f), x)), square = r * r;
  const auto terms = [r](float even, float odd) { return fma(r, splat(1 / odd), splat(1 / even)); };
  const Floats series = fma(fma(terms(720, 5040), square, terms(24, 120)), square, terms(2, 6));
  const Floats growth = fma(series, square, r), scale = Floats(Words(shifted) << 23);
  if (!extreme) return fma(growth, scale, scale);
  const Words power = Words(shifted) - Words(magic) + 254, half = power >> 1;  // 2^n may not fit
  return vanishes ? Floats{} : (growth + 1.0f) * Floats(half << 23) * Floats((power - half) << 23);
}

// Within three units in the last place. log(0) is -inf.
inline Floats log(Floats x) {
  const Ints small = x < 0x1p-126f;
  const Words bits = Words(small ? x * 0x1p24f : x);
  const Ints power = Ints(bits - 0x3f3504f3) >> 23;  // leaves m between 1 / sqrt(2) and sqrt(2)
  const Floats m = Floats(bits - (Words(power) << 23)), n = to_floats(power - (small & 24));
  const Floats s = (m - 1.0f) / (m + 1.0f), square = s * s;  // log m = 2 atanh s
  Floats series = splat(2.0f / 9);
  for (float term : {2.0f / 7, 2.0f / 5, 2.0f / 3}) series = fma(series, square, splat(term));
  const Floats rest = fma(series, square * s, fma(n, splat(1.42860677e-6f), s + s));
  const Floats special = x == 0.0f ? splat(-kInfinity) : x < 0.0f ? splat(kNaN) : x;
  return ((x > 0.0f) & (x < kInfinity)) ? fma(n, splat(0x1.62e4p-1f), rest) : special;
}

}  // namespace lantern
