// What the bindings hand to the kernels: raw pointers, strides and numbers.
#pragma once

#include <cstdint>

#include "constants.h"

namespace lantern {

// A tensor of up to three dimensions. Without data it is absent, or `number` for every request.
struct View {
  const char* data;
  int64_t stride[3];  // in elements
  int dtype;
  float number;
};

// Logits [B,R,V], of which the kernels read `width` columns from `first`. Below, a "column" is a
// token less `first`.
struct Logits {
  View cond, uncond;
  View cfg_scale, temperature, top_k, top_p;  // [B]
  int batch, rows, first, width;
};

struct Rule {
  View table;                 // [codes,k]; row j and entry j mean column j + shift
  View value;                 // [B]: delta or the ratio
  int kind, k, codes, shift;  // a shift is at most 2^30 either way
};

struct VerifyParams {
  Logits logits;
  Rule rule;
  View tokens, parents, uniforms;  // [B,N]
  View draft_probs;                // [B,N,V]
  int max_depth, max_children;
  int64_t* out;  // tokens [B,N], nodes [B,N], length [B], relaxed [B], status [B]
  // B * (2 N + 1) words of any contents for a block per node, or null for a block per request.
  unsigned long long* scratch;
  float* spent;  // [B,N], or null unless the rule is BoundedTV
};

struct DistributionParams {
  Logits logits;
  int vocabulary;
  float* out;  // [B,R,vocabulary]
};

struct AggregateParams {
  View probs, tokens;  // [B,R,V] and [B,R,M]
  Rule rule;
  int batch, rows, width, candidates;
  float* mass;  // [B,R,M]
  int64_t* count;
};

// The best k tokens of each row under shared noise.
struct Kept {
  View seeds, positions;  // [B], and [B,R] or the root's [B]
  int k;                  // at most 32
  int64_t* tokens;        // [B,R,k]
  float* scores;
};

struct NoisyTopKParams {
  Logits logits;
  Kept kept;
};

// No rule, uniforms or draft_probs. The scratch is B * (N + 1) words, and is needed unless k is 0.
struct NoisyVerifyParams : VerifyParams {
  Kept kept;
};

struct Place {
  int device;
  void* stream;
};

// Each returns null or CUDA's description of the error. None allocates or synchronises.
const char* probe(int device);
const char* verify(const VerifyParams& params, Place place);
const char* distribution(const DistributionParams& params, Place place);
const char* aggregate(const AggregateParams& params, Place place);
const char* noisy_top_k(const NoisyTopKParams& params, Place place);
const char* verify_with_noise(const NoisyVerifyParams& params, Place place);

}  // namespace lantern
