// The LSTM. torch computes the other recurrent layers from ordinary ops, but for this one it has an
// op for each layer, which calls oneDNN. Here that op has a portable kernel.
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/lstm_native.h>
#include <ATen/ops/mkldnn_rnn_layer.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include "determinism/kernels/no_warnings.h"
#include "determinism/kernels/portable/choice.h"
#include "determinism/kernels/portable/tensors.h"

namespace samestep::portable {
namespace {

/// The op's `mode` for an LSTM.
constexpr int64_t kLstmMode = 2;

/// The parts of a row of gates, in torch's sequence.
enum Gate : uint8_t { InputGate, ForgetGate, Candidate, OutputGate, Gates };

/// Works on one time step of contiguous float32 tensors of [time][batch][feature]. A step is too
/// small a job for ops, whose overhead would take most of the time.
class TimeSteps {
 public:
  TimeSteps(const Tensor& input, int64_t hidden, bool reverse)
      : count_(input.size(0)), batch_(input.size(1)), hidden_(hidden), reverse_(reverse) {}

  int64_t count() const { return count_; }

  /// The time of the layer's step number `i`.
  int64_t time(int64_t i) const { return reverse_ ? count_ - 1 - i : i; }

  /// The features of a part at step `i`. A tensor without time is the same at all steps.
  arithmetic::Operand at(const Tensor& tensor, int64_t i = 0, int64_t part = 0) const {
    const int64_t start = (tensor.dim() == 3 ? time(i) * tensor.stride(0) : 0) + (part * hidden_);
    return {.data = floats_of(tensor) + start, .step = 4, .row_step = 4 * tensor.size(-1)};
  }

  /// Those at the step before `i`, which for the first step are `initial`.
  arithmetic::Operand before(const Tensor& tensor, int64_t i, const Tensor& initial) const {
    return i == 0 ? at(initial) : at(tensor, i - 1);
  }

  /// The operands are the result and the arguments.
  void apply(const arithmetic::Formula& formula,
             std::initializer_list<arithmetic::Operand> operands) const {
    math().apply(formula, operands.begin(), hidden_, batch_);
  }

  /// out = rows x weights + addend, where `addend` may have no data.
  void multiply(const arithmetic::Operand& out, const arithmetic::Operand& rows,
                const Tensor& weights, const arithmetic::Operand& addend) const {
    const auto matrix = [&](const arithmetic::Operand& operand) {
      return arithmetic::Matrices{.data = static_cast<float*>(const_cast<void*>(operand.data)),
                                  .rows = arithmetic::axis(batch_, operand.row_step / 4),
                                  .columns = arithmetic::axis(operand.row_step / 4, 1)};
    };
    math().multiply({.left = matrix(rows),
                     .right = matrices_of(weights, 0),
                     .out = matrix(out),
                     .addend = matrix(addend)});
  }

  /// The last step's row of a tensor.
  Tensor last(const Tensor& tensor) const { return tensor[time(count_ - 1)].clone(); }

