// Warpgroup MMA on sm_90a: 64 rows from registers times `kBlockM` rows from shared memory, 32 bytes of k deep.
// Macros: BFLOAT16 or FP8, the type of both operands if not float16.
// "ISA" gives a section of https://docs.nvidia.com/cuda/parallel-thread-execution/ and its anchor.
#pragma once
#include "integers.cuh"

// ISA: wgmma.fence, #asynchronous-warpgroup-level-matrix-instructions-wgmma-fence
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// ISA: wgmma.commit_group, #asynchronous-warpgroup-level-matrix-instructions-wgmma-commit-group
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// ISA: wgmma.wait_group, #asynchronous-warpgroup-level-matrix-instructions-wgmma-wait-group
template <u32 kStillRunning>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Returns the low word of a shared-memory descriptor. Adding 2 to it advances by one step. The high word is constant:
// rows have 128 bytes in TMA's 128-byte swizzle (bit 62), and every eight rows take 1024 bytes (bits 32 to 45).
// ISA: Matrix Descriptor Format, #asynchronous-warpgroup-level-matrix-shared-memory-layout-matrix-descriptor
__device__ __forceinline__ u32 smem_descriptor(u32 address) { return (address & 0x3FFFF) >> 4; }

// A thread's accumulators are PTX registers that the C++ compiler never sees, because tracking 128 values through a
// branch for each BLOCK_M takes it several seconds. A kernel must call `declare` before anything else.
// ISA: Parameterized Variable Names, #parameterized-variable-names
struct Accumulators {
  static constexpr u32 kCount = 128;  // at the largest BLOCK_M

  static __device__ __forceinline__ void declare() { asm volatile(".reg .f32 acc<%0>;" ::"n"(kCount)); }

  template <u32 kFirst, u32 kLength>
  static __device__ __forceinline__ void read(float* values) {
    if constexpr (kLength == 1) {
      asm volatile("mov.f32 %0, acc%1;" : "=f"(*values) : "n"(kFirst));
    } else {
      read<kFirst, kLength / 2>(values);
      read<kFirst + kLength / 2, kLength - kLength / 2>(values + kLength / 2);
    }
  }

  // Reads one of `kParts` runs of accumulators. Registers cannot be indexed at run time, so each has its own branch.
  template <u32 kLength, u32 kParts = kCount / kLength, u32 kFirstPart = 0>
  static __device__ __forceinline__ void read_part(u32 part, float* values) {
    if constexpr (kParts == 1)
      read<kFirstPart * kLength, kLength>(values);
    else if (part < kFirstPart + kParts / 2)
      read_part<kLength, kParts / 2, kFirstPart>(part, values);
    else
      read_part<kLength, kParts - kParts / 2, kFirstPart + kParts / 2>(part, values);
  }

  template <u32 kFirst, u32 kLength>
  static __device__ __forceinline__ void write(const float* values) {
    if constexpr (kLength == 1) {
      asm volatile("mov.f32 acc%1, %0;" ::"f"(*values), "n"(kFirst));
    } else {
      write<kFirst, kLength / 2>(values);
      write<kFirst + kLength / 2, kLength - kLength / 2>(values + kLength / 2);
    }
  }
};

