// Adapts a torch::data dataset to the type-erased Source that a prepared loader fetches from. It
// fetches sample by sample where it can, so that each sample is made under its own key and does not
// depend on the batch that it falls into. Nothing here is API.
#pragma once

#include <ATen/ops/stack.h>
#include <samestep/data/streams/stream_rows.h>
#include <torch/data/datasets/base.h>
#include <torch/data/datasets/map.h>
#include <torch/data/datasets/tensor.h>
#include <torch/data/example.h>
#include <torch/data/transforms/stack.h>

namespace samestep::detail {

using torch::data::datasets::MapDataset;
using torch::data::datasets::TensorDataset;

/// Whether a dataset is the result of `dataset.map(transform)`.
template <typename Dataset>
inline constexpr bool kIsMap = false;
template <typename Inner, typename Transform>
inline constexpr bool kIsMap<MapDataset<Inner, Transform>> = true;

/// Removes the const from a MapDataset's dataset or transform. MapDataset offers only const
/// accessors, but get() and apply() are not const. The cast is safe because the loader owns the
/// MapDataset, which is not a const object.
template <typename Part>
Part& own(const Part& part) {
  return const_cast<Part&>(part);
}

/// The class that declares a member. For an inherited member that is the base class.
template <typename Member, typename Class>
Class* declarer(Member Class::*);

/// Whether a class still has the get_batch() or apply_batch() of LibTorch's base class, which only
/// loops over the samples. Any other must be called, or what it does to a batch would be lost.
template <typename Self, typename Sample>
std::true_type loops(torch::data::datasets::Dataset<Self, Sample>**);
template <typename Input, typename Output>
std::true_type loops(torch::data::transforms::Transform<Input, Output>**);

template <typename Dataset>
concept LoopsOverGet = requires(decltype(declarer(&Dataset::get_batch)) base) { loops(&base); };
template <typename Transform>
concept LoopsOverApply =
    requires(decltype(declarer(&Transform::apply_batch)) base) { loops(&base); };

/// A SharedBatchDataset, which reaches the dataset through `->`.
template <typename Dataset>
concept Shared = requires(Dataset shared) { shared.operator->(); };
template <Shared Dataset>
using Pointee = std::remove_pointer_t<decltype(std::declval<Dataset>().operator->())>;

/// Returns whether the dataset and all its transforms are defined on single samples. That fails if
/// the dataset has only get_batch(), or if a transform, such as a collation, takes whole batches.
/// With `Only`, it also fails if any of them has a way of its own with a batch.
template <typename Dataset, bool Only = true>
constexpr bool gives_samples() {
  if constexpr (kIsMap<Dataset>) {
    using Transform = Dataset::TransformType;
    return gives_samples<typename Dataset::DatasetType, Only>() &&
           requires { typename Transform::InputType; } && (!Only || LoopsOverApply<Transform>);
  } else if constexpr (IsStream<Dataset>) {
    return kSplitsIntoRows<Dataset>;
  } else if constexpr (Shared<Dataset>) {
    return gives_samples<Pointee<Dataset>, Only>();
  } else {
    return requires(Dataset& dataset) { dataset.get(size_t{0}); } &&
           (!Only || LoopsOverGet<Dataset>);
  }
}

/// The dataset under all transforms and pointers.
template <typename Dataset>
auto& innermost(Dataset& dataset) {
  if constexpr (kIsMap<Dataset>) {
    return innermost(own(dataset.dataset()));
  } else if constexpr (Shared<Dataset>) {
    return innermost(*dataset.operator->());
  } else {
    return dataset;
  }
}

/// Fetches one sample and applies the transforms to it, innermost first. A stream's has already
/// been read, and comes with the request.
template <typename Dataset>
auto sample(Dataset& dataset, size_t index, const Request& request) {
  if constexpr (kIsMap<Dataset>) {
    return own(dataset.transform()).apply(sample(own(dataset.dataset()), index, request));
  } else if constexpr (IsStream<Dataset>) {
    return copy_of_row<Dataset>(request, index);
  } else if constexpr (requires { dataset.get(index); }) {
    return dataset.get(index);
  } else {
    // The pointer may lead to a subclass with a get_batch() of its own, which its type cannot show.
    return std::move(dataset->get_batch(index).at(0));
  }
}

/// Applies as many transforms as possible sample by sample, each sample under its own key, and
/// the remaining ones to the whole batch, under the batch's key. Returns a vector of samples
/// if none remained.
template <typename Dataset>
auto samples_or_batch(Dataset& dataset, Request& request) {
  const std::span<const int64_t> indices = request.indices();
  if constexpr (gives_samples<Dataset>()) {
    std::vector<decltype(sample(dataset, 0, request))> samples;
    samples.reserve(indices.size());
    for (size_t i = 0; i < indices.size(); ++i) {
      request.key_sample(i);
      for (std::optional<int64_t> index = indices[i]; index;) {
        try {
          samples.push_back(sample(dataset, static_cast<size_t>(*index), request));
          index.reset();
        } catch (const std::exception& error) {
          index = request.instead(error);
          if (!index) {
            throw;
          }
        }
      }
      if constexpr (requires { samples.back().reset(), samples.back().has_value(); }) {
        request.has_gaps = request.has_gaps || !samples.back().has_value();
      }
    }
    request.key_batch();
    return samples;
  } else if constexpr (kIsMap<Dataset>) {
    return own(dataset.transform()).apply_batch(samples_or_batch(own(dataset.dataset()), request));
  } else if constexpr (IsStream<Dataset>) {
    request.key_batch();
    return copy_of_row<Dataset>(request, static_cast<size_t>(indices[0]));
  } else {
    request.key_batch();
    return dataset.get_batch(std::vector<size_t>(indices.begin(), indices.end()));
  }
}

/// Joins a vector of samples into a batch. Examples and tensors are stacked, a type with a static
/// collate() joins itself, and any other vector is returned as it is.
template <typename Batch>
auto collate(Batch batch) {  // NOLINT(performance-unnecessary-value-param): most branches move it.
  using torch::data::Example, torch::data::TensorExample;
  if constexpr (std::is_same_v<Batch, std::vector<Example<>>> ||
                std::is_same_v<Batch, std::vector<TensorExample>>) {
    return torch::data::transforms::Stack<typename Batch::value_type>().apply_batch(
        std::move(batch));
  } else if constexpr (std::is_same_v<Batch, std::vector<at::Tensor>>) {
    return at::stack(batch);
  } else if constexpr (requires { Batch::value_type::collate(batch); }) {
    return Batch::value_type::collate(batch);
  } else {
    return batch;
  }
}

/// Fetches the batch that `request` names. A TensorDataset draws no random numbers, so it needs no
/// keys, and its rows are copied straight into the batch.
template <typename Dataset>
auto fetch(Dataset& dataset, Request& request) {
  using Stack = torch::data::transforms::Stack<torch::data::TensorExample>;
  if constexpr (std::is_same_v<Dataset, MapDataset<TensorDataset, Stack>>) {
    return fetch(own(dataset.dataset()), request);
  } else if constexpr (std::is_same_v<Dataset, TensorDataset>) {
    return torch::data::TensorExample(select_rows(dataset.tensor, request.indices()));
  } else if constexpr (gives_samples<Dataset, /*Only=*/false>()) {
    return collate(samples_or_batch(dataset, request));
  } else {
    return samples_or_batch(dataset, request);
  }
}

/// The type of the batches that a prepared loader makes from a dataset.
template <typename Dataset>
using BatchOf = decltype(fetch(std::declval<Dataset&>(), std::declval<Request&>()));

/// Owns a dataset and hides its type, so that the loader itself can be compiled into the library.
template <typename Dataset>
class DatasetSource final : public Source {
 public:
  explicit DatasetSource(Dataset dataset) : dataset_(std::move(dataset)) {}

