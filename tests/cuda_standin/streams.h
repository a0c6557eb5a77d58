// Finds the races between streams that a GPU could have, although the stand-in does all work as soon as it is queued.
//
// Each stream counts its pieces of work, and has a vector clock: how far it knows every stream to have come. A wait
// passes that knowledge on. Each block of memory remembers its uses, and a new use must know of those it conflicts with.
#pragma once

#include <c10/core/Stream.h>
#include <c10/util/StringUtil.h>

#include <array>
#include <bitset>
#include <map>
#include <mutex>
#include <vector>

namespace standin {

using namespace c10;

constexpr DeviceIndex kDevices = 2;
constexpr int kStreamsPerDevice = 33;  // The default one, and a pool that is handed out in turns, as torch's is.
constexpr int kStreams = kDevices * kStreamsPerDevice;

using Clock = std::array<uint64_t, kStreams>;

thread_local std::array<StreamId, kDevices> current_stream_ids{};

Stream stream_with_id(DeviceIndex device, StreamId id) { return Stream(Stream::UNSAFE, Device(kCUDA, device), id); }

Stream current_stream(DeviceIndex device) { return stream_with_id(device, current_stream_ids[device]); }

class Races {
 public:
  // Order.

  Clock record(Stream stream) {
    std::lock_guard lock(mutex_);
    return clocks_[number(stream)];
  }

  void stream_waits(Stream stream, const Clock& event) {
    std::lock_guard lock(mutex_);
    join(clocks_[number(stream)], event);
  }

  // All that the host queues from now on comes after the event, on whatever stream.
  void host_waits(const Clock& event) {
    std::lock_guard lock(mutex_);
    join(finished_, event);
  }

  void host_waits_for_device(DeviceIndex device) {
    for (StreamId id = 0; id < kStreamsPerDevice; id++) host_waits(record(stream_with_id(device, id)));
  }

  // Memory, by the rules of torch's caching allocator. A block belongs to the stream that it was allocated on. Once it
  // is freed, that stream may have it again at once, unless `record_stream` has named other streams to wait for.

  void allocate(const void* memory, size_t size, DeviceIndex device) {
    if (!memory) return;
    std::lock_guard lock(mutex_);
    auto [found, is_new] = blocks_.try_emplace(address(memory));
    Block& block = found->second;
    block.owners++;
    if (!is_new) return;
    block.size = size, block.home = number(current_stream(device)), block.serial = ++allocations_;
    // The work that its stream has queued may still be using the memory for an earlier tensor.
    block.uses.push_back({"its allocation", block.home, clocks_[block.home][block.home], 0, size, true});
    count(block, size);
  }

  // Pinned memory, which a device reaches over the bus. No stream orders the host's own use of it.

  void pin(const void* memory, size_t size, DeviceIndex device) {
    std::lock_guard lock(mutex_);
    Block& block = blocks_[address(memory)];
    block.size = size, block.home = number(current_stream(device)), block.owners = 1, block.is_pinned = true;
    count(block, size);
  }

  void unpin(const void* memory) {
    std::lock_guard lock(mutex_);
    const Block& block = blocks_.at(address(memory));
    for (auto& use : block.uses) {
      if (!is_finished(use)) hazards_ += str("too early: the host takes pinned memory back before ", describe(use), "\n");
    }
    count(block, -block.size);
    blocks_.erase(address(memory));
  }

  void free(const void* memory) {
    std::lock_guard lock(mutex_);
    auto found = blocks_.find(address(memory));
    if (found == blocks_.end() || --found->second.owners) return;
    const Block& block = found->second;
    auto reported = block.recorded;
    for (auto use = block.uses.rbegin(); use != block.uses.rend(); use++) {
      if (reported[use->stream] || precedes(*use, block.home)) continue;
      freed_in_use_.push_back({*use, block.home, allocations_});
      reported[use->stream] = true;
    }
    count(block, -block.size);
    blocks_.erase(found);
  }

  void record_stream(const void* memory, Stream stream) {
    std::lock_guard lock(mutex_);
    if (auto found = containing(memory); found != blocks_.end()) found->second.recorded[number(stream)] = true;
  }

