// Device memory and pinned memory, both taken from the host's heap.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>
#include <memory>

#include "activity.h"

namespace sim {

// Shared with queued copies, so that a tensor can be freed while its copy is pending.
using Bytes = std::shared_ptr<void>;

struct Block {
  Bytes bytes;
  size_t size;
  c10::Device device;  // the CPU for pinned memory
};

struct Usage {
  c10::CachingAllocator::Stat bytes, blocks;
  int64_t failures = 0;
  double fraction = 1;  // of the capacity, that this process may use
};

inline auto& blocks = leaked<std::map<const char*, Block>>();
inline Usage usage[kMaxDevices];
inline int64_t capacity = 0;  // of each device

// CUDA's allocator hands out multiples of 512 bytes.
inline int64_t counted_size(size_t size) { return is_cuda() ? (size + 511) / 512 * 512 : size; }

inline const Block* block_holding(const void* pointer) {
  Lock lock(state_mutex);
  auto address = static_cast<const char*>(pointer);
  auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return nullptr;
  auto& [start, block] = *std::prev(after);
  return address < start + block.size ? &block : nullptr;
}

inline bool is_pinned(const void* pointer) {
  Lock lock(state_mutex);
  auto block = block_holding(pointer);
  return block && block->device.is_cpu();
}

inline c10::Device device_holding(const void* pointer) {
  Lock lock(state_mutex);
  auto block = block_holding(pointer);
  return block ? block->device : checked_device(-1);
}

inline void release_block(void* pointer) {
  Lock lock(state_mutex);
  auto entry = blocks.extract(static_cast<const char*>(pointer));
  const Block& block = entry.mapped();
  if (block.device.is_cpu()) return;
  usage[block.device.index()].bytes.decrease(counted_size(block.size));
  usage[block.device.index()].blocks.decrease(1);
}

inline void check_room(size_t size, c10::Device device) {
  Usage& used = usage[device.index()];
  int64_t allowed = capacity * static_cast<long double>(used.fraction);
  if (counted_size(size) <= allowed - used.bytes.current) return;
  ++used.failures;
  // Libraries that retry with a smaller batch look for CUDA's own first words.
  TORCH_CHECK_WITH(OutOfMemoryError, false, is_cuda() ? "CUDA out of memory. Simulated " : "",
                   device, " is out of memory. Tried to allocate ", size, " bytes with ",
                   used.bytes.current, " of ", allowed, " in use.");
}

// `make` gives the bytes, and is called only if the device has room for them.
template <class Make>
at::DataPtr new_block(size_t size, c10::Device device, Make make) {
  if (size == 0) return {nullptr, device};
  start_or_refuse_fork();
  Lock lock(state_mutex);
  if (!device.is_cpu()) check_room(size, device);
  Bytes bytes = make();
  void* address = bytes.get();
  blocks.emplace(static_cast<const char*>(address), Block{std::move(bytes), size, device});
  if (!device.is_cpu()) {
    Usage& used = usage[device.index()];
    used.bytes.increase(counted_size(size));
    used.blocks.increase(1);
    note_memory(device.index(), used.bytes.current);
  }
  return {address, address, release_block, device};
}

inline at::DataPtr allocate_block(size_t size, c10::Device device) {
  auto block = new_block(size, device, [&] { return Bytes(c10::alloc_cpu(size), c10::free_cpu); });
  if (size) std::memset(block.get(), 0xFF, size);  // floats that nobody wrote read as NaN
  return block;
}

struct DeviceAllocator final : c10::DeviceAllocator {
  at::DataPtr allocate(size_t size) override { return allocate_block(size, checked_device(-1)); }

  // It caches nothing, so what is reserved is what is in use.
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    Lock lock(state_mutex);
    const Usage& used = usage[checked_index(index)];
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = used.bytes;
    stats.active_bytes[0] = stats.requested_bytes[0] = used.bytes;
    stats.allocation[0] = stats.active[0] = stats.segment[0] = used.blocks;
    stats.num_ooms = used.failures;
    return stats;
  }

  void resetPeakStats(c10::DeviceIndex index) override {
    Lock lock(state_mutex);
    usage[checked_index(index)].bytes.reset_peak();
    usage[checked_index(index)].blocks.reset_peak();
  }

  void resetAccumulatedStats(c10::DeviceIndex index) override {
    Lock lock(state_mutex);
    Usage& used = usage[checked_index(index)];
    used.bytes.reset_accumulated();
    used.blocks.reset_accumulated();
    used.failures = 0;
  }

  // Not marked `override`: torch 2.9 has no such method.
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) {
    Lock lock(state_mutex);
    return {std::max<int64_t>(capacity - usage[checked_index(index)].bytes.current, 0), capacity};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const at::DataPtr&, c10::Stream) override {}
};

struct PinnedAllocator final : at::HostAllocator {
  // Wherever CUDA has a card, `pin_memory=True` asks CUDA's allocator and no other, which starts a
  // context there. So we take its place. What it has handed out already stays in its care.
  void take_over_from_cuda() {
    replaced = is_cuda() ? nullptr : at::getHostAllocator(c10::kCUDA);
    if (replaced || is_cuda()) at::setHostAllocator(c10::kCUDA, this, 1);
  }
  bool record_event(void* pointer, void* context, c10::Stream stream) override {
    return replaced && !is_pinned(pointer) && replaced->record_event(pointer, context, stream);
  }
  void empty_cache() override {
    if (replaced) replaced->empty_cache();
  }
  at::HostStats get_stats() override { return replaced ? replaced->get_stats() : at::HostStats(); }
  void reset_accumulated_stats() override {
    if (replaced) replaced->reset_accumulated_stats();
  }
  void reset_peak_stats() override {
    if (replaced) replaced->reset_peak_stats();
  }

  at::HostAllocator* replaced = nullptr;

  at::DataPtr allocate(size_t size) override { return allocate_block(size, c10::kCPU); }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
};

inline auto& device_allocator = leaked<DeviceAllocator>();
inline auto& pinned_allocator = leaked<PinnedAllocator>();

}  // namespace sim
