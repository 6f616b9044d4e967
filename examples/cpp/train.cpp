// Trains a small convolutional network. It ends with the same weights on any number of ranks,
// however often it is killed and started again:
//
//   torchrun --no-python --nproc-per-node 2 train --data FOLDER --out FOLDER
#include <samestep/samestep.h>
#include <torch/torch.h>

#include <iomanip>
#include <iostream>

#include "flags.h"
#include "idx.h"

namespace {

namespace nn = torch::nn;
using Example = torch::data::Example<>;

class Images : public torch::data::Dataset<Images> {
 public:
  Images(const std::filesystem::path& folder, const std::string& split)
      : images_(read(folder / (split + "-images-idx3-ubyte"), 3)),
        labels_(read(folder / (split + "-labels-idx1-ubyte"), 1).to(torch::kLong)),
        augment_(split == "train") {
    if (images_.size(0) != labels_.size(0)) {
      throw std::runtime_error("the " + split + " images and labels differ in number.");
    }
  }

  Example get(size_t index) override {
    const auto row = static_cast<int64_t>(index);
    torch::Tensor image = images_[row].unsqueeze(0).to(torch::kFloat) / 255;
    if (augment_) {  // Draws from this sample's own generator: the same on any rank or worker.
      const torch::Tensor draws = torch::rand({3}, samestep::sample_generator());
      const auto shift = [&](int i) { return std::lround((draws[i].item<double>() - 0.5) * 1.3); };
      image = image.roll({shift(0), shift(1)}, {1, 2}) * (0.8 + (0.4 * draws[2].item<double>()));
    }
    return {image, labels_[row]};
  }

  std::optional<size_t> size() const override { return labels_.size(0); }
  int64_t classes() const { return labels_.max().item<int64_t>() + 1; }
  int64_t pooled_pixels() const { return (images_.size(1) / 4) * (images_.size(2) / 4); }

 private:
  static torch::Tensor read(const std::filesystem::path& path, size_t dimensions) {
    Idx idx = read_idx(path, dimensions);
    return torch::from_blob(idx.bytes.data(), idx.shape, torch::kByte).clone();
  }

