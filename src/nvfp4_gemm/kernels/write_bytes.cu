// Writes bytes that travel in its parameters. A captured graph keeps its own copy of a kernel's
// parameters, but only a pointer to the source of a copy from the host. Macros: TABLE_BYTES.
#include "integers.cuh"

struct Bytes {
  u8* destination;
  u64 count;
  u8 bytes[TABLE_BYTES];
};

extern "C" __global__ void write_bytes(const __grid_constant__ Bytes message) {
  for (u32 i = threadIdx.x; i < message.count; i += blockDim.x) message.destination[i] = message.bytes[i];
  // Under PDL the next kernel starts once these threads have ended, and may read its table without a wait.
  __threadfence();
}
