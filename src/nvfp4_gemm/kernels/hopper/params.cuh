// The wide build's parameters. hopper/wide.py packs them.
#pragma once
#include "activation_dequantizer.cuh"
#include "problem.cuh"

struct alignas(64) Problem : ProblemBase<Problem> {
  u64 counters;               // for the scheduler, the fixup and the conversion; zero before and after every launch
  u64 partials;               // scratch for the stream-K fixup; zero if no tile may be split
  u32 cached_activation_kib;  // up to this size, activations stay in L2 in whatever order tiles run
  u16 spin_limit;             // polls of a counter before a CTA stops waiting for another and does the work itself
  u16 schedule_offset;        // of the host's schedule within the table; zero if there is none
  ExpertStrides expert_strides;
  u32 partials_block_m;  // tokens that each CTA's share of `partials` holds
  ElementType out_type;
  u32 dequant_units, dequant_shares;
  DequantParams dequant;  // in FP8, only `out` is used
  u32 prefetch_ctas;          // that prefetch dense activations to L2: zero, or a power of two
  u16 dequant_start_k_tiles;  // that are dequantized, and announced, ahead of the rest
  ElementType activation_type;  // before they are rounded to FP8
  Activation activation;

  __device__ __forceinline__ u32 source_row(u32 token) const { return token; }
};
