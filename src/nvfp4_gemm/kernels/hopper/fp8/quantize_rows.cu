// Rounds 16-bit activations to E4M3, with a float32 scale for each row: the smallest power of two that brings the row
// within 448. A row that is not finite gets a NaN scale.
//
// A row is padded with zeros to a multiple of 128 k. Each 128 are written in the order in which fp8/weights.cuh makes
// the weights. A thread writes 16 bytes at a time, which are four values from each 32.
//
// Macros: THREADS, WARP_K, TABLE_BYTES.
#include "hopper/fp8/params.cuh"
#include "live_rows.cuh"
#include "moe/elements.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/maximum.cuh"
#include "unit_search.cuh"

constexpr u32 kWarps = THREADS / 32, kSpanK = WARP_K, kSpanVecs = kSpanK / kVecValues;

// A warp's span of a row, in shared memory. Loads into registers would be limited by the little L1 that a GEMM leaves.
class Span {
 public:
  __device__ __forceinline__ Span(uint4* buffer, ElementType type) : buffer_(buffer), type_(type) {}

  // `k_left` counts from the start of the span.
  __device__ __forceinline__ void load(u64 source, i32 k_left) {
    vecs_ = round_up(min(max(k_left, 0), i32(kSpanK)), 128) / kVecValues;
    __syncwarp();
#pragma unroll
    for (u32 i = 0, vec = lane_index(); i < kSpanVecs / 32; ++i, vec += 32)
      if (vec < vecs_)
        cp_async_16_zfill(shared_address(buffer_ + vec), source + 16 * vec, i32(vec * kVecValues) < k_left);
    cp_async_commit();
    cp_async_wait<0>();
    __syncwarp();
  }

  __device__ __forceinline__ float amax() const {
    float largest = 0.0f;
#pragma unroll 2
    for (u32 vec = lane_index(); vec < vecs_; vec += 32) {
      float values[kVecValues];
      widen_vec(buffer_[vec], type_, values);
#pragma unroll
      for (const float value : values) largest = max_or_nan(largest, fabsf(value));
    }
    return largest;
  }

  __device__ __forceinline__ void store(uint4* out, float factor) const {
#pragma unroll 1
    for (u32 word = lane_index(); word < vecs_ / 2; word += 32) {
      uint4 rounded;
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        const uint2* fours = reinterpret_cast<const uint2*>(buffer_) + word / 8 * 32 + half * 16 + (word % 8 ^ half);
        float v[kVecValues];
        widen_vec({fours[0].x, fours[0].y, fours[8].x, fours[8].y}, type_, v);
#pragma unroll
        for (float& value : v) value = __fmul_rn(value, factor);
        (half ? rounded.z : rounded.x) = pack_e4m3(v[0], v[2], v[1], v[3]);
        (half ? rounded.w : rounded.y) = pack_e4m3(v[4], v[6], v[5], v[7]);
      }
      out[word] = rounded;
    }
  }

 private:
  uint4* const buffer_;
  const ElementType type_;
  u32 vecs_ = 0;
};

// Returns the scale's exponent field. 448 is 1.75 x 2^8, so a mantissa above 0.75 carries into the exponent.
__device__ __forceinline__ u32 scale_exponent(u32 amax_bits) { return max((amax_bits + 0x1FFFFF) >> 23, 9) - 8; }

extern "C" __global__ void __launch_bounds__(THREADS)
    fp8_quantize_rows(const __grid_constant__ Arguments<Problem, TABLE_BYTES> arguments) {
  __shared__ uint4 spans[kWarps][kSpanVecs];
  __shared__ u32 warp_amax[kWarps];
  const Problem& problem = arguments.problem;
  // The wait comes first, so that the GEMM can rely on its sizes and weights being final as soon as it starts.
  pdl_wait();
  pdl_launch_dependents();

  const u32 warp = warp_index(), member = warp & (1 << problem.team_shift) - 1, teams = kWarps >> problem.team_shift;
  Span span(spans[warp], problem.type);
  LiveRows live{0, problem.units};
  if (problem.form == kOffsets) live = live_rows(problem);
#pragma unroll 1
  for (u32 unit = live.first + blockIdx.x * teams + (warp >> problem.team_shift); unit < live.end;
       unit += gridDim.x * teams) {
    const Group& record = problem.record(find_group(problem, unit));
    const u32 row = unit - record.first_unit, matrix = problem.form == kCounts ? row / record.tokens : 0;
    const u32 token = row - matrix * record.tokens;
    if (token >= (problem.form == kCounts ? problem.size(matrix, record.tokens) : record.tokens)) continue;
    const u64 source =
        record.activations + problem.expert_strides.activations * matrix +
        record.activation_stride * (problem.source_rows ? global_pointer<u32>(problem.source_rows)[token] : token);
    const auto load = [&](u32 first_k) { span.load(source + 2 * u64(first_k), record.k - first_k); };

    // The warp's first span stays in shared memory, and any others are read twice.
    float amax = 0.0f;
#pragma unroll 1
    for (u32 turn = max(ceil_div(record.k, kSpanK << problem.team_shift), 1); turn--;) {
      load(((turn << problem.team_shift) + member) * kSpanK);
      amax = max_or_nan(amax, span.amax());
    }
    __syncwarp();
    // Magnitudes compare as their bits do, and NaN is the largest.
    u32 bits = __reduce_max_sync(kAllLanes, __float_as_uint(amax) & 0x7FFFFFFF);
    if (problem.team_shift) {
      __syncthreads();
      if (lane_index() == 0) warp_amax[warp] = bits;
      __syncthreads();
#pragma unroll
      for (const u32 each : warp_amax) bits = max(bits, each);
    }
    const u32 exponent = scale_exponent(bits);
    if (member == 0 && lane_index() == 0)
      global_pointer<u32>(record.activation_scales)[row] = bits < 0x7F800000 ? exponent << 23 : 0x7FFFFFFF;

    uint4* out = global_pointer<uint4>(record.out + u64(row) * round_up(record.k, 128));
#pragma unroll 1
    for (u32 first_k = member * kSpanK; first_k < record.k; first_k += kSpanK << problem.team_shift) {
      if (first_k != member * kSpanK) load(first_k);
      span.store(out + first_k / 16, __uint_as_float(254 - exponent << 23));
    }
    __syncwarp();
  }
}
