// What torch asks of a device type: a current device, streams and events, and an allocator.
// Work is done as soon as it is queued. streams.h finds what would go wrong if it were not.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include <atomic>
#include <mutex>
#include <set>
#include <vector>

#include "streams.h"

namespace standin {

thread_local DeviceIndex current_device = 0;

Device cuda_device(std::optional<Device> named) {
  return Device(kCUDA, named && named->has_index() ? named->index() : current_device);
}

// Python's callback for transfers, events and waits.
void (*listener)(const char* what, bool waits) = nullptr;

void report(const char* what, bool waits = false) {
  if (listener) listener(what, waits);
}

// A non-blocking copy to the host arrives only when the host waits. Until then its destination reads as NaN.
struct Download {
  Storage keep_alive;
  void* destination;
  std::vector<char> bytes;
};
std::mutex downloads_mutex;
auto& downloads = *new std::vector<Download>();  // Never destroyed: torch may be gone first.

void delay_arrival(const at::Tensor& destination) {
  if (!destination.is_non_overlapping_and_dense()) return;
  auto* start = static_cast<char*>(destination.data_ptr());
  std::lock_guard lock(downloads_mutex);
  downloads.push_back({destination.storage(), start, {start, start + destination.nbytes()}});
  memset(start, 0xFF, destination.nbytes());
}

void wait_for_device(const char* why) {
  std::vector<Download> arrived;
  {
    std::lock_guard lock(downloads_mutex);
    arrived.swap(downloads);
  }
  for (auto& each : arrived) memcpy(each.destination, each.bytes.data(), each.bytes.size());
  report(why, true);
}

void wait_for_stream(Stream stream, const char* why) {
  races.host_waits(races.record(stream));
  wait_for_device(why);
}

// An event is the clock of the stream that recorded it.
struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kCUDA, current_device); }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < kDevices, "invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return current_stream(cuda_device(device).index()); }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, cuda_device(device)); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<unsigned> handed_out;
    return stream_with_id(cuda_device(device).index(), 1 + handed_out++ % (kStreamsPerDevice - 1));
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    auto before = getStream(stream.device());
    current_stream_ids[stream.device_index()] = stream.id();
    return before;
  }
  bool queryStream(const Stream& stream) const override {
    races.host_waits(races.record(stream));
    return true;
  }
  void recordDataPtrOnStream(const DataPtr& memory, const Stream& stream) const override {
    races.record_stream(memory.get(), stream);
  }

  void record(void** event, const Stream& stream, const DeviceIndex, const EventFlag) const override {
    if (!*event) *event = new Clock;
    *static_cast<Clock*>(*event) = races.record(stream);
    report("record");
  }
  void block(void* event, const Stream& stream) const override { races.stream_waits(stream, *static_cast<Clock*>(event)); }
  bool queryEvent(void* event) const override {
    std::lock_guard lock(downloads_mutex);
    if (downloads.empty()) races.host_waits(*static_cast<Clock*>(event));
    return downloads.empty();
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }

  void synchronizeEvent(void* event) const override {
    races.host_waits(*static_cast<Clock*>(event));
    wait_for_device("event");
  }
  void synchronizeStream(const Stream& stream) const override { wait_for_stream(stream, "stream"); }
  void synchronizeDevice(const DeviceIndex device) const override {
    races.host_waits_for_device(device < 0 ? current_device : device);
    wait_for_device("device");
  }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// Host memory, aligned as CUDA's allocator does it.
struct DeviceAllocator : Allocator {
  static constexpr size_t kAlignment = 512;

  DataPtr allocate(size_t size) override {
    void* memory = size ? aligned_alloc(kAlignment, (size + kAlignment - 1) / kAlignment * kAlignment) : nullptr;
    races.allocate(memory, size, current_device);
    return {memory, memory, release, Device(kCUDA, current_device)};
  }
  static void release(void* memory) {
    races.free(memory);
    free(memory);
  }
  void copy_data(void* destination, const void* source, size_t size) const override {
    memcpy(destination, source, size);
  }
} allocator;

// Ordinary memory that is remembered, since DDP asks whether its own is pinned.
std::mutex pinned_mutex;
auto& pinned_blocks = *new std::set<const void*>();

struct PinnedAllocator : DeviceAllocator {
  DataPtr allocate(size_t size) override {
    void* memory = malloc(size + 1);
    std::lock_guard lock(pinned_mutex);
    pinned_blocks.insert(memory);
    return {memory, memory, release, Device(kCPU)};
  }
  static void release(void* memory) {
    std::lock_guard lock(pinned_mutex);
    pinned_blocks.erase(memory);
    free(memory);
  }
} pinned_allocator;

}  // namespace standin

namespace c10d {

// DDP times its phases for its own log, and insists on a timer for each type of device.
struct NoTimer : Timer {
  explicit NoTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, NoTimer);

}  // namespace c10d

namespace at {

// torch looks this class up by its name.
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return standin::kDevices; }
  DeviceIndex getCurrentDevice() const override { return standin::current_device; }
  Allocator* getPinnedMemoryAllocator() const override { return &standin::pinned_allocator; }
  bool isPinnedPtr(const void* memory) const override {
    std::lock_guard lock(standin::pinned_mutex);
    return standin::pinned_blocks.count(memory);
  }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return detail::getDefaultCPUGenerator(); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
