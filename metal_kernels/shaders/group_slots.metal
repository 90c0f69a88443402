// Sorts slots into tiles that each have one expert, for gemm, with no atomics and no word from the host.
#include "operands.h"
#include "tiles.h"

struct Routing {
  long slots, experts;
  Operand choices;
};

// All indices out of range count as one more expert, after the last.
inline long expert_of(device const uchar* choices, constant Routing& routing, long slot) {
  const long expert = load_integer(choices, routing.choices, 0, slot);
  return expert >= 0 && expert < routing.experts ? expert : routing.experts;
}

// Expert e, with s slots before it, starts at tile s / TILE + e. That leaves each expert room, and makes
// slots / TILE + experts + 1 tiles in all. Places left over hold the number of slots. Grid: (32, experts + 1).
kernel void group_slots(device const uchar* choices [[buffer(0)]],
                        device long* tile_experts [[buffer(1)]],
                        device long* tile_slots [[buffer(2)]],
                        constant Routing& routing [[buffer(3)]],
                        uint2 position [[thread_position_in_grid]]) {
  const long lane = position.x, expert = position.y;
  uint earlier = 0;
  for (long slot = lane; slot < routing.slots; slot += LANES) earlier += expert_of(choices, routing, slot) < expert;
  earlier = simd_sum(earlier);

  const long first_tile = earlier / TILE + expert;
  uint placed = 0;
  for (long start = 0; start < routing.slots; start += LANES) {
    const long slot = start + lane;
    const uint mine = slot < routing.slots && expert_of(choices, routing, slot) == expert;
    const uint place = placed + simd_prefix_exclusive_sum(mine);
    if (mine) tile_slots[first_tile * TILE + place] = slot;
    placed += simd_sum(mine);
  }

  const long end_tile = (earlier + placed) / TILE + expert + 1;
  for (long i = first_tile * TILE + placed + lane; i < end_tile * TILE; i += LANES) tile_slots[i] = routing.slots;
  for (long tile = first_tile + lane; tile < end_tile; tile += LANES) tile_experts[tile] = expert;
}
