#include "train/reduce/arrivals.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <cstring>
#include <unordered_set>

#include "base/lists.h"
#include "base/streams.h"

namespace samestep {
namespace {

namespace autograd = torch::autograd;

/// Calls a function after the node that stores a parameter's gradient, and after the user's hooks.
class ArrivalHook final : public autograd::FunctionPostHook {
 public:
  explicit ArrivalHook(std::function<void()> call) : call_(std::move(call)) {}

  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list& /*inputs*/) override {
    call_();
    return outputs;
  }

  /// Compiled autograd leaves this hook out, so that all gradients count as late. The inherited
  /// method would throw.
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const override {}

 private:
  std::function<void()> call_;
};

/// The stream on which this thread works with the tensor, or 0 on the CPU.
c10::StreamId stream_of(const at::Tensor& tensor) {
  return tensor.is_cpu() ? 0 : current_stream(tensor.device()).id();
}

}  // namespace

GradientMark mark_of(const at::Tensor& tensor) {
  const at::Tensor& gradient = tensor.grad();
  return gradient.defined() ? GradientMark(gradient.unsafeGetTensorImpl(), gradient._version())
                            : GradientMark();
}

Arrivals::Graph Arrivals::expect(const at::Tensor& loss, const std::vector<at::Tensor>& parameters,
                                 const ParameterNumbers& numbers,
                                 std::function<void(size_t)> arrived) {
  Graph graph{.expected = std::vector<bool>(parameters.size()), .outsiders = {}};
  kinds_ = {""};
  std::vector<autograd::Edge> ahead{autograd::impl::gradient_edge(loss)};
  std::unordered_set<const autograd::Node*> visited{nullptr};
  while (!ahead.empty()) {
    const auto node = std::move(ahead.back().function);
    ahead.pop_back();
    if (!visited.insert(node.get()).second) {
      continue;
    }
    ahead.insert(ahead.end(), node->next_edges().begin(), node->next_edges().end());
    const autograd::Node& itself = *node;
    if (typeid(itself) != typeid(autograd::AccumulateGrad)) {
      // The nodes of torch's own ops are in the namespace `generated`.
      if (std::strstr(typeid(itself).name(), "generated") == nullptr) {
        kinds_.insert(node->name());
      }
      continue;
    }
    const at::Tensor& leaf = static_cast<const autograd::AccumulateGrad&>(itself).variable;
    const auto number = numbers.find(leaf.unsafeGetTensorImpl());
    if (number == numbers.end()) {
      graph.outsiders.push_back(leaf);
    } else if (trusted_) {
      graph.expected[number->second] = true;
      const auto key = node->add_post_hook(std::make_unique<ArrivalHook>(
          [this, i = number->second, stream = stream_of(leaf)] { arrive(i, stream); }));
      hooks_.emplace_back([node, key] { node->del_post_hook(key); });
    }
  }
  parameters_ = parameters;
  marks_ = transformed(parameters, mark_of);
  seen_.assign(parameters.size(), false);
  sequence_.clear();
  if (trusted_ && std::ranges::includes(known_kinds_, kinds_)) {
    arrived_ = std::move(arrived);
  } else {
    graph.expected.clear();
  }
  return graph;
}

void Arrivals::arrive(size_t parameter, c10::StreamId stream) {
  const std::scoped_lock lock(mutex_);
  if (seen_[parameter]) {
    trusted_ = false;
    return;
  }
  seen_[parameter] = true;
  sequence_.push_back(parameter);
  // A gradient from another stream than the caller's waits for the end of the pass, where autograd
  // joins the streams. Adding it now would race with the others in its bucket.
  if (arrived_ && stream_of(parameters_[parameter]) == stream) {
    arrived_(parameter);
  }
  marks_[parameter] = mark_of(parameters_[parameter]);
}

void Arrivals::end() {
  for (size_t i = 0; i < parameters_.size(); ++i) {
    trusted_ = trusted_ && marks_[i] == mark_of(parameters_[i]);
  }
  known_kinds_.merge(kinds_);
  remove_hooks();
}

void Arrivals::remove_hooks() {
  for (const auto& remove : std::exchange(hooks_, {})) {
    remove();
  }
  kinds_.clear();
  parameters_.clear();
  arrived_ = nullptr;
}

}  // namespace samestep
