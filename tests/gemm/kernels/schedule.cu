// Walks the scheduler as the Hopper kernel does, and writes down each work tile instead of computing it.
// Macros: those of hopper/gemm.cu, BEST_SCHEDULE, and ON_DEVICE, which ignores a schedule from the host.
#define private public  // to log which schedule was chosen
#include "hopper/listed_schedule.cuh"

struct Policy : HopperPolicy {
  static constexpr Schedule kBestSchedule = Schedule(BEST_SCHEDULE);
};

constexpr u32 kFromHost = 3;

struct Entry {
  u32 worker, schedule, group, first_token, tokens, first_n, first_k_tile, end_k_tile;
};

struct Log {
  u32 count;
  Entry entries[1];
};

struct Logged {
  Arguments<Problem, TABLE_BYTES> arguments;
  Log* log;
};

template <class Source>
__device__ void walk(Source&& source, u32 schedule, Log* log) {
  for (WorkTile next; source.next(next); __syncwarp())
    if (lane_index() == 0)
      log->entries[atomicAdd(&log->count, 1)] = {blockIdx.x / kCtas, schedule,     next.group,        next.first_token,
                                                 next.tokens,        next.first_n, next.first_k_tile, next.end_k_tile};
}

extern "C" __global__ void schedule(const __grid_constant__ Logged logged) {
  __shared__ SchedulerStorage<Policy> storage;
  const Problem& problem = logged.arguments.problem;
  if (blockIdx.x % kCtas) return;
  Scheduler<Problem, Policy> scheduler(problem, storage, blockIdx.x / kCtas, gridDim.x / kCtas);
  if (warp_index() > 0) return;
  if (problem.schedule_offset && !ON_DEVICE)
    walk(ListedSchedule(problem), kFromHost, logged.log);
  else
    walk(scheduler, scheduler.schedule_, logged.log);
}
