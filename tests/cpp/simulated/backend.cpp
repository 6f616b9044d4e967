// The device's backend for c10d. Like NCCL, it works on a stream of its own, for which the caller's
// stream must wait. The strict backend moves the bytes, and enforces NCCL's other rules.
#include <c10/core/StreamGuard.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "base/lists.h"
#include "base/streams.h"
#include "distributed/backends.h"
#include "simulated/device.h"
#include "strict/strict_nccl.h"

namespace simulated {
namespace {

using Tensors = std::vector<at::Tensor>;
using Work = c10::intrusive_ptr<c10d::Work>;

/// A collective that is queued. It keeps its tensors alive until a stream has waited for it.
class Queued final : public c10d::Work {
 public:
  Queued(c10::Stream stream, Tensors reads, const Tensors& writes)
      : stream_(stream), kept_(std::move(reads)), results_(writes) {
    samestep::append(kept_, writes);
    done_.record(stream_);
  }

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    done_.block(stream_now(stream_.device()));
    kept_.clear();
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const c10::StreamGuard on_own(stream_);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                           std::vector{stream_.device()});
    future->markCompleted(results_);
    return future;
  }

 private:
  c10::Stream stream_;
  c10::Event done_{kType};
  Tensors kept_;
  Tensors results_;
};

Tensors hosts(const Tensors& tensors) {
  return samestep::transformed(tensors, on_host);
}

class DeviceBackend final : public c10d::Backend {
 public:
  explicit DeviceBackend(const samestep::BackendPointer& gloo)
      : Backend(gloo->getRank(), gloo->getSize()), strict_(strict_over(gloo)) {}

  // NOLINTNEXTLINE(readability-const-return-type): it is c10d's signature.
  const std::string getBackendName() const override { return "simnccl"; }
  uint64_t getSequenceNumberForGroup() override { return strict_->getSequenceNumberForGroup(); }

  Work broadcast(Tensors& all, const c10d::BroadcastOptions& options) override {
    const bool sends = options.rootRank == getRank();
    return queue(all, sends ? Tensors() : all,
                 [&](Tensors& in, Tensors&) { strict_->broadcast(in, options); });
  }
  Work allreduce(Tensors& all, const c10d::AllreduceOptions& options) override {
    return queue({}, all, [&](Tensors&, Tensors& out) { strict_->allreduce(out, options); });
  }
  Work allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::AllgatherOptions& options) override {
    return queue(inputs, outputs.at(0), [&](Tensors& in, Tensors& out) {
      std::vector lists(1, out);
      strict_->allgather(lists, in, options);
    });
  }
  Work allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                       const c10d::AllgatherOptions& options) override {
    return queue(inputs, outputs, [&](Tensors& in, Tensors& out) {
      strict_->allgather_into_tensor_coalesced(out, in, options);
    });
  }
  Work _allgather_base(at::Tensor& output, at::Tensor& input,
                       const c10d::AllgatherOptions& options) override {
    return queue({input}, {output}, [&](Tensors& in, Tensors& out) {
      strict_->_allgather_base(out[0], in[0], options);
    });
  }
  Work reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                       const c10d::ReduceScatterOptions& options) override {
    return queue(inputs, outputs, [&](Tensors& in, Tensors& out) {
      strict_->reduce_scatter_tensor_coalesced(out, in, options);
    });
  }
  Work _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                            const c10d::ReduceScatterOptions& options) override {
    return queue({input}, {output}, [&](Tensors& in, Tensors& out) {
      strict_->_reduce_scatter_base(out[0], in[0], options);
    });
  }
  Work scatter(Tensors& outputs, std::vector<Tensors>& inputs,
               const c10d::ScatterOptions& options) override {
    return queue(inputs.empty() ? Tensors() : inputs[0], outputs, [&](Tensors& in, Tensors& out) {
      std::vector lists(inputs.size(), in);
      strict_->scatter(out, lists, options);
    });
  }
  Work gather(std::vector<Tensors>& outputs, Tensors& inputs,
              const c10d::GatherOptions& options) override {
    return queue(inputs, outputs.empty() ? Tensors() : outputs[0], [&](Tensors& in, Tensors& out) {
      std::vector lists(outputs.size(), out);
      strict_->gather(lists, in, options);
    });
  }
  Work alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    return queue(inputs, outputs,
                 [&](Tensors& in, Tensors& out) { strict_->alltoall(out, in, options); });
  }
  Work barrier(const c10d::BarrierOptions& options) override {
    Work work = queue({}, {}, [&](Tensors&, Tensors&) { strict_->barrier(options); });
    work->wait();
    stream_now(kType).synchronize();
    return work;
  }

 private:
  Work queue(const Tensors& reads, const Tensors& writes,
             const std::function<void(Tensors&, Tensors&)>& collective) {
    Tensors all = reads;
    samestep::append(all, writes);
    const c10::Device device =
        getBoundDeviceId().value_or(all.empty() ? stream_now(kType).device() : all[0].device());
    for (const at::Tensor& tensor : all) {
      TORCH_CHECK(tensor.device() == device, "simulated: this backend serves ", device, "; got ",
                  tensor.device(), ".");
    }
    const c10::Stream own(c10::Stream::UNSAFE, device, stream_);
    samestep::order_streams(stream_now(device), own);
    launch(queue_of(own), "a collective", reads, writes);
    {
      const std::scoped_lock lock(machine().mutex);
      ++machine().launches["a collective"];
    }
    Tensors in = hosts(reads);
    Tensors out = hosts(writes);
    collective(in, out);
    return c10::make_intrusive<Queued>(own, reads, writes);
  }

  samestep::BackendPointer strict_;
  static inline std::atomic<c10::StreamId> made_ = 0;
  /// The pool has the streams up to 32.
  c10::StreamId stream_ = 33 + (made_++ % 31);
};

/// Python has made a Gloo backend for the device, in whose place this puts the device's own.
void install(const std::string& name) {
  using Kind = c10d::ProcessGroup::BackendType;
  const auto group = c10d::resolve_process_group(name);
  const auto own = c10::make_intrusive<DeviceBackend>(group->getBackend(kType));
  own->setGroupUid(name);
  group->setBackend(kType, Kind::NCCL, own);
  group->setDefaultBackend(Kind::NCCL);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(simulated, library) {
  library.def("install_backend", install);
  samestep::Group::register_backend(kType, [](const samestep::BackendRequest& asked) {
    const samestep::Backends ranks{
        .rank = asked.rank, .size = asked.size, .timeout = asked.timeout};
    return c10::make_intrusive<DeviceBackend>(samestep::make_gloo(asked.store, ranks));
  });
}

}  // namespace simulated
