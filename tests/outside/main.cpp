// A user's program, built against an installed samestep.
#include <samestep/samestep.h>

#include <iostream>

int main(int argc, char** argv) try {
  const auto group = samestep::Group::from_env({.device = at::Device(argc > 1 ? argv[1] : "cpu")});
  const torch::data::datasets::TensorDataset dataset(torch::arange(5));
  for (auto& batch : samestep::prepare(dataset, group, {.shuffle = true, .seed = 1})) {
    std::cout << batch.data.item<int64_t>() << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
