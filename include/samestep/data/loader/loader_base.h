// Declares the options of prepare(), and the part of a prepared loader that does not depend on the
// type of its batches.
#pragma once

#include <samestep/data/loader/step.h>
#include <samestep/data/samplers.h>
#include <samestep/distributed/group.h>
#include <samestep/order/state.h>

#include <functional>
#include <stdexcept>

namespace samestep {

/// What a prepared loader does when the fetch of a sample throws.
enum class OnError : uint8_t {
  /// It throws a DatasetError.
  Raise,
  /// It tries once more, and then warns and takes another sample of the epoch, which the failed
  /// one's key chooses. That needs a dataset that is fetched sample by sample.
  Skip,
};

/// Says how prepare() orders, batches and fetches a dataset. All ranks must pass the same options,
/// except for `workers`.
struct PrepareOptions {
  /// The number of samples in each rank's batch, and in a micro-batch of steps(), from 1 to 2^40.
  /// It is ignored for an order of batches, such as a TokenBudgetBatchSampler's.
  int64_t batch_size = 1;
  /// Whether to shuffle the dataset anew in each epoch. Without this or a sampler, the samples come
  /// in the sequence of their indices.
  bool shuffle = false;
  /// A sampler that gives the order; it excludes `shuffle`. The loader begins at the
  /// sampler's epoch and start position, and the sampler's set_epoch(), seek() and load()
  /// move the loader too.
  std::optional<OrderSampler> sampler = std::nullopt;
  /// The seed of the order and of all keys. It defaults to the sampler's seed, or else to that of
  /// rank 0's CPU generator. If you gave a seed here or to the sampler, the loader refuses a state
  /// with another seed; otherwise it takes the state's.
  std::optional<uint64_t> seed = std::nullopt;
  /// The number of threads that fetch ahead, from 0 to 1,024. Each has its own copy of the dataset,
  /// or they take turns if it cannot be copied. With 0, the caller's thread fetches.
  int64_t workers = 0;
  /// Whether to drop a last step that the order does not fill.
  bool drop_last = false;
  /// Whether plain iteration fills such a step, unless it is dropped, with padding from the order's
  /// start. A group of one never pads, and neither does steps().
  bool even_batches = true;
  /// Whether `batch_size` counts the samples of all ranks together. The number of ranks must then
  /// divide it. It cannot be combined with steps() or with an order of batches.
  bool split_batches = false;
  /// The algorithm that `shuffle` uses: "torch", "stateless" or "block", as in RandomOrderOptions.
  /// Choosing another than "torch" without `shuffle` is an error.
  std::string order = "torch";
  /// Whether data that is not reproducible is refused with std::invalid_argument. For that,
  /// prepare() fetches a few samples twice, and the ranks compare them.
  bool check = true;
  /// Whether a sample that cannot be fetched is an error, or is replaced.
  OnError on_error = OnError::Raise;
  /// The share of an epoch's samples that may be skipped, from 0 to 1. Past it, the loader throws
  /// std::runtime_error.
  double max_skipped = 0.05;
};

/// What a prepared loader throws when a dataset or a transform has thrown. std::rethrow_if_nested
/// gives the original exception. The cursor does not move past the batch that failed.
///
/// ```cpp
/// const auto read = [](int64_t) -> torch::Tensor { throw std::runtime_error("unreadable"); };
/// const samestep::Packed rows(std::vector<int64_t>{8, 8}, read, /*length=*/8);
/// try {
///   samestep::prepare(rows, samestep::Group()).batch_at(/*epoch=*/0, /*position=*/1);
/// } catch (const samestep::DatasetError& error) {
///   assert(error.position == 1);
/// }
/// ```
class SAMESTEP_API DatasetError : public std::runtime_error {
 public:
  /// Makes an error with the message `what` for that epoch and position.
  DatasetError(const std::string& what, int64_t at_epoch, int64_t at_position)
      : std::runtime_error(what), epoch(at_epoch), position(at_position) {}

  /// The epoch of the batch that failed.
  int64_t epoch;
  /// The position of the sample that failed, or that of its batch if the failure was in work on the
  /// whole batch or the order is an order of batches.
  int64_t position;
};

namespace detail {

/// A batch with its type erased. Only the Source that made it and the Loader know the type.
using AnyBatch = std::shared_ptr<void>;
using TensorVisitor = std::function<void(at::Tensor&)>;

/// A batch for a Source to fetch. The Source says which sample it is working on, so that
/// sample_generator() gives the right generator and a DatasetError names the right position.
class SAMESTEP_API Request {
 public:
  virtual ~Request() = default;

  /// Returns the dataset indices of the batch.
  virtual std::span<const int64_t> indices() const = 0;

  /// Puts this thread under the key of the batch's sample number `i`.
  virtual void key_sample(size_t i) = 0;

  /// Puts this thread under the key of the whole batch, as collation needs.
  virtual void key_batch() = 0;

