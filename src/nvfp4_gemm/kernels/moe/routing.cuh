// Maps each token to its row for each of its experts. kernels/moe/passes.py packs the struct.
//
// A pair is a token and one of its top_k slots. The GEMMs see one row for each pair, sorted by expert.
#pragma once
#include "moe/elements.cuh"
#include "ptx/warp.cuh"

constexpr u32 kNoExpert = ~0u;

// Where a pair goes. If its expert is `kNoExpert`, only the weight is meaningful.
struct Place {
  u32 expert = kNoExpert, row = 0;
  float weight = 1.0f;
  bool is_first = false;  // whether it is its expert's first row
};

// All arrays are dense.
struct Routing {
  u64 ids;
  u64 weights;  // zero in a pass that does not apply them
  u64 offsets;  // each expert's first row, and then the end; the sort writes it
  u64 ranks;    // each pair's index among its expert's rows; the sort writes it
  u32 tokens, top_k;
  u32 first_expert, experts;  // those that this layer holds
  u32 id_bytes;
  ElementType weight_type;

  // Whatever the id is, the result is an expert of this layer or `kNoExpert`.
  __device__ __forceinline__ u32 expert_of(u32 pair) const {
    const u32* words = global_pointer<const u32>(ids + u64(pair) * id_bytes);
    const u32 expert = words[0] - first_expert, high_word = id_bytes == 8 ? words[1] : 0;
    return expert < experts && high_word == 0 ? expert : kNoExpert;
  }

  // Returns only the expert and the weight, which can be read before the sort has ended.
  __device__ __forceinline__ Place choice_of(u32 pair) const {
    const u32 expert = expert_of(pair), weight_bytes = weight_type == kFloat32 ? 4 : 2;
    const float weight = weights ? load_float(weights + u64(pair) * weight_bytes, weight_type) : 1.0f;
    return {expert, 0, expert != kNoExpert ? weight : 1.0f};
  }

  __device__ __forceinline__ Place place_of(u32 pair) const { return place_of(pair, choice_of(pair)); }

  __device__ __forceinline__ Place place_of(u32 pair, const Place& choice) const {
    const u32 rank = global_pointer<const u32>(ranks)[pair];
    return {choice.expert, first_row(choice.expert != kNoExpert ? choice.expert : 0) + rank, choice.weight, rank == 0};
  }

  __device__ __forceinline__ u32 first_row(u32 expert) const { return global_pointer<const u32>(offsets)[expert]; }
  __device__ __forceinline__ u32 used_rows() const { return first_row(experts); }

  // A binary search finds the last expert that starts at or before the row.
  __device__ __forceinline__ u32 expert_of_row(u32 row) const {
    u32 expert = 0;
#pragma unroll 1
    for (u32 step = 0x80000000u >> __clz(experts); step; step /= 2)
      if (first_row(min(expert + step, experts)) <= row) expert = min(expert + step, experts);
    return expert < experts ? expert : kNoExpert;
  }
};
