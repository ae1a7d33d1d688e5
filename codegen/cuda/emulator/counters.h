// What `profile` counts. The emulator calls the `count_` functions, which do nothing in a run that is not profiled.
#pragma once

#include "state.h"

namespace emulator {

// The fields of `Counts` in profiler/counts.py.
#define TIR_COUNTS(each)                                                                                                    \
  each(loaded_bytes) each(load_sectors) each(stored_bytes) each(store_sectors) each(distinct_sectors) each(shared_requests) \
  each(bank_passes) each(fewest_passes) each(global_atomics) each(shared_atomics) each(other_passes) each(f32_products)     \
  each(f64_products) each(tensor_bytes)

struct Counts {
#define TIR_FIELD(name) u64 name = 0;
  TIR_COUNTS(TIR_FIELD)
};

struct Counters {
  struct Buffer { size_t start, bytes, address; };
  std::vector<Buffer> buffers;  // each has an address that is a multiple of 256, as on a card
  std::vector<bool> is_touched;  // for each sector, in this launch
  std::vector<u64> touched;      // the sectors for which that is so
  std::vector<Counts> by_line;
  std::string report;  // a line of JSON for each launch

  Counts& at(size_t line) {
    if (line >= by_line.size()) by_line.resize(line + 1);
    return by_line[line];
  }

  const Buffer* buffer_of(const void* pointer) const {
    for (const Buffer& buffer : buffers)
      if ((size_t)pointer - buffer.start < buffer.bytes) return &buffer;
    return nullptr;
  }

  void touch(Counts& counts, u64 sector) {
    if (sector >= is_touched.size() || is_touched[sector]) return;
    is_touched[sector] = true, ++counts.distinct_sectors;
    touched.push_back(sector);
  }

  static void add_traffic(Counts& counts, tir_Access access, u64 bytes, u64 sectors) {
    if (access == tir_Access::load) counts.loaded_bytes += bytes, counts.load_sectors += sectors;
    if (access == tir_Access::store) counts.stored_bytes += bytes, counts.store_sectors += sectors;
  }

  void add(const Request& request) {
    Counts& counts = at(request.line);
    const bool is_atomic = request.access == tir_Access::atomic;
    if (is_atomic) (request.is_shared ? counts.shared_atomics : counts.global_atomics) += __builtin_popcount(request.lanes);
    if (!request.is_shared) {
      const std::vector<u64>& sectors = request.units(SECTOR_BYTES);
      for (const u64 sector : sectors) touch(counts, sector);
      add_traffic(counts, request.access, request.distinct_bytes(), sectors.size());
      counts.other_passes += (sectors.size() * SECTOR_BYTES + PASS_BYTES - 1) / PASS_BYTES;
    } else if (is_atomic) {
      counts.other_passes += request.passes();
    } else {
      ++counts.shared_requests, counts.bank_passes += request.passes(), counts.fewest_passes += request.fewest_passes();
    }
  }
};

static thread_local Counters* counters;

// Ends a warp's requests. No lane may come to one of them later.
static void count_requests(Warp& warp) {
  if (!counters || warp.requests.all.empty()) return;
  for (const Request& request : warp.requests.all) counters->add(request);
  warp.requests.clear();
  for (u32 left = warp.alive; left; left &= left - 1) warp.threads[__builtin_ctz(left)].trail.next_request = 0;
}

// The running thread's part of a request. What is neither in shared nor in global memory is the thread's own.
static void count_access(tir_Access access, const void* pointer, size_t bytes, const void* site = nullptr) {
  if (!counters || !bytes) return;
  Thread& thread = *call->thread;
  u64 address = (size_t)pointer - (size_t)call->shared();
  const bool is_shared = address < call->shared_bytes;
  if (!is_shared) {
    const Counters::Buffer* buffer = counters->buffer_of(pointer);
    if (!buffer) return;
    address = buffer->address + ((size_t)pointer - buffer->start);
  }
  Warp& warp = call->warp();
  const int lane = thread.number % 32;
  Request& request = warp.requests.joined_by(lane, thread.trail, (u64)site, access, is_shared);
  request.addresses[lane] = address, request.bytes[lane] = std::min<size_t>(bytes, 16);
  if (warp.alive == 1u << lane && warp.requests.all.size() == 1) count_requests(warp);  // a lone thread waits for no other
}

// A TMA copy of the box at `corner`. What lies outside the tensor is not moved.
static void count_box(tir_Access access, const Tensor& tensor, const int* corner) {
  const Counters::Buffer* buffer = counters ? counters->buffer_of(tensor.data) : nullptr;
  if (!buffer) return;
  i64 first[5], extents[5], rows = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    first[axis] = tir_max(corner[axis], 0);
    extents[axis] = tir_min((i64)corner[axis] + tensor.box[axis], tensor.extents[axis]) - first[axis];
    if (extents[axis] <= 0) return;
    if (axis) rows *= extents[axis];
  }
  Counts& counts = counters->at(call->thread->trail.line);
  const u64 row_bytes = extents[0] * tensor.element_bytes;
  u64 sectors = 0, last = ~0ull;
  for (i64 row = 0; row < rows; ++row) {
    u64 start = buffer->address + ((size_t)tensor.data - buffer->start) + first[0] * tensor.element_bytes;
    for (i64 axis = 1, rest = row; axis < tensor.rank; rest /= extents[axis++])
      start += (first[axis] + rest % extents[axis]) * tensor.strides[axis];
    for (u64 sector = start / SECTOR_BYTES; sector * SECTOR_BYTES < start + row_bytes; last = sector++)
      if (sector != last) ++sectors, counters->touch(counts, sector);
  }
  Counters::add_traffic(counts, access, rows * row_bytes, sectors);
  counts.other_passes += rows * row_bytes / PASS_BYTES;
}

