// The fused optimizers. Their `foreach` forms need nothing here: on the CPU, torch computes those
// with one ordinary op for each tensor.
#include "determinism/kernels/arithmetic/host.h"
#include "determinism/kernels/portable/tensors.h"

namespace samestep::portable {
namespace {

using arithmetic::Operand;
using Tensors = std::vector<Tensor>;

/// The formulas that update one parameter. A stretch of its elements goes through all of them while
/// it is in the cache.
class Steps {
 public:
  static constexpr int64_t kLength = 1024;

  /// A formula's result or argument: the stretch of a tensor, the spare buffer, or a constant.
  struct Place {
    Place(const Tensor& tensor)  // NOLINT(*-explicit-*)
        : operand{.data = tensor.data_ptr(),
                  .element = element_of(tensor.scalar_type()),
                  .step = tensor.element_size()} {}
    Place(double value) : constant(static_cast<float>(value)) {}  // NOLINT(*-explicit-*)
    Place() : is_spare(true) {}

    Operand operand;
    float constant = 0;
    bool is_spare = false;
  };

  /// Adds a step: the first place becomes the formula of the others.
  void then(const char* formula, std::initializer_list<Place> places) {
    steps_.emplace_back(&formula_named(formula), places);
  }

  /// Takes all steps, for tensors of this many elements.
  void run(int64_t size) const {
    const auto work = [&](int64_t begin, int64_t end) {
      std::array<float, kLength> spare;
      std::array<Operand, arithmetic::kMostArguments + 1> operands;
      for (int64_t first = begin * kLength; first < end * kLength; first += kLength) {
        for (const auto& [formula, places] : steps_) {
          std::ranges::transform(places, operands.begin(), [&](const Place& place) {
            Operand own = place.operand;
            own.data = own.step == 0 ? static_cast<const void*>(&place.constant)
                                     : static_cast<const char*>(own.data) + (first * own.step);
            return place.is_spare ? Operand{.data = spare.data(), .step = sizeof(float)} : own;
          });
          math().apply(*formula, operands.data(), std::min(kLength, size - first), 1);
        }
      }
    };
    arithmetic::for_stretches(at::divup(size, kLength), arithmetic::threads_for(32 * size), work);
  }

 private:
  std::vector<std::pair<const arithmetic::Formula*, std::vector<Place>>> steps_;
};
using Place = Steps::Place;

/// The options that all these optimizers have.
struct Common {
  double decay;
  bool maximize;
  MaybeTensor grad_scale;

  /// Adds the steps that unscale, negate and decay a gradient, and returns where it then is.
  Place gradient(Steps& steps, const Tensor& weight, const Tensor& grad) const {
    if (grad_scale) {
      steps.then("quotient", {grad, grad, grad_scale->item<double>()});
    }
    if (decay == 0 && !maximize) {
      return grad;
    }
    steps.then("mix",
               {Place(), grad, decay == 0 ? Place(0) : weight, maximize ? -1.0 : 1.0, decay});
    return {};
  }
};

/// Declines unless each list has a tensor for each weight, which lies in memory as that does. A
/// list may also be empty. Returns whether the step is to be taken, which it is not after an
/// overflow.
bool should_step(const Tensors& weights, std::initializer_list<const Tensors*> lists,
                 const MaybeTensor& found_inf) {
  for (const Tensors* list : lists) {
    expect(list->empty() || list->size() == weights.size());
    for (size_t i = 0; i < list->size(); ++i) {
      const Tensor& own = (*list)[i];
      const Tensor& weight = weights[i];
      expect(own.sizes() == weight.sizes() && is_ours(own.scalar_type()) &&
             is_ours(weight.scalar_type()) && weight.is_non_overlapping_and_dense());
      for (int64_t d = 0; d < own.dim(); ++d) {
        expect(own.size(d) <= 1 || own.stride(d) == weight.stride(d));
      }
    }
  }
  return !found_inf || found_inf->item<double>() != 1;
}

double learning_rate(const IValue& given) {
  return given.isTensor() ? given.toTensor().item<double>() : given.toDouble();
}

/// By squaring, since the last bit of libm's pow() may depend on the CPU.
double whole_power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    result *= exponent % 2 == 1 ? base : 1;
  }
  return result;
}

