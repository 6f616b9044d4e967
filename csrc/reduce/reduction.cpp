#include "reduce/reduction.h"

#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>

#include "distributed/agreement.h"
#include "runtime/tensor_digest.h"
#include "runtime/unobserved.h"
#include "trace/recorder.h"
#include "trace/update_detector.h"

namespace samestep {
namespace {

/// Adds one value for each slot along the same tree as the gradients, as docs/formats.md requires.
double tree_sum(const std::vector<double>& values) {
  Tree<double> tree(std::ssize(values));
  for (int64_t slot = 0; slot < std::ssize(values); ++slot) {
    tree.add({.begin = slot, .end = slot + 1}, values[static_cast<size_t>(slot)], std::plus<>());
  }
  return tree.nodes().at(0).value;
}

}  // namespace

bool needs_backward(const at::Tensor& loss, double weight) {
  if (!loss.defined() || loss.numel() != 1 || !loss.is_floating_point()) {
    fail(
        "backward: the function must return its mean loss as one number; got {}. "
        "Return loss.mean().",
        loss.defined() ? describe(loss) : "an undefined tensor");
  }
  require(weight >= 0 && weight <= 0x1p64,
          "backward: a weight must be from 0 to 2^64; got {}. Return a count of samples or tokens.",
          weight);
  // A loss that reaches no parameter is allowed. With gradients turned off, though, torch's own
  // error from backward is the right answer: skipping it would silently train nothing.
  return weight > 0 && (loss.requires_grad() || !c10::GradMode::is_enabled());
}

void Reduction::begin(const Group& group, StepInfo step, const std::vector<at::Tensor>& parameters,
                      const std::vector<at::Tensor>& buffers) {
  require(step.ranks == group.size() && step.rank == group.rank(),
          "backward: the step must be sharded for the reducer's group; got rank {} of {}, and the "
          "group's is {} of {}. Prepare the loader on that group.",
          step.rank, step.ranks, group.rank(), group.size());
  const Unobserved unobserved;
  release();
  step_ = std::move(step);
  device_ = at::kCPU;
  std::vector<at::Tensor> trainable;
  for (const at::Tensor& parameter : distinct(parameters)) {
    parameter.mutable_grad().reset();
    device_ = device_.is_cpu() ? parameter.device() : device_;
    if (parameter.requires_grad()) {
      trainable.push_back(parameter);
    }
    // A C++ trace learns of parameters from the ops that use them, but a rank without a micro-batch
    // calls none. Its trace must still list the same parameters as the other ranks' do.
    if (recorder::active()) {
      note_parameter(parameter);
    }
  }
  gradients_.begin(group, step_.slots, std::move(trainable));
  buffers_ = StepBuffers(buffers);
}

void Reduction::enter() {
  const Unobserved unobserved;
  if (entered_ > 0) {
    buffers_.reset();
  }
  generators_.emplace(device_, step_.micro_batches.at(entered_++).key);
}

void Reduction::leave(const at::Tensor& loss, double weight) {
  const Unobserved unobserved;
  generators_.reset();
  const int64_t slot = step_.micro_batches.at(entered_ - 1).slot;
  if (slot == 0) {
    buffers_.keep();
  }
  if (weight > 0) {
    gradients_.add(slot, weight);
    results_.push_back({.slot = slot, .weight = weight});
    losses_.push_back(loss.detach().reshape({}).to(device_, at::kDouble, false, /*copy=*/true));
  }
  gradients_.clear();
}

StepReport Reduction::exchange_reports(const Group& group) {
  // All losses are copied to the host at once, since each copy would wait for the device.
  const at::Tensor losses = losses_.empty() ? at::Tensor() : at::stack(losses_).cpu();
  for (size_t i = 0; i < results_.size(); ++i) {
    results_[i].loss = losses.const_data_ptr<double>()[i];
  }
  const StepReport own{.results = results_,
                       .reached = gradients_.reached(),
                       .buffer_shapes = buffers_.kept_shapes()};
  Record fields;
  fields.add("the position", text("(epoch {}, position {})", step_.epoch, step_.position));
  fields.add("the number of micro-batches", step_.slots);
  fields.add("the trainable parameters' shapes", hex(gradients_.shapes()));
  fields.add("the buffers' shapes", hex(shapes_digest(buffers_.initial())));
  const auto reports =
      agree(group, "backward", fields, "Take the same steps, with the same model, on every rank.",
            own.encode());
  // Rank 0 always has micro-batch 0, so its report has the shapes of the buffers that are kept.
  StepReport all = StepReport::decode(reports[0]);
  for (size_t rank = 1; rank < reports.size(); ++rank) {
    const StepReport other = StepReport::decode(reports[rank]);
    all.results.insert(all.results.end(), other.results.begin(), other.results.end());
    std::ranges::transform(all.reached, other.reached, all.reached.begin(), std::ranges::max);
  }
  return all;
}

at::Tensor Reduction::finish(const Group& group) try {
  const Unobserved unobserved;
  const StepReport report = exchange_reports(group);
  std::vector<bool> filled(static_cast<size_t>(step_.slots));
  std::vector<double> weights(filled.size());
  std::vector<double> losses(filled.size());
  for (const StepReport::Result& result : report.results) {
    const auto slot = static_cast<size_t>(result.slot);
    filled.at(slot) = true;
    weights[slot] = result.weight;
    losses[slot] = result.weight * result.loss;
  }
  const double total = tree_sum(weights);
  if (total > 0) {
    gradients_.finish(group, filled, report.reached, total);
  }
  buffers_.share(group, report.buffer_shapes);
  release();
  // The collectives above are hidden from traces. Mark the reduction, so that a comparison of two
  // traces can name it as the cause.
  if (recorder::wants_ops()) {
    recorder::op(Record().add("kind", "collective").add("name", "samestep::GradientReducer"));
  }
  return at::full({}, total > 0 ? tree_sum(losses) / total : 0.0,
                  at::dtype(gradients_.any_wide() ? at::kDouble : at::kFloat).device(device_));
} catch (...) {
  abandon(group, std::nullopt);
  throw;
}

void Reduction::abandon(const Group& group, const std::optional<std::string>& reason) {
  const Unobserved unobserved;
  buffers_.reset();
  gradients_.clear();
  release();
  try {
    if (reason) {
      fail_together(
          group, "backward",
          std::runtime_error("backward: a micro-batch failed: " + reason->substr(0, 500)));
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The caller goes on to throw its own error, which has the original type.
  }
}

void Reduction::release() {
  generators_.reset();
  gradients_.release();
  buffers_ = StepBuffers();
  results_.clear();
  losses_.clear();
  entered_ = 0;
}

}  // namespace samestep
