// What the ranks of a Group can do together. connect.cpp makes groups.
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "base/error.h"
#include "base/tensor_digest.h"
#include "base/unobserved.h"
#include "distributed/agreement.h"

namespace samestep {

Group::Group(at::Device device) : Group(Backends{.device = device}) {}

Group::Group(Backends&& backends) : backends_(std::make_shared<Backends>(std::move(backends))) {}

int64_t Group::rank() const {
  return backends_->rank;
}

int64_t Group::size() const {
  return backends_->size;
}

at::Device Group::device() const {
  return backends_->device;
}

void Group::barrier() const {
  agree(*this, "barrier");
}

void Group::broadcast(const at::Tensor& tensor, int64_t root) const {
  broadcast_all(*this, {tensor}, in_range("broadcast", "root", root, 0, size() - 1));
}

at::Tensor Group::all_gather(const at::Tensor& rows) const {
  return gather_rows(*this, "all_gather", rows.dim() == 0 ? rows.unsqueeze(0) : rows);
}

at::Tensor gather_rows(const Group& group, std::string_view who, const at::Tensor& rows) {
  if (group.size() == 1) {
    return rows.detach();
  }
  const Unobserved unobserved;
  std::vector<int64_t> shape = rows.sizes().vec();
  shape[0] = 0;
  const std::string form = describe(at::empty(shape, rows.scalar_type()));
  const auto ranks =
      gather_values(group, who, std::pair(rows.size(0), !rows.is_cpu()),
                    Record().add("a tensor's dtype and its sizes after the first", form),
                    "Pad the tensors to one shape.");
  const auto counts = transformed(ranks, &std::pair<int64_t, bool>::first);
  // Tensors on different kinds of device would take different backends, and wait for each other for
  // ever. Unless all ranks' rows are on a GPU, they all travel from the CPU.
  const bool all_on_gpus = std::ranges::all_of(ranks, &std::pair<int64_t, bool>::second);
  // The collective needs equally many bytes from each rank, so short ones are padded for the trip.
  shape[0] = std::ranges::max(counts);
  const at::Tensor padded =
      at::zeros(shape, rows.options().device(all_on_gpus ? rows.device() : at::kCPU));
  padded.narrow(0, 0, rows.size(0)).copy_(rows.detach());
  shape.insert(shape.begin(), group.size());
  const at::Tensor all =
      padded.numel() == 0
          ? at::empty(shape, rows.options())
          : gather_bytes(group, bytes_of(padded)).view(rows.scalar_type()).view(shape);
  std::vector<at::Tensor> pieces = all.unbind();
  for (size_t rank = 0; rank < pieces.size(); ++rank) {
    pieces[rank] = pieces[rank].narrow(0, 0, counts[rank]);
  }
  return at::cat(pieces).to(rows.device());
}

}  // namespace samestep
