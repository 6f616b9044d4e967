// Keeps a long run's checkpoints: it resumes, saves in the background, and answers a pre-emption.
#pragma once

#include <samestep/train/checkpoint/checkpoint.h>

#include <chrono>

namespace samestep {

/// Options of a Checkpointer.
struct CheckpointerOptions {
  /// How often to save: a number of steps, or a time such as `std::chrono::minutes(30)`.
  std::variant<int64_t, std::chrono::milliseconds> every = std::chrono::minutes(30);
  /// How many of the newest checkpoints stay, at least 1. With std::nullopt, all do.
  std::optional<int64_t> keep = 3;
  /// Whether to refuse a run that trains with a loader or a parameter that would not be saved.
  bool check = true;
};

/// What a Checkpointer throws once it has saved because of a signal. Like Python's SystemExit, it
/// is no std::exception, so a handler for errors lets it pass. If nothing catches it, the process
/// exits with `status`, which is 128 plus the signal's number.
struct SAMESTEP_API Preempted {
  int status = 0;
};

/// Saves a run's objects in a folder as it trains, and resumes from there when the program starts
/// again, on any number of ranks. The files are those of save_checkpoint(), named by their steps.
///
/// Training waits only while rank 0 copies the objects into host memory, and a thread then writes
/// them. An old checkpoint is removed only once a newer one is whole. Rank 0 tells std::clog what
/// it has saved or resumed, with a digest of the weights.
///
/// Until finish(), SIGTERM or SIGUSR1 on any rank makes all ranks save at the end of that step or
/// the next, and throw Preempted. Use it from one thread. The objects must outlive it.
///
/// ```cpp
/// const samestep::Group group;
/// auto loader = samestep::prepare(dataset, group, {.batch_size = 25, .shuffle = true});
/// samestep::GradientReducer reducer(*model, group);
/// samestep::Checkpointer run(
///     "run", group, {{"model", model.get()}, {"optimizer", &optimizer}, {"loader", &loader}},
///     {.every = 4});
/// while (loader.epoch() < 2) {
///   for (auto& step : loader.steps(200)) {
///     reducer.backward(step, [&](auto& batch) {
///       return criterion(model->forward(batch.data), batch.target);
///     });
///     optimizer.step();
///     run.step();
///   }
/// }
/// run.finish();
/// assert(run.steps() == 10);
/// ```
class SAMESTEP_API Checkpointer {
 public:
  /// Collective. Makes `folder` if it is missing, and loads its newest checkpoint if there is one.
  /// A damaged checkpoint is passed over, with a warning.
  ///
  /// Throws std::invalid_argument if an option is out of range, if all checkpoints are damaged, or
  /// if the objects do not fit; see load_checkpoint(). Throws std::runtime_error if the folder
  /// cannot be read or written.
  Checkpointer(const std::filesystem::path& folder, const Group& group, Objects objects,
               const CheckpointerOptions& options = {});
  Checkpointer(Checkpointer&&) noexcept;
  Checkpointer& operator=(Checkpointer&&) = delete;

  /// Waits for a write that is under way, and gives the signals back. It saves nothing, because an
  /// exception may have left a step half done.
  ~Checkpointer();

  /// Collective. Counts a step, and saves if that is due. Call it last in each step, after the
  /// optimizer and any scheduler have stepped.
  ///
  /// Throws Preempted as told above. If a write has failed, all ranks throw std::runtime_error.
  /// If the run trains with a loader or a parameter that the objects would not save, they throw
  /// std::invalid_argument, in this call or the next.
  void step();

  /// Collective. Saves now, and returns once the checkpoint is whole. It throws as step() does.
  void save();

  /// Collective. Call it when training has ended. It saves unless the last step is saved already,
  /// and waits until that checkpoint is whole. It throws as step() does.
  void finish();

  /// Returns the number of calls of step(), with those before the resume.
  int64_t steps() const;

 private:
  struct Run;
  std::unique_ptr<Run> run_;
};

}  // namespace samestep
