// Gathers the rows of a TensorDataset's batch.
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/tensor.h>
#include <samestep/data/loader/loader_base.h>

#include <algorithm>
#include <cstring>

#include "base/tensor_digest.h"

namespace samestep {
namespace {

/// Copies a row, and meanwhile asks for one that comes `later`, since the CPU cannot guess where a
/// shuffled row starts. One request for each line that is copied keeps the memory busy, where a
/// burst of them would overflow the CPU's queue. Past a page, the CPU fetches ahead by itself.
void copy_row(char* out, const char* row, const char* later, size_t bytes) {
  constexpr size_t kLine = 64;
  constexpr size_t kPage = 4096;
  size_t done = 0;
  for (; done + kLine < std::min(bytes, kPage); done += kLine) {
    __builtin_prefetch(later + done);
    std::memcpy(out + done, row + done, kLine);
  }
  __builtin_prefetch(later + done);
  std::memcpy(out + done, row + done, bytes - done);
}

}  // namespace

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
    copy_row(out + (i * bytes), start_of(i), start_of(std::min(i + 2, rows.size() - 1)), bytes);
  }
  return batch;
}

}  // namespace samestep
