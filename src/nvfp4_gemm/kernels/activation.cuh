// The activation function between an expert's two GEMMs, fused into the epilogue of the first.
//
// Gated weights are interleaved: eight gate rows, then the up rows of the same eight channels, and so on. In every
// kernel a thread holds the accumulators of rows eight apart, so it has a channel's gate and up in its own registers.
//
// The common kinds share one short run of instructions, `apply`. The others take `apply_general`, a rolled loop that
// adds little to a kernel's size and compile time.
#pragma once
#include "integers.cuh"
#include "ptx/approximate.cuh"
#include "ptx/maximum.cuh"
#include "ptx/scheduling.cuh"
#include "ptx/warp.cuh"

constexpr u32 kGateRows = 8;

enum ActivationKind : u32 {
  kNoActivation,
  kSigmoidWeighted,  // g / (1 + 2^(linear g + cubic g^3)), which covers SiLU and tanh-GELU
  kSquaredRelu,
  kGelu,
  kSoftcapped,       // SiLU, with c tanh(x / c) in place of up, or of the gate outside the sigmoid
  kLimitsAfter = 8,  // added to a kind whose limit applies to the function's result
};

// The Hopper kernel's parameters have no room for a larger struct, so settings that exclude each other share a place.
struct Activation {
  u64 up_global_scales;  // one for each expert; zero if there is no gate
  ActivationKind kind;
  union {
    float limit, up_softcap;  // a softcap is zero for none
  };
  float linear;
  union {
    float cubic, gate_softcap;
  };
  float up_offset;
  u32 amax_stride;  // zero without `amax`
  u64 amax;         // a float32 for each expert, which Hopper's epilogue raises; zero if it is not wanted

  __device__ __forceinline__ u64 amax_of(u32 expert) const { return amax + u64(amax_stride) * expert; }

  __device__ __forceinline__ bool is_gated() const { return up_global_scales; }

  __device__ __forceinline__ bool is_general() const { return kind > kSquaredRelu; }

  // Returns the output column of a weight row that is a multiple of 16.
  __device__ __forceinline__ u32 channel_of(u32 row) const { return row >> is_gated(); }

  // Returns a copy that ptxas must keep in registers, and cannot load from the parameters again at every use. A whole
  // warp calls it.
  __device__ __forceinline__ Activation in_registers() const {
    const auto copy = [](float value) { return __uint_as_float(uniform(__float_as_uint(value))); };
    return {uniform(is_gated()), ActivationKind(uniform(kind)), copy(limit), linear, cubic, copy(up_offset)};
  }

  // Returns a copy whose kind and gate the compiler knows.
  __device__ __forceinline__ Activation as_gated_sigmoid() const {
    return {true, kSigmoidWeighted, limit, linear, cubic, up_offset};
  }

  __device__ __forceinline__ float capped(float value) const { return min_or_nan(value, limit); }

  __device__ __forceinline__ float exponent(float gate) const {
    return __fmul_rn(gate, __fmaf_rn(__fmul_rn(cubic, gate), gate, linear));
  }

  static __device__ __forceinline__ float sigmoid_of(float exponent) {
    return approximate_reciprocal(__fadd_rn(1.0f, approximate_exp2(exponent)));
  }

  __device__ __forceinline__ float weighted(float gate, float sigmoid) const {
    return __fmul_rn(gate, kind == kSquaredRelu ? fmaxf(gate, 0.0f) : sigmoid);
  }

  __device__ __forceinline__ float linear_half(float up) const {
    const float half = __fadd_rn(max_or_nan(capped(up), -limit), up_offset);
    return is_gated() ? half : 1.0f;
  }

  __device__ __forceinline__ float apply(float value) const {
    const float gate = capped(value);
    return weighted(gate, sigmoid_of(exponent(gate)));
  }

  // Without a gate, `up` plays no part.
  __device__ __forceinline__ float apply(float gate, float up) const { return __fmul_rn(apply(gate), linear_half(up)); }

