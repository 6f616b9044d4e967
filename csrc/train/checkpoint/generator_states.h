// The global generators of all ranks, as a checkpoint holds them. torch's are handled here. Python
// passes the states of NumPy's and `random`'s as bytes, and they follow the same rules.
#pragma once

#include <ATen/ops/zeros.h>

#include <map>

#include "base/generators.h"
#include "base/gpus.h"
#include "base/tensor_digest.h"
#include "base/unobserved.h"
#include "distributed/agreement.h"
#include "distributed/collectives.h"
#include "order/key.h"

namespace samestep {

inline constexpr std::string_view kTorchPrefix = "torch.";

/// torch's default generators, by the names that a checkpoint has for them. With `in_use`, it
/// leaves out the GPUs that this process has not touched.
inline std::map<std::string, at::Generator> torch_generators(at::Device own, bool in_use) {
  std::map<std::string, at::Generator> all{{"torch.cpu", default_generator(at::kCPU)}};
  for (int64_t distance = 0; const at::Device device : devices_from(own)) {
    if (!in_use || distance == 0 || is_started(device)) {
      all.emplace(text("{}{}.{}", kTorchPrefix, c10::DeviceTypeName(device.type(), true), distance),
                  default_generator(device));
    }
    ++distance;
  }
  return all;
}

inline std::string_view bytes_in(const at::Tensor& row) {
  return {static_cast<const char*>(row.const_data_ptr()), row.nbytes()};
}

inline at::Tensor matrix_of(std::vector<std::string> rows) {
  if (std::ranges::count(rows, rows[0]) == std::ssize(rows)) {
    rows.resize(1);
  }
  const size_t width = std::ranges::max(rows, {}, &std::string::size).size();
  at::Tensor matrix = at::zeros({std::ssize(rows), static_cast<int64_t>(width)}, at::kByte);
  for (size_t i = 0; i < rows.size(); ++i) {
    rows[i].copy(static_cast<char*>(matrix.data_ptr()) + (i * width), width);
  }
  return matrix;
}

/// Sets a generator's state, and returns whether it could. Another build may have another form.
inline bool set_state(at::Generator generator, const at::Tensor& state) try {
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state.clone());
  return true;
} catch (const c10::Error&) {
  return false;
}

/// For each generator, a matrix of bytes with a row for each rank, or with one row if all ranks had
/// the same state. Rows are padded with zeros, so a rank that lacks the generator has only those.
using GeneratorStates = std::map<std::string, at::Tensor>;
/// One rank's generators that torch does not know, each with its state.
using OtherGenerators = std::map<std::string, std::string>;

/// Collective. Returns the states of `others`, of torch's CPU generator, and of those of all
/// devices in use. `device` is this rank's own. The others are named by their distance from it, so
/// that each state comes back to the same part of the model even if the rank then has another GPU.
inline GeneratorStates gather_generators(const Group& group, at::Device device,
                                         const OtherGenerators& others = {}) {
  const Unobserved unobserved;
  std::map<std::string, std::string> own = others;
  for (auto& [name, generator] : torch_generators(device, /*in_use=*/true)) {
    const std::scoped_lock lock(generator.mutex());
    own[name] = bytes_in(generator.get_state());
  }
  const auto ranks = gather_values(group, "save_checkpoint", own);

  GeneratorStates states;
  for (const std::string& name : ranks | std::views::join | std::views::keys) {
    if (!states.contains(name)) {
      states[name] = matrix_of(transformed(
          ranks, [&](const auto& one) { return one.contains(name) ? one.at(name) : ""; }));
    }
  }
  return states;
}

/// What is left for the caller of restore_generators() to do.
struct OthersToRestore {
  /// If this is set, first seed all of the caller's generators with it.
  std::optional<uint64_t> key;
  /// Then give them these states.
  OtherGenerators states;
};

/// Gives this rank its saved generators. On another number of ranks, a generator gets the saved
/// state if all ranks had the same, and else a key that follows from those states and from the
/// rank. It does not communicate.
inline OthersToRestore restore_generators(const Group& group, at::Device device,
                                          const GeneratorStates& saved) {
  const Unobserved unobserved;
  // The run may draw on a GPU that this process has not come to yet, nor its loader.
  const std::string on_gpu = text("{}{}.0", kTorchPrefix, c10::DeviceTypeName(gpu_type(), true));
  device = device.is_cpu() && saved.contains(on_gpu) ? at::Device(gpu_type()) : device;
  const std::map<std::string, at::Generator> own = torch_generators(device, /*in_use=*/false);
  OthersToRestore others;
  for (const auto& [name, states] : saved) {
    const at::Tensor matrix = states.contiguous();
    const bool fits = matrix.size(0) == 1 || matrix.size(0) == group.size();
    const at::Tensor row = matrix[matrix.size(0) == group.size() ? group.rank() : 0];
    const uint64_t key = make_key(Purpose::Resize, digest(matrix), 0, 0, group.rank());
    if (const auto generator = own.find(name); generator != own.end()) {
      // A rank that had not touched a GPU has no state for it. A generator that is keyed first gets
      // rank 0's state, because loaders that are prepared later take their seed from it.
      const bool untouched =
          fits && bytes_in(row).find_first_not_of('\0') == std::string_view::npos;
      if (!untouched && (!set_state(generator->second, row) || !fits)) {
        key_generator(generator->second, key, /*keep_seed=*/true);
      }
    } else if (!name.starts_with(kTorchPrefix) && fits) {
      const std::string_view bytes = bytes_in(row);
      others.states[name] = bytes.substr(0, bytes.find('\0'));
    } else if (!name.starts_with(kTorchPrefix)) {
      others.key = key;
    }
  }
  return others;
}

}  // namespace samestep
