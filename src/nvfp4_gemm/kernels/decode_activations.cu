// Decodes every group's NVFP4 activations to float16, exactly, for kernels that multiply 16-bit values.
//
// The output is one matrix with rows of 64 k. Each group has 64 k of all its tokens, then the next 64 k,
// so groups of different K share it and one tensor map. Values past K are zero.
// A CTA decodes UNIT_TOKENS x UNIT_SLABS slabs. Macros: those two, and TABLE_BYTES.
#include "decode.cuh"
#include "problem.cuh"
#include "unit_search.cuh"

constexpr u32 kSlabWords = kSlabK / 8;

extern "C" __global__ void __maxnreg__(32)
    decode_activations(const __grid_constant__ Arguments<TABLE_BYTES> arguments) {
  const Problem& problem = arguments.problem;
  if (problem.table) wait_for_previous_kernel();  // which may have written it
  const u32 records = problem.form == kListed ? problem.group_count : 1;
  const Group& record = problem.record(
      find_entry(records, blockIdx.x, [&](u32 group) { return problem.record(group).first_decode_unit; }));

  const u32 slabs = ceil_div(record.k, kSlabK), words = record.k / 8, tokens = record.tokens;
  const u32 k_units = ceil_div(slabs, UNIT_SLABS), token_units = ceil_div(tokens, UNIT_TOKENS);
  const u32 unit = blockIdx.x - record.first_decode_unit;
  const u32 first_slab = unit % k_units * UNIT_SLABS;
  const u32 matrix = unit / k_units / token_units;
  const u32 token = unit / k_units % token_units * UNIT_TOKENS + threadIdx.x / kSlabWords;
  const u32 word = threadIdx.x % kSlabWords, first_word = first_slab * kSlabWords + word;

  const u32* data = global_pointer<const u32>(record.activations + problem.expert_strides.activations * matrix +
                                              record.activation_stride * token) +
                    first_word;
  const bool is_blocked = record.activation_scale_stride == kBlockedScales;
  const u32 scale_step = is_blocked ? kAtomBytes : kSlabK / kScaleK;
  const u8* scales = global_pointer<const u8>(record.activation_scales +
                                              problem.expert_strides.activation_scales * matrix) +
                     (is_blocked ? i64(blocked_scale_offset(token, first_word / 2, slabs))
                                 : record.activation_scale_stride * token + first_word / 2);
  uint4* out = global_pointer<uint4>(problem.decoded) + word +
               (record.first_decoded_row + u64(matrix * slabs + first_slab) * tokens + token) * kSlabWords;

  // In this order: the GEMM takes its own start as proof that everything before this kernel has ended.
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (token >= (problem.form == kCounts ? problem.size(matrix, tokens) : tokens)) return;

  u32 codes[UNIT_SLABS], scale_bytes[UNIT_SLABS];
#pragma unroll
  for (u32 slab = 0; slab < UNIT_SLABS; ++slab) {
    const bool is_real = first_word + slab * kSlabWords < words;
    codes[slab] = is_real ? data[slab * kSlabWords] : 0;
    scale_bytes[slab] = is_real ? scales[slab * scale_step] : 0;
  }
#pragma unroll
  for (u32 slab = 0; slab < UNIT_SLABS; ++slab) {
    const u32 scale = repeat_half<0>(Float16Decoder::scales(scale_bytes[slab]));
    const auto restore = [&](u32 pair) {
      return multiply_float16(multiply_float16(pair, scale), Float16Decoder::kShrinkPair);
    };
    const uint4 pairs = Float16Decoder::packed_values(codes[slab]);
    if (first_slab + slab < slabs)
      out[u64(slab) * tokens * kSlabWords] = {restore(pairs.x), restore(pairs.y), restore(pairs.z), restore(pairs.w)};
  }
}
