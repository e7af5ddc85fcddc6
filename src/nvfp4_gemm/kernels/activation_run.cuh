// Decodes NVFP4 activations to float16, exactly, for kernels that multiply 16-bit values.
//
// The output is one matrix with rows of 64 k. Each group has 64 k of all its tokens, then the next 64 k,
// so groups of different K share it and one tensor map. Values past K are zero.
// The work is cut into units of some tokens by some slabs, which the host numbers group by group.
#pragma once
#include "decode.cuh"
#include "problem.cuh"
#include "unit_search.cuh"

constexpr u32 kSlabWords = kSlabK / 8;

// One thread's part of a unit: the same word of each slab, for one token. Eight threads share a token.
template <u32 kUnitTokens>
class ActivationRun {
 public:
  // Whole warps construct it. That reads the table, and no array.
  __device__ __forceinline__ ActivationRun(const Problem& problem, u32 unit, u32 unit_slabs) {
    const u32 records = problem.form == kListed ? problem.group_count : 1;
    const Group& record =
        problem.record(find_entry(records, unit, [&](u32 group) { return problem.record(group).first_unit; }));
    const u32 slabs = ceil_div(record.k, kSlabK), word = threadIdx.x % kSlabWords;
    const u32 k_units = ceil_div(slabs, unit_slabs), token_units = ceil_div(record.tokens, kUnitTokens);
    const u32 index = unit - record.first_unit, band = index / k_units;
    const u32 first_slab = (index - band * k_units) * unit_slabs, first_word = first_slab * kSlabWords + word;
    matrix_ = problem.form == kCounts ? band / token_units : 0;
    token_ = (band - matrix_ * token_units) * kUnitTokens + threadIdx.x / kSlabWords % kUnitTokens;
    tokens_ = record.tokens;
    slabs_ = min(unit_slabs, slabs - first_slab);
    real_slabs_ = min(slabs_, ceil_div(max(record.k / 8, first_word) - first_word, kSlabWords));

    const ExpertStrides& strides = problem.expert_strides;
    data_ = record.activations + strides.activations * matrix_ + record.activation_stride * token_ + 4 * first_word;
    const bool is_blocked = record.activation_scale_stride == kBlockedScales;
    scale_step_ = is_blocked ? kAtomBytes : kSlabK / kScaleK;
    scales_ = record.activation_scales + strides.activation_scales * matrix_ +
              (is_blocked ? blocked_scale_offset(token_, first_word / 2, slabs)
                          : record.activation_scale_stride * token_ + first_word / 2);
    out_ = problem.decoded +
           ((record.first_decoded_row + u64(matrix_ * slabs + first_slab) * tokens_ + token_) * kSlabWords + word) * 16;
  }

  __device__ __forceinline__ bool has_token(const Problem& problem) const {
    return token_ < (problem.form == kCounts ? problem.size(matrix_, tokens_) : tokens_);
  }

  // Brings the whole run into L2, so that `decode` waits for memory once and not at every step.
  __device__ __forceinline__ void prefetch() const {
#pragma unroll 1
    for (u32 slab = threadIdx.x % kSlabWords; slab < real_slabs_; slab += kSlabWords) {
      prefetch_to_l2(data_ + slab * (kSlabK / 2));
      prefetch_to_l2(scales_ + slab * scale_step_);
    }
  }

  __device__ __forceinline__ u32 slabs() const { return slabs_; }

  template <u32 kSlabs>
  __device__ __forceinline__ void decode(u32 first) const {
    u32 codes[kSlabs], scale_bytes[kSlabs];
    const u32* data = global_pointer<const u32>(data_) + first * kSlabWords;
    const u8* scales = global_pointer<const u8>(scales_) + first * scale_step_;
#pragma unroll
    for (u32 i = 0; i < kSlabs; ++i) {
      codes[i] = first + i < real_slabs_ ? data[i * kSlabWords] : 0;
      scale_bytes[i] = first + i < real_slabs_ ? scales[i * scale_step_] : 0;
    }
    const u64 slab_bytes = u64(tokens_) * (2 * kSlabK);
    u64 out = out_ + first * slab_bytes;
#pragma unroll
    for (u32 i = 0; i < kSlabs; ++i, out += slab_bytes) {
      const u32 scale = repeat_half<0>(Float16Decoder::scales(scale_bytes[i]));
      const auto restore = [&](u32 pair) {
        return multiply_float16(multiply_float16(pair, scale), Float16Decoder::kShrinkPair);
      };
      const uint4 pairs = Float16Decoder::packed_values(codes[i]);
      store_global_if(first + i < slabs_, out,
                      {restore(pairs.x), restore(pairs.y), restore(pairs.z), restore(pairs.w)});
    }
  }

 private:
  u64 data_, scales_, out_;
  u32 scale_step_, matrix_, token_, tokens_;
  u32 slabs_, real_slabs_;  // in the last slab, this thread's word may lie past K
};
