// A warp's unit of the work of dequantizing NVFP4 activations into scratch memory. The units and the output's layout
// are those of activation_dequantizer.cuh, but k is in the order of token_blocks.cuh, and is padded to pairs of
// k-tiles.
#pragma once
#include "hopper/params.cuh"
#include "hopper/token_blocks.cuh"

// Returns those fields of a unit's group that describe its activations. A whole warp calls it. Each lane loads one
// record, so that up to 32 groups cost a single trip to L2.
__device__ __forceinline__ Group activations_of_unit(const Problem& problem, u32 unit) {
  const u32 records = problem.records(), first = records > 32 ? find_group(problem, unit) : 0;
  const Group own = problem.record(min(first + lane_index(), records - 1));
  const u32 owner = 31 - __clz(__ballot_sync(kAllLanes, own.first_unit <= unit));
  Group found;
  found.tokens = __shfl_sync(kAllLanes, own.tokens, owner);
  found.k = __shfl_sync(kAllLanes, own.k, owner);
  found.first_unit = __shfl_sync(kAllLanes, own.first_unit, owner);
  found.first_dequantized_row = __shfl_sync(kAllLanes, own.first_dequantized_row, owner);
  found.activations = __shfl_sync(kAllLanes, own.activations, owner);
  found.activation_scales = __shfl_sync(kAllLanes, own.activation_scales, owner);
  found.activation_stride = __shfl_sync(kAllLanes, own.activation_stride, owner);
  found.activation_scale_stride = __shfl_sync(kAllLanes, own.activation_scale_stride, owner);
  return found;
}

constexpr u32 kBounceRowBytes = 2 * kTileK + 16;  // the padding puts eight tokens in different banks
constexpr u32 kBounceBytes = kWarpTokens * kBounceRowBytes;

class DequantUnit {
 public:
  static constexpr u32 kTokens = DEQUANT_UNIT_TOKENS;
  static_assert(kTokens == kWarpTokens);

  // This reads no operand, so it may come before the PDL wait. `bounce` is `kBounceBytes` of shared memory.
  __device__ __forceinline__ DequantUnit(const Problem& problem, const Group& record, u32 unit, u8* bounce)
      : problem_(problem),
        place_(place_of_unit<kTokens>(problem, record, unit)),
        tokens_(record.tokens),
        k_tiles_(2 * ceil_div(record.k, kPairK)),
        bounce_(shared_address(bounce)),
        reader_(PackedTokens(problem, record, place_.matrix), place_.first_token + lane_index() / 4,
                place_.first_token + lane_index() / 4 < tokens_, record.k) {
    const u64 row = record.first_dequantized_row + u64(place_.matrix * k_tiles_) * tokens_ + place_.first_token;
    out_ = problem.dequant.out + row * 128 + lane_index() * 16;
  }

  // A batch has `kPairs` pairs of k-tiles. It stores nothing unless `is_due()`, which it asks once its first loads are
  // issued. In any case it calls `has_started()` once, when it will store nothing more of its first batch.
  template <u32 kPairs, class IsDue, class HasStarted>
  __device__ __forceinline__ void convert(IsDue is_due, HasStarted has_started) const {
    if (!problem_.prefetch_ctas) prefetch();
    pdl_wait();
    // A turn loads one batch and stores the one before. With a second place that loads, ptxas would move its results
    // one by one, and so wait for each load before it issued the next.
    struct {
      TokenBlocks pairs[kPairs];
    } batch{};
    bool owes_start = true;
#pragma unroll 1
    for (u32 next = place_.first_k_tile;; next += step()) {
      const auto current = batch;
#pragma unroll
      for (u32 i = 0; i < kPairs; ++i) batch.pairs[i] = reader_.load(next + 2 * i);
      if (next == place_.first_k_tile) {
        if (is_due()) continue;
        break;
      }
#pragma unroll
      for (u32 i = 0; i < 2 * kPairs; ++i) {
        if (i % 2 == 0 && next - step() + i >= k_tiles_) break;
        store(current.pairs[i / 2], i % 2, out_of(next - step() + i));
      }
      __syncwarp();
      if (next >= k_tiles_) break;
      if (owes_start) has_started();
      owes_start = false;
    }
    if (owes_start) has_started();
  }

  // This takes batches of any length, and must come after the PDL wait.
  __device__ __forceinline__ void convert_in_few_registers() const {
#pragma unroll 1
    for (u32 first = place_.first_k_tile; first < k_tiles_; first += step()) {
#pragma unroll 1
      for (u32 k_tile = first; k_tile < min(first + batch_k_tiles(), k_tiles_); k_tile += 2) {
        const TokenBlocks pair = reader_.load(k_tile);
#pragma unroll
        for (u32 block = 0; block < 2; ++block) store(pair, block, out_of(k_tile + block));
      }
    }
  }

 private:
  __device__ __forceinline__ u32 batch_k_tiles() const { return problem_.dequant.batch_k_tiles; }
  __device__ __forceinline__ u64 out_of(u32 k_tile) const { return out_ + u64(k_tile * tokens_) * 128; }

  // K-tiles from one of the unit's batches to the next.
  __device__ __forceinline__ u32 step() const { return batch_k_tiles() << problem_.dequant.shift; }

  // Brings all batches into L2, so that the loads wait for memory once and not for each. A small problem's activations
  // are there already (prefetch_activations.cuh).
  __device__ __forceinline__ void prefetch() const {
#pragma unroll 1
    for (u32 k_tile = place_.first_k_tile + lane_index() % 2 * 2 + lane_index() / 2 % 2 * step(); k_tile < k_tiles_;
         k_tile += 2 * step())
      reader_.prefetch(k_tile);
    __syncwarp();
  }

  // A k-tile passes through shared memory, so that each store writes four whole rows.
  __device__ __forceinline__ void store(const TokenBlocks& pair, u32 block, u64 out) const {
    __syncwarp();
    pair.store(block, [&](u32 word) { return bounce_ + lane_index() % 8 * kBounceRowBytes + word * 16; });
    __syncwarp();
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      const u32 row = 4 * half + lane_index() / 8;
      store_global_if(place_.first_token + row < tokens_, out + half * 4 * 128,
                      ld_shared_v4(bounce_ + row * kBounceRowBytes + lane_index() % 8 * 16));
    }
  }

  const Problem& problem_;
  const UnitPlace place_;
  const u32 tokens_, k_tiles_, bounce_;
  const TokenReader reader_;
  u64 out_;
};
