// The C++ half of test_optimizer_exchange.py, which has the same model and gradients.
//
//     optimizer_peer KIND FROM TO
//
// It loads FROM unless that is "-", makes three steps, and saves TO.
#include <samestep/train/checkpoint/checkpoint.h>
#include <torch/nn/module.h>
#include <torch/optim.h>

#include <iostream>

namespace {

namespace optim = torch::optim;

std::unique_ptr<optim::Optimizer> make(std::string_view kind, const std::vector<at::Tensor>& all) {
  const std::vector<optim::OptimizerParamGroup> groups{{{all[0]}}, {{all[1], all[2]}}};
  if (kind == "SGD") {
    return std::make_unique<optim::SGD>(groups,
                                        optim::SGDOptions(0.2).momentum(0.8).nesterov(true));
  }
  if (kind == "Adam") {
    return std::make_unique<optim::Adam>(
        groups, optim::AdamOptions(0.2).betas({0.8, 0.6}).weight_decay(0.1).amsgrad(true));
  }
  if (kind == "AdamW") {
    return std::make_unique<optim::AdamW>(groups, optim::AdamWOptions(0.2).eps(0.01));
  }
  return std::make_unique<optim::RMSprop>(groups, optim::RMSpropOptions(0.2));
}

}  // namespace

int main(int /*argc*/, char** argv) try {
  torch::nn::Module model;
  const at::Tensor first = model.register_parameter("first", torch::arange(3.0));
  model.register_parameter("idle", torch::ones({1}));
  const at::Tensor last = model.register_parameter("last", torch::eye(2));
  const auto optimizer = make(argv[1], model.parameters());
  optimizer->param_groups()[1].options().set_lr(0.05);
  const samestep::Objects objects{{"model", &model}, {"optimizer", optimizer.get()}};
  if (std::string_view(argv[2]) != "-") {
    samestep::load_checkpoint(argv[2], samestep::Group(), objects);
  }
  for (int step = 0; step < 3; ++step) {
    optimizer->zero_grad();
    (first.sin().sum() * last.cos().sum()).backward();
    optimizer->step();
  }
  samestep::save_checkpoint(argv[3], samestep::Group(), objects);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