  torch::Tensor images_;
  torch::Tensor labels_;
  bool augment_;
};

nn::Sequential make_model(const Images& images) {
  const auto conv = [](int64_t in, int64_t out) {
    return nn::Conv2d(nn::Conv2dOptions(in, out, 3).padding(1));
  };
  // Each layer draws its first weights as it is made, and C++ fixes no sequence among arguments.
  const nn::Conv2d first = conv(1, 16);
  const nn::Conv2d second = conv(16, 32);
  const nn::Linear last(32 * images.pooled_pixels(), images.classes());
  nn::Sequential model(first, nn::BatchNorm2d(16), nn::ReLU(), nn::MaxPool2d(2), second,
                       nn::BatchNorm2d(32), nn::ReLU(), nn::MaxPool2d(2), nn::Flatten(),
                       nn::Dropout(0.2), last);
  return model;
}

double accuracy(nn::Sequential& model, samestep::Loader<Example>& loader) {
  const torch::NoGradGuard no_grad;
  model->eval();
  std::vector<torch::Tensor> correct;
  for (auto& batch : loader) {
    correct.push_back(
        loader.gather_for_metrics(model->forward(batch.data).argmax(1) == batch.target));
  }
  model->train();
  return torch::cat(correct).to(torch::kDouble).mean().item<double>();
}

/// What a trainer does without GradientReducer, for comparison.
template <typename Loss>
torch::Tensor plain_all_reduce(nn::Module& model, const samestep::Group& group,
                               const samestep::Step<Example>& step, const Loss& loss_of) {
  const torch::Tensor totals = torch::zeros({2}, group.device());
  for (const torch::Tensor& parameter : model.parameters()) {
    parameter.mutable_grad() = torch::zeros_like(parameter);
  }
  for (const Example& batch : step.batches) {
    const torch::Tensor loss = loss_of(batch) * batch.target.size(0);
    loss.backward();
    totals[0] += loss.detach();
    totals[1] += batch.target.size(0);
  }
  group.all_reduce(totals);
  for (const torch::Tensor& parameter : model.parameters()) {
    group.all_reduce(parameter.grad());
    parameter.mutable_grad() /= totals[1];
  }
  for (const torch::Tensor& buffer : model.buffers()) {
    group.broadcast(buffer);
  }
  return totals[0] / totals[1];
}

void train(const Flags& flags) {
  // On the CPU, an op whose bits could differ on another machine is an error.
  const bool on_cpu = flags.text("--device") == "cpu";
  const samestep::DeterministicGuard guard(
      {.portable = on_cpu ? std::optional(true) : std::nullopt});
  const auto group =
      samestep::Group::from_env({.device = torch::Device(flags.text("--device")),
                                 .timeout = std::chrono::seconds(flags.number("--timeout", 1))});
  std::ostream quiet(nullptr);
  std::ostream& log = group.rank() == 0 ? std::cout << std::unitbuf : quiet;

  const Images images(flags.text("--data"), "train");
  auto loader = samestep::prepare(images, group,
                                  {.batch_size = flags.number("--batch-size"),
                                   .shuffle = true,
                                   .seed = flags.number("--seed"),
                                   .workers = flags.number("--workers")});
  auto test = samestep::prepare(Images(flags.text("--data"), "t10k"), group, {.batch_size = 100});
  const auto steps = loader.steps(flags.number("--global-batch"));

  torch::manual_seed(flags.number("--seed"));
  nn::Sequential model = make_model(images);
  model->to(group.device());
  torch::optim::AdamW optimizer(model->parameters());
  samestep::GradientReducer reducer(*model, group);
  const auto loss_of = [&](const Example& batch) {
    return nn::functional::cross_entropy(model->forward(batch.data), batch.target);
  };

  const auto checkpoint = std::filesystem::path(flags.text("--out")) / "checkpoint.samestep";
  int64_t done = 0;
  if (std::filesystem::exists(checkpoint)) {
    done = std::get<int64_t>(
        samestep::load_checkpoint(checkpoint, *model, optimizer, loader).at("steps"));
    log << "resumed at epoch " << loader.epoch() << " position " << loader.position() << '\n';
  }

  const int64_t total = flags.number("--epochs") * steps.size();
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
  };
  while (loader.epoch() < flags.number("--epochs")) {
    for (auto& step : steps) {
      const double warm_up = std::min(1.0, ratio(done + 1, flags.number("--warm-up") + 1));
      optimizer.param_groups()[0].options().set_lr(5e-3 * warm_up * ratio(total - done, total));
      const torch::Tensor loss = flags.number("--plain-all-reduce") == 0
                                     ? reducer.backward(step, loss_of)
                                     : plain_all_reduce(*model, group, step, loss_of);
      optimizer.step();
      ++done;
      if (done % flags.number("--save-every", 1) == 0 || done == total) {
        samestep::save_checkpoint(checkpoint, *model, optimizer, loader, {{"steps", done}});
        log << "step " << done << '/' << total << " epoch " << step.epoch << " position "
            << step.position << " loss " << loss.item<double>() << '\n';
      }
    }
  }

  const uint64_t digest = samestep::digest(nn::utils::parameters_to_vector(model->parameters()));
  log << "accuracy " << accuracy(model, test) << " digest " << std::hex << std::setfill('0')
      << std::setw(16) << digest << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  train(Flags({argv, static_cast<size_t>(argc)}, {{"--data", "build/digits"},
                                                  {"--out", "build/run"},
                                                  {"--device", "cpu"},
                                                  {"--epochs", "10"},
                                                  {"--batch-size", "16"},
                                                  {"--global-batch", "96"},
                                                  {"--warm-up", "20"},
                                                  {"--seed", "0"},
                                                  {"--workers", "1"},
                                                  {"--save-every", "7"},
                                                  {"--timeout", "600"},
                                                  {"--plain-all-reduce", "0"}}));
} catch (const std::exception& error) {
  std::cerr << "train: " << error.what() << '\n';
  return 1;
}
