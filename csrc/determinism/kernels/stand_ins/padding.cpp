// The stand-in for the backward passes of reflection and replication padding.
#include <ATen/ops/constant_pad_nd.h>

#include "base/lists.h"
#include "determinism/kernels/stand_ins/kernels.h"

namespace samestep::stand_ins {

template <bool kReflects>
Tensor pad_backward(const Tensor& grad, const Tensor& input, IntArrayRef padding) {
  // Negative padding crops. With zeros for what was cropped, the input lies whole in `sums`, which
  // is a copy in any case.
  const auto cropped = transformed(padding, [](int64_t n) { return std::max<int64_t>(-n, 0); });
  Tensor sums = at::constant_pad_nd(widened(grad), cropped);
  // Each axis in turn has its borders folded into the part between them.
  for (size_t i = 0; i < padding.size(); i += 2) {
    const int64_t dim = -1 - static_cast<int64_t>(i / 2);
    const int64_t size = input.size(dim);
    const int64_t before = std::max<int64_t>(padding[i], 0);
    const int64_t after = std::max<int64_t>(padding[i + 1], 0);
    const Tensor inside = sums.narrow(dim, before, size);
    const auto fold = [&](const Tensor& border, int64_t mirrored, int64_t edge) {
      if (border.size(dim) > 0 && kReflects) {
        inside.narrow(dim, mirrored, border.size(dim)).add_(border.flip(dim));
      } else if (border.size(dim) > 0) {
        inside.select(dim, edge).add_(border.sum(dim));
      }
    };
    fold(sums.narrow(dim, 0, before), 1, 0);
    fold(sums.narrow(dim, before + size, after), size - 1 - after, size - 1);
    sums = inside;
  }
  return sums.to(grad.scalar_type()).contiguous(input.suggest_memory_format());
}

template Tensor pad_backward<false>(const Tensor&, const Tensor&, IntArrayRef);
template Tensor pad_backward<true>(const Tensor&, const Tensor&, IntArrayRef);

}  // namespace samestep::stand_ins
