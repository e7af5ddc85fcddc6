// Rounds 16-bit activations to E4M3, with a float32 scale for each row: the smallest power of two that brings the row
// within 448. A row that is not finite gets a NaN scale.
//
// A row is padded with zeros to a multiple of 128 k. Each 128 are written in the order in which fp8/weights.cuh makes
// the weights. A thread writes 16 bytes at a time, which are four values from each 32.
//
// Macros: THREADS, TABLE_BYTES.
#include "hopper/fp8/params.cuh"
#include "live_rows.cuh"
#include "moe/elements.cuh"
#include "ptx/maximum.cuh"
#include "unit_search.cuh"

constexpr u32 kWarps = THREADS / 32, kBatchWords = 4;

// A word is 16 bytes of the result. A team keeps one batch of them in registers, and reads a longer row twice.
class Batch {
 public:
  __device__ __forceinline__ void load(u64 row, u32 k, u32 first_word, u32 team_threads) {
#pragma unroll
    for (u32 i = 0; i < 4 * kBatchWords; ++i) {
      const u32 word = first_word + i / 4 * team_threads, first_k = word / 8 * 128 + i % 4 * 32 + word % 8 * 4;
      fours_[i] = first_k < k ? *global_pointer<const uint2>(row + 2 * u64(first_k)) : uint2{};
    }
  }

  __device__ __forceinline__ float amax(ElementType type) const {
    float largest = 0.0f;
#pragma unroll
    for (u32 i = 0; i < 4 * kBatchWords; i += 2) {
      float values[kVecValues];
      widen(i, type, values);
#pragma unroll
      for (const float value : values) largest = max_or_nan(largest, fabsf(value));
    }
    return largest;
  }

  __device__ __forceinline__ uint4 rounded(u32 word, ElementType type, float factor) const {
    float v[2 * kVecValues];
    widen(4 * word, type, v);
    widen(4 * word + 2, type, v + kVecValues);
#pragma unroll
    for (float& value : v) value = __fmul_rn(value, factor);
    return {pack_e4m3(v[0], v[2], v[1], v[3]), pack_e4m3(v[4], v[6], v[5], v[7]), pack_e4m3(v[10], v[8], v[11], v[9]),
            pack_e4m3(v[14], v[12], v[15], v[13])};
  }

 private:
  __device__ __forceinline__ void widen(u32 i, ElementType type, float* eight) const {
    widen_vec({fours_[i].x, fours_[i].y, fours_[i + 1].x, fours_[i + 1].y}, type, eight);
  }

  uint2 fours_[4 * kBatchWords];
};

// Returns the scale's exponent field. 448 is 1.75 x 2^8, so a mantissa above 0.75 carries into the exponent.
__device__ __forceinline__ u32 scale_exponent(u32 amax_bits) { return max((amax_bits + 0x1FFFFF) >> 23, 9) - 8; }

extern "C" __global__ void __launch_bounds__(THREADS)
    fp8_quantize_rows(const __grid_constant__ Arguments<Problem, TABLE_BYTES> arguments) {
  __shared__ u32 warp_amax[kWarps];
  const Problem& problem = arguments.problem;
  // The wait comes first, so that the GEMM can rely on its sizes and weights being final as soon as it starts.
  pdl_wait();
  pdl_launch_dependents();

  const u32 team_threads = 32 << problem.team_shift, thread = threadIdx.x & team_threads - 1;
  const u32 teams = kWarps >> problem.team_shift, batch_words = kBatchWords * team_threads;
  LiveRows live{0, problem.units};
  if (problem.form == kOffsets) live = live_rows(problem);
#pragma unroll 1
  for (u32 unit = live.first + blockIdx.x * teams + (warp_index() >> problem.team_shift); unit < live.end;
       unit += gridDim.x * teams) {
    const Group& record = problem.record(find_group(problem, unit));
    const u32 row = unit - record.first_unit, matrix = problem.form == kCounts ? row / record.tokens : 0;
    const u32 token = row - matrix * record.tokens;
    if (token >= (problem.form == kCounts ? problem.size(matrix, record.tokens) : record.tokens)) continue;
    const u64 source = record.activations + problem.expert_strides.activations * matrix +
                       record.activation_stride * (problem.source_rows ? global_pointer<u32>(problem.source_rows)[token] : token);
    const u32 words = ceil_div(record.k, 128) * 8, batches = ceil_div(words, batch_words);

    Batch batch;
    float amax = 0.0f;
#pragma unroll 1
    for (u32 index = batches; index--;) {
      batch.load(source, record.k, index * batch_words + thread, team_threads);
      amax = max_or_nan(amax, batch.amax(problem.type));
    }
    // Magnitudes compare as their bits do, and NaN is the largest.
    u32 bits = __reduce_max_sync(kAllLanes, __float_as_uint(amax) & 0x7FFFFFFF);
    if (problem.team_shift) {
      __syncthreads();
      if (lane_index() == 0) warp_amax[threadIdx.x / 32] = bits;
      __syncthreads();
#pragma unroll
      for (const u32 each : warp_amax) bits = max(bits, each);
    }
    const u32 exponent = scale_exponent(bits);
    if (thread == 0) global_pointer<u32>(record.activation_scales)[row] = bits < 0x7F800000 ? exponent << 23 : 0x7FFFFFFF;

    uint4* out = global_pointer<uint4>(record.out) + u64(row) * words;
#pragma unroll 1
    for (u32 index = 0; index < batches; ++index) {
      const u32 first_word = index * batch_words + thread;
      if (index) batch.load(source, record.k, first_word, team_threads);
#pragma unroll
      for (u32 i = 0, word = first_word; i < kBatchWords; ++i, word += team_threads)
        if (word < words) out[word] = batch.rounded(i, problem.type, __uint_as_float(254 - exponent << 23));
    }
    __syncwarp();
  }
}
