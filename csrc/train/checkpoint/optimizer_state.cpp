// Saves and restores LibTorch's six optimizers. Their own serialization goes through archives,
// whose loader can execute code from the file, so this file lists their fields instead. Each list()
// names the fields of one optimizer's options, or of its data for one parameter.
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "base/error.h"
#include "train/checkpoint/fields.h"

namespace samestep {
namespace {

namespace optim = torch::optim;

void list(Fields& field, optim::SGDOptions& options) {
  field("momentum", options.momentum());
  field("dampening", options.dampening());
  field("weight_decay", options.weight_decay());
  field("nesterov", options.nesterov());
}

void list(Fields& field, optim::SGDParamState& state) {
  field.like_parameter("momentum_buffer", state.momentum_buffer());
}

/// Lists the options of Adam and of AdamW, which are unrelated types with the same fields.
template <typename Options>
  requires requires(Options options) { options.amsgrad(); }
void list(Fields& field, Options& options) {
  field("betas", options.betas());
  field("eps", options.eps());
  field("weight_decay", options.weight_decay());
  field("amsgrad", options.amsgrad());
}

/// Lists what Adam and AdamW keep for one parameter.
template <typename State>
  requires requires(State state) { state.exp_avg(); }
void list(Fields& field, State& state) {
  field("step", state.step());
  field.like_parameter("exp_avg", state.exp_avg());
  field.like_parameter("exp_avg_sq", state.exp_avg_sq());
  field.like_parameter("max_exp_avg_sq", state.max_exp_avg_sq());
}

void list(Fields& field, optim::AdagradOptions& options) {
  field("lr_decay", options.lr_decay());
  field("weight_decay", options.weight_decay());
  field("initial_accumulator_value", options.initial_accumulator_value());
  field("eps", options.eps());
}

void list(Fields& field, optim::AdagradParamState& state) {
  field("step", state.step());
  field.like_parameter("sum", state.sum());
}

void list(Fields& field, optim::RMSpropOptions& options) {
  field("alpha", options.alpha());
  field("eps", options.eps());
  field("weight_decay", options.weight_decay());
  field("momentum", options.momentum());
  field("centered", options.centered());
}

void list(Fields& field, optim::RMSpropParamState& state) {
  field("step", state.step());
  field.like_parameter("square_avg", state.square_avg());
  field.like_parameter("momentum_buffer", state.momentum_buffer());
  field.like_parameter("grad_avg", state.grad_avg());
}

void list(Fields& field, optim::LBFGSOptions& options) {
  field("max_iter", options.max_iter());
  field("max_eval", options.max_eval());
  field("tolerance_grad", options.tolerance_grad());
  field("tolerance_change", options.tolerance_change());
  field("history_size", options.history_size());
  field("line_search_fn", options.line_search_fn());
}

void list(Fields& field, optim::LBFGSParamState& state) {
  field("func_evals", state.func_evals());
  field("n_iter", state.n_iter());
  field("t", state.t());
  field("prev_loss", state.prev_loss());
  field("d", state.d());
  field("H_diag", state.H_diag());
  field("prev_flat_grad", state.prev_flat_grad());
  field("old_dirs", state.old_dirs());
  field("old_stps", state.old_stps());
  field("ro", state.ro());
  field("al", state.al());
}

/// Does the work of transfer_optimizer() for one type of optimizer. It loads into copies, so the
/// optimizer stays unchanged until the returned function is called.
template <typename Options, typename State>
std::function<void()> transfer(Fields& fields, optim::Optimizer& optimizer,
                               const std::string& kind) {
  fields.expect("kind", kind);
  fields.expect<int64_t>("groups", std::ssize(optimizer.param_groups()));
  std::vector<Options> all_options;
  std::vector<std::pair<void*, State>> states;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    Fields of_group = fields.under(std::to_string(all_options.size()));
    Options& options = all_options.emplace_back(static_cast<const Options&>(group.options()));
    of_group.expect<int64_t>("parameters", std::ssize(group.params()));
    of_group("lr", options.lr());
    list(of_group, options);
    for (size_t i = 0; i < group.params().size(); ++i) {
      // LibTorch finds a parameter's data by its address, which differs between processes. The
      // entries therefore name the parameter by its number.
      void* const address = group.params()[i].unsafeGetTensorImpl();
      const auto known = optimizer.state().find(address);
      Fields of_state = of_group.under(std::to_string(i));
      bool present = known != optimizer.state().end();
      of_state("present", present);
      if (present) {
        states.emplace_back(address,
                            fields.saving() ? static_cast<State&>(*known->second) : State());
        of_state.belong_to(group.params()[i]);
        list(of_state, states.back().second);
      }
    }
  }
  return [&optimizer, all_options, states] {
    for (size_t i = 0; i < all_options.size(); ++i) {
      static_cast<Options&>(optimizer.param_groups()[i].options()) = all_options[i];
    }
    optimizer.state().clear();
    for (const auto& [address, state] : states) {
      optimizer.state()[address] = std::make_unique<State>(state);
    }
  };
}

/// transfer() for the optimizer's own type.
std::function<void()> transfer_any(Fields fields, optim::Optimizer& optimizer) {
  // Compare the exact type instead of using dynamic_cast. A subclass may have fields of its own,
  // which the checkpoint would silently lose.
  const std::type_info& type = typeid(optimizer);
  if (type == typeid(optim::SGD)) {
    return transfer<optim::SGDOptions, optim::SGDParamState>(fields, optimizer, "SGD");
  }
  if (type == typeid(optim::Adam)) {
    return transfer<optim::AdamOptions, optim::AdamParamState>(fields, optimizer, "Adam");
  }
  if (type == typeid(optim::AdamW)) {
    return transfer<optim::AdamWOptions, optim::AdamWParamState>(fields, optimizer, "AdamW");
  }
  if (type == typeid(optim::Adagrad)) {
    return transfer<optim::AdagradOptions, optim::AdagradParamState>(fields, optimizer, "Adagrad");
  }
  if (type == typeid(optim::RMSprop)) {
    return transfer<optim::RMSpropOptions, optim::RMSpropParamState>(fields, optimizer, "RMSprop");
  }
  require(type == typeid(optim::LBFGS),
          "samestep: a checkpoint holds LibTorch's own optimizers; got {}. "
          "Derive it from samestep::Saveable too.",
          c10::demangle(type.name()));
  return transfer<optim::LBFGSOptions, optim::LBFGSParamState>(fields, optimizer, "LBFGS");
}

}  // namespace

std::function<void()> transfer_optimizer(const Fields& fields, optim::Optimizer& optimizer) {
  transfer_any(fields.saving() ? fields : fields.trial(), optimizer);
  return [fields, &optimizer] {
    // The old state goes before the new one is read, so that memory never holds both.
    optimizer.state().clear();
    transfer_any(fields, optimizer)();
  };
}

}  // namespace samestep
