// Saves and loads one file with everything that a run needs to go on. Unlike torch::load, loading
// it never executes code from the file.
#pragma once

#include <samestep/data/loader/loader_base.h>

#include <filesystem>
#include <map>
#include <variant>

namespace torch::jit {
struct Module;
}
namespace torch::nn {
class Module;
}
namespace torch::optim {
class Optimizer;
class LRScheduler;
class ReduceLROnPlateauScheduler;
}  // namespace torch::optim

namespace samestep {

/// A value of your own to keep in a checkpoint, such as a step count. A tensor must be dense
/// and not quantized.
using Value = std::variant<bool, int64_t, double, std::string, at::Tensor>;

/// Values by name. A name must not be empty or contain '/'.
using Values = std::map<std::string, Value>;

/// The base of your own classes whose state belongs in a checkpoint, such as an average of the
/// weights. A module, a scheduler or an optimizer of your own may derive from it too. Its values
/// are then saved besides a module's tensors or a scheduler's count of steps, and in place of
/// all of an optimizer's state.
///
/// ```cpp
/// struct Best : samestep::Saveable {
///   samestep::Values state_dict() const override { return {{"loss", loss}}; }
///   void load_state_dict(const samestep::Values& state) override {
///     loss = std::get<double>(state.at("loss"));
///   }
///   double loss = 1e9;
/// } best, resumed;
/// best.loss = 0.25;
/// samestep::save_checkpoint("run.samestep", samestep::Group(), {{"best", &best}});
/// samestep::load_checkpoint("run.samestep", samestep::Group(), {{"best", &resumed}});
/// assert(resumed.loss == 0.25);
/// ```
class SAMESTEP_API Saveable {
 public:
  virtual ~Saveable() = default;

  /// Returns all that the object needs in order to go on. Rank 0's is saved. A load calls it too,
  /// on every rank, in order to undo itself if any object does not fit.
  virtual Values state_dict() const = 0;

  /// Takes what state_dict() gave. A tensor is on the device of the present one of its name, or
  /// else on the CPU. Throw any exception to refuse the state.
  virtual void load_state_dict(const Values& state) = 0;
};

namespace detail {

/// A Saveable that is nothing else. The wrapper makes this the worst match among the kinds in
/// Stateful, so a pointer to a scheduler that is also a Saveable is not ambiguous.
struct OnlySaveable {
  OnlySaveable(Saveable* object) : pointer(object) {}  // NOLINT(*-explicit-constructor)

  template <typename Plateau>
    requires std::is_convertible_v<Plateau*, torch::optim::ReduceLROnPlateauScheduler*>
  OnlySaveable(Plateau* /*object*/) {  // NOLINT(*-explicit-constructor)
    static_assert(
        sizeof(Plateau) == 0,
        "LibTorch's ReduceLROnPlateauScheduler keeps its counters private, so they cannot "
        "be saved. Use samestep::ReduceLROnPlateauScheduler, with the same arguments.");
  }

