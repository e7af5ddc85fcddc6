// Rounds 16-bit activations to E4M3, with a float32 scale for each row: the smallest power of two that brings the row
// within 448. A row that is not finite gets a NaN scale.
//
// A row is padded with zeros to a multiple of 128 k. Each 128 are written in the order in which fp8/weights.cuh makes
// the weights. A thread writes 16 bytes at a time, which are four values from each 32.
#pragma once
#include "activation_dequantizer.cuh"
#include "moe/elements.cuh"
#include "ptx/maximum.cuh"
#include "ptx/tma.cuh"

// Returns the scale's exponent field. 448 is 1.75 x 2^8, so a mantissa above 0.75 carries into the exponent.
__device__ __forceinline__ u32 scale_exponent(u32 amax_bits) { return max((amax_bits + 0x1FFFFF) >> 23, 9) - 8; }

// One row. A group's rows start `first_dequantized_row` times 128 bytes into the output, and their scales are its
// `activation_scales`.
template <class Problem>
class RowUnit {
 public:
  static constexpr u32 kTokens = 1;

  __device__ __forceinline__ RowUnit(const Problem& problem, const Group& record, u32 unit, u8* = nullptr)
      : k_(record.k), type_(problem.activation_type) {
    const UnitPlace place = place_of_unit<kTokens>(problem, record, unit);
    const u32 row = unit - record.first_unit;
    source_ = record.activations + problem.expert_strides.activations * place.matrix +
              record.activation_stride * problem.source_row(place.first_token);
    out_ = problem.dequant.out + u64(record.first_dequantized_row) * kPaddedK + u64(row) * round_up(k_, kPaddedK);
    scale_ = global_pointer<u32>(record.activation_scales) + row;
  }

  // These two are for one warp, and take what `DequantUnit`'s do.
  template <u32, class IsDue, class HasStarted>
  __device__ __forceinline__ void convert(IsDue is_due, HasStarted) const {
    prefetch();
    pdl_wait();
    if (is_due()) round<8, 4>(lane_index(), 32, [](u32 amax) { return amax; });
  }

  __device__ __forceinline__ void convert_in_few_registers() const {
    round<4, 1>(lane_index(), 32, [](u32 amax) { return amax; });
  }

  __device__ __forceinline__ void prefetch() const {
    if (k_ && elect_one()) tma_prefetch_1d(source_, 2 * min(k_, kMostPrefetchedK));
    __syncwarp();
  }

  // Whole warps share the row, and `team_max` returns the largest of their values. A thread holds `kWords` words of the
  // result at a time. If that is not the whole row, it first finds the amax, with `kVecs` loads in flight.
  template <u32 kVecs, u32 kWords, class TeamMax>
  __device__ __forceinline__ void round(u32 thread, u32 threads, TeamMax team_max) const {
    const u32 step = threads * kWords * kWordK;
    u32 first = (thread / 32 * 4 * kWords + thread % 32 / 8) * kPaddedK;
    const bool is_read_once = kWords > 1 && k_ <= step;
    u32 pair = is_read_once ? 0 : find_amax<kVecs>(thread, threads);
    Words<kWords> words;
    if (kWords > 1) words = load<kWords>(first);
    if (is_read_once) {
#pragma unroll
      for (u32 i = 0; i < 4 * kWords; ++i) pair = with_magnitudes(pair, words.fours[i]);
    }
    const u32 half = team_max(__reduce_max_sync(kAllLanes, max(pair >> 16, pair & 0xFFFF)));
    const u32 amax = __float_as_uint(type_ == kFloat16 ? widen_float16(half) : widen_bfloat16(half));
    const u32 exponent = scale_exponent(amax);
    if (thread == 0) *scale_ = amax < 0x7F800000 ? exponent << 23 : 0x7FFFFFFF;
#pragma unroll 1
    for (bool is_loaded = kWords > 1; first < k_; first += step, is_loaded = false) {
      if (!is_loaded) words = load<kWords>(first);
      store(words, first, __uint_as_float(254 - exponent << 23));
    }
    __syncwarp();
  }

 private:
  static constexpr u32 kWordK = 16, kPaddedK = 128, kMostPrefetchedK = 16384;

  template <u32 kWords>
  struct Words {
    uint2 fours[4 * kWords];
  };

  // Each half keeps the largest magnitude's 16 bits. Magnitudes compare as their bits do, and NaN is the largest.
  static __device__ __forceinline__ u32 with_magnitudes(u32 pair, uint2 four) {
    return max_u16x2(max_u16x2(pair, four.x & 0x7FFF7FFF), four.y & 0x7FFF7FFF);
  }

  template <u32 kVecs>
  __device__ __forceinline__ u32 find_amax(u32 thread, u32 threads) const {
    u32 pair = 0;
#pragma unroll 1
    for (u32 first = (thread / 32 * 32 * kVecs + thread % 32) * kVecValues; first < k_;
         first += threads * kVecs * kVecValues) {
      uint4 vecs[kVecs];
#pragma unroll
      for (u32 i = 0, offset = 0; i < kVecs; ++i, offset += 32 * kVecValues)
        vecs[i] = ld_global_v4_if(offset < k_ - first, source_ + 2 * u64(first) + 2 * offset);
#pragma unroll
      for (const auto [x, y, z, w] : vecs) pair = with_magnitudes(with_magnitudes(pair, {x, y}), {z, w});
    }
    __syncwarp();
    return pair;
  }

  // Eight lanes share the 128 k from `first` on, and a thread's words lie 512 k apart.
  template <u32 kWords>
  __device__ __forceinline__ Words<kWords> load(u32 first) const {
    Words<kWords> words;
#pragma unroll
    for (u32 i = 0; i < 4 * kWords; ++i) {
      const u32 own = first + (lane_index() % 8 ^ i % 4 / 2) * 4, offset = i / 4 * 32 * kWordK + i % 4 * 32;
      words.fours[i] = ld_global_v2_if(own + offset < k_, source_ + 2 * u64(own) + 2 * offset);
    }
    return words;
  }

  template <u32 kWords>
  __device__ __forceinline__ void store(const Words<kWords>& words, u32 first, float factor) const {
#pragma unroll
    for (u32 word = 0, offset = 0; word < kWords; ++word, offset += 32 * kWordK) {
      u32 rounded[4];
#pragma unroll
      for (u32 i = 0; i < 4; i += 2) {
        const uint2 low = words.fours[4 * word + i], high = words.fours[4 * word + i + 1];
        float v[kVecValues];
        widen_vec({low.x, low.y, high.x, high.y}, type_, v);
#pragma unroll
        for (float& value : v) value = __fmul_rn(value, factor);
        rounded[i] = pack_e4m3(v[0], v[2], v[1], v[3]);
        rounded[i + 1] = pack_e4m3(v[4], v[6], v[5], v[7]);
      }
      store_global_if(first + offset < k_, out_ + first + lane_index() % 8 * kWordK + offset,
                      {rounded[0], rounded[1], rounded[2], rounded[3]});
    }
  }

  const u32 k_;
  const ElementType type_;
  u64 source_, out_;
  u32* scale_;
};