  /// Hears that the fetch of the current sample has thrown. Returns the dataset index to try next,
  /// or nothing if the error must go on.
  virtual std::optional<int64_t> instead(const std::exception& /*error*/) { return std::nullopt; }

  /// For a stream, returns the value of the row whose number indices() has.
  virtual const void* row(int64_t /*number*/) const { return nullptr; }

  /// The Source sets this if a sample is an empty optional.
  bool has_gaps = false;
};

/// One row of a stream, with its type erased, and its contents as far as they can be digested.
struct Row {
  std::shared_ptr<const void> value;
  std::string text = {};
  std::vector<at::Tensor> tensors = {};
};

/// What the loader must know about a stream.
struct StreamInfo {
  /// Whether each epoch begins with a reset(). Otherwise it goes on where the last one ended.
  bool resets = false;
  /// Whether a row is a whole batch.
  bool batched = false;
};

/// A dataset that is read in sequence, with its type erased.
class SAMESTEP_API Stream {
 public:
  virtual ~Stream() = default;

  virtual StreamInfo info() const = 0;

  /// Goes back to the first row: that of `epoch` if the stream resets, and else the very first.
  /// Returns false if that cannot be done.
  virtual bool rewind(int64_t epoch) = 0;

  /// Returns the next rows, or none at the end. Where a row is a batch, it has `batch_size`
  /// samples.
  virtual std::vector<Row> read(int64_t batch_size) = 0;
};

/// Calls `work` on one intra-op thread, with sample_generator() and sample_seed() following the key
/// of number `chunk` in an epoch that was opened under `key`. `portable` is what fetches_portably()
/// has said on the thread that reads the stream.
SAMESTEP_API void under_chunk_key(uint64_t key, int64_t chunk, bool portable,
                                  const std::function<void()>& work);

/// Whether the calling thread computes with the portable CPU kernels.
SAMESTEP_API bool fetches_portably();

/// Returns those rows of `table`, as index_select() does.
SAMESTEP_API at::Tensor select_rows(const at::Tensor& table, std::span<const int64_t> rows);

/// A dataset with its type erased. DatasetSource implements it.
class SAMESTEP_API Source {
 public:
  virtual ~Source() = default;

  /// Fetches and collates the batch that `request` names.
  virtual AnyBatch fetch(Request& request) = 0;

  /// Calls `visitor` on each tensor of a batch that this source or a clone of it has fetched.
  virtual void visit(const AnyBatch& batch, const TensorVisitor& visitor) const = 0;

  /// Returns a copy for a worker thread, or null if the dataset cannot be copied.
  virtual std::unique_ptr<Source> clone() const = 0;

  /// Passes the epoch on to a dataset that has set_epoch().
  virtual void set_epoch(int64_t epoch) = 0;

  /// Returns whether the dataset has set_epoch().
  virtual bool follows_epochs() const { return false; }

  /// Returns the dataset's fingerprint(), or nothing if it has none.
  virtual std::string fingerprint() const { return ""; }

  /// Returns what reads the dataset if it is a stream, and else null. The source must outlive it.
  virtual std::unique_ptr<Stream> stream() { return nullptr; }
};

/// One loop over a loader, from the cursor to the end of its epoch. In plain iteration, each step
/// holds exactly one batch.
class SAMESTEP_API Pass {
 public:
  virtual ~Pass() = default;

  /// Returns whether the pass has nothing more to hand out.
  virtual bool done() = 0;

  /// Hands out the next step and moves the cursor past it. Throws std::out_of_range if the
  /// pass is done.
  virtual Step<AnyBatch> take() = 0;
};

}  // namespace detail

/// The members that every Loader has, whatever the type of its batches. Use a loader and its copies
/// from one thread at a time.
///
/// The loader's cursor is the epoch and position that were handed out. It never counts what was
/// only fetched ahead, and it is equal on all ranks. Only the methods that say so are
/// collective, but move the cursor alike on every rank.
///
/// ```cpp
/// const samestep::PrepareOptions options{.batch_size = 8, .shuffle = true, .seed = 0};
/// auto loader = samestep::prepare(dataset, samestep::Group(), options);
/// const auto first = *loader.begin();
/// auto resumed = samestep::prepare(dataset, samestep::Group(), options);
/// resumed.load_state_dict(loader.state_dict());
/// assert(resumed.epoch() == 0 && resumed.position() == 8);
/// ```
class SAMESTEP_API LoaderBase {
 public:
  /// Returns the epoch of the next batch. Once an epoch's last batch has been handed out, this is
  /// the following epoch. The exception is a loader that has just loaded a state with `open` set.
  /// It is still in that state's epoch, where one empty pass is left.
  int64_t epoch() const;

  /// Returns the position in epoch() at which the next step starts.
  int64_t position() const;

  /// Returns the device to which the batches are moved, which is the group's.
  at::Device device() const { return group().device(); }

