// A command list, and how one workgroup of a command is run. ktiree/compiler/command_lists.py writes the lists.
//
// A list is a sequence of phases, and ends with a 0. Each phase and each command begins with its length in words.
#pragma once
#include "ktiree.h"

enum { MOST_COMMANDS = 32, MOST_CONSTANTS = 64, MOST_BINDINGS = 32 };  // In a phase, and in a command.
enum { COPY = 1 << 30, FILL, TRANSFER_BYTES = 1 << 16 };  // Two kernels that IREE does not generate, and their share.
enum { ENDS_RUN = 1 << 16 };                              // A flag that goes with the worker's number.

// A number that the compiler knew, or else the complement of an index into the call's values.
typedef int64_t Operand;

typedef struct {
  Size length;
  Operand kernel, grid[3];
  Size joins_previous;  // It is the same matmul kernel, on the same input, as the command before it.
  Operand dense_bytes;  // For a dense matmul, the size of its second binding, which is the codes. Otherwise 0.
  Size constant_count;
  Operand rest[];  // The constants, and then each binding's buffer and offset.
} Command;

typedef struct {
  Size length, first_matmul;  // The commands follow, with the matmuls last.
} Phase;

typedef struct {
  const int64_t *words, *values;
  const uint8_t* const* buffers;
} CommandList;

INLINE int64_t value_of(const CommandList* list, Operand operand) {
  return operand < 0 ? list->values[~operand] : operand;
}

#define FOR_COMMANDS(command, phase)                                               \
  ROLLED for (const Command* command = (const Command*)((phase) + 1);              \
              (const int64_t*)command < (const int64_t*)(phase) + (phase)->length; \
              command = (const Command*)((const int64_t*)command + command->length))

INLINE uint8_t* binding_of(const CommandList* list, const Command* command, Size index) {
  const Operand* binding = command->rest + command->constant_count + 2 * index;
  return (uint8_t*)list->buffers[binding[0]] + value_of(list, binding[1]);
}

INLINE Size workgroups_in(const CommandList* list, const Command* command) {
  return value_of(list, command->grid[0]) * value_of(list, command->grid[1]) * value_of(list, command->grid[2]);
}

INLINE Size workgroups_in_phase(const CommandList* list, const Phase* phase) {
  Size total = 0;
  FOR_COMMANDS(command, phase) total += workgroups_in(list, command);
  return total;
}

// The calling convention of IREE's executable libraries, in its version 6.
enum { LIBRARY_VERSION = 6 };
typedef struct {
  uint32_t size_x, size_y;
  uint16_t size_z, constant_count;
  uint32_t count_x, count_y;
  uint16_t count_z;
  uint8_t max_concurrency, binding_count;
  const uint32_t* constants;
  uint8_t* const* bindings;
  const uint64_t* binding_lengths;
} DispatchState;
typedef struct {
  uint32_t x, y;
  uint16_t z, reserved;
  uint32_t processor_id;
  void* local_memory;
  uint32_t local_memory_size;
} WorkgroupState;
typedef int Kernel(const void* environment, const DispatchState*, const WorkgroupState*);
typedef struct {
  const void *header, *imports[2];
  uint32_t count;
  Kernel* const* kernels;
  const void* unused[3];
  const char* const* names;
} Library;
// IREE defines this in each module, for its own loader.
const Library* iree_hal_executable_library_query(uint32_t version, const void* environment);

// The constants of a transfer are the halves of its length, and for a fill, a pattern of four bytes.
INLINE Size transferred_bytes(const DispatchState* state, Size first) {
  return min(((Size)state->constants[1] << 32 | state->constants[0]) - first, TRANSFER_BYTES);
}

static int copy_bytes(const void* environment, const DispatchState* state, const WorkgroupState* workgroup) {
  const Size first = (Size)workgroup->x * TRANSFER_BYTES, count = transferred_bytes(state, first);
  const uint8_t* restrict from = state->bindings[0] + first;
  uint8_t* restrict to = state->bindings[1] + first;
  for (Size at = 0; at < count; ++at) to[at] = from[at];
  return 0;
}

static int fill_bytes(const void* environment, const DispatchState* state, const WorkgroupState* workgroup) {
  const Size first = (Size)workgroup->x * TRANSFER_BYTES, count = transferred_bytes(state, first);
  const uint32_t pattern = state->constants[2];
  uint8_t* to = state->bindings[0] + first;
  Size at = 0;
  ROLLED for (; at + sizeof(u32v) <= count; at += sizeof(u32v))
    *(u32v*)(to + at) = pattern;
  ROLLED for (; at < count; ++at)
    to[at] = pattern >> at % 4 * 8;
  return 0;
}

// A command with its operands looked up.
typedef struct {
  const Command* command;
  Kernel* kernel;
  const char* name;
  DispatchState state;
  uint32_t constants[MOST_CONSTANTS];
  uint8_t* bindings[MOST_BINDINGS];
} Dispatch;

static void prepare_dispatch(Dispatch* dispatch, const CommandList* list, const Command* command) {
  const Library* library = iree_hal_executable_library_query(LIBRARY_VERSION, 0);
  const Size kernel = value_of(list, command->kernel), constants = command->constant_count;
  const Size bindings = (command->length - sizeof(Command) / sizeof(Operand) - constants) / 2;
  dispatch->command = command;
  dispatch->kernel = kernel == COPY ? copy_bytes : kernel == FILL ? fill_bytes : library->kernels[kernel];
  dispatch->name = kernel == COPY ? "copy" : kernel == FILL ? "fill" : library->names[kernel];
  ROLLED for (Size i = 0; i < constants; ++i)
    dispatch->constants[i] = value_of(list, command->rest[i]);
  ROLLED for (Size i = 0; i < bindings; ++i)
    dispatch->bindings[i] = binding_of(list, command, i);
  dispatch->state = (DispatchState){.size_x = 1,
                                    .size_y = 1,
                                    .size_z = 1,
                                    .constant_count = constants,
                                    .count_x = value_of(list, command->grid[0]),
                                    .count_y = value_of(list, command->grid[1]),
                                    .count_z = value_of(list, command->grid[2]),
                                    .binding_count = bindings,
                                    .constants = dispatch->constants,
                                    .bindings = dispatch->bindings};
}

// Runs the workgroup at `place` in the flattened grid.
INLINE void run_workgroup(const Dispatch* dispatch, uint32_t place, Size worker, bool ends_run) {
  static const uint64_t environment[12] = {};  // No imports, and no CPU features beyond the module's own.
  const uint32_t width = dispatch->state.count_x, height = dispatch->state.count_y, row = place / width;
  const WorkgroupState workgroup = {place % width, row % height, row / height, 0, worker | ends_run * ENDS_RUN};
  dispatch->kernel(environment, &dispatch->state, &workgroup);
}

// A dispatch learns its WORKER and its LAST_OF_RUN from these. IREE gives a workgroup's `processor_id` only to an
// imported function with a result.
int32_t ktiree_worker(uint32_t processor_id) { return processor_id % ENDS_RUN; }
int32_t ktiree_last_of_run(uint32_t processor_id) { return processor_id / ENDS_RUN; }
