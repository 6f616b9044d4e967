// Fetches from a torch::data dataset sample by sample, each under its key. Nothing here is API.
#pragma once

#include <ATen/ops/index_select.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <samestep/data/loader_base.h>
#include <torch/data/datasets/base.h>
#include <torch/data/datasets/map.h>
#include <torch/data/datasets/tensor.h>
#include <torch/data/example.h>
#include <torch/data/transforms/stack.h>

#include <ranges>
#include <tuple>

namespace samestep::detail {

using torch::data::datasets::MapDataset;
using torch::data::datasets::TensorDataset;

template <typename Dataset>
inline constexpr bool kIsMap = false;
template <typename Inner, typename Transform>
inline constexpr bool kIsMap<MapDataset<Inner, Transform>> = true;

/// A MapDataset lends its parts as const only, though it is ours and they need to change.
template <typename Part>
Part& own(const Part& part) {
  return const_cast<Part&>(part);
}

/// Whether one sample can be had alone, through every transform.
template <typename Dataset>
constexpr bool gives_samples() {
  if constexpr (kIsMap<Dataset>) {
    return gives_samples<typename Dataset::DatasetType>() &&
           requires { typename Dataset::TransformType::InputType; };
  } else {
    return requires(Dataset dataset) { dataset.get(size_t{0}); } ||
           requires(Dataset shared) { shared->get(size_t{0}); };
  }
}

template <typename Dataset>
auto sample(Dataset& dataset, size_t index) {
  if constexpr (kIsMap<Dataset>) {
    return own(dataset.transform()).apply(sample(own(dataset.dataset()), index));
  } else if constexpr (requires { dataset.get(index); }) {
    return dataset.get(index);
  } else {
    return dataset->get(index);
  }
}

template <typename Dataset>
auto samples_or_batch(Dataset& dataset, Request& request) {
  const std::span<const int64_t> indices = request.indices();
  if constexpr (gives_samples<Dataset>()) {
    std::vector<decltype(sample(dataset, 0))> samples;
    samples.reserve(indices.size());
    for (size_t i = 0; i < indices.size(); ++i) {
      request.key_sample(i);
      samples.push_back(sample(dataset, static_cast<size_t>(indices[i])));
    }
    request.key_batch();
    return samples;
  } else if constexpr (kIsMap<Dataset>) {
    return own(dataset.transform()).apply_batch(samples_or_batch(own(dataset.dataset()), request));
  } else {
    request.key_batch();
    return dataset.get_batch(std::vector<size_t>(indices.begin(), indices.end()));
  }
}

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

template <typename Dataset>
auto fetch(Dataset& dataset, Request& request) {
  using Stack = torch::data::transforms::Stack<torch::data::TensorExample>;
  if constexpr (std::is_same_v<Dataset, MapDataset<TensorDataset, Stack>>) {
    return fetch(own(dataset.dataset()), request);
  } else if constexpr (std::is_same_v<Dataset, TensorDataset>) {
    const at::IntArrayRef indices(request.indices().data(), request.indices().size());
    return torch::data::TensorExample(
        at::index_select(dataset.tensor, 0, at::tensor(indices).to(dataset.tensor.device())));
  } else if constexpr (gives_samples<Dataset>()) {
    return collate(samples_or_batch(dataset, request));
  } else {
    return samples_or_batch(dataset, request);
  }
}

template <typename Dataset>
using BatchOf = decltype(fetch(std::declval<Dataset&>(), std::declval<Request&>()));

/// Finds the tensors in examples, containers, optionals, tuples, and any type with a member
/// `for_each_tensor(visitor)`.
template <typename Value>
void visit_tensors(Value& value, const TensorVisitor& visitor) {
  if constexpr (std::is_same_v<Value, at::Tensor>) {
    visitor(value);
  } else if constexpr (requires { value.for_each_tensor(visitor); }) {
    value.for_each_tensor(visitor);
  } else if constexpr (requires {
                         typename Value::TargetType;
                         value.data;
                       }) {
    visit_tensors(value.data, visitor);
    if constexpr (requires { value.target; }) {
      visit_tensors(value.target, visitor);
    }
  } else if constexpr (requires {
                         value.has_value();
                         *value;
                       }) {
    if (value.has_value()) {
      visit_tensors(*value, visitor);
    }
  } else if constexpr (std::ranges::range<Value>) {
    if constexpr (std::is_class_v<std::ranges::range_value_t<Value>> &&
                  !std::is_same_v<std::ranges::range_value_t<Value>, std::remove_const_t<Value>>) {
      for (auto&& item : value) {
        visit_tensors(item, visitor);
      }
    }
  } else if constexpr (requires { sizeof(std::tuple_size<Value>); }) {
    std::apply([&](auto&... items) { (visit_tensors(items, visitor), ...); }, value);
  }
}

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

 private:
  Dataset dataset_;
};

}  // namespace samestep::detail