static void count_launch(const i64* grid, const i64* block, i64 shared_bytes) {
  if (!counters) return;
  const auto field = [](const char* name, u64 value) { return '"' + std::string(name) + "\": " + std::to_string(value) + ", "; };
  std::string lines;
  for (size_t line = 0; line < counters->by_line.size(); ++line) {
    const Counts &counts = counters->by_line[line], none;
    if (!std::memcmp(&counts, &none, sizeof none)) continue;
    lines += lines.empty() ? "{" : ", {";
#define TIR_JSON(name) lines += field(#name, counts.name);
    TIR_COUNTS(TIR_JSON)
    lines += "\"line\": " + std::to_string(line) + "}";
  }
  counters->report += '{' + field("kernel", call->kernel - call->module.kernels) + field("blocks", grid[0] * grid[1] * grid[2]) +
                      field("threads", block[0] * block[1] * block[2]) + field("shared_bytes", shared_bytes) +
                      "\"statements\": [" + lines + "]}\n";
  counters->by_line.clear();
  for (const u64 sector : counters->touched) counters->is_touched[sector] = false;
  counters->touched.clear();
}

}  // namespace emulator

void tir_count(tir_Access access, const void* pointer, u64 bytes, const void* site) {
  const emulator::Thread* thread = emulator::call ? emulator::call->thread : nullptr;  // the host's code has none
  if (thread && (size_t)pointer - (size_t)thread->fiber.stack >= emulator::STACK_BYTES)
    emulator::count_access(access, pointer, bytes, site);
}

void tir_count_product(int bytes) {
  emulator::Counts& counts = emulator::counters->at(emulator::call->thread->trail.line);
  ++(bytes == 8 ? counts.f64_products : counts.f32_products);
}

void tir_count_tensor(int products, int operand_bytes) {
  emulator::counters->at(emulator::call->thread->trail.line).tensor_bytes += products * operand_bytes;
}

void tir_at_line(int line) { emulator::call->thread->trail.line = line; }

tir_Loop::tir_Loop(int line) : outside(emulator::call->thread->trail.iteration) { tir_at_line(line); }
tir_Loop::~tir_Loop() { emulator::call->thread->trail.iteration = outside; }
bool tir_Loop::is_new() { return !trips++; }
bool tir_Loop::next_trip() {
  emulator::call->thread->trail.iteration = emulator::mixed(outside, trips++);
  return true;
}

// The calls of this thread are counted from now on. `spans` has the start and the size of each buffer in global memory.
TIR_EXPORT void tir_start_counting(const u64* spans, int count) {
  delete emulator::counters;
  emulator::counters = new emulator::Counters;
  size_t address = 0;
  for (int at = 0; at < count; ++at) {
    emulator::counters->buffers.push_back({spans[2 * at], spans[2 * at + 1], address});
    address += (spans[2 * at + 1] + 255) / 256 * 256;
  }
  emulator::counters->is_touched.resize(address / emulator::SECTOR_BYTES);
}

// The text is good until this thread's next report.
TIR_EXPORT const char* tir_stop_counting() {
  static thread_local std::string report;
  report = std::move(emulator::counters->report);
  delete emulator::counters;
  emulator::counters = nullptr;
  return report.c_str();
}
