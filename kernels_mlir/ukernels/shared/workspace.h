// Memory of a worker's own, which stays in its caches from one workgroup to the next.
#pragma once
#include "ktiree.h"

// The parameters that give each of `workers` so many bytes. They include `worker`.
#define WORKSPACE(workers, bytes) \
  LET(workspace_bytes, round_up(bytes, 4096)), SCRATCH uint8_t workspaces[workers][workspace_bytes], WORKER(worker)
// Without workers, a call runs on one thread, whose number is that of its CPU.
#define OWN_WORKSPACE workspaces[worker % workers]

// Returns the first `bytes` of the `unused` part of a workspace.
INLINE void* take(uint8_t** unused, Size bytes) {
  *unused += bytes;
  return *unused - bytes;
}
