// The math warps. They have no scheduler, and learn of each tile from the TileInfo in its first stage.
#pragma once
#include "hopper/narrow/storage.cuh"
#include "ptx/barrier.cuh"
#include "ptx/mma.cuh"

// A warp's operands for one k-tile. They are loaded from shared memory while the previous k-tile is multiplied.
template <u32 kMFrags>
struct KTileOperands {
  Weights::Loaded codes;
  uint4 tokens[kMFrags][2];

  __device__ __forceinline__ KTileOperands(const Stage& stage, u32 k_index, const Weights::Loaded& previous) {
    const u32 lane = lane_index();
    const u32 first = shared_address(stage.tokens[lane % 8]) + k_index * 2 * kTileK + lane / 8 * 16;
    codes = k_index % kLoadKTiles ? previous : Weights(shared_address(stage.weights), threadIdx.x).load(0, k_index);
#pragma unroll
    for (u32 i = 0; i < 2 * kMFrags; ++i)
      tokens[i % kMFrags][i / kMFrags] =
          ldmatrix_x4(first + i % kMFrags * kMmaTokens * kTokenBytes + i / kMFrags * kTileK);
  }

  // Tokens past K were not copied, so a last k-tile may have fewer steps of 16 k.
  __device__ __forceinline__ void multiply(Part& acc, bool is_odd, u32 steps = 4) const {
    uint4 weights[4];
    dequantize_row(codes, is_odd, weights);
#pragma unroll
    for (u32 step = 0; step < 4; ++step) {
#pragma unroll
      for (u32 m_frag = 0; m_frag < kMFrags; ++m_frag) {
        const uint4& pair = tokens[m_frag][step / 2];
        if (step < steps)
          mma_m16n8k16<BFLOAT16>(acc[m_frag], weights[step], step % 2 ? pair.z : pair.x, step % 2 ? pair.w : pair.y);
      }
    }
  }
};

class Mainloop {
 public:
  __device__ __forceinline__ explicit Mainloop(Storage& storage) : storage_(storage) {}

  __device__ __forceinline__ void run(const Problem& problem, u32 warp) {
    for (wait();; advance()) {
      const TileInfo info = stage().info;
      if (info.tokens == 0) return;
      if (info.working_warps >> warp & 1) {
        Part acc = {};
        if (info.tokens > kMmaTokens)
          multiply<2>(info.k, acc);
        else
          multiply<1>(info.k, acc);
        store(problem, info, warp, acc);
      } else {
#pragma unroll 1
        for (u32 k = kBlockK; k < info.k; k += kBlockK) advance();
      }
    }
  }

 private:
  // The buffer is the warp's own weights in the stage, which it no longer needs.
  __device__ __forceinline__ void store(const Problem& problem, const TileInfo& info, u32 warp, Part& acc) const {
    const u32 buffer = shared_address(stage().weights) + warp * kWarpRows * (PREPARED ? kTileK : kBlockK) / 2;
    WarpEpilogue(stage().destination, problem.activation, problem.out_type, info.first_n + warp * kWarpRows, info.n,
                 buffer)
        .store(acc, 0, info.tokens);
  }

  // This does not release the tile's last stage, because the epilogue uses it.
  template <u32 kMFrags>
  __device__ __forceinline__ void multiply(u32 k_left, Part& acc) {
    KTileOperands<kMFrags> current(stage(), 0, {});
    const auto move_on = [&](u32 k_index) {
      const KTileOperands<kMFrags> next(stage(), k_index, current.codes);
      current.multiply(acc, k_index % 2 == 0);
      current = next;
    };
#pragma unroll 1
    for (; k_left > kBlockK; k_left -= kBlockK) {
      move_on(1);
      move_on(2);
      move_on(3);
      advance();
      move_on(0);
    }
#if NVFP4
    // These tokens are padded with zeros to a pair of k-tiles.
    if (k_left == 0) return;
    if (k_left > kPairK) {
      move_on(1);
      move_on(2);
      current.codes.drop_past(k_left - kPairK);
      move_on(3);
    } else {
      current.codes.drop_past(k_left);
      move_on(1);
    }
    current.multiply(acc, true);
#else
#pragma unroll 1
    for (u32 k_index = 1; k_left > kTileK; k_left -= kTileK) move_on(k_index++);
    current.multiply(acc, false, k_left / kScaleK);
#endif
  }

  __device__ __forceinline__ Stage& stage() const { return storage_.stages[iter_ % kStages]; }

  __device__ __forceinline__ void wait() const {
    mbarrier_wait(shared_address(&storage_.full[iter_ % kStages]), iter_ / kStages % 2);
  }

  // Releases this stage, and waits for the next.
  __device__ __forceinline__ void advance() {
    fence_proxy_async();  // without it, TMA's next write can overtake the loads
    mbarrier_arrive(shared_address(&storage_.empty[iter_++ % kStages]));
    wait();
  }

  Storage& storage_;
  u32 iter_ = 0;
};
