// Takes a warp's 16 rows of weights from global memory to wgmma, a k-block at a time.
#pragma once
#include "hopper/relay/stages.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/wgmma.cuh"

// Without `opaque`, what depends on the lane would be kept from turn to turn, and spill.
class WarpWeights {
 public:
  __device__ __forceinline__ WarpWeights(const Problem& problem, const Tile& tile, Stages& stages)
      : tile_(tile), stages_(stages) {
    const u64 address = problem.record(tile.group).weights +
                        problem.expert_strides.weights * problem.expert(tile.group) +
                        u64(tile.first_n / kAtomRows) * ceil_div(tile.k, kTileK) * kRepackedTileBytes;
    weights_ = u64(uniform(address >> 32)) << 32 | uniform(address);
  }

  __device__ __forceinline__ void copy(u32 k_block, u32 stage) const {
    const u32 lane = opaque(lane_index()), from = tile_.first_n % kAtomRows / kWarpRows, to = place_in(stage);
    const u32 destination = shared_address(stages_.weights);
    const u64 source = weights_ + u64(k_block) * kRelayKTiles * kRepackedTileBytes;
    const i32 k_left = tile_.k - k_block * kRelayK;
#pragma unroll
    for (u32 i = 0; i < kRelayKTiles; ++i)
      cp_async_16_zfill(destination + (to * 32 + lane) * 16 + i * kRepackedTileBytes,
                        source + (from * 32 + lane) * 16 + i * kRepackedTileBytes, i32(i * kTileK) < k_left);
    // Four lanes copy the scales of each k-tile.
    static_assert(4 * kRelayKTiles == 32);
    const u32 scales = lane / 4 * kRepackedTileBytes + kRepackedDataBytes + lane % 4 * 16;
    cp_async_16_zfill(destination + scales + to * 64, source + (scales + from * 64), i32(lane / 4 * kTileK) < k_left);
  }

  __device__ __forceinline__ void dequantize(u32 stage) {
    const Weights reader(shared_address(stages_.weights), place_in(stage) * 32 + opaque(lane_index()));
    Weights::Loaded loaded;
#pragma unroll
    for (u32 i = 0; i < kRelayKTiles; ++i) {
      if (i % kLoadKTiles == 0) loaded = reader.load(0, i);
      dequantize_row(loaded, i % 2, steps_[i]);
    }
  }

  // The whole warpgroup calls it. Warps with no rows multiply zeros.
  __device__ __forceinline__ void multiply(u32 stage, Part& sums) const {
    Accumulators::write<0, BLOCK_M / 2>(reinterpret_cast<float*>(sums));
    if (tile_.tokens > kMmaTokens)
      multiply<BLOCK_M>(stage);
    else
      multiply<kMmaTokens>(stage);
    Accumulators::read<0, BLOCK_M / 2>(reinterpret_cast<float*>(sums));
  }

 private:
  // Returns which 16 of the buffer's 128 rows are this warp's.
  __device__ __forceinline__ u32 place_in(u32 stage) const { return 4 * stage + tile_.rank; }

  template <u32 kBlockM>
  __device__ __forceinline__ void multiply(u32 stage) const {
    const u32 tokens = smem_descriptor(shared_address(stages_.tokens[stage]));
    wgmma_fence();
#pragma unroll
    for (u32 i = 0; i < 4 * kRelayKTiles; ++i)
      wgmma<kBlockM>(steps_[i / 4][i % 4], tokens + i / 4 * kTokenTileBytes / 16 + i % 4 * 2, true);
    wgmma_commit();
    wgmma_wait<0>();
  }

  const Tile& tile_;
  Stages& stages_;
  u64 weights_;
  uint4 steps_[kRelayKTiles][4] = {};
};
