// The work behind GradientReducer, in C++ and in Python. The caller runs each micro-batch's forward
// and backward pass between enter() and leave().
#pragma once

#include <samestep/data/step.h>

#include <optional>

#include "determinism/generators.h"
#include "distributed/tree_sum.h"
#include "order/record.h"

namespace samestep {

class Reduction {
 public:
  /// Collective: gives every rank rank 0's parameters and buffers.
  Reduction(const Peers& peers, const std::vector<at::Tensor>& parameters,
            const std::vector<at::Tensor>& buffers);

  /// Clears the gradients. A tied parameter may be listed more than once.
  void begin(const Peers& peers, StepInfo step, const std::vector<at::Tensor>& parameters,
             const std::vector<at::Tensor>& buffers);
  /// Keys the generators for this rank's next micro-batch, and resets the buffers.
  void enter();
  /// Takes the gradients that the micro-batch left, unless its weight is 0.
  void leave(const at::Tensor& loss, double weight);
  /// Collective. Sets the gradients and returns the loss, or throws if any rank failed.
  at::Tensor finish(const Peers& peers);
  /// In place of finish(): undoes the step and, given peers, makes their finish() throw.
  void abandon(const Peers* peers, const std::string& reason);

  /// Gradient bytes, in the last step.
  int64_t bytes_sent() const;

 private:
  /// Parameters that share a device and a dtype to sum in.
  struct Bucket {
    at::TensorOptions options;
    std::vector<size_t> members;
    TreeSum sum;
  };

  void make_buckets(int64_t ranks);
  void pin_heap();
  void skip_to(int64_t slot);
  std::vector<Record> exchange_headers(const Peers& peers, const std::string& failure) const;
  void set_gradients(const Peers& peers, const std::vector<bool>& filled, double total_weight);
  /// `resized` lists the buffers whose shape micro-batch 0 changed.
  void share_buffers(const Peers& peers, const std::string& resized);
  void release();

  StepInfo step_;
  at::Device device_ = at::kCPU;
  std::vector<at::Tensor> parameters_;
  std::vector<Bucket> buckets_;
  uint64_t layout_ = 0;
  std::vector<at::Tensor> buffers_;
  std::vector<at::Tensor> initial_buffers_;
  std::vector<at::Tensor> kept_buffers_;
  std::optional<KeyedGenerators> generators_;
  at::Tensor heap_pin_;
  size_t entered_ = 0;
  int64_t next_slot_ = 0;
  /// For each parameter: '0' if no micro-batch reached it, else '1' if sparse only, else '2'.
  std::string reached_;
  /// This rank's micro-batches of positive weight.
  std::vector<std::pair<int64_t, double>> weights_;
  std::vector<at::Tensor> losses_;
};

/// Throws unless a micro-batch's loss is one number and its weight is finite and not negative.
void check_micro_batch(const at::Tensor& loss, double weight);

}  // namespace samestep
