// Gathers the accesses of a warp's lanes, which run one after another, into the requests that the card would see.
#pragma once

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "calls.h"

namespace emulator {

constexpr int SECTOR_BYTES = 32, BANKS = 32, BANK_BYTES = 4, PASS_BYTES = BANKS * BANK_BYTES;

static u64 mixed(u64 hash, u64 value) {
  hash = (hash ^ hash >> 29) * 0xbf58476d1ce4e5b9 + value;
  return (hash ^ hash >> 32) * 0x94d049bb133111eb;
}

// Where a thread is in its kernel.
struct Trail {
  u64 iteration = 0;     // a hash of the trip counts of the loops around it
  int line = 0;          // of the source
  u32 next_request = 0;  // the one after its last, which is most likely its next
};

// One instruction of one warp. An address counts from the start of shared memory, or of all the buffers in global memory.
struct Request {
  u64 key;
  int line;
  tir_Access access;
  bool is_shared;
  u32 lanes = 0;
  u64 addresses[32];
  u8 bytes[32];

  // The numbers of the `unit`s of memory that some of the lanes touch, each once.
  const std::vector<u64>& units(u32 unit, u32 among = ~0u) const {
    static thread_local std::vector<u64> found;
    found.clear();
    for (u32 left = lanes & among; left; left &= left - 1) {
      const int lane = __builtin_ctz(left);
      for (u64 at = addresses[lane] / unit; at * unit < addresses[lane] + bytes[lane]; ++at) found.push_back(at);
    }
    if (!std::is_sorted(found.begin(), found.end())) std::sort(found.begin(), found.end());
    found.erase(std::unique(found.begin(), found.end()), found.end());
    return found;
  }

  // Accesses are aligned, so two lanes have the same bytes or none in common.
  u64 distinct_bytes() const {
    std::pair<u64, u8> runs[32];
    int count = 0;
    for (u32 left = lanes; left; left &= left - 1) runs[count++] = {addresses[__builtin_ctz(left)], bytes[__builtin_ctz(left)]};
    if (!std::is_sorted(runs, runs + count)) std::sort(runs, runs + count);
    u64 total = 0;
    for (int at = 0; at < count; ++at)
      if (at + 1 == count || runs[at].first != runs[at + 1].first) total += runs[at].second;
    return total;
  }

  u64 fewest_passes() const { return (distinct_bytes() + PASS_BYTES - 1) / PASS_BYTES; }

  // A bank gives one word in a pass, to all the lanes that want it.
  u64 fullest_bank(u32 among) const {
    u64 words[BANKS] = {};
    for (const u64 word : units(BANK_BYTES, among)) ++words[word % BANKS];
    return *std::max_element(words, words + BANKS);
  }

  // Accesses of 8 bytes are served by half warps, and those of 16 by quarters. So a conflict within one of these costs passes,
  // even if the warp as a whole uses the banks evenly.
  u64 passes() const {
    const u64 whole = fullest_bank(~0u);
    const int width = bytes[__builtin_ctz(lanes)];
    if (width != 8 && width != 16) return whole;
    const int together = PASS_BYTES / width;
    u64 parts = 0, total = 0;
    for (u32 part = (1u << together) - 1; part; part <<= together)
      if (lanes & part) ++parts, total += fullest_bank(part);
    return std::max(whole, (fewest_passes() * total + parts - 1) / parts);
  }
};

// The requests that a warp has begun. Lanes share one if they reach the same instruction in the same iteration of every loop.
class OpenRequests {
  std::unordered_map<u64, u32> numbers;

 public:
  std::vector<Request> all;

  // `site` tells the instructions of one line apart. A lane that comes to one again in the same iteration makes a new request.
  Request& joined_by(int lane, Trail& trail, u64 site, tir_Access access, bool is_shared) {
    const u64 instruction = mixed(mixed(site, trail.line), 2 * (u64)access + is_shared);
    for (u64 key = mixed(trail.iteration, instruction);; key = mixed(key, 1)) {
      u32 number = trail.next_request;
      if (number >= all.size() || all[number].key != key) number = numbers.try_emplace(key, all.size()).first->second;
      if (number == all.size()) all.push_back({key, trail.line, access, is_shared});
      if (all[number].lanes >> lane & 1) continue;
      all[number].lanes |= 1u << lane;
      trail.next_request = number + 1;
      return all[number];
    }
  }

  void clear() {
    for (const Request& request : all) numbers.erase(request.key);
    all.clear();
  }
};

}  // namespace emulator
