// Grouped NVFP4 GEMM on sm_90a for a few tiles with a long K, where one chain of MMAs takes nearly all the time.
//
// Splitting K would change the results' bits. Instead, three warpgroups take the k-blocks in turn and pass the
// accumulators on. Each dequantizes its k-block into registers while another multiplies, so only the MMAs are serial.
// The warpgroup whose turn would come after the last stores the tile.
//
// A tile is 64 prepared weight rows by up to 16 tokens, with swap-AB. With CTAs to spare, two or four share its rows.
// The results have the same bits as hopper/gemm.cu's.
//
//   barrier              arrivals                                              waited on by
//   __syncthreads        all warps, before each tile                           all warps
//   named barrier 1 + g  warpgroup g, in each turn, once the tokens are there  warpgroup g
//   sums_full[g][r]      32: the warp of rank r in the warpgroup before g      the warp of rank r in warpgroup g
//
// A warp that has passed the named barrier also knows that the MMAs of the turn before are done with their stage.
// With named barriers in place of mbarriers, racecheck reports a race on the sums.
//
// Macros: PREPARED (always 1), NVFP4 or BFLOAT16 (activations), THREADS, BLOCK_M, BLOCK_N, K_TILES,
// SHARED_BYTES, TABLE_BYTES.
#include "hopper/relay/tokens.cuh"
#include "hopper/relay/weights.cuh"
#include "hopper/round_robin.cuh"

struct Storage {
  Stages stages[kWarpgroups];
  u8 results[4][kPartBytes];
  float4 sums[4][2][32];  // by rank
  u64 sums_full[kWarpgroups][4];
  TileSums tile_sums;

  __device__ __forceinline__ void pass_sums(const Part& own, u32 receiver, u32 rank) {
    sums[rank][0][lane_index()] = own[0];
    sums[rank][1][lane_index()] = own[1];
    mbarrier_arrive(shared_address(&sums_full[receiver][rank]));
  }

  __device__ __forceinline__ void receive_sums(Part& own, u32 warpgroup, u32 rank, u32& parity) {
    mbarrier_wait(shared_address(&sums_full[warpgroup][rank]), parity);
    parity ^= 1;
    own[0] = sums[rank][0][lane_index()];
    own[1] = sums[rank][1][lane_index()];
  }
};
static_assert(sizeof(Storage) <= SHARED_BYTES);

__device__ __forceinline__ void multiply(const Problem& problem, const Tile& tile, Storage& storage, u32 warpgroup,
                                         u32& parity) {
  const u32 k_blocks = ceil_div(tile.k, kRelayK);
  WarpWeights weights(problem, tile, storage.stages[warpgroup]);
  if (tile.has_rows) weights.copy(warpgroup, 0);
#if NVFP4
  TokenDequantizer tokens(problem, tile, storage.stages[warpgroup], warpgroup);
  tokens.load();
#else
  const TokenCopier tokens(problem, tile, storage.stages[warpgroup]);
  tokens.copy(warpgroup, 0);
#endif
#pragma unroll 1
  for (u32 k_block = warpgroup, stage = 0; k_block < k_blocks; k_block += kWarpgroups, stage ^= 1) {
    const u32 next = k_block + kWarpgroups;
    cp_async_commit();
#if NVFP4
    tokens.store(stage);
    cp_async_wait<0>();
    __syncwarp();
#else
    cp_async_wait<0>();
    fence_proxy_async();
    named_barrier_sync(1 + warpgroup, kWarpgroupThreads);
    if (next < k_blocks) tokens.copy(next, stage ^ 1);
#endif
    if (tile.has_rows) {
      if (next < k_blocks) weights.copy(next, stage ^ 1);
      weights.dequantize(stage);
    }
#if NVFP4
    // Only now are there registers for the next tokens. The barrier is late, so that the weights wait for no tokens.
    tokens.load();
    named_barrier_sync(1 + warpgroup, kWarpgroupThreads);
#endif
    Part sums{};
    if (tile.has_rows && k_block > 0) storage.receive_sums(sums, warpgroup, tile.rank, parity);
    weights.multiply(stage, sums);
    if (tile.has_rows) storage.pass_sums(sums, warpgroup + 1 == kWarpgroups ? 0 : warpgroup + 1, tile.rank);
  }
}

__device__ __forceinline__ void store(const Problem& problem, const Tile& tile, Storage& storage, u32 warpgroup,
                                      u32& parity) {
  const WarpEpilogue epilogue(load_destination(problem, tile.group, tile.first_token), problem.activation,
                              problem.out_type, tile.first_n, tile.n, shared_address(storage.results[tile.rank]));
  Part sums{};
  if (tile.k > 0) storage.receive_sums(sums, warpgroup, tile.rank, parity);
  epilogue.store(sums, 0, tile.tokens);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    hopper_relay_gemm(const __grid_constant__ Arguments<Problem, TABLE_BYTES> arguments) {
  Accumulators::declare();
  extern __shared__ __align__(1024) u8 shared[];
  Storage& storage = *reinterpret_cast<Storage*>(shared);
  const Problem& problem = arguments.problem;
  const u32 warp = warp_index(), warpgroup = warp / 4;
  constexpr TileShape kShape{BLOCK_M, 6};
  static_assert(BLOCK_N == 1 << kShape.n_shift);

  if (lane_index() == 0) mbarrier_init(shared_address(&storage.sums_full[warpgroup][warp % 4]), 32);
  __syncwarp();
  wait_for_groups(problem);
  storage.tile_sums.count(problem, kShape, warp);
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();
  u32 parity = 0;
#pragma unroll 1
  for (u32 slot = blockIdx.x;; slot += gridDim.x) {
    // The mainloop has no registers to keep any of this in.
    const TileFinder finder(problem, storage.tile_sums);
    const u32 tiles = finder.tiles(), share_shift = (tiles <= gridDim.x / 2) + (tiles <= gridDim.x / 4);
    if (slot >> share_shift >= tiles) return;
    const auto [group, extent, m_block, m_blocks, first_n] = finder.find(problem, kShape, slot >> share_shift);
    // The warps with rows are on other warp schedulers in the next warpgroup.
    const u32 ranks_with_rows = 4 >> share_shift, rank = (warp - warpgroup * ranks_with_rows) % 4;
    const u32 own_n = uniform(first_n) + (slot * ranks_with_rows % 4 + rank) * kWarpRows, n = uniform(extent.n);
    const u32 token = m_block * BLOCK_M, k = uniform(extent.k), k_blocks = ceil_div(k, kRelayK);
    const Tile tile{uniform(group),
                    uniform(extent.first_token + token),
                    uniform(min(extent.tokens - token, BLOCK_M)),
                    own_n,
                    n,
                    k,
                    rank,
                    rank < ranks_with_rows && own_n < n};
    if (warpgroup < k_blocks) multiply(problem, tile, storage, warpgroup, parity);
    if (tile.has_rows && warpgroup == k_blocks % kWarpgroups) store(problem, tile, storage, warpgroup, parity);
    __syncthreads();
  }
}
