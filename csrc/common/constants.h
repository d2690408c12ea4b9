// Numbers that every back end shares with Python.
#pragma once

namespace lantern {

// lantern_kernels has the same numbers in cuda/arguments.py, rules.py and verdict.py.
// Only the CPU back end takes the last three dtypes.
enum Dtype { kFloat32, kBFloat16, kFloat16, kInt32, kInt64, kFloat64, kBool, kInt16 };
enum RuleKind { kExact, kLantern, kLanternPP, kBoundedTV };
enum Status { kOk, kBadParameter, kBadTree, kBadToken, kBadLogits };

constexpr int kMaxNodes = 256;

// The same as in reference/noise.py, which explains them.
constexpr float kMostNoise = 33.3f;
constexpr float kCeilingAtZero = 104.666f;
constexpr float kCeilingSlope = -0.69314718f * 0x1p-23f;

// The same as in reference/masks.py, which explains them.
constexpr float kMaskGap = 1000;
constexpr float kLowestHalf = -65504.0f;
constexpr float kLowestBFloat16 = -0x1.fep127f;

}  // namespace lantern
