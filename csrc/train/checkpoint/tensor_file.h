// Entry files whose entries are JSON texts and tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include "train/checkpoint/entry_file.h"

namespace samestep {

/// The entries whose names start with `prefix`, under the rest of their names.
template <typename Entry>
std::map<std::string, Entry> entries_below(const std::map<std::string, Entry>& all,
                                           std::string_view prefix) {
  std::map<std::string, Entry> found;
  for (const auto& [name, entry] : all) {
    if (name.starts_with(prefix)) {
      found.emplace(name.substr(prefix.size()), entry);
    }
  }
  return found;
}

void add_text(EntryWriter& writer, const std::string& name, const std::string& json);

/// Appends a tensor, which is copied to the CPU only for the time of this call. Throws
/// std::invalid_argument unless it is dense and unquantized.
void add_tensor(EntryWriter& writer, const std::string& name, const at::Tensor& tensor);

/// A file that has been verified. Its tensors stay in it until they are asked for.
struct TensorFile {
  /// Takes `opened`, and throws, as EntryFile's constructor does.
  explicit TensorFile(const std::filesystem::path& path, std::ifstream opened = {});

  /// Reads a tensor, onto the CPU.
  at::Tensor read(const std::string& name);
  /// Reads a tensor into `target`, which has its shape, and converts it as copy_() does.
  void read_into(const std::string& name, const at::Tensor& target);

  std::map<std::string, std::string> texts;
  /// Meta tensors, which have only a dtype and a shape.
  std::map<std::string, at::Tensor> forms;
  EntryFile file;
};

/// An uninitialized tensor on the CPU like the meta tensor `form`, if memory allows.
at::Tensor room_for(const at::Tensor& form);

}  // namespace samestep
