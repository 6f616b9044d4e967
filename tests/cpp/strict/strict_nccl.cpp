// Every call first has the ranks compare what they are about to do, and then runs to its end. So a
// mismatch is an error on all of them, where NCCL would hang or mix up their bytes.
#include "strict/strict_nccl.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include <iostream>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "distributed/backends.h"
#include "distributed/collectives.h"

namespace {

using Tensors = std::vector<at::Tensor>;
using Work = c10::intrusive_ptr<c10d::Work>;

/// By rank, the bytes that this process has sent there in all-to-alls.
std::vector<int64_t>& bytes_sent() {
  static std::vector<int64_t> all(64);
  return all;
}

/// Work that has ended.
struct Done final : c10d::Work {
  explicit Done(const Tensors& result) { future->markCompleted(result); }
  bool isCompleted() override { return true; }
  bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }

  c10::intrusive_ptr<c10::ivalue::Future> future =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
};

/// The tensor's dtype and size, which is all that NCCL knows of it.
std::string checked(const at::Tensor& tensor) {
  constexpr std::array kDtypes{at::kByte, at::kChar,  at::kBool,   at::kInt,     at::kLong,
                               at::kHalf, at::kFloat, at::kDouble, at::kBFloat16};
  TORCH_CHECK(tensor.layout() == at::kStrided && tensor.is_contiguous(),
              "strict: tensors must be dense and contiguous.");
  TORCH_CHECK(std::ranges::count(kDtypes, tensor.scalar_type()) == 1, "strict: NCCL has no dtype ",
              tensor.scalar_type(), ".");
  return c10::str(tensor.scalar_type(), "[", tensor.numel(), "]");
}

std::string checked(const Tensors& tensors) {
  TORCH_CHECK(tensors.size() == 1, "strict: a call takes one tensor of each rank.");
  return checked(tensors[0]);
}

class StrictNccl final : public c10d::Backend {
 public:
  explicit StrictNccl(std::shared_ptr<c10d::Backend> gloo)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {
    bind();
  }

  /// The CPU is this backend's GPU.
  void bind() { bound_device_id_ = at::kCPU; }
  // NOLINTNEXTLINE(readability-const-return-type): it is c10d's signature.
  const std::string getBackendName() const override { return "strict-nccl"; }
  uint64_t getSequenceNumberForGroup() override { return calls_; }

  /// With STRICT_PEERS_ARE_GONE, it waits until it is aborted, as NCCL does for a dead peer.
  void shutdown() override {
    if (std::getenv("STRICT_PEERS_ARE_GONE") != nullptr) {
      aborted_.wait(false);
    }
  }
  void abort() override {
    std::cout << "strict: aborted\n" << std::flush;
    aborted_ = true;
    aborted_.notify_all();
  }

