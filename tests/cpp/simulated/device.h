// A simulated accelerator, on which tests run the very lines that a GPU runs. Loading this library
// makes it torch's accelerator, under the name "sim". It computes with the CPU's kernels, so it
// says nothing about a GPU's own. It does hold a program to a GPU's rules:
//
// - Its addresses have a high bit set, so a read by the host crashes.
// - Its streams are as late as they may be. Until a stream or the host has waited for some work,
//   that work counts as not done. To touch its memory from another stream is then an error, and so
//   is to reuse memory that it still needs. A copy to the host has not arrived, and reads as NaN.
// - Each device has a generator of its own, and a cap on its memory.
// - It counts launches, and the times that the host waits.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <map>
#include <mutex>
#include <set>

namespace simulated {

inline constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
/// A stream's number among those of all devices.
using Queue = int64_t;
inline constexpr Queue kStreamsOfADevice = 64;
/// For each stream, how much of its work is known to be done.
using Clock = std::map<Queue, int64_t>;

/// One kernel's use of some bytes.
struct Access {
  Queue queue = 0;
  int64_t tick = 0;
  size_t begin = 0;
  size_t end = 0;
  bool writes = false;
};

/// One allocation.
struct Block {
  /// Where the bytes really are.
  c10::Storage host;
  size_t bytes = 0;
  /// The stream that it was allocated on, which may use it again as soon as it is freed.
  Queue home = 0;
  /// The streams that record_stream() has named.
  std::set<Queue> announced = {};
  std::vector<Access> accesses = {};
  /// The work on other streams that may still use the memory's earlier contents.
  Clock reused_from = {};
};

/// A copy to pinned memory that has not arrived yet.
struct LateCopy {
  Queue queue = 0;
  int64_t tick = 0;
  at::Tensor to;
  at::Tensor values;
};

struct Memory {
  size_t used = 0;
  size_t peak = 0;
  size_t cap = size_t{1} << 40;
};

/// All state of the simulation. Whoever uses it holds `mutex`.
struct Machine {
  std::recursive_mutex mutex;
  std::map<Queue, Clock> streams;
  Clock host;
  /// For each stream, what `reused_from` of its next allocation gets.
  std::map<Queue, Clock> freed;
  std::vector<LateCopy> late;
  std::map<int64_t, Memory> memory;
  /// Launches by the kernel's name, and the host's waits by their cause.
  std::map<std::string, int64_t> launches;
  std::map<std::string, int64_t> waits;
  /// Whether anything has asked for the number of devices, which on a GPU starts the driver.
  bool driver_started = false;
  bool started = false;
  bool has_float64 = true;
};
Machine& machine();

// streams.cpp
Queue queue_of(const c10::Stream& stream);
c10::Stream stream_now(c10::Device device);
void advance_to(Clock& behind, const Clock& ahead);
/// Makes the host wait for all that `clock` covers.
void wait_for(const Clock& clock, const std::string& cause);
/// Queues a kernel that reads and writes these tensors, some of which may be on the host. Throws if
/// it would race with work on another stream.
void launch(Queue queue, const std::string& name, const std::vector<at::Tensor>& reads,
            const std::vector<at::Tensor>& writes);

// memory.cpp
Block& block_of(const at::Tensor& tensor);
/// A CPU tensor on the same memory. Any other tensor comes back as it is.
at::Tensor on_host(const at::Tensor& tensor);
/// A tensor of `device` that takes over the memory of a CPU tensor.
at::Tensor on_device(const at::Tensor& host, c10::Device device);
/// Gives a storage of a device the memory of one on the CPU.
void replace_memory(const c10::Storage& storage, const c10::Storage& host);
c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);

// generator.cpp
const at::Generator& default_generator(c10::DeviceIndex index);
at::Generator new_generator(c10::DeviceIndex index);
/// Moves a device's generator on, and returns one of the CPU that stands for that draw.
at::Generator draw_from(at::Generator generator);

}  // namespace simulated
