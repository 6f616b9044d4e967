// soak_trainer FOLDER WORKERS EPOCHS: saves after every step, and counts the uses of each sample.
#include "fixtures.h"

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  const std::filesystem::path folder = words.at(1);
  const samestep::DeterministicGuard guard({.threads = 1});
  const samestep::Group group = cpu_group(std::chrono::seconds(60));
  Trainer trainer(group, std::stoi(words.at(2)));
  // The counts live in the checkpoint. The ballast makes a save slow enough to hit.
  torch::Tensor uses = torch::zeros({std::stoi(words.at(3)), 59}, torch::kLong);
  const torch::Tensor ballast = torch::zeros({1 << 20});
  if (std::filesystem::exists(folder / "checkpoint")) {
    uses = std::get<torch::Tensor>(samestep::load_checkpoint(folder / "checkpoint", *trainer.model,
                                                             trainer.optimizer, trainer.loader)
                                       .at("uses"));
  }
  while (trainer.loader.epoch() < uses.size(0)) {
    for (auto& step : trainer.loader.steps(20)) {
      const torch::Tensor used = torch::zeros({59}, torch::kLong);
      trainer.reducer.backward(step, [&](const Example& batch) {
        used.index_add_(0, batch.target, torch::ones_like(batch.target));
        return loss_of(trainer.model, batch);
      });
      trainer.optimizer.step();
      group.all_reduce(used);
      uses[step.epoch] += used;
      std::cout << "saving\n" << std::flush;
      samestep::save_checkpoint(folder / "checkpoint", *trainer.model, trainer.optimizer,
                                trainer.loader, {{"uses", uses}, {"ballast", ballast}});
    }
  }
  // One write, which another rank's output cannot split.
  std::cout << c10::str("result ", uses.eq(1).all().item<bool>(), " ", digest_of(*trainer.model),
                        "\n");
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
