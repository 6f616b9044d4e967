// The part of a prepared loader that does not depend on the type of its batches.
#pragma once

#include <samestep/data/samplers.h>
#include <samestep/data/state.h>
#include <samestep/data/step.h>
#include <samestep/distributed/group.h>

#include <functional>
#include <stdexcept>

namespace samestep {

struct PrepareOptions {
  /// For each rank, and the size of a micro-batch. An order of batches ignores it.
  int64_t batch_size = 1;
  bool shuffle = false;
  /// In place of `shuffle`. Its set_epoch() and seek() steer the loader too.
  std::optional<OrderSampler> sampler = std::nullopt;
  /// By default the sampler's, else that of rank 0's CPU generator.
  std::optional<uint64_t> seed = std::nullopt;
  /// Threads that fetch ahead, each from its own copy of the dataset.
  int64_t workers = 0;
  /// As in ShardOptions, except that one rank pads nothing.
  bool drop_last = false;
  bool even_batches = true;
  bool split_batches = false;
  /// The order behind `shuffle`: "torch" or "stateless".
  std::string order = "torch";
};

/// A dataset or transform threw. The original is nested: see std::rethrow_if_nested.
class SAMESTEP_API DatasetError : public std::runtime_error {
 public:
  DatasetError(const std::string& what, int64_t at_epoch, int64_t at_position)
      : std::runtime_error(what), epoch(at_epoch), position(at_position) {}

  int64_t epoch;
  int64_t position;
};

namespace detail {

using AnyBatch = std::shared_ptr<void>;
using TensorVisitor = std::function<void(at::Tensor&)>;

/// A batch to fetch, and the way to put this thread under its keys.
class SAMESTEP_API Request {
 public:
  virtual ~Request() = default;
  virtual std::span<const int64_t> indices() const = 0;
  virtual void key_sample(size_t i) = 0;
  virtual void key_batch() = 0;
};

/// A dataset with its type erased.
class SAMESTEP_API Source {
 public:
  virtual ~Source() = default;
  virtual AnyBatch fetch(Request& request) = 0;
  virtual void visit(const AnyBatch& batch, const TensorVisitor& visitor) const = 0;
  /// Null if the dataset cannot be copied.
  virtual std::unique_ptr<Source> clone() const = 0;
};

/// One pass from the cursor to the end of its epoch.
class SAMESTEP_API Pass {
 public:
  virtual ~Pass() = default;
  virtual bool done() = 0;
  /// Hands out the next step and moves the cursor past it.
  virtual Step<AnyBatch> take() = 0;
};

}  // namespace detail

/// For one thread at a time. Its cursor counts what the caller was handed, never what was fetched
/// ahead, and is equal on all ranks.
class SAMESTEP_API LoaderBase {
 public:
  /// Of the next batch.
  int64_t epoch() const;
  int64_t position() const;
  at::Device device() const { return group().device(); }
  const Group& group() const;
  /// The batches that a whole epoch gives this rank.
  int64_t size() const;

  /// Starts `epoch` from 0. Between loading a state and the next batch, the state's epoch keeps its
  /// position, and an earlier one is an error.
  void set_epoch(int64_t epoch);

  State state_dict() const;
  /// Throws std::invalid_argument, and changes nothing, if the state belongs to another order.
  void load_state_dict(const State& state);

  /// The dataset indices of `count` positions, by default a batch's. The cursor stays.
  std::vector<int64_t> indices_at(int64_t epoch, int64_t position,
                                  std::optional<int64_t> count = std::nullopt) const;

  /// Collective. All ranks' rows for the last batch or step, in order and without padding.
  at::Tensor gather_for_metrics(const at::Tensor& rows) const;

  /// For the library's own use.
  struct LoaderCore& core() const { return *core_; }

 protected:
  LoaderBase(std::unique_ptr<detail::Source> source, std::optional<size_t> dataset_size,
             const Group& group, const PrepareOptions& options);

  /// Begins a pass of steps of so many micro-batches or, without that number, of plain batches.
  std::shared_ptr<detail::Pass> begin_pass(std::optional<int64_t> micro_batches) const;
  int64_t count_steps(int64_t micro_batches) const;
  int64_t micro_batches_of(int64_t global_batch_size) const;
  detail::AnyBatch fetch_at(int64_t epoch, int64_t position, std::optional<int64_t> count) const;

 private:
  std::shared_ptr<LoaderCore> core_;
};

}  // namespace samestep