  // The same for several values, one step at a time so that their latencies overlap. When ptxas is short of registers,
  // it would otherwise finish each value before it began the next.
  template <u32 kCount>
  __device__ __forceinline__ void apply(float (&gates)[kCount], float (&ups)[kCount]) const {
    float terms[kCount];
    in_lockstep<kCount>([&](u32 i) { gates[i] = pinned(capped(gates[i])); });
    in_lockstep<kCount>([&](u32 i) { terms[i] = pinned(exponent(gates[i])); });
    in_lockstep<kCount>([&](u32 i) {
      terms[i] = pinned(approximate_exp2(terms[i]));
      ups[i] = pinned(linear_half(ups[i]));
    });
    in_lockstep<kCount>([&](u32 i) { terms[i] = pinned(approximate_reciprocal(__fadd_rn(1.0f, terms[i]))); });
    in_lockstep<kCount>([&](u32 i) { gates[i] = pinned(__fmul_rn(weighted(gates[i], terms[i]), ups[i])); });
  }

  // Each four values are two of one row, then two of the row eight below it. With a gate, the first two get the
  // results. Registers cannot be indexed at run time, so the loop moves the values past its body.
  template <u32 kCount>
  __device__ __forceinline__ void apply_general(float* values) const {
#pragma unroll 1
    for (u32 done = 0; done < kCount; done += 4) {
      float2 upper{values[0], values[1]}, lower{values[2], values[3]};
#pragma unroll 1
      for (u32 row = is_gated(); row < 2; ++row) {
        const float2 results = kind == kSoftcapped ? softcapped(upper, lower) : limited(upper, lower);
        upper = is_gated() ? results : lower;
        lower = results;
      }
      const float four[] = {upper.x, upper.y, lower.x, lower.y};
#pragma unroll
      for (u32 i = 0; i < kCount; ++i) values[i] = i + 4 < kCount ? values[i + 4] : four[i % 4];
    }
  }

  // Two values share each branch, so that their latencies overlap.
  template <class Function>
  static __device__ __forceinline__ float2 each(float2 values, Function function) {
    return {function(values.x), function(values.y)};
  }

  // The relative error is at most 9 x 2^-24: 2 from the reciprocal, 5 from tanhf and 1 from each product. tanh.approx
  // would give 2^-11.
  static __device__ __forceinline__ float2 with_softcap(float2 values, float softcap) {
    if (softcap == 0.0f) return values;
    const float inverse = approximate_reciprocal(softcap);
    return each(values, [&](float value) { return __fmul_rn(softcap, tanhf(__fmul_rn(value, inverse))); });
  }

  __device__ __forceinline__ float2 softcapped(float2 gates, float2 ups) const {
    const float2 sigmoids = each(gates, [&](float gate) { return sigmoid_of(__fmul_rn(gate, linear)); });
    gates = with_softcap(gates, gate_softcap);
    ups = each(with_softcap(ups, up_softcap), [&](float up) { return __fadd_rn(up, up_offset); });
    return {__fmul_rn(__fmul_rn(gates.x, sigmoids.x), ups.x), __fmul_rn(__fmul_rn(gates.y, sigmoids.y), ups.y)};
  }

  __device__ __forceinline__ float2 limited(float2 gates, float2 ups) const {
    const u32 function = kind % kLimitsAfter;
    // `exponent` needs a finite gate, and the largest one is past every limit.
    const float gate_limit = kind & kLimitsAfter ? kLargestFloat : limit;
    gates = each(gates, [&](float gate) { return min_or_nan(gate, gate_limit); });
    if (function == kGelu) {
      // The weight is off by at most 4 x 2^-24, of which 2 come from erff and its argument.
      constexpr float kSqrtHalf = 0.70710678f;
      gates = each(gates, [](float g) { return __fmul_rn(g, __fmaf_rn(0.5f, erff(__fmul_rn(g, kSqrtHalf)), 0.5f)); });
    } else if (function == kSquaredRelu) {
      gates = each(gates, [](float g) { return __fmul_rn(max_or_nan(g, 0.0f), max_or_nan(g, 0.0f)); });
    } else {
      gates = each(gates, [&](float g) { return __fmul_rn(g, sigmoid_of(exponent(g))); });
    }
    return {__fmul_rn(capped(gates.x), linear_half(ups.x)), __fmul_rn(capped(gates.y), linear_half(ups.y))};
  }
};