 private:
  int64_t count_;
  int64_t batch_;
  int64_t hidden_;
  bool reverse_;
};

/// The layer's workspace holds the gates, and then the cell states, of all steps.
Pair gates_and_cells(const Tensor& workspace, const Tensor& input, int64_t hidden) {
  const int64_t cells = input.size(0) * input.size(1) * hidden;
  return {workspace.narrow(0, 0, Gates * cells).view({input.size(0), input.size(1), -1}),
          workspace.narrow(0, Gates * cells, cells).view({input.size(0), input.size(1), -1})};
}

auto lstm_layer(const Tensor& input, const Tensor& input_weights, const Tensor& state_weights,
                const Tensor& input_bias, const Tensor& state_bias, const Tensor& given_hidden,
                const Tensor& given_cell, bool reverse, const Integers& packing, int64_t mode,
                int64_t hidden, int64_t /*layers*/, bool has_biases) {
  expect(mode == kLstmMode && packing.empty() && input.dim() == 3 && hidden > 0 &&
         input_weights.sizes().equals({Gates * hidden, input.size(2)}) &&
         state_weights.sizes().equals({Gates * hidden, hidden}) &&
         given_hidden.sizes().equals({input.size(1), hidden}) &&
         given_cell.sizes() == given_hidden.sizes());
  const TimeSteps steps(input, hidden, reverse);
  const Tensor out = empty_floats({input.size(0), input.size(1), hidden});
  const Tensor workspace = empty_floats({(Gates + 1) * out.numel()});
  const auto [gates, cells] = gates_and_cells(workspace, input, hidden);
  const Tensor bias =
      has_biases ? widened(input_bias) + widened(state_bias) : at::zeros({1}, at::kFloat);
  math().multiply({.left = matrices_of(dense_floats(input), 0, 2),
                   .right = matrices_of(widened(input_weights).t(), 0),
                   .out = matrices_of(gates, 0, 2),
                   .addend = matrices_of(bias.expand_as(gates), 0, 2)});
  const Tensor first_hidden = dense_floats(given_hidden);
  const Tensor first_cell = dense_floats(given_cell);
  const Tensor weights = dense_floats(state_weights.t());
  const arithmetic::Formula& sigmoid = formula_named("sigmoid");
  const arithmetic::Formula& tanh = formula_named("tanh");
  const arithmetic::Formula& mix = formula_named("mix");
  const arithmetic::Formula& gated = formula_named("gated_tanh");
  for (int64_t i = 0; i < steps.count(); ++i) {
    const auto gate = [&, all = gates](Gate part) { return steps.at(all, i, part); };
    steps.multiply(gate(InputGate), steps.before(out, i, first_hidden), weights, gate(InputGate));
    for (const Gate part : {InputGate, ForgetGate, Candidate, OutputGate}) {
      steps.apply(part == Candidate ? tanh : sigmoid, {gate(part), gate(part)});
    }
    steps.apply(mix, {steps.at(cells, i), steps.before(cells, i, first_cell), gate(Candidate),
                      gate(ForgetGate), gate(InputGate)});
    steps.apply(gated, {steps.at(out, i), gate(OutputGate), steps.at(cells, i)});
  }
  return std::tuple(rounded_as(out, input), rounded_as(steps.last(out), given_hidden),
                    rounded_as(steps.last(cells), given_cell), workspace);
}

/// Whether a call of the backward pass has the workspace of our forward pass. oneDNN's holds bytes.
bool has_our_workspace(Arguments a) {
  return a.back().isTensor() && a.back().toTensor().defined() &&
         a.back().toTensor().scalar_type() == at::kFloat;
}

std::optional<Results> lstm_layer_backward(const Call& call) {
  const Arguments a = call.arguments;
  expect(has_our_workspace(a));
  const auto given = [&](size_t i) -> const Tensor& { return a[i].toTensor(); };
  // A gradient that is missing is one of zeros, in the shape of the result three places before.
  const auto gradient = [&](size_t i) {
    const auto grad = argument<MaybeTensor>(a, i);
    return grad ? dense_floats(*grad) : at::zeros(given(i - 3).sizes(), at::kFloat);
  };
  const Tensor& input = given(0);
  const int64_t hidden = a[15].toInt();
  const bool reverse = a[13].toBool();
  const TimeSteps steps(input, hidden, reverse);
  const auto [gates, cells] = gates_and_cells(a.back().toTensor(), input, hidden);
  const Tensor weights = dense_floats(given(2));
  const Tensor first_cell = dense_floats(given(6));
  const Tensor dy = gradient(10);
  const Tensor dh = gradient(11) + steps.last(dy);
  const Tensor dc = gradient(12).clone();
  const Tensor dgates = empty_floats(gates.sizes());
  const Tensor squashed = cells.tanh();
  const arithmetic::Formula& of_cell = formula_named("cell_gradient");
  const arithmetic::Formula& of_gate = formula_named("gate_gradient");
  const arithmetic::Formula& of_candidate = formula_named("candidate_gradient");
  const arithmetic::Formula& product = formula_named("product");
  for (int64_t i = steps.count() - 1; i >= 0; --i) {
    const auto gate = [&, all = gates](Gate part) { return steps.at(all, i, part); };
    const auto dgate = [&](Gate part) { return steps.at(dgates, i, part); };
    const arithmetic::Operand cell = steps.at(dc);
    steps.apply(of_gate,
                {dgate(OutputGate), steps.at(dh), steps.at(squashed, i), gate(OutputGate)});
    steps.apply(of_cell, {cell, cell, steps.at(dh), gate(OutputGate), steps.at(squashed, i)});
    steps.apply(of_gate, {dgate(InputGate), cell, gate(Candidate), gate(InputGate)});
    steps.apply(of_gate,
                {dgate(ForgetGate), cell, steps.before(cells, i, first_cell), gate(ForgetGate)});
    steps.apply(of_candidate, {dgate(Candidate), cell, gate(InputGate), gate(Candidate)});
    steps.apply(product, {cell, cell, gate(ForgetGate)});
    steps.multiply(steps.at(dh), dgate(InputGate), weights,
                   i > 0 ? steps.at(dy, i - 1) : arithmetic::Operand());
  }
  const Tensor first = widened(given(5)).unsqueeze(0);
  const Tensor out = widened(given(7));
  const Tensor earlier =
      reverse ? at::cat({out.slice(0, 1), first}) : at::cat({first, out.slice(0, 0, -1)});
  const Tensor rows = dgates.flatten(0, 1);
  const Tensor db = rows.sum(0);
  Results results = {rows.mm(widened(given(1))).view(input.sizes()),
                     rows.t().mm(widened(input).flatten(0, 1)),
                     rows.t().mm(earlier.flatten(0, 1)),
                     db,
                     db.clone(),
                     dh,
                     dc};
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = rounded_as(results[i], given(i));
  }
  return results;
}

/// torch's lstm(), but that this always uses the op above. Whether torch does depends on the CPU.
Triple lstm(const Tensor& input, at::TensorList state, at::TensorList weights, bool has_biases,
            int64_t layers, double dropout, bool training, bool bidirectional, bool batch_first) {
  const Kernels kernels = kernels_in_force();
  const int64_t directions = bidirectional ? 2 : 1;
  const int64_t each = has_biases ? 4 : 2;
  // An LSTM with projections has more weights, and torch keeps it from oneDNN itself. A loader's
  // samples must not depend on whether a guard has put this function in place.
  if ((kernels != Kernels::Portable && kernels != Kernels::OnlyPortable) || state.size() != 2 ||
      std::ssize(weights) != layers * directions * each || !is_ours(input.scalar_type()) ||
      input.unsafeGetTensorImpl()->is_python_dispatch() || input.dim() != 3 || input.numel() == 0) {
    return at::native::lstm(input, state, weights, has_biases, layers, dropout, training,
                            bidirectional, batch_first);
  }
  Tensor x = batch_first ? input.transpose(0, 1) : input;
  std::vector<Tensor> hiddens = state[0].unbind();
  std::vector<Tensor> cells = state[1].unbind();
  for (int64_t layer = 0; layer < layers; ++layer) {
    std::vector<Tensor> outputs(directions);
    for (int64_t direction = 0; direction < directions; ++direction) {
      const int64_t i = (layer * directions) + direction;
      const at::TensorList own = weights.slice(i * each, each);
      const auto bias = [&](size_t k) {
        return has_biases ? own[k] : own[0].new_zeros({own[0].size(0)});
      };
      std::tie(outputs[direction], hiddens.at(i), cells.at(i), std::ignore) =
          at::mkldnn_rnn_layer(x.contiguous(), own[0], own[1], bias(2), bias(3), hiddens.at(i),
                               cells.at(i), direction == 1, {}, kLstmMode, state[0].size(-1),
                               layers, has_biases, bidirectional, /*batch_first=*/false, training);
    }
    x = bidirectional ? at::cat(outputs, 2) : outputs[0];
    x = layer + 1 < layers ? at::dropout(x, dropout, training) : x;
  }
  return {batch_first ? x.transpose(0, 1) : x, at::stack(hiddens), at::stack(cells)};
}

}  // namespace

void add_lstm(Table& table) {
  table["mkldnn_rnn_layer"] = computed_by(lstm_layer);
  table["mkldnn_rnn_layer_backward"] = {.compute = lstm_layer_backward,
                                        .is_ours = has_our_workspace};
}

}  // namespace samestep::portable

torch::Library samestep::override_lstm() {
  torch::Library library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  const NoWarnings quiet;
  for (const c10::DispatchKey key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::CPU}) {
    library.impl("lstm.input", torch::dispatch(key, portable::lstm));
  }
  return library;
}