  // The current stream uses `size` bytes from `memory` on, or with no size the whole block. `what` must stay alive.
  void use(const char* what, const void* memory, std::optional<size_t> size, bool writes) {
    std::lock_guard lock(mutex_);
    auto found = containing(memory);
    if (found == blocks_.end()) {
      hazards_ += str("pageable: ", what, " touches memory that is neither a device's nor pinned\n");
      return;
    }
    Block& block = found->second;
    int stream = number(current_stream(block.home / kStreamsPerDevice));
    size_t begin = size ? address(memory) - found->first : 0;
    Use now{what, stream, ++clocks_[stream][stream], begin, begin + size.value_or(block.size), writes};
    check_against_freed_blocks(block, now);
    check_against_earlier_uses(block, now);
    block.uses.push_back(now);
  }

  // The bytes that each device holds, and after those the pinned ones.
  std::array<size_t, kDevices + 1> held{}, peak{};

  // One on each line.
  std::string take_hazards() {
    std::lock_guard lock(mutex_);
    return std::exchange(hazards_, "");
  }

 private:
  struct Use {
    const char* what;
    int stream;
    uint64_t time;      // By its own stream's count.
    size_t begin, end;  // Bytes within the block.
    bool writes;
  };
  struct Block {
    size_t size = 0;
    int home = 0;
    uint64_t serial = 0;
    int owners = 0;  // The results of one CPU kernel may share their memory.
    bool is_pinned = false;
    std::bitset<kStreams> recorded;
    std::vector<Use> uses;
  };
  struct FreedInUse {
    Use use;
    int home;
    uint64_t last_serial;  // Any later block of the same stream could be this memory.
  };

  void count(const Block& block, size_t change) {
    int place = block.is_pinned ? kDevices : block.home / kStreamsPerDevice;
    peak[place] = std::max(peak[place], held[place] += change);
  }

  static uintptr_t address(const void* memory) { return reinterpret_cast<uintptr_t>(memory); }
  static int number(Stream stream) { return stream.device_index() * kStreamsPerDevice + stream.id(); }

  static void join(Clock& clock, const Clock& other) {
    for (int stream = 0; stream < kStreams; stream++) clock[stream] = std::max(clock[stream], other[stream]);
  }

  static std::string describe(const Use& use) {
    return str(use.what, " on stream ", use.stream % kStreamsPerDevice, " of cuda:", use.stream / kStreamsPerDevice);
  }

  bool is_finished(const Use& use) const { return use.time <= finished_[use.stream]; }
  bool precedes(const Use& use, int stream) const { return is_finished(use) || use.time <= clocks_[stream][use.stream]; }

  std::map<uintptr_t, Block>::iterator containing(const void* memory) {
    auto found = blocks_.upper_bound(address(memory));
    if (found == blocks_.begin()) return blocks_.end();
    --found;
    return address(memory) < found->first + found->second.size ? found : blocks_.end();
  }

  // Freeing does no harm if the block's stream waits before it next takes memory. FSDP relies on that.
  void check_against_freed_blocks(const Block& block, const Use& now) {
    std::erase_if(freed_in_use_, [&](const FreedInUse& freed) {
      if (precedes(freed.use, freed.home)) return true;
      if (freed.home != block.home || block.serial <= freed.last_serial || precedes(freed.use, now.stream)) return false;
      hazards_ += str("freed in use: ", describe(now), " may be given ", freed.use.end - freed.use.begin,
                      " bytes that were freed while ", describe(freed.use), " may still use them\n");
      return true;
    });
  }

  // It also forgets the uses that the new one stands for from now on.
  void check_against_earlier_uses(Block& block, const Use& now) {
    bool has_raced = false;
    std::erase_if(block.uses, [&](const Use& earlier) {
      if (!precedes(earlier, now.stream)) {
        bool conflicts = (earlier.writes || now.writes) && earlier.begin < now.end && now.begin < earlier.end;
        if (conflicts && !std::exchange(has_raced, true)) {
          hazards_ += str("race: ", describe(now), now.writes ? " writes " : " reads ", now.end - now.begin,
                          " bytes without waiting for ", describe(earlier), "\n");
        }
        return false;
      }
      bool is_covered = now.begin <= earlier.begin && earlier.end <= now.end;
      return is_finished(earlier) || (is_covered && (now.writes || (!earlier.writes && earlier.stream == now.stream)));
    });
  }

  std::mutex mutex_;
  std::array<Clock, kStreams> clocks_{};
  Clock finished_{};  // What the host has waited for.
  std::map<uintptr_t, Block> blocks_;
  uint64_t allocations_ = 0;
  std::vector<FreedInUse> freed_in_use_;
  std::string hazards_;
};

auto& races = *new Races();  // Never destroyed: tensors may outlive it.

}  // namespace standin
