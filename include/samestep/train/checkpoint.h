// Saves and loads one file with everything that a run needs to go on. Unlike torch::load, loading
// it never executes code from the file.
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

/// A value of your own to keep in a checkpoint, such as a step count. A tensor must be dense
/// and not quantized.
using Value = std::variant<bool, int64_t, double, std::string, at::Tensor>;

/// Values by name. A name must not be empty or contain '/'.
using Values = std::map<std::string, Value>;

/// An object that a checkpoint can save and restore: a module's parameters and buffers, a prepared
/// loader, or an optimizer. The optimizer must be exactly LibTorch's SGD, Adam, AdamW, Adagrad,
/// RMSprop or LBFGS, and not a subclass. The pointer must not be null.
using Stateful = std::variant<torch::nn::Module*, torch::optim::Optimizer*, LoaderBase*>;

/// Objects by name. A name must not be empty or contain '/'.
using Objects = std::map<std::string, Stateful>;

/// Collective. Saves rank 0's `objects` and `values` to `path`, and makes its folder if that is
/// missing. The file at `path` is replaced only once the new one is complete, so a failure or a
/// kill leaves any earlier checkpoint intact. No other thread may change the objects meanwhile.
///
/// Throws std::invalid_argument if a name, an object or a tensor breaks the rules above, and
/// std::runtime_error if the file cannot be written or another process is saving to it. When rank 0
/// fails to write, every rank throws.
///
/// ```cpp
/// samestep::save_checkpoint("run.samestep", samestep::Group(),
///                           {{"model", model.get()}, {"optimizer", &optimizer}});
/// ```
SAMESTEP_API void save_checkpoint(const std::filesystem::path& path, const Group& group,
                                  const Objects& objects, const Values& values = {});

/// Collective. Restores `objects` from the file at `path`, and returns the saved values, with
/// tensors on the CPU. Every rank reads the file. The objects may be fewer than were saved, and the
/// group may have another size. No other thread may use the objects meanwhile.
///
/// If the file is damaged, does not fit the objects or differs between the ranks, every rank throws
/// std::invalid_argument. If a rank cannot read it, every rank throws std::runtime_error. In both
/// cases no object is changed.
///
/// It warns if the torch build, the device model, the thread count or a loader's batch size is not
/// the saved one, because the weights may then differ from those of a run that never stopped. A
/// loader gives the same warning for the global batch when its next pass begins.
///
/// ```cpp
/// const samestep::Group group;
/// samestep::save_checkpoint("run.samestep", group, {{"model", model.get()}}, {{"best", 0.93}});
/// const auto values = samestep::load_checkpoint("run.samestep", group, {{"model", model.get()}});
/// assert(std::get<double>(values.at("best")) == 0.93);
/// ```
SAMESTEP_API Values load_checkpoint(const std::filesystem::path& path, const Group& group,
                                    const Objects& objects);

/// Collective on the loader's group. Saves the three objects under the names "model", "optimizer"
/// and "loader", with the guarantees and errors of the general form.
///
/// ```cpp
/// auto loader = samestep::prepare(dataset, samestep::Group(), {.batch_size = 8, .shuffle = true});
/// samestep::save_checkpoint("run.samestep", *model, optimizer, loader, {{"steps", 100}});
/// ```
inline void save_checkpoint(const std::filesystem::path& path, torch::nn::Module& model,
                            torch::optim::Optimizer& optimizer, LoaderBase& loader,
                            const Values& values = {}) {
  save_checkpoint(path, loader.group(),
                  {{"model", &model}, {"optimizer", &optimizer}, {"loader", &loader}}, values);
}

/// Collective on the loader's group. Restores the objects named "model", "optimizer" and "loader",
/// and returns the saved values, with the guarantees and errors of the general form.
///
/// ```cpp
/// auto loader = samestep::prepare(dataset, samestep::Group(), {.batch_size = 8, .shuffle = true});
/// samestep::save_checkpoint("run.samestep", *model, optimizer, loader);
/// loader.set_epoch(3);
/// samestep::load_checkpoint("run.samestep", *model, optimizer, loader);
/// assert(loader.epoch() == 0);
/// ```
inline Values load_checkpoint(const std::filesystem::path& path, torch::nn::Module& model,
                              torch::optim::Optimizer& optimizer, LoaderBase& loader) {
  return load_checkpoint(path, loader.group(),
                         {{"model", &model}, {"optimizer", &optimizer}, {"loader", &loader}});
}

}  // namespace samestep
