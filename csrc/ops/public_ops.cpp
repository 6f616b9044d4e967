// The public ops, torch.ops.samestep.indices and torch.ops.samestep.digest. Unlike the private ops,
// they have fake kernels, so that torch.compile can trace them.
#include <ATen/ops/full.h>
#include <samestep/order/order.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/tensor_digest.h"
#include "base/threads.h"
#include "ops/binding.h"

namespace samestep::ops {
namespace {

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes SymInt by value.
/// The CPU kernel of indices(): the dataset indices at `count` positions from `start`.
at::Tensor fill_indices(const at::Tensor& /*anchor*/, c10::SymInt size, c10::SymInt seed,
                        c10::SymInt epoch, c10::SymInt start, c10::SymInt count,
                        std::string_view name) try {
  const int64_t n = in_range("indices", "size", size.expect_int(), 1, kMaxSize);
  const int64_t e = in_range("indices", "epoch", epoch.expect_int(), 0, kMaxSize);
  const int64_t first = in_range("indices", "start", start.expect_int(), 0, n);
  const int64_t length = in_range("indices", "count", count.expect_int(), 0, n - first);
  const auto bits = static_cast<uint64_t>(seed.expect_int());
  const auto order = random_order(n, {.order = std::string(name)});
  require_memory("indices", length, sizeof(int64_t), "Ask for fewer at a time.");
  at::Tensor out = at::empty({length}, at::kLong);
  auto* const data = out.data_ptr<int64_t>();
  prefer_huge_pages(data, out.nbytes());
  // Only the stateless order is split among threads. With the "torch" order, each thread would have
  // to repeat the shuffle up to its own stretch.
  const int64_t grain = name == "stateless" ? int64_t{1} << 16 : kMaxSize;
  for_stretches(out, grain, [&](int64_t begin, int64_t end) {
    order->open(bits, e)->fill(first + begin, end - begin, data + begin);
  });
  return out;
} catch (const std::invalid_argument& error) {
  throw c10::ValueError(error.what());
}

/// The fake kernel of indices(), which gives only the result's shape and dtype.
at::Tensor fake_indices(const at::Tensor& anchor, c10::SymInt /*size*/, c10::SymInt /*seed*/,
                        c10::SymInt /*epoch*/, c10::SymInt /*start*/, c10::SymInt count,
                        std::string_view /*order*/) {
  return at::empty_symint({std::move(count)}, anchor.options());
}

/// An op without a tensor argument has no device to dispatch on, and so cannot have a fake kernel.
/// This one forwards to _indices, with an empty tensor as the anchor to dispatch on.
at::Tensor indices(c10::SymInt size, c10::SymInt seed, c10::SymInt epoch, c10::SymInt start,
                   c10::SymInt count, std::string_view order) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("samestep::_indices", "")
                             .typed<decltype(fake_indices)>();
  return op.call(at::empty({0}, at::dtype(at::kLong).device(at::kCPU)), std::move(size),
                 std::move(seed), std::move(epoch), std::move(start), std::move(count), order);
}
// NOLINTEND(performance-unnecessary-value-param)

at::Tensor digest_on_cpu(const at::Tensor& tensor) {
  return at::full({}, for_python([&] { return digest(tensor); }), at::kLong);
}

/// The kernel of digest for every device but the CPU.
at::Tensor digest_anywhere(const at::Tensor& tensor) {
  return for_python([&] { return digest_on_device(tensor); });
}

at::Tensor fake_digest(const at::Tensor& tensor) {
  return at::empty({}, at::dtype(at::kLong).device(tensor.device()));
}

}  // namespace

TORCH_LIBRARY(samestep, library) {
  const std::string arguments =
      R"(SymInt size, SymInt seed, SymInt epoch, SymInt start, SymInt count, str order="torch") -> Tensor)";
  const std::vector tags{at::Tag::pt2_compliant_tag};
  library.def(("indices(" + arguments).c_str(), tags);
  library.impl("indices", c10::DispatchKey::CompositeImplicitAutograd, indices);
  library.def(("_indices(Tensor anchor, " + arguments).c_str(), tags);
  library.impl("_indices", c10::DispatchKey::CPU, fill_indices);
  library.impl("_indices", c10::DispatchKey::Meta, fake_indices);

  library.def("digest(Tensor tensor) -> Tensor", tags);
  library.impl("digest", c10::DispatchKey::CPU, digest_on_cpu);
  library.impl("digest", c10::DispatchKey::CompositeExplicitAutograd, digest_anywhere);
  library.impl("digest", c10::DispatchKey::Meta, fake_digest);
  library.impl("digest", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
  // This takes the GPU's path on any device, so that tests can compare it with the CPU's.
  define(
      library, "_digest_together", [](const Tensors& all) { return digest_together(all); },
      "tensors");
  define(library, "_digest_on_device", digest_on_device, "tensor");
}

}  // namespace samestep::ops