  /// Returns the group that the loader was prepared on.
  const Group& group() const;

  /// Returns the number of batches that plain iteration gives this rank in a whole epoch. A pass
  /// that starts in the middle of the epoch has fewer. Throws std::invalid_argument for a stream
  /// that does not know its size.
  int64_t size() const;

  /// Moves the cursor to the start of `epoch`, from 0 to kMaxSize. The call is optional, because
  /// the loader goes on to the next epoch by itself.
  ///
  /// Between loading a state and the next batch, asking for the state's epoch keeps the loaded
  /// position, so a loop that calls this at the top of each epoch resumes correctly. The same holds
  /// after a sampler's seek(). Throws std::invalid_argument if `epoch` is out of range or, in that
  /// interval, comes before the loaded state's epoch.
  void set_epoch(int64_t epoch);

  /// Collective. Moves the cursor to `position` of `epoch`, forwards or back, and records that in
  /// the state. A running pass follows it as it follows a load.
  ///
  /// Throws std::invalid_argument on all ranks if they pass other arguments or have other cursors,
  /// or if `position` is not from 0 to the epoch's size.
  void seek(int64_t epoch, int64_t position);

  /// Collective. Gives the sources of the loader's MixtureSampler new weights from the next batch
  /// on, and records that in the state. No source repeats or skips a sample. Sources that have
  /// grown or were added are used in full from here; see mixture_order().
  ///
  /// Throws std::invalid_argument on all ranks if they pass other weights or have other cursors, if
  /// the order is no mixture, or if mixture_order() would refuse the weights.
  void set_weights(const std::vector<double>& weights);

  /// Collective. Makes each step hold `size` samples from the next on, or so many batches in an
  /// order of batches, and records that in the state. It overrides the size that steps() is given.
  ///
  /// Throws std::invalid_argument on all ranks if they pass other sizes or have other cursors, or
  /// if steps() would refuse the size.
  void set_global_batch(int64_t size);

  /// Returns a line for each change that the state records, such as "epoch 0, position 64: global
  /// batch 128".
  std::vector<std::string> changes() const;

  /// Returns the cursor, the seed and what identifies the order. It is equal on all ranks.
  State state_dict() const;

  /// Takes the cursor, the seed and the changes from `state`, which may come from another number of
  /// ranks or another batch size. Throws std::invalid_argument, and changes nothing, if the state
  /// is out of range, belongs to another order or other token files, or has another seed than the
  /// one you chose.
  void load_state_dict(const State& state);

  /// Returns the dataset indices of `count` positions from `position` of `epoch`, without moving
  /// the cursor. `count` defaults to one rank's batch. The result is cut off at the end of the
  /// order, except that a single batch continues into the padding, if the loader pads.
  ///
  /// Throws std::out_of_range if `position` lies outside the epoch and its padding, and
  /// std::invalid_argument if `epoch` is not from 0 to kMaxSize or `count` not from 1 to kMaxSize,
  /// and for a stream, which has no indices.
  std::vector<int64_t> indices_at(int64_t epoch, int64_t position,
                                  std::optional<int64_t> count = std::nullopt) const;

  /// Collective. Joins all ranks' `rows` for the batch or step that was handed out last, in the
  /// sequence of the ranks, and leaves out the rows of padding. A scalar counts as one row.
  ///
  /// Throws std::invalid_argument on every rank if nothing has been handed out yet, if the ranks
  /// are at different positions or get unequally many batches in this pass, if their rows differ in
  /// dtype or shape, or if `rows` of a partly padded batch does not have one row for each sample.
  at::Tensor gather_for_metrics(const at::Tensor& rows) const;

  /// For the library's own use; it is not API.
  struct LoaderCore& core() const { return *core_; }

 protected:
  /// Collective. Does the work of prepare(), and has its errors.
  LoaderBase(std::unique_ptr<detail::Source> source, std::optional<size_t> dataset_size,
             const Group& group, const PrepareOptions& options);

  /// Begins a pass whose steps have `micro_batches` slots or, without that number, a pass
  /// of plain batches.
  std::shared_ptr<detail::Pass> begin_pass(std::optional<int64_t> micro_batches,
                                           bool across_epochs = false) const;

  /// Returns how many steps of `micro_batches` slots a whole epoch has.
  int64_t count_steps(int64_t micro_batches) const;

  /// Checks a number of micro-batches in a step, and returns it.
  int64_t checked_micro_batches(int64_t micro_batches) const;

  /// Checks a global batch size, and returns the number of micro-batches in it.
  int64_t micro_batches_of(int64_t global_batch_size) const;

  /// Does the work of Loader::batch_at().
  detail::AnyBatch fetch_at(int64_t epoch, int64_t position, std::optional<int64_t> count) const;

 private:
  std::shared_ptr<LoaderCore> core_;
};

}  // namespace samestep