  AnyBatch fetch(Request& request) override {
    return std::make_shared<BatchOf<Dataset>>(detail::fetch(dataset_, request));
  }

  void visit(const AnyBatch& batch, const TensorVisitor& visitor) const override {
    visit_tensors(*static_cast<BatchOf<Dataset>*>(batch.get()), visitor);
  }

  std::unique_ptr<Source> clone() const override {
    if constexpr (std::is_copy_constructible_v<Dataset>) {
      return std::make_unique<DatasetSource>(dataset_);
    } else {
      return nullptr;
    }
  }

  std::unique_ptr<Stream> stream() override {
    if constexpr (IsStream<Dataset>) {
      using Innermost = std::remove_reference_t<decltype(innermost(dataset_))>;
      return std::make_unique<DatasetStream<Innermost>>(innermost(dataset_));
    }
    return nullptr;
  }

  void set_epoch(int64_t epoch) override {
    // A stream is told whenever it is opened.
    if constexpr (!IsStream<Dataset> && requires { innermost(dataset_).set_epoch(epoch); }) {
      if (shown_epoch() == left_at_) {
        innermost(dataset_).set_epoch(epoch);
        left_at_ = shown_epoch();
      }
    }
  }

  bool follows_epochs() const override {
    return requires { innermost(own(dataset_)).set_epoch(int64_t{0}); };
  }

  std::string fingerprint() const override {
    if constexpr (requires {
                    { innermost(own(dataset_)).fingerprint() } -> std::convertible_to<std::string>;
                  }) {
      return innermost(own(dataset_)).fingerprint();
    }
    return "";
  }

 private:
  /// The dataset's public `epoch`, or 0 if it has none.
  int64_t shown_epoch() {
    if constexpr (requires { static_cast<int64_t>(innermost(dataset_).epoch); }) {
      return static_cast<int64_t>(innermost(dataset_).epoch);
    }
    return 0;
  }

  Dataset dataset_;
  /// What shown_epoch() was when set_epoch() last returned. If it is anything else, the caller
  /// steers the dataset, which is then left alone. So is one that arrives in a later epoch than 0.
  int64_t left_at_ = std::min<int64_t>(shown_epoch(), 0);
};

}  // namespace samestep::detail
