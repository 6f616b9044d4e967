// One file with everything that a run needs to go on. Loading it never runs code from it.
#pragma once

#include <samestep/data/loader_base.h>

#include <filesystem>
#include <map>
#include <variant>

namespace torch::nn {
class Module;
}
namespace torch::optim {
class Optimizer;
}

namespace samestep {

using Value = std::variant<bool, int64_t, double, std::string, at::Tensor>;
using Values = std::map<std::string, Value>;

/// A module, one of LibTorch's optimizers, or a prepared loader. Names hold no '/'.
using Stateful = std::variant<torch::nn::Module*, torch::optim::Optimizer*, LoaderBase*>;
using Objects = std::map<std::string, Stateful>;

/// Collective. Rank 0 writes, and replaces `path` only once the new file is whole; if that fails,
/// every rank throws.
SAMESTEP_API void save_checkpoint(const std::filesystem::path& path, const Group& group,
                                  const Objects& objects, const Values& values = {});

/// Collective. Restores the objects and returns the values. A file that is damaged or does not fit
/// them throws std::invalid_argument and changes nothing. It warns if the torch build, the device
/// model, the thread count, the batch size or the global batch is not the saved one.
SAMESTEP_API Values load_checkpoint(const std::filesystem::path& path, const Group& group,
                                    const Objects& objects);

/// The usual three, as "model", "optimizer" and "loader", on the loader's group.
inline void save_checkpoint(const std::filesystem::path& path, torch::nn::Module& model,
                            torch::optim::Optimizer& optimizer, LoaderBase& loader,
                            const Values& values = {}) {
  save_checkpoint(path, loader.group(),
                  {{"model", &model}, {"optimizer", &optimizer}, {"loader", &loader}}, values);
}

inline Values load_checkpoint(const std::filesystem::path& path, torch::nn::Module& model,
                              torch::optim::Optimizer& optimizer, LoaderBase& loader) {
  return load_checkpoint(path, loader.group(),
                         {{"model", &model}, {"optimizer", &optimizer}, {"loader", &loader}});
}

}  // namespace samestep
