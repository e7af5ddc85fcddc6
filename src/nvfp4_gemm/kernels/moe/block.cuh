// Quantizes 16 values in each lane, and writes them as the next GEMM takes them.
//
// That is packed codes and their scales for a GEMM that multiplies NVFP4. For any other it is
// code * block scale, which float16 holds exactly.
#pragma once
#include "decode.cuh"
#include "moe/pass.cuh"
#include "quantize/recipe.cuh"

constexpr u32 kBlockQuads = kScaleK / kQuadValues;

// `kLanes` neighbouring lanes hold as many neighbouring blocks of one row. Whole warps quantize together.
template <u32 kLanes>
class LaneBlock {
 public:
  // Even lanes hold the first half of the blocks, and odd lanes the second.
  static __device__ __forceinline__ u32 own_block() { return place() / 2 + place() % 2 * (kLanes / 2); }

  __device__ __forceinline__ void quantize(const Pass& pass, const uint4* quads, float global_scale) {
    float values[kScaleK];
    widen_quad(quads[0], pass.type, values);
    widen_quad(quads[1], pass.type, values + kQuadValues);
    block_ = quantize_block(values, global_scale);
    if (!pass.block_scales.address) decode();
  }

  // `first_quad` is where the lanes' first block starts.
  __device__ __forceinline__ void store(const Pass& pass, u32 row, u32 first_quad) const {
    if (pass.block_scales.address) {
      const u32 column = first_quad / kBlockQuads + own_block();
      if (column < pass.width / kScaleK) {
        pass.destination.row<uint2>(row)[column] = block_.codes;
        pass.block_scales.row<u8>(row)[column] = block_.scale_byte;
      }
    } else {
#pragma unroll
      for (u32 i = 0, quad = first_quad + place(); i < kBlockQuads; ++i, quad += kLanes)
        if (quad < pass.width / kQuadValues) pass.destination.row(row)[quad] = decoded_[i];
    }
  }

 private:
  static __device__ __forceinline__ u32 place() { return lane_index() % kLanes; }

  // Neighbours swap half a block, which leaves place p with quads p and p + kLanes, so every store fills whole sectors.
  __device__ __forceinline__ void decode() {
    const bool is_odd = lane_index() % 2;
    const u32 codes = __shfl_xor_sync(kAllLanes, is_odd ? block_.codes.x : block_.codes.y, 1);
    const u32 scale_byte = __shfl_xor_sync(kAllLanes, block_.scale_byte, 1);
    decoded_[0] = decode_to_float16(is_odd ? codes : block_.codes.x, is_odd ? scale_byte : block_.scale_byte);
    decoded_[1] = decode_to_float16(is_odd ? block_.codes.y : codes, is_odd ? block_.scale_byte : scale_byte);
  }

  QuantizedBlock block_{};
  uint4 decoded_[kBlockQuads] = {};
};

// A scale that is computed from the maxima is also written, for the GEMM, by the one thread that `publishes` it.
__device__ __forceinline__ float global_scale_of(const Pass& pass, u32 expert, bool publishes) {
  if (expert == kNoExpert) return 1.0f;
  const Scalar& scales = pass.global_scale;
  if (!pass.maxima.address) return scales.load(expert);
  const float scale = global_scale_for(*pass.maxima.row<float>(expert));
  if (publishes) *global_pointer<float>(scales.address + i64(scales.expert_stride) * expert) = scale;
  return scale;
}
