// The math warps. They have no scheduler, and learn of each tile from the TileInfo of its first stage.
#pragma once
#include "hopper/medium/storage.cuh"
#include "ptx/barrier.cuh"
#include "ptx/wgmma.cuh"

class Mainloop {
 public:
  __device__ __forceinline__ Mainloop(Storage& storage, u32 warp)
      : storage_(storage),
        warp_(warp),
        weights_(weights_at(shared_address(storage.stages), threadIdx.x % (2 * kAtomRows), storage)) {}

  __device__ __forceinline__ void run(const Problem& problem) {
    for (;;) {
      wait();
      const TileInfo info = storage_.infos[stage()];
      const u32 tokens = uniform(info.tokens), k_tiles = uniform(info.k_tiles);
      if (tokens == 0) return;
      const u32 first_n = info.first_n + warp_ * kWarpRows, parts = ceil_div(tokens, kPartTokens);
      if (uniform(info.first_n + warp_ / 4 * 64 >= info.end_n)) {
#pragma unroll 1
        for (u32 turn = StageLayout{parts * kPartTokens}.stages(k_tiles); turn > 1; --turn) {
          release();
          wait();
        }
        release();
        continue;
      }
      if (k_tiles == 0) {
        const float zeros[MAX_BLOCK_M / 2] = {};
        Accumulators::write<0, MAX_BLOCK_M / 2>(zeros);
      } else {
        multiply<1, MAX_BLOCK_M / kPartTokens>(parts, k_tiles);
      }
      const Destination destination = storage_.destinations[stage()];
      float row_scales[MAX_BLOCK_M / kPartTokens] = {};
#if FP8
#pragma unroll
      for (u32 part = 0; part < MAX_BLOCK_M / kPartTokens; ++part)
        row_scales[part] = storage_.row_scales[stage()][part * kPartTokens + lane_index() % kPartTokens];
#endif
      release();
      if (uniform(first_n >= info.end_n)) continue;
      const auto epilogue_of = [&](u32 lane) {
        return WarpEpilogue(destination, problem.activation, problem.out_type, first_n, info.end_n,
                            shared_address(storage_.results[warp_]), lane);
      };
      if (uniform(WarpEpilogue::is_plain(destination, problem.activation, problem.out_type, info.end_n))) {
        // Without `opaque`, what depends on the lane would take registers all through the mainloop.
        const WarpEpilogue epilogue = epilogue_of(opaque(lane_index()));
        if (problem.out_type == kFloat16)
          store_plain<kFloat16>(epilogue, tokens, row_scales);
        else
          store_plain<kBfloat16>(epilogue, tokens, row_scales);
        __syncwarp();  // without this and the one below, ptxas keeps nothing in uniform registers
        continue;
      }
      const WarpEpilogue epilogue = epilogue_of(lane_index());
#pragma unroll 1
      for (u32 part = 0; part < parts; ++part) {
        Part acc;
        Accumulators::read_part<kPartTokens / 2, MAX_BLOCK_M / kPartTokens>(part, reinterpret_cast<float*>(acc));
        epilogue.store(acc, part * kPartTokens, tokens, row_scales[0]);
        __syncwarp();
#pragma unroll
        for (u32 i = 1; i < MAX_BLOCK_M / kPartTokens; ++i) row_scales[i - 1] = row_scales[i];
      }
    }
  }

 private:
  // With a short K the epilogue is a third of the work, so its usual case is unrolled.
  template <ElementType kType, u32 kPart = 0>
  static __device__ __forceinline__ void store_plain(const WarpEpilogue& epilogue, u32 tokens,
                                                     const float* row_scales) {
    constexpr u32 kNextToken = (kPart + 1) * kPartTokens;
    Part acc;
    Accumulators::read<kPart * kPartTokens / 2, kPartTokens / 2>(reinterpret_cast<float*>(acc));
    epilogue.store_plain<kType>(acc, kPart * kPartTokens, tokens, row_scales[kPart]);
    if constexpr (kNextToken < MAX_BLOCK_M)
      if (tokens > kNextToken) store_plain<kType, kPart + 1>(epilogue, tokens, row_scales);
  }

  // Under swap-AB block_m is the N of the wgmma instruction, so the loop is compiled once for each count of parts.
  template <u32 kFirst, u32 kCount>
  __device__ __forceinline__ void multiply(u32 parts, u32 k_tiles) {
    if constexpr (kCount == 1)
      multiply<kFirst * kPartTokens>(k_tiles);
    else if (parts < kFirst + kCount / 2)
      multiply<kFirst, kCount / 2>(parts, k_tiles);
    else
      multiply<kFirst + kCount / 2, kCount - kCount / 2>(parts, k_tiles);
  }

  // A warpgroup waits after every four MMAs, while the other warpgroups multiply. This keeps the tile's last stage.
  template <u32 kBlockM>
  __device__ __forceinline__ void multiply(u32 k_tiles) {
    constexpr StageLayout kLayout{kBlockM};
    u32 k_tile = 0;
#pragma unroll 1
    for (;;) {
      const u32 end = min(k_tile + kLayout.k_tiles(), k_tiles);
      u32 weights = stage() * kStageBytes + kLayout.weights(warp_ / (kMathWarps / kAtoms));
      u32 tokens = smem_descriptor(shared_address(storage_.stages[stage()]));
      Weights::Loaded loaded = weights_.load(weights, 0);
#pragma unroll 1
      do {
        const bool adds = k_tile > 0;
        k_tile += kLoadKTiles;
        weights += k_tile < end ? kLoadKTiles * kRepackedTileBytes : 0;
#pragma unroll
        for (u32 row = 0; row < kLoadKTiles / kRowKTiles; ++row, tokens += kBlockM * kRowBytes / 16) {
          uint4 steps[4];
          dequantize_row(loaded, row, steps);
          wgmma_fence();
#pragma unroll
          for (u32 step = 0; step < 4; ++step) wgmma<kBlockM>(steps[step], tokens + 2 * step, adds || row || step);
          wgmma_commit();
          if (row + 1 == kLoadKTiles / kRowKTiles) loaded = weights_.load(weights, 0);
          wgmma_wait<0>();
        }
      } while (k_tile < end);
      if (k_tile >= k_tiles) return;
      release();
      wait();
    }
  }

  __device__ __forceinline__ u32 stage() const { return iter_ % kStages; }

  __device__ __forceinline__ void wait() const {
    mbarrier_wait(shared_address(&storage_.full[stage()]), iter_ / kStages % 2);
  }

  __device__ __forceinline__ void release() {
    fence_proxy_async();  // without it, TMA's next write can overtake the loads
    mbarrier_arrive(shared_address(&storage_.empty[iter_++ % kStages]));
  }

  Storage& storage_;
  const u32 warp_;
  const Weights weights_;
  u32 iter_ = 0;
};
