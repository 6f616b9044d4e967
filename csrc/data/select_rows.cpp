#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <samestep/data/select_rows.h>

#include <cstring>

#include "determinism/digests.h"
#include "determinism/threads.h"

namespace samestep::detail {

at::Tensor select_rows(const at::Tensor& table, at::IntArrayRef rows) {
  const bool plain = is_dense(table) && table.is_cpu() && table.is_contiguous() &&
                     table.dim() > 0 && table.numel() > 0 && !table.requires_grad() &&
                     !table.is_conj() && !table.is_neg() && !table.is_quantized();
  const auto inside = [&](int64_t row) { return row >= 0 && row < table.size(0); };
  if (!plain || !std::ranges::all_of(rows, inside)) {
    return table.index_select(0, at::tensor(rows).to(table.device()));
  }
  std::vector<int64_t> shape = table.sizes().vec();
  shape[0] = std::ssize(rows);
  at::Tensor out = at::empty(shape, table.options());
  const int64_t width = table.numel() / table.size(0);
  const int64_t bytes = width * table.element_size();
  const auto* const from = static_cast<const char*>(table.const_data_ptr());
  auto* const to = static_cast<char*>(out.data_ptr());
  for_stretches(out.view({-1}), 1 << 20, [&](int64_t begin, int64_t end) {
    for (int64_t i = (begin + width - 1) / width; i * width < end; ++i) {
      // Shuffled rows are cache misses that the hardware cannot foresee.
      for (int64_t at = 0; i + 2 < shape[0] && at < std::min<int64_t>(bytes, 4096); at += 64) {
        __builtin_prefetch(from + (rows[i + 2] * bytes) + at, 0, 2);
      }
      std::memcpy(to + (i * bytes), from + (rows[i] * bytes), bytes);
    }
  });
  return out;
}

}  // namespace samestep::detail
