// The collectives that samestep needs, over c10d. All block, and all ranks must call them.
// A tensor on a device that no backend serves travels through one that is served.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

namespace c10d {
class Backend;
}

namespace samestep {

struct Peers {
  int64_t rank = 0;
  int64_t size = 1;
  at::Device device = at::kCPU;
  /// With several ranks, at least one is set.
  std::shared_ptr<c10d::Backend> host = nullptr;
  std::shared_ptr<c10d::Backend> gpu = nullptr;

  /// A process group of Python's, by its name. An empty name is a group of one.
  static Peers named(const std::string& name);

  /// Overwrites the tensors with the root's, whatever their dtypes and strides.
  void broadcast(const std::vector<at::Tensor>& tensors, int64_t root) const;
  void all_reduce(const at::Tensor& tensor) const;

  /// Every rank's message.
  std::vector<std::string> exchange(const std::string& message) const;

  /// Every rank's rows, joined. They may differ in number, but not in dtype or shape.
  at::Tensor gather_rows(std::string_view who, const at::Tensor& rows) const;

  /// Sends `outgoing[r]` to rank r and fills `incoming[r]` from it. All are flat, of one dtype and
  /// device, and may be empty. This rank's own entries are ignored.
  void swap(std::vector<at::Tensor> outgoing, std::vector<at::Tensor> incoming) const;

  /// `flat` is one equal slice for each rank. Fills in the other ranks' slices.
  void share_slices(const at::Tensor& flat) const;
};

}  // namespace samestep
