// The mainloop of the math warps, which is compiled once for each block_m.
#pragma once
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"
#include "split_k/reduction.cuh"
#include "weight_fragments.cuh"

template <u32 kBlockM>
class Mainloop {
 public:
  __device__ __forceinline__ Mainloop(const Problem& problem, const Share& share, Storage& storage, u32 warp)
      : problem_(problem), share_(share), storage_(storage), warp_(warp), stage_(warp / kTeamWarps) {}

  // The teams take the k-blocks in turn, and each has at least one.
  __device__ __forceinline__ void run(const Reduction& reduction) {
    Sums sums = {};
    if constexpr (kBlockM == kFragmentTokens)
      multiply_by_warp(sums[0]);
    else
      multiply_by_warpgroup(sums);
#pragma unroll
    for (u32 i = 0; i < kBlockM / kFragmentTokens; ++i) reduction.send(warp_, i, sums[i]);
  }

 private:
  using Fragments = uint4[4];
  using Sums = float4[kBlockM / kFragmentTokens];
  struct KTile {
    uint4 codes;
    uint2 scales;
  };
  struct WarpOperands {
    KTile weights;
    uint4 tokens[2];
  };

  // One k-tile is dequantized while the tensor cores read the one before.
  __device__ __forceinline__ void multiply_by_warpgroup(Sums& sums) {
    Fragments even, odd;
    wait();
    dequantize(load(0), even);
    KTile second = load(1);
    u32 k_block = warp_ / kTeamWarps;
#pragma unroll 1
    do {
      issue(even, 0, k_block >= share_.teams);
      dequantize(second, odd);
      issue(odd, 1, true);
      const u32 held = stage_;
      k_block += share_.teams;
      // After the last k-block, the same stage is dequantized again for nothing. An exit here would make worse code.
      if (k_block < share_.k_blocks) advance();
      const KTile first = load(0);
      second = load(1);
      wgmma_wait<1>();
      dequantize(first, even);
      // These two lines keep NVVM and ptxas from moving the dequantizing below the wait.
#pragma unroll
      for (uint4& step : even) step = {opaque(step.x), opaque(step.y), opaque(step.z), opaque(step.w)};
      scheduling_fence();
      wgmma_wait<0>();
      release(held);
    } while (k_block < share_.k_blocks);
    Accumulators::read<0, kBlockM / 2>(reinterpret_cast<float*>(sums));
  }

  // For eight tokens mma.sync is faster. One k-tile is loaded while the one before is multiplied.
  __device__ __forceinline__ void multiply_by_warp(float4& sums) {
    wait();
    WarpOperands first = load_with_tokens(0);
    u32 k_block = warp_ / kTeamWarps;
#pragma unroll 1
    do {
      const WarpOperands second = load_with_tokens(1);
      accumulate(first, sums);
      release(stage_);
      k_block += share_.teams;
      if (k_block < share_.k_blocks) advance();
      first = load_with_tokens(0);
      accumulate(second, sums);
    } while (k_block < share_.k_blocks);
  }

  // The exclusive or undoes TMA's 128-byte swizzle.
  __device__ __forceinline__ WarpOperands load_with_tokens(u32 k_index) const {
    const u32 token = lane_index() % 8, word = lane_index() / 8;
    const u32 row = buffer() + kStageWeightBytes + k_index * token_tile_bytes(kBlockM) + token * 2 * kTileK;
    return {load(k_index), {ldmatrix_x4(row + (word ^ token) * 16), ldmatrix_x4(row + ((word + 4) ^ token) * 16)}};
  }

  static __device__ __forceinline__ void accumulate(const WarpOperands& operands, float4& sums) {
    Fragments weights;
    dequantize(operands.weights, weights);
#pragma unroll
    for (u32 step = 0; step < 4; ++step) {
      const uint4& pair = operands.tokens[step / 2];
      mma_m16n8k16<BFLOAT16>(sums, weights[step], step % 2 ? pair.z : pair.x, step % 2 ? pair.w : pair.y);
    }
  }

  __device__ __forceinline__ u32 buffer() const {
    return shared_address(&storage_ + 1) + stage_ * stage_bytes(kBlockM);
  }

  __device__ __forceinline__ KTile load(u32 k_index) const {
    const u32 tile = buffer() + k_index * kRepackedTileBytes, thread = threadIdx.x % kTeamThreads;
    return {ld_shared_v4(tile + thread * 16), ld_shared_v2(tile + kRepackedDataBytes + thread / 4 * 8)};
  }

  static __device__ __forceinline__ void dequantize(const KTile& tile, Fragments& steps) {
    dequantize_steps({tile.codes.x, tile.codes.y}, tile.scales, 0, steps[0], steps[1]);
    dequantize_steps({tile.codes.z, tile.codes.w}, tile.scales, 1, steps[2], steps[3]);
  }

  __device__ __forceinline__ void issue(const Fragments& steps, u32 k_index, bool adds) const {
    const u32 tokens = smem_descriptor(buffer() + kStageWeightBytes) + k_index * token_tile_bytes(kBlockM) / 16;
    wgmma_fence();
#pragma unroll
    for (u32 step = 0; step < 4; ++step) wgmma<kBlockM>(steps[step], tokens + 2 * step, adds || step > 0);
    wgmma_commit();
  }

  __device__ __forceinline__ void wait() const { mbarrier_wait(shared_address(&storage_.full[stage_]), parity_); }

  // The number of stages is a multiple of the teams, so a stage always goes to the same team.
  __device__ __forceinline__ void advance() {
    stage_ += share_.teams;
    if (stage_ >= problem_.stages) stage_ -= problem_.stages, parity_ ^= 1;
    wait();
  }

  __device__ __forceinline__ void release(u32 stage) const {
    fence_proxy_async();  // without it, TMA's next write can overtake the loads
    mbarrier_arrive(shared_address(&storage_.empty[stage]));
  }

  const Problem& problem_;
  const Share& share_;
  Storage& storage_;
  u32 warp_, stage_, parity_ = 0;
};