  Work broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return collective(c10::str("broadcast of ", checked(tensors), " from ", options.rootRank),
                      tensors, [&] { gloo_->broadcast(tensors, options)->wait(); });
  }

  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return collective("allreduce of " + checked(tensors), tensors,
                      [&] { reduce_all(tensors[0], options.reduceOp); });
  }

  Work allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::AllgatherOptions& /*options*/) override {
    for (const at::Tensor& output : outputs.at(0)) {
      TORCH_CHECK(checked(output) == checked(inputs), "strict: the sizes of a gather must match.");
    }
    return collective("allgather of " + checked(inputs), outputs[0],
                      [&] { gloo_->allgather(outputs, inputs)->wait(); });
  }

  Work _allgather_base(at::Tensor& output, at::Tensor& input,
                       const c10d::AllgatherOptions& options) override {
    checked(output);
    std::vector<Tensors> outputs{output.view({getSize(), output.numel() / getSize()}).unbind()};
    checked(input);
    Tensors inputs{input.flatten().clone()};
    return allgather(outputs, inputs, options);
  }

  Work _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                            const c10d::ReduceScatterOptions& options) override {
    return collective(c10::str("reduce_scatter of ", checked(input), " to ", checked(output)),
                      {output}, [&] {
                        const at::Tensor sum = input.clone();
                        reduce_all(sum, options.reduceOp);
                        output.view(-1).copy_(sum.view({getSize(), output.numel()})[getRank()]);
                      });
  }

  Work allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                       const c10d::AllgatherOptions& options) override {
    for (size_t i = 0; i < inputs.size(); ++i) {
      _allgather_base(outputs.at(i), inputs[i], options);
    }
    return c10::make_intrusive<Done>(outputs);
  }

  Work reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                       const c10d::ReduceScatterOptions& options) override {
    for (size_t i = 0; i < inputs.size(); ++i) {
      _reduce_scatter_base(outputs.at(i), inputs[i], options);
    }
    return c10::make_intrusive<Done>(outputs);
  }

  Work scatter(Tensors& outputs, std::vector<Tensors>& inputs,
               const c10d::ScatterOptions& options) override {
    return collective(c10::str("scatter of ", checked(outputs), " from ", options.rootRank),
                      outputs, [&] { gloo_->scatter(outputs, inputs, options)->wait(); });
  }

  Work gather(std::vector<Tensors>& outputs, Tensors& inputs,
              const c10d::GatherOptions& options) override {
    return collective(c10::str("gather of ", checked(inputs), " to ", options.rootRank), inputs,
                      [&] { gloo_->gather(outputs, inputs, options)->wait(); });
  }

  Work barrier(const c10d::BarrierOptions& /*options*/) override {
    return collective("barrier", {}, [] {});
  }

  Work alltoall(Tensors& outputs, Tensors& inputs,
                const c10d::AllToAllOptions& /*options*/) override {
    return collective("alltoall", outputs, [&] {
      TORCH_CHECK(std::ssize(inputs) == getSize() && outputs.size() == inputs.size(),
                  "strict: alltoall takes a tensor for each rank.");
      for (int hop = 0; hop < getSize(); ++hop) {
        const int to = (getRank() + hop) % getSize();
        const int from = (getRank() + getSize() - hop) % getSize();
        const at::Tensor& out = inputs[static_cast<size_t>(to)];
        const at::Tensor& in = outputs[static_cast<size_t>(from)];
        const std::string coming = swap_texts(checked(out), to, from);
        TORCH_CHECK(coming == checked(in), "strict: rank ", from, " sends ", coming, " into ",
                    checked(in), ".");
        bytes_sent().at(static_cast<size_t>(to)) += static_cast<int64_t>(out.nbytes());
        swap(out, to, in, from);
      }
    });
  }

  Work send(Tensors& tensors, int to, int tag) override { return pair(true, tensors, to, tag); }
  Work recv(Tensors& tensors, int from, int tag) override {
    return pair(false, tensors, from, tag);
  }

 private:
  static at::Tensor as_bytes(const std::string& text) {
    const at::Tensor bytes = at::zeros({128}, at::kByte);
    text.copy(static_cast<char*>(bytes.data_ptr()), 127);
    return bytes;
  }
  static std::string as_text(const at::Tensor& bytes) {
    return static_cast<const char*>(bytes.const_data_ptr());
  }

  void swap(const at::Tensor& out, int to, const at::Tensor& in, int from) const {
    if (to == getRank()) {
      in.copy_(out);
      return;
    }
    Tensors outs{out};
    Tensors ins{in};
    const Work receiving = in.numel() > 0 ? gloo_->recv(ins, from, 0) : Work();
    if (out.numel() > 0) {
      gloo_->send(outs, to, 0)->wait();
    }
    if (receiving) {
      receiving->wait();
    }
  }

  std::string swap_texts(const std::string& text, int to, int from) const {
    const at::Tensor heard = as_bytes("");
    swap(as_bytes(text), to, heard, from);
    return as_text(heard);
  }

  void reduce_all(const at::Tensor& tensor, const c10d::ReduceOp& op) const {
    const bool mean = op == c10d::ReduceOp::AVG;
    Tensors tensors{tensor};
    gloo_->allreduce(tensors, {.reduceOp = mean ? c10d::ReduceOp() : op})->wait();
    if (mean) {
      tensor.div_(getSize());
    }
  }

  /// NCCL matches calls by their sequence, which two threads that call at once do not have.
  std::unique_lock<std::mutex> alone() {
    std::unique_lock lock(busy_, std::try_to_lock);
    TORCH_CHECK(lock.owns_lock(), "strict: two threads use one group at once.");
    return lock;
  }

  Work collective(const std::string& what, const Tensors& result,
                  const std::function<void()>& run) {
    const auto lock = alone();
    const at::RecordFunctionGuard unobserved(false);
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    ++calls_;
    Tensors own{as_bytes(what)};
    std::vector<Tensors> all{at::empty({getSize(), own[0].numel()}, at::kByte).unbind()};
    gloo_->allgather(all, own)->wait();
    for (const at::Tensor& other : all[0]) {
      TORCH_CHECK(as_text(other) == what, "strict: the ranks' calls differ: ", what, " and ",
                  as_text(other), ".");
    }
    run();
    return c10::make_intrusive<Done>(result);
  }

  /// Outside of a batch, NCCL's send does not end before its receive starts, nor the reverse.
  Work pair(bool sends, Tensors& tensors, int peer, int tag) {
    const auto lock = alone();
    TORCH_CHECK(tag == 0, "strict: NCCL ignores tags; got ", tag, ".");
    const auto words = [&](bool sending) {
      return (sending ? "send " : "receive ") + checked(tensors);
    };
    const std::string theirs = swap_texts(words(sends), peer, peer);
    TORCH_CHECK(theirs == words(!sends), "strict: this would deadlock: ", words(sends), " meets ",
                theirs, ".");
    (sends ? gloo_->send(tensors, peer, 0) : gloo_->recv(tensors, peer, 0))->wait();
    return c10::make_intrusive<Done>(tensors);
  }

  std::shared_ptr<c10d::Backend> gloo_;
  std::mutex busy_;
  std::atomic<bool> aborted_ = false;
  uint64_t calls_ = 0;
};

/// Puts the strict backend in the place of Gloo in one of Python's process groups.
void install(const std::string& name) {
  const auto group = c10d::resolve_process_group(name);
  const auto strict = c10::make_intrusive<StrictNccl>(samestep::share(group->getBackend(at::kCPU)));
  group->setBackend(at::kCPU, c10d::ProcessGroup::BackendType::CUSTOM, strict);
  group->setDefaultBackend(c10d::ProcessGroup::BackendType::CUSTOM);
  strict->bind();
}

}  // namespace

samestep::Group strict_twin(const samestep::Group& group) {
  return group.size() == 1
             ? group
             : samestep::Group::from_c10d(c10::make_intrusive<StrictNccl>(group.backends().host));
}

samestep::BackendPointer strict_over(const samestep::BackendPointer& gloo) {
  return c10::make_intrusive<StrictNccl>(samestep::share(gloo));
}

TORCH_LIBRARY(strict_nccl, library) {
  library.def("take_bytes_sent",
              [] { return std::exchange(bytes_sent(), std::vector<int64_t>(64)); });
  library.def("install", install);
}
