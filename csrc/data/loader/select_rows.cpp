// Gathers the rows of a TensorDataset's batch.
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/tensor.h>
#include <samestep/data/loader/loader_base.h>

#include <cstring>

#include "base/tensor_digest.h"

namespace samestep {

at::Tensor detail::select_rows(const at::Tensor& table, std::span<const int64_t> rows) {
  const bool plain = fills_host_memory(table) && table.is_contiguous() && table.dim() > 0 &&
                     table.numel() > 0 && !table.requires_grad();
  // torch divides a large copy among its threads, which gains more than prefetching on one does.
  const bool threaded = plain && at::get_num_threads() > 1 &&
                        table.numel() / table.size(0) * std::ssize(rows) > at::internal::GRAIN_SIZE;
  if (!plain || threaded ||
      std::ranges::any_of(rows, [&](int64_t row) { return row < 0 || row >= table.size(0); })) {
    const at::Tensor indices = at::tensor(at::IntArrayRef(rows.data(), rows.size()));
    return at::index_select(table, 0, indices.to(table.device()));
  }
  std::vector<int64_t> sizes = table.sizes().vec();
  const size_t bytes = table.nbytes() / static_cast<size_t>(sizes[0]);
  sizes[0] = std::ssize(rows);
  at::Tensor batch = at::empty(sizes, table.options());
  const auto start_of = [&, data = static_cast<const char*>(table.const_data_ptr())](size_t i) {
    return data + (static_cast<size_t>(rows[i]) * bytes);
  };
  auto* out = static_cast<char*>(batch.mutable_data_ptr());
  for (size_t i = 0; i < rows.size(); ++i) {
    // The CPU cannot guess where a shuffled row starts, so it is told two rows ahead. It fetches
    // the rest of a long row by itself.
    for (size_t line = 0; i + 2 < rows.size() && line < std::min<size_t>(bytes, 512); line += 64) {
      __builtin_prefetch(start_of(i + 2) + line);
    }
    std::memcpy(out + (i * bytes), start_of(i), bytes);
  }
  return batch;
}

}  // namespace samestep