  Saveable* pointer = nullptr;
};

}  // namespace detail

/// A pointer, which must not be null, to an object that a checkpoint can save and restore: a
/// module's parameters and buffers, an optimizer, a prepared loader, a scheduler, or a Saveable.
///
/// An optimizer must be exactly LibTorch's SGD, Adam, AdamW, Adagrad, RMSprop or LBFGS, and a
/// scheduler StepLR, unless it is also a Saveable, as that of plateau_scheduler.h is. Any other
/// class may have fields that the checkpoint would lose. SGD, Adam and AdamW also load what Python
/// saved.
using Stateful =
    std::variant<torch::nn::Module*, torch::optim::Optimizer*, LoaderBase*, torch::jit::Module*,
                 torch::optim::LRScheduler*, detail::OnlySaveable>;

/// Objects by name. A name must not be empty or contain '/'.
using Objects = std::map<std::string, Stateful>;

/// Collective. Saves rank 0's `objects` and `values` to `path`, and makes its folder if that is
/// missing. The file at `path` is replaced only once the new one is complete, so a failure or a
/// kill leaves any earlier checkpoint intact. No other thread may change the objects meanwhile.
///
/// With a loader among the objects, it also saves each rank's default generators, and the steps
/// that a reducer then trains are noted in the file PATH.journal. A save inside a reducer's step,
/// from the loss function or a hook, records that step's start. On several ranks it is put off
/// until the step ends, so the objects must live until then.
///
/// Throws std::invalid_argument if a name, an object or a tensor breaks the rules above, and
/// std::runtime_error if the file cannot be written or another process is saving to it. When rank 0
/// fails to write, every rank throws.
///
/// ```cpp
/// torch::optim::StepLR scheduler(optimizer, /*step_size=*/30);
/// const samestep::Objects objects{
///     {"model", model.get()}, {"optimizer", &optimizer}, {"scheduler", &scheduler}};
/// samestep::save_checkpoint("run.samestep", samestep::Group(), objects);
/// ```
SAMESTEP_API void save_checkpoint(const std::filesystem::path& path, const Group& group,
                                  const Objects& objects, const Values& values = {});

/// Options of load_checkpoint().
///
/// ```cpp
/// const samestep::Group group;
/// auto loader = samestep::prepare(dataset, group);
/// torch::optim::StepLR decay(optimizer, /*step_size=*/30);
/// samestep::Objects objects{{"optimizer", &optimizer}, {"loader", &loader}, {"lr", &decay}};
/// samestep::save_checkpoint("run.samestep", group, objects);
/// objects.erase("lr");
/// samestep::load_checkpoint("run.samestep", group, objects, {.strict = false});
/// ```
struct LoadOptions {
  /// Whether it is an error to load a loader and an optimizer, but leave out another saved object.
  bool strict = true;
};

/// Collective. Restores `objects` from the file at `path`, and returns the saved values, with
/// tensors on the CPU. Every rank reads the file, and the group may have another size than the one
/// that saved it. No other thread may use the objects meanwhile.
///
/// With a loader among the objects, torch's default generators are restored too. With a loader and
/// an optimizer the load is a resume, and must name all saved objects; see LoadOptions. Any other
/// load may take a part. After a load of all objects, a reducer compares its steps with the
/// checkpoint's journal. It tells std::clog once that they are equal, or warns of the first that is
/// not.
///
/// If the file is damaged, does not fit the objects or differs between the ranks, every rank throws
/// std::invalid_argument. If a rank cannot read it, every rank throws std::runtime_error. In both
/// cases no object is changed.
///
/// It warns if the torch build, the GPU model, the choice of CPU kernels or a loader's batch size
/// is not the saved one, or the CPU if torch's own kernels have run, because the weights may then
/// differ from those of a run that never stopped. A loader gives the same warning for the global
/// batch when its next pass begins.
///
/// ```cpp
/// const samestep::Group group;
/// samestep::save_checkpoint("run.samestep", group, {{"model", model.get()}}, {{"best", 0.93}});
/// const auto values = samestep::load_checkpoint("run.samestep", group, {{"model", model.get()}});
/// assert(std::get<double>(values.at("best")) == 0.93);
/// ```
SAMESTEP_API Values load_checkpoint(const std::filesystem::path& path, const Group& group,
                                    const Objects& objects, const LoadOptions& options = {});

/// Collective on the loader's group. Saves the three objects under the names "model", "optimizer"
/// and "loader", with the guarantees and errors of the general form. A run that has a scheduler, or
/// any other state, needs that form.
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
                              torch::optim::Optimizer& optimizer, LoaderBase& loader,
                              const LoadOptions& options = {}) {
  return load_checkpoint(path, loader.group(),
                         {{"model", &model}, {"optimizer", &optimizer}, {"loader", &loader}},
                         options);
}

}  // namespace samestep