#define ACC_8 "acc0, acc1, acc2, acc3"
#define ACC_16 ACC_8 ", acc4, acc5, acc6, acc7"
#define ACC_32 ACC_16 ", acc8, acc9, acc10, acc11, acc12, acc13, acc14, acc15"
#define ACC_48 ACC_32 ", acc16, acc17, acc18, acc19, acc20, acc21, acc22, acc23"
#define ACC_64 ACC_48 ", acc24, acc25, acc26, acc27, acc28, acc29, acc30, acc31"
#define ACC_80 ACC_64 ", acc32, acc33, acc34, acc35, acc36, acc37, acc38, acc39"
#define ACC_96 ACC_80 ", acc40, acc41, acc42, acc43, acc44, acc45, acc46, acc47"
#define ACC_112 ACC_96 ", acc48, acc49, acc50, acc51, acc52, acc53, acc54, acc55"
#define ACC_128 ACC_112 ", acc56, acc57, acc58, acc59, acc60, acc61, acc62, acc63"
#define ACC_144 ACC_128 ", acc64, acc65, acc66, acc67, acc68, acc69, acc70, acc71"
#define ACC_160 ACC_144 ", acc72, acc73, acc74, acc75, acc76, acc77, acc78, acc79"
#define ACC_176 ACC_160 ", acc80, acc81, acc82, acc83, acc84, acc85, acc86, acc87"
#define ACC_192 ACC_176 ", acc88, acc89, acc90, acc91, acc92, acc93, acc94, acc95"
#define ACC_208 ACC_192 ", acc96, acc97, acc98, acc99, acc100, acc101, acc102, acc103"
#define ACC_224 ACC_208 ", acc104, acc105, acc106, acc107, acc108, acc109, acc110, acc111"
#define ACC_240 ACC_224 ", acc112, acc113, acc114, acc115, acc116, acc117, acc118, acc119"
#define ACC_256 ACC_240 ", acc120, acc121, acc122, acc123, acc124, acc125, acc126, acc127"

// wgmma takes every multiple of 8, but each size that is instantiated adds compile time, and a large one adds most.
constexpr u32 kBlockMStep = 16;
#define FOR_EACH_WGMMA_BLOCK_M(DO) \
  DO(32) DO(48) DO(64) DO(80) DO(96) DO(112) DO(128) DO(160) DO(176) DO(192) DO(208) DO(224) DO(256)

// Returns the smallest of those sizes that holds `rows`.
__device__ constexpr u32 wgmma_block_m(u32 rows) {
  const bool is_fine = (32 < rows && rows <= 128) || (160 < rows && rows <= 224);
  return is_fine ? round_up(rows, 16) : round_up(rows, 32);
}

// Returns the place of one of those sizes in their list.
__device__ constexpr u32 wgmma_block_m_index(u32 block_m) {
  return block_m / kBlockMStep - 2 - (block_m > 128) - (block_m > 224);
}

#if FP8
#define WGMMA_TYPES "k32.f32.e4m3.e4m3"
#define WGMMA_LAYOUT ""
#elif BFLOAT16
#define WGMMA_TYPES "k16.f32.bf16.bf16"
#define WGMMA_LAYOUT ", 0"
#else
#define WGMMA_TYPES "k16.f32.f16.f16"
#define WGMMA_LAYOUT ", 0"
#endif

// Adds the product to the accumulators, or overwrites them with it if `adds` is false.
// ISA: wgmma.mma_async, #asynchronous-warpgroup-level-matrix-instructions-wgmma-mma
template <u32 kBlockM>
__device__ void wgmma(uint4 a, u32 b, bool adds);

#define DEFINE_WGMMA(BLOCK_M)                                                              \
  template <>                                                                              \
  __device__ __forceinline__ void wgmma<BLOCK_M>(uint4 a, u32 b, bool adds) {              \
    asm volatile(                                                                          \
        "{ .reg .pred p; .reg .b64 b; setp.ne.b32 p, %5, 0; mov.b64 b, {%4, 0x40000040}; " \
        "wgmma.mma_async.sync.aligned.m64n" #BLOCK_M WGMMA_TYPES " {" ACC_##BLOCK_M        \
        "}, "                                                                              \
        "{%0, %1, %2, %3}, b, p, 1, 1" WGMMA_LAYOUT "; }"                                  \
        :                                                                                  \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b), "r"(u32(adds)));                 \
  }
FOR_EACH_WGMMA_BLOCK_M(DEFINE_WGMMA)
// The wide build has no tiles this narrow.
DEFINE_WGMMA(8)
DEFINE_WGMMA(16)