template <bool kDecoupled>
void adam(const Tensors& weights, const Tensors& grads, const Tensors& means,
          const Tensors& squares, const Tensors& peaks, const Tensors& counts, const IValue& lr,
          double beta1, double beta2, double decay, double eps, bool amsgrad, bool maximize,
          const MaybeTensor& grad_scale, const MaybeTensor& found_inf) {
  const size_t size = weights.size();
  expect(grads.size() == size && means.size() == size && squares.size() == size &&
         counts.size() == size && peaks.size() == (amsgrad ? size : 0));
  if (!should_step(weights, {&grads, &means, &squares, &peaks}, found_inf)) {
    return;
  }
  const double rate = learning_rate(lr);
  const Common common{
      .decay = kDecoupled ? 0 : decay, .maximize = maximize, .grad_scale = grad_scale};
  for (size_t i = 0; i < size; ++i) {
    const auto count = counts[i].item<int64_t>();
    Steps steps;
    const Place grad = common.gradient(steps, weights[i], grads[i]);
    steps.then("lerp", {means[i], means[i], grad, 1 - beta1});
    steps.then("second_moment", {squares[i], squares[i], grad, beta2, 1 - beta2});
    if (amsgrad) {
      steps.then("maximum", {peaks[i], peaks[i], squares[i]});
    }
    steps.then("adam", {weights[i], weights[i], means[i], amsgrad ? peaks[i] : squares[i],
                        kDecoupled ? 1 - (rate * decay) : 1, rate / (1 - whole_power(beta1, count)),
                        1 / std::sqrt(1 - whole_power(beta2, count)), eps});
    steps.run(weights[i].numel());
  }
}

void sgd(const Tensors& weights, const Tensors& grads, const Tensors& velocities, double decay,
         double momentum, const IValue& lr, double dampening, bool nesterov, bool maximize,
         bool is_first, const MaybeTensor& grad_scale, const MaybeTensor& found_inf) {
  expect(grads.size() == weights.size() &&
         velocities.size() == (momentum == 0 ? 0 : weights.size()));
  if (!should_step(weights, {&grads, &velocities}, found_inf)) {
    return;
  }
  const Common common{.decay = decay, .maximize = maximize, .grad_scale = grad_scale};
  for (size_t i = 0; i < weights.size(); ++i) {
    Steps steps;
    Place grad = common.gradient(steps, weights[i], grads[i]);
    if (momentum != 0) {
      is_first ? steps.then("copy", {velocities[i], grad})
               : steps.then("mix", {velocities[i], velocities[i], grad, momentum, 1 - dampening});
      if (nesterov) {
        steps.then("add", {Place(), grad, velocities[i], momentum});
      }
      grad = nesterov ? Place() : velocities[i];
    }
    steps.then("sub", {weights[i], weights[i], grad, learning_rate(lr)});
    steps.run(weights[i].numel());
  }
}

void adagrad(const Tensors& weights, const Tensors& grads, const Tensors& squares,
             const Tensors& counts, const IValue& lr, double rate_decay, double decay, double eps,
             bool maximize, const MaybeTensor& grad_scale, const MaybeTensor& found_inf) {
  const size_t size = weights.size();
  expect(grads.size() == size && squares.size() == size && counts.size() == size);
  if (!should_step(weights, {&grads, &squares}, found_inf)) {
    return;
  }
  const Common common{.decay = decay, .maximize = maximize, .grad_scale = grad_scale};
  for (size_t i = 0; i < size; ++i) {
    const double rate = learning_rate(lr) / (1 + ((counts[i].item<double>() - 1) * rate_decay));
    Steps steps;
    const Place grad = common.gradient(steps, weights[i], grads[i]);
    steps.then("second_moment", {squares[i], squares[i], grad, 1, 1});
    steps.then("adam", {weights[i], weights[i], grad, squares[i], 1, rate, 1, eps});
    steps.run(weights[i].numel());
  }
}

}  // namespace

void add_optimizers(Table& table) {
  table["_fused_adam"] = computed_by(adam<false>);
  table["_fused_adamw"] = computed_by(adam<true>);
  table["_fused_sgd"] = computed_by(sgd);
  table["_fused_adagrad"] = computed_by(adagrad);
}

}  // namespace samestep::portable
