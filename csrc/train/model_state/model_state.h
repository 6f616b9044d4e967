// Keeps models equal on all ranks, whatever their forward pass writes: buffers such as batch norm's
// statistics, and at times parameters. Each micro-batch starts from the step's initial state, and
// the step keeps what its first micro-batch left. So it does not matter which rank takes which.
#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "base/op_watch.h"
#include "distributed/collectives.h"

namespace samestep {

/// The tensors without undefined ones, and with tied ones listed once.
std::vector<at::Tensor> distinct(const std::vector<at::Tensor>& tensors);

/// A digest of the tensors' dtypes and shapes, by which ranks check that they hold one model.
uint64_t shapes_digest(const std::vector<at::Tensor>& tensors);

/// Collective. Gives every rank the values that rank 0 has in the parameters and buffers, and
/// returns a number that names the model on all ranks. Throws std::invalid_argument on all ranks if
/// their dtypes or shapes differ.
int64_t adopt_rank_0(const Group& group, std::vector<at::Tensor> parameters,
                     const std::vector<at::Tensor>& buffers);

/// Whether any step of this process has left a buffer with another shape, or a new one. A
/// checkpoint records it, since its buffers may then not fit a model that has just been built.
inline std::atomic<bool> buffers_have_varied = false;

/// What a step makes of its micro-batches' writes to one tensor. Without a rule it keeps the first
/// micro-batch's, and buffer_writes.h checks that this loses nothing.
enum class Combine : uint8_t { Unnamed, First, Sum, Mean };

/// What one reducer covers, as it is when a step begins.
struct ModelTensors {
  /// What adopt_rank_0() returned.
  int64_t id = 0;
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> buffers;
  /// Whether its reducer has made a step.
  bool trained = false;
  /// The name and the rule of each parameter, and then of each buffer.
  std::vector<std::string> names = {};
  std::vector<Combine> rules = {};
};

/// What a Python module has bound to its names during a micro-batch, where that is more than new
/// values for a tensor that it had. The names and the notes mean something only to the caller. Each
/// name of a tensor also has a note.
struct Bindings {
  std::map<std::string, at::Tensor> tensors = {};
  std::map<std::string, std::string> notes = {};
  /// Each buffer whose name was bound to a tensor that could not be copied into it, with that one.
  std::vector<std::pair<at::Tensor, at::Tensor>> rebound = {};
};

/// The tensors of all models during one step.
class StepState {
 public:
  /// A tensor's model, and its number in that model.
  using Address = std::pair<int64_t, int64_t>;

  /// What the other ranks must know in order to take part in share().
  struct Report {
    /// The id of each model, and a digest of its tensors' dtypes and shapes.
    std::vector<std::pair<int64_t, uint64_t>> models;
    /// The kept values, but for buffers that have the form that they had, which is the usual case.
    std::map<Address, TensorForm> forms = {};
    /// The kept Bindings.
    std::map<std::string, TensorForm> tensors = {};
    std::map<std::string, std::string> notes;

    auto fields() { return std::tie(models, forms, tensors, notes); }
  };
  /// Starts a step. `models[0]` is the reducer's own. `device` takes the new tensors that another
  /// rank did not make on its CPU.
  void begin(const std::vector<ModelTensors>& models, at::Device device);
  /// For an OpWatch. If the op writes to a parameter's memory, the parameter is copied first.
  /// Buffers are always copied, but for all parameters there may be no room.
  void before_op(const at::RecordFunction& call);
  /// Whether a parameter has been written in this step or an earlier one.
  bool writes_parameters() const { return saw_write_ || !written_unseen_.empty(); }
  /// Whether any of these parameters and buffers differs from its initial value.
  bool changed(const std::vector<at::Tensor>& tensors) const;

  /// Remembers the present state as what the step keeps. With `only_changes`, it remembers only
  /// what differs from the initial state, and that stays in force during a later call.
  void keep(const Bindings& bindings, bool only_changes);
  /// Puts the initial values back. Returns a refusal if a parameter was written unseen, and so has
  /// no initial value to go back to. From the next step on, it has.
  std::optional<std::string> reset();

  /// Call this after the last reset(). Returns a refusal if a write to a parameter looks like an
  /// initialization whose flag lies out of reach, and so was not undone with it.
  std::optional<std::string> written_once() const;

  /// Each tensor that may have changed in this step, with a copy of its initial value.
  std::vector<std::pair<at::Tensor, at::Tensor>> initial_values() const;

  /// A digest of the dtypes and shapes of the own model's buffers.
  uint64_t own_shapes() const { return own_shapes_; }
  Report report() const;
  /// Collective. Gives every rank what rank `root` has kept. `reports` has each rank's report().
  /// Returns the bindings that the caller must make.
  Bindings share(const Group& group, const std::vector<Report>& reports, size_t root);
  /// Whether share() has found that all ranks have the model with this id.
  bool is_on_all_ranks(int64_t model) const { return common_.contains(model); }
  /// Lets go of all tensors.
  void release();

  /// One parameter or buffer during the step.
  struct Cell {
    at::Tensor tensor;
    bool parameter = false;
    std::string name;
    Combine rule = Combine::Unnamed;
    /// The tensor's memory and shape when the step began, which it may have left since.
    at::Tensor home;
    int64_t version = 0;
    /// Copies of the initial value and of the one to keep. A parameter has them only if it is
    /// written.
    at::Tensor initial = {};
    at::Tensor kept = {};
    /// Whether the elements of `home` may have changed since the last reset().
    bool written = false;
    /// Whether it counts as written in every micro-batch, since its writes may leave no sign.
    bool always_written = false;
    /// Whether before_op() has seen a write to it since then.
    bool announced = false;
    /// How many micro-batches have written the parameter, and whether the first was among them.
    int64_t writes = 0;
    bool written_first = false;

    /// Whether the tensor has left `home`.
    bool moved() const;
    /// Whether there is a sign of a write since the last reset().
    bool shows_a_write() const { return announced || moved() || tensor._version() != version; }
    /// Whether it may differ from its initial value. This is known without reading it.
    bool touched() const;
    /// Whether it does differ, as far as that can be known.
    bool differs() const;
  };

  const std::map<Address, Cell>& cells() const { return cells_; }

 private:
  std::map<Address, Cell> cells_;
  std::unordered_multimap<const c10::StorageImpl*, Cell*> by_memory_;
  /// The ids of the models that all ranks have.
  std::set<int64_t> common_;
  /// The id of each model, and a digest of its tensors' dtypes and shapes.
  std::vector<std::pair<int64_t, uint64_t>> models_;
  uint64_t own_shapes_ = 0;
  at::Device device_ = at::kCPU;
  Bindings kept_;
  int64_t resets_ = 0;
  bool saw_write_ = false;
  /// The parameters that have ever been written without before_op() seeing it.
  std::set<Address> written_unseen_;
};

}  // namespace samestep
