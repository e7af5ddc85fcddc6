// Grouped NVFP4 GEMM on sm_90a for a few tiles with a long K, where one chain of MMAs takes nearly all the time.
//
// Splitting K would change the results' bits. Instead, warps take the k-blocks in turn and pass the accumulators on.
// Each loads and dequantizes its k-block while the others multiply, so that only the MMAs are serial.
//
// A tile is 16 prepared weight rows by up to 8 tokens, with swap-AB. The results have the same bits as
// hopper/gemm.cu's.
//
//   warps  role
//   0-6    math warps: warp w multiplies k-blocks w, w + 7 and so on
//   7      loads the epilogue's operands meanwhile, and stores the tile
//
//   barrier        arrivals                                         waited on by
//   __syncthreads  all warps, before each tile                      all warps
//   sums_full[w]   32: the lanes of the warp that passes to warp w  warp w
//
// With named barriers in place of mbarriers, racecheck reports a race on the sums.
//
// Macros: PREPARED (always 1), NVFP4 or BFLOAT16 (activations), THREADS, BLOCK_M, BLOCK_N, K_TILES,
// SHARED_BYTES, TABLE_BYTES.
#include "hopper/narrow/params.cuh"
#include "hopper/relay/k_block.cuh"
#include "hopper/round_robin.cuh"
#include "ptx/barrier.cuh"

constexpr u32 kMathWarps = THREADS / 32 - 1, kStoringWarp = kMathWarps;
static_assert(BLOCK_M == kMmaTokens && BLOCK_N == kWarpRows && kMathWarps <= kAtomRows / kWarpRows);

struct Storage {
  u8 weights[kRelayKTiles][kRepackedTileBytes];  // each warp has the place of 16 of the rows
  u8 results[kPartBytes];
  float4 sums[kMathWarps + 1][32];  // by the warp that receives them
  u64 sums_full[kMathWarps + 1];
  TileSums tile_sums;

  __device__ __forceinline__ void pass_sums(float4 own, u32 receiver) {
    sums[receiver][lane_index()] = own;
    mbarrier_arrive(shared_address(&sums_full[receiver]));
  }

  __device__ __forceinline__ float4 receive_sums(u32 warp, u32& parity) {
    mbarrier_wait(shared_address(&sums_full[warp]), parity);
    parity ^= 1;
    return sums[warp][lane_index()];
  }
};
static_assert(sizeof(Storage) <= SHARED_BYTES);

__device__ __forceinline__ void multiply(const Problem& problem, const Tile& tile, Storage& storage, u32 warp,
                                         u32& parity) {
  const KBlockLoader loader(problem, tile, shared_address(storage.weights));
  const u32 k_blocks = ceil_div(tile.k, kRelayKTiles * kTileK);
  loader.copy_weights(warp);
#pragma unroll 1
  for (u32 k_block = warp; k_block < k_blocks; k_block += kMathWarps) {
    const KBlock operands = loader.load(k_block);
    loader.copy_weights(k_block + kMathWarps);
    const u32 receiver = k_block + 1 == k_blocks ? kStoringWarp : warp + 1 == kMathWarps ? 0 : warp + 1;
    float4 sums{};
    if (k_block > 0) sums = storage.receive_sums(warp, parity);
    operands.multiply(sums);
    storage.pass_sums(sums, receiver);
  }
}

__device__ __forceinline__ void store(const Problem& problem, const Tile& tile, Storage& storage, u32& parity) {
  const WarpEpilogue epilogue(load_destination(problem, tile.group, tile.first_token), problem.activation,
                              problem.out_type, tile.first_n, tile.n, shared_address(storage.results));
  Part acc{};
  if (tile.k > 0) acc[0] = storage.receive_sums(kStoringWarp, parity);
  epilogue.store(acc, 0, tile.tokens);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    hopper_relay_gemm(const __grid_constant__ Arguments<Problem, TABLE_BYTES> arguments) {
  extern __shared__ __align__(128) u8 shared[];
  Storage& storage = *reinterpret_cast<Storage*>(shared);
  const Problem& problem = arguments.problem;
  const u32 warp = warp_index();
  constexpr TileShape kShape{BLOCK_M, 4};
  static_assert(BLOCK_N == 1 << kShape.n_shift);

  if (threadIdx.x == 0) {
#pragma unroll
    for (u64& barrier : storage.sums_full) mbarrier_init(shared_address(&barrier), 32);
  }
  __syncwarp();
  wait_for_groups(problem);
  storage.tile_sums.count(problem, kShape, warp);
  __syncthreads();
  const TileFinder finder(problem, storage.tile_sums);
  pdl_wait();
  pdl_launch_dependents();
  u32 parity = 0;
#pragma unroll 1
  for (u32 number = blockIdx.x; number < finder.tiles(); number += gridDim.x) {
    const auto [group, extent, m_block, m_blocks, first_n] = finder.find(problem, kShape, number);
    const u32 token = m_block * BLOCK_M, tokens = min(extent.tokens - token, BLOCK_M);
    const Tile tile{group, extent.first_token + token, tokens, first_n, extent.n, extent.k};
    if (warp == kStoringWarp)
      store(problem, tile, storage, parity);
    else if (tile.k > 0)
      multiply(problem, tile, storage, warp, parity);
    __syncthreads();
  }
}
