// A warp's unit of the work of dequantizing NVFP4 activations into scratch memory. The units and the output's layout
// are those of activation_dequantizer.cuh, but k is in the order of token_blocks.cuh, and is padded to pairs of
// k-tiles.
#pragma once
#include "hopper/params.cuh"
#include "hopper/token_blocks.cuh"

constexpr u32 kBounceBytes = kWarpTokens * 2 * kTileK;
static_assert(DEQUANT_UNIT_TOKENS == kWarpTokens);

class DequantUnit {
 public:
  template <u32 kKTiles>
  struct Batch {
    TokenBlocks pairs[kKTiles / 2];
  };

  // This reads the table but no operand, so it may come before the PDL wait.
  // `bounce` is `kBounceBytes` of shared memory.
  __device__ __forceinline__ DequantUnit(const Problem& problem, u32 unit, u32 bounce)
      : DequantUnit(problem, problem.record(find_group(problem, unit)), unit, bounce) {}

  // The unit's batches start at first_k_tile(), and every step() k-tiles up to end_k_tile().
  __device__ __forceinline__ u32 first_k_tile() const { return place_.first_k_tile; }
  __device__ __forceinline__ u32 step() const { return problem_.dequant.batch_k_tiles << problem_.dequant.shift; }
  __device__ __forceinline__ u32 end_k_tile() const { return k_tiles_; }

  // Brings the batches from `first` on into L2, so that `load` waits for memory once and not for each.
  __device__ __forceinline__ void prefetch(u32 first, u32 end) const {
#pragma unroll 1
    for (u32 k_tile = first + lane_index() % 2 * 2; k_tile < end; k_tile += step()) reader_.prefetch(k_tile);
    __syncwarp();
  }

  // `load` and `store` handle the k-tiles from `first` up to `end`, and at most kKTiles of them.
  template <u32 kKTiles>
  __device__ __forceinline__ Batch<kKTiles> load(u32 first, u32 end) const {
    Batch<kKTiles> batch;
#pragma unroll
    for (u32 i = 0; i < kKTiles; i += 2) batch.pairs[i / 2] = reader_.load(first + i, first + i < end);
    return batch;
  }

  // The values pass through shared memory, so that each store writes four whole rows.
  template <u32 kKTiles>
  __device__ __forceinline__ void store(const Batch<kKTiles>& batch, u32 first, u32 end) const {
    const u32 lane = lane_index(), written = bounce_ + lane % 8 * 128;
    const u64 k_tile_bytes = u64(tokens_) * 128;
    u64 out = out_ + first * k_tile_bytes;
#pragma unroll
    for (u32 i = 0; i < kKTiles; ++i, out += k_tile_bytes) {
      if (i % 2 == 0 && first + i >= end) break;
      __syncwarp();
      batch.pairs[i / 2].store(i % 2, [&](u32 word) { return written + (word ^ lane % 8) * 16; });
      __syncwarp();
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        const u32 row = 4 * half + lane / 8;
        store_global_if(place_.first_token + row < tokens_, out + half * 4 * 128,
                        ld_shared_v4(bounce_ + row * 128 + (lane % 8 ^ row) * 16));
      }
    }
  }

 private:
  __device__ __forceinline__ DequantUnit(const Problem& problem, const Group& record, u32 unit, u32 bounce)
      : problem_(problem),
        place_(place_of_unit<kWarpTokens>(problem, record, unit)),
        tokens_(record.tokens),
        k_tiles_(2 * ceil_div(record.k, kPairK)),
        bounce_(bounce),
        reader_(PackedTokens(problem, record, place_.matrix), place_.first_token + lane_index() / 4,
                place_.first_token + lane_index() / 4 < tokens_, record.k) {
    const u64 row = record.first_dequantized_row + u64(place_.matrix * k_tiles_) * tokens_ + place_.first_token;
    out_ = problem.dequant.out + row * 128 + lane_index() * 16;
  }

  const Problem& problem_;
  const UnitPlace place_;
  const u32 tokens_, k_tiles_, bounce_;
  const TokenReader reader_;
  u64 out_;
};
