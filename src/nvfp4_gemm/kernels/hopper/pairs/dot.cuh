// A warp multiplies 16 prepared weight rows by one token, through a cp.async pipeline of its own.
#pragma once
#include "hopper/pairs/params.cuh"
#include "hopper/warp_epilogue.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/mma.cuh"

// One k-tile.
struct alignas(16) Stage {
  uint4 codes[32];
  uint2 scales[8];
  uint4 token[kRowBytes / 16];
};
static_assert(STAGES * sizeof(Stage) == WARP_BYTES && (STAGES & STAGES - 1) == 0);

class WarpDot {
 public:
  __device__ __forceinline__ WarpDot(const Problem& problem, u32 stages, u32 expert, u32 first_n, u32 row)
      : k_tiles_(ceil_div(problem.group.k, kTileK)), k_left_(problem.group.k) {
    const Group& group = problem.group;
    const u32 lane = lane_index(), warp_in_atom = first_n % kAtomRows / kWarpRows;
    const u64 weights = group.weights + problem.expert_strides.weights * expert +
                        u64(first_n / kAtomRows) * k_tiles_ * kRepackedTileBytes;
    codes_ = weights + (warp_in_atom * 32 + lane) * 16;
    rest_ = copies_scales() ? weights + kRepackedDataBytes + (warp_in_atom * kScaleLanes + lane) * 16
                            : group.activations + group.activation_stride * row + (lane - kScaleLanes) * 16;
    rest_step_ = opaque(copies_scales() ? kRepackedTileBytes : kRowBytes);
    lane_k_ = opaque(copies_scales() ? 0 : (lane - kScaleLanes) * 8);
    lane_codes_ = opaque(stages + lane * 16);
    lane_scales_ = opaque(stages + u32(sizeof(Stage::codes)) + lane / 4 * 8);
    lane_token_ = opaque(stages + u32(sizeof(Stage) - sizeof(Stage::token)) + lane / 8 * 16);
  }

  // Starts on the weights, which need no PDL wait.
  __device__ __forceinline__ void prefetch_weights() const {
    WarpDot ahead = *this;
#pragma unroll 1
    for (u32 stage = 0; stage < STAGES; ++stage) ahead.copy_next(stage, true, false);
  }

  __device__ __forceinline__ void start(bool has_prefetched) {
#pragma unroll 1
    for (u32 stage = 0; stage < STAGES; ++stage) {
      copy_next(stage, !has_prefetched, true);
      cp_async_commit();
    }
  }

  // Lane 4 g gets the results of rows g and g + 8 in `x` and `z`. With its last load, the first GEMM lets the
  // second start, unless K is so short that it already has.
  __device__ __forceinline__ float4 finish() {
    float4 sums{};
    cp_async_wait<STAGES - 1>();
    __syncwarp();
    Operands current = load(0);
#pragma unroll 2
    for (u32 k_tile = 0; k_tile < k_tiles_; ++k_tile) {
      cp_async_wait<STAGES - 2>();
      __syncwarp();
      copy_next(k_tile % STAGES, true, true);
      cp_async_commit();
      if (!SUMS && k_tile + STAGES + 1 == k_tiles_) pdl_launch_dependents();
      const Operands next = load(min(k_tile + 1, k_tiles_ - 1) % STAGES);
      uint4 weights[4];
      dequantize_row(current.weights, false, weights);
#pragma unroll
      for (u32 step = 0; step < 4; ++step) {
        const uint4& pair = current.token[step / 2];
        mma_m16n8k16<BFLOAT16>(sums, weights[step], step % 2 ? pair.z : pair.x, step % 2 ? pair.w : pair.y);
      }
      current = next;
    }
    cp_async_wait<0>();
    __syncwarp();
    return sums;
  }

 private:
  // After the codes, four lanes copy the scales and eight the token.
  static constexpr u32 kScaleLanes = sizeof(Stage::scales) / 16, kRestLanes = kScaleLanes + sizeof(Stage::token) / 16;

  struct Operands {
    Weights::Loaded weights;
    uint4 token[2];
  };

  static __device__ __forceinline__ bool copies_scales() { return lane_index() < kScaleLanes; }

  // Copies the next k-tile, if there is one. Past K the token is zeros.
  __device__ __forceinline__ void copy_next(u32 stage, bool weights, bool token) {
    const u32 codes = lane_codes_ + stage * sizeof(Stage);
    const bool copies_rest = copies_scales() ? weights : token && lane_index() < kRestLanes;
    cp_async_16_zfill_if(k_left_ > 0 && weights, codes, codes_, true);
    cp_async_16_zfill_if(k_left_ > 0 && copies_rest, codes + sizeof(Stage::codes), rest_, k_left_ > lane_k_);
    codes_ += kRepackedTileBytes;
    rest_ += rest_step_;
    k_left_ -= kTileK;
  }

  // All of the MMA's eight columns get the one token.
  __device__ __forceinline__ Operands load(u32 stage) const {
    const u32 offset = stage * sizeof(Stage);
    return {{ld_shared_v4(lane_codes_ + offset), ld_shared_v2(lane_scales_ + offset)},
            {ldmatrix_x4(lane_token_ + offset), ldmatrix_x4(lane_token_ + offset + kRowBytes / 2)}};
  }

  u32 k_tiles_;
  u32 lane_codes_, lane_scales_, lane_token_;  // in the first stage
  u64 codes_, rest_;                           // this lane's, in the next k-tile
  u32 rest_step_;
  i32 k_left_, lane_k_;  // the second is where this lane's part of the token starts in a k-tile
};
