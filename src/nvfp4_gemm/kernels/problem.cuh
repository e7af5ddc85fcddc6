// What the host tells every GEMM kernel. planning/records.py packs these structs.
//
// The product is [M, K] activations times [N, K] weights, and M is called tokens. All kernels use swap-AB: the weights
// are the MMA's A operand and the tokens its B operand, whose size can be as small as an expert's few tokens.
#pragma once
#include "activation.cuh"
#include "formats.cuh"
#include "ptx/cache_hints.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

enum ElementType : u32 { kFloat16, kBfloat16, kFloat32 };

enum Form : u32 {
  kListed,   // one record for each group, with its own sizes
  kOffsets,  // one record; expert e has the tokens from sizes[e] up to sizes[e + 1]
  kCounts,   // one record; expert e has the first sizes[e] tokens of its own matrix
};

// A float32 factor: either a value that the host knew, or the address of one for each expert.
struct Scalar {
  u64 address;
  float value;
  i32 expert_stride;

  __device__ __forceinline__ float load(u32 expert) const {
    return address ? *global_pointer<const float>(address + i64(expert_stride) * expert) : value;
  }
};

// The record of one group, or in the stacked forms of all experts. Strides count bytes.
struct alignas(16) Group {
  u32 tokens, n, k;
  u32 first_unit;             // of work that the host numbers across groups, such as dequantizing activations
  u32 first_dequantized_row;  // in `DequantParams::out`
  u32 weight_map, activation_map;
  u32 bias_type;
  u64 weights, weight_scales;
  i64 weight_stride;  // of raw weights, for kernels that read them without a tensor map
  u64 activations, activation_scales;
  i64 activation_stride;
  i64 activation_scale_stride;  // kBlockedScales for the blocked layout
  u64 out;
  i64 out_token_stride, out_n_stride;
  u64 bias;
  i64 bias_stride;
  Scalar alpha, activation_global, weight_global;
};

constexpr i64 kBlockedScales = -(1ll << 62);

// Bytes from one expert to the next. Zero where the experts share a matrix, and in the listed form.
struct ExpertStrides {
  i64 weights, weight_scales, activations, activation_scales, out, bias;
};

// Where the groups and their sizes are. Each kernel derives a `Problem` from this in its params.cuh, and adds the
// `expert_strides`, `out_type` and `activation` that the shared epilogue reads, and whatever else it needs.
// Every 64-byte line of the parameters costs a cache miss, so all that a scheduler reads should lie in the first.
template <class Problem>
struct ProblemBase {
  u64 table;  // tensor maps, then groups; zero if the table follows the Problem in the parameters
  u64 sizes;
  i64 size_stride;
  u32 map_count, group_count;
  Form form;
  u32 is_settled;  // the sizes and the weights were final before the previous kernel began

  __device__ __forceinline__ const TensorMap* maps() const {
    return reinterpret_cast<const TensorMap*>(table ? table : u64(static_cast<const Problem*>(this) + 1));
  }
  __device__ __forceinline__ const Group& record(u32 group) const {
    return reinterpret_cast<const Group*>(maps() + map_count)[form == kListed ? group : 0];
  }
  __device__ __forceinline__ u32 records() const { return form == kListed ? group_count : 1; }
  __device__ __forceinline__ u32 expert(u32 group) const { return form == kListed ? 0 : group; }
  __device__ __forceinline__ u32 matrix(u32 group) const { return form == kCounts ? group : 0; }  // of activations

  // Returns where the scales of FP8 activations start, which are one for each row.
  __device__ __forceinline__ const float* row_scales(u32 group) const {
    return global_pointer<const float>(record(group).activation_scales) + u64(matrix(group)) * record(group).tokens;
  }

  // Reads an offset or a count. It is clamped, so that no content of `sizes` leads outside the arrays.
  __device__ __forceinline__ u32 size(u32 index, u32 most) const {
    return min(u32(max(*global_pointer<const i32>(sizes + size_stride * index), 0)), most);
  }
};

template <class Problem, u32 kTableBytes>
struct Arguments {
  Problem problem;
  u8 table[kTableBytes];
};

// The whole CTA may call this before the PDL wait. Every write goes through L2, so the prefetch cannot make a later
// load stale.
template <class Problem>
__device__ __forceinline__ void prefetch_sizes(const Problem& problem) {
  if (problem.sizes && 8 * threadIdx.x < problem.group_count)
    prefetch_to_l2(problem.sizes + problem.size_stride * (8 * threadIdx.x));
}

// Does the PDL wait only if the previous kernel may have written the sizes or the table. Sizes that are settled need no
// wait, but L1 may still hold older ones.
template <class Problem>
__device__ __forceinline__ void wait_for_sizes(const Problem& problem) {
  if (problem.table || (problem.sizes && !problem.is_settled))
    pdl_wait();
  else if (problem.sizes)
    invalidate_l1();
}

// The tokens and sizes of one group.
struct Extent {
  u32 first_token, tokens, n, k;
};

template <class Problem>
__device__ __forceinline__ Extent load_extent(const Problem& problem, u32 group) {
  const uint4 sizes = *reinterpret_cast<const uint4*>(&problem.record(group));
  Extent extent{0, sizes.x, sizes.y, sizes.z};
  if (problem.form == kOffsets) {
    extent.first_token = problem.size(group, sizes.x);
    extent.tokens = max(problem.size(group + 1, sizes.x), extent.first_token) - extent.first_token;
  } else if (problem.form == kCounts) {
    extent.tokens = problem.size(group, sizes.x);
  }
  return extent;
}
