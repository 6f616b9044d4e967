// A sharded loader that resumes, resizes and replays.
#pragma once

#include <samestep/data/dataset_source.h>
#include <samestep/data/loader_base.h>

#include <iterator>

namespace samestep {

namespace detail {

/// An item counts as handed out when it is first looked at, or stepped over. So std::views::take,
/// which steps once past its last item, loses none.
template <typename Item, Item (*Unpack)(Step<AnyBatch>&&)>
class PassIterator {
 public:
  using value_type = Item;
  using difference_type = std::ptrdiff_t;

  explicit PassIterator(std::shared_ptr<Pass> pass) : pass_(std::move(pass)) {}

  Item& operator*() const {
    if (!item_) {
      item_ = std::make_shared<Item>(Unpack(pass_->take()));
    }
    return *item_;
  }
  Item* operator->() const { return &**this; }

  PassIterator& operator++() {
    **this;
    item_.reset();
    return *this;
  }
  void operator++(int) { ++*this; }

  bool operator==(std::default_sentinel_t /*end*/) const { return !item_ && pass_->done(); }

 private:
  std::shared_ptr<Pass> pass_;
  mutable std::shared_ptr<Item> item_;
};

template <typename Batch>
Batch batch_of(Step<AnyBatch>&& step) {
  return std::move(*static_cast<Batch*>(std::move(step).batches.at(0).get()));
}

template <typename Batch>
Step<Batch> step_of(Step<AnyBatch>&& any) {
  Step<Batch> step;
  for (const AnyBatch& batch : any.batches) {
    step.batches.push_back(std::move(*static_cast<Batch*>(batch.get())));
  }
  static_cast<StepInfo&>(step) = std::move(any);
  return step;
}

}  // namespace detail

/// For steps() over an order of batches, which has no global batch size.
struct MicroBatches {
  int64_t micro_batches = 1;
};

template <typename Batch>
class Steps;

/// A pass runs from the cursor to the end of its epoch, so leaving a loop early repeats nothing.
/// Only plain iteration over an unshuffled dataset, as in evaluation, starts each pass at 0. Copies
/// are handles to one loader.
template <typename Batch>
class Loader : public LoaderBase {
 public:
  template <typename Dataset>
  Loader(Dataset dataset, std::optional<size_t> dataset_size, const Group& group,
         const PrepareOptions& options)
      : LoaderBase(std::make_unique<detail::DatasetSource<Dataset>>(std::move(dataset)),
                   dataset_size, group, options) {}

  auto begin() const {
    return detail::PassIterator<Batch, detail::batch_of<Batch>>(begin_pass(std::nullopt));
  }
  std::default_sentinel_t end() const { return {}; }

  /// Steps of micro-batches that do not depend on the number of ranks. Nothing is padded.
  Steps<Batch> steps(int64_t global_batch_size) const {
    return Steps<Batch>(*this, micro_batches_of(global_batch_size));
  }
  Steps<Batch> steps(MicroBatches count) const { return Steps<Batch>(*this, count.micro_batches); }

  /// The batch at that position again, augmentation included, from any rank. The cursor stays.
  Batch batch_at(int64_t epoch, int64_t position,
                 std::optional<int64_t> count = std::nullopt) const {
    return std::move(*static_cast<Batch*>(fetch_at(epoch, position, count).get()));
  }

 private:
  friend class Steps<Batch>;
};

template <typename Batch>
class Steps {
 public:
  auto begin() const {
    return detail::PassIterator<Step<Batch>, detail::step_of<Batch>>(
        loader_.begin_pass(micro_batches_));
  }
  std::default_sentinel_t end() const { return {}; }
  /// In a whole epoch, on any number of ranks.
  int64_t size() const { return size_; }

 private:
  friend class Loader<Batch>;
  Steps(const Loader<Batch>& loader, int64_t micro_batches)
      : loader_(loader), micro_batches_(micro_batches), size_(loader.count_steps(micro_batches)) {}

  Loader<Batch> loader_;
  int64_t micro_batches_;
  int64_t size_;
};

/// Collective: ranks that disagree on seed, size, batch size or flags all throw. Samples are
/// stacked unless the dataset maps a collation of its own, and tensors go to the group's device.
template <typename Dataset>
Loader<detail::BatchOf<Dataset>> prepare(Dataset dataset, const Group& group,
                                         const PrepareOptions& options = {}) {
  static_assert(!Dataset::is_stateful, "samestep::prepare needs a dataset with indices");
  const std::optional<size_t> size = dataset.size();
  return {std::move(dataset), size, group, options};
}

}  // namespace samestep

// size() is that of a whole epoch, and a pass may be shorter.
template <typename Batch>
inline constexpr bool std::ranges::disable_sized_range<samestep::Loader<Batch>> = true;
template <typename Batch>
inline constexpr bool std::ranges::disable_sized_range<samestep::Steps<Batch>> = true;
