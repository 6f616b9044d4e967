// The device's kernels: the CPU's, run on the memory behind the device's tensors.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "simulated/device.h"

namespace simulated {
namespace {

/// The ops that the simulation itself calls are no part of the program.
struct Hidden {
  at::RecordFunctionGuard no_callbacks{false};
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

void count(const std::string& name, int64_t launches = 1) {
  const std::scoped_lock lock(machine().mutex);
  machine().launches[name] += launches;
}

void wait_for_stream(c10::Device device, const std::string& cause) {
  const std::scoped_lock lock(machine().mutex);
  wait_for(machine().streams[queue_of(stream_now(device))], cause);
}

/// Returns the value with `change` applied to each defined tensor in it.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      list.set(i, map_tensors(list.get(i), change));
    }
    return list;
  }
  return value.isTensor() && value.toTensor().defined() ? change(value.toTensor()) : value;
}

/// How many kernels CUDA needs for the op. One on lists takes about 64 tensors at a time, but only
/// if they are dense and alike.
int64_t launches_of(const std::string& name, c10::ArrayRef<c10::IValue> arguments) {
  const bool on_lists = name.starts_with("aten::_foreach") || name.starts_with("aten::_fused");
  if (!(on_lists || name == "aten::cat") || !arguments[0].isTensorList()) {
    return name == "aten::resize_" ? 0 : 1;
  }
  const std::vector<at::Tensor> first = arguments[0].toTensorVector();
  bool alike = true;
  for (const c10::IValue& argument : arguments) {
    const auto list = argument.isTensorList() ? argument.toTensorVector() : first;
    for (size_t i = 0; i < list.size(); ++i) {
      alike = alike && list[i].dtype() == list[0].dtype() &&
              (!name.starts_with("aten::_foreach") ||
               (list[i].is_non_overlapping_and_dense() && list[i].strides() == first[i].strides()));
    }
    alike = alike && !(name.starts_with("aten::_foreach") && argument.isTensor() &&
                       argument.toTensor().dtype() != first[0].dtype());
  }
  return alike ? (std::ssize(first) + 63) / 64 : std::ssize(first);
}

/// Whether the host needs the op's values, to return them or to know the result's size.
bool makes_host_wait(const c10::OperatorHandle& op, const std::vector<at::Tensor>& inputs) {
  if (op.schema().name().starts_with("aten::index")) {
    return std::any_of(inputs.begin() + 1, inputs.end(),
                       [](const at::Tensor& one) { return one.scalar_type() == at::kBool; });
  }
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Hidden hidden;
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  const std::span arguments = std::span(*stack).last(schema.arguments().size());
  const int64_t launches = launches_of(name, torch::jit::last(*stack, arguments.size()));
  const bool takes_host_tensors = name.starts_with("aten::index") || name.starts_with("aten::_");
  std::optional<c10::Device> device;
  std::vector<at::Tensor> reads;
  std::vector<at::Tensor> writes;
  // Each of the arguments on the device, with its stand-in on the host.
  std::vector<std::pair<at::Tensor, at::Tensor>> twins;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    arguments[i] = map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      TORCH_CHECK(tensor.is_cpu() ? tensor.dim() == 0 || takes_host_tensors
                                  : device.value_or(tensor.device()) == tensor.device(),
                  "simulated: ", name, " expects all tensors to be on the same device.");
      if (tensor.is_cpu()) {
        return tensor;
      }
      device = tensor.device();
      (alias != nullptr && alias->isWrite() ? writes : reads).push_back(tensor);
      return twins.emplace_back(tensor, on_host(tensor)).second;
    });
    if (arguments[i].isDevice()) {
      device = std::exchange(arguments[i], c10::Device(at::kCPU)).toDevice();
    }
  }
  const c10::Stream stream = stream_now(device.value_or(kType));
  if (const auto at = schema.argumentIndexWithName("generator")) {
    c10::IValue& given = arguments[static_cast<size_t>(*at)];
    given =
        draw_from(given.isNone() ? default_generator(stream.device_index()) : given.toGenerator());
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);

  // An op may have resized the tensors that it writes.
  for (const auto& [tensor, twin] : twins) {
    if (twin.storage().nbytes() != tensor.storage().nbytes()) {
      replace_memory(tensor.storage(), twin.storage());
    }
    if (twin.sizes() != tensor.sizes() || twin.strides() != tensor.strides()) {
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides());
    }
  }
  for (c10::IValue& result : std::span(*stack).last(schema.returns().size())) {
    result = map_tensors(result, [&](const at::Tensor& host) {
      for (const auto& [tensor, twin] : twins) {
        if (twin.is_same(host)) {
          return tensor;
        }
      }
      const bool shared = host.storage().use_count() > 1;
      return writes.emplace_back(on_device(shared ? host.clone() : host, stream.device()));
    });
  }
  count(name, launches);
  launch(queue_of(stream), name, reads, launches == 0 ? std::vector<at::Tensor>() : writes);
  if (!reads.empty() && makes_host_wait(op, reads)) {
    wait_for_stream(stream.device(), name);
  }
}

/// A view touches no memory, so the CPU's kernel can make it of the device's own tensor.
void make_view(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  TORCH_CHECK_TYPE(machine().has_float64 || dtype != at::kDouble, "simulated: no float64.");
  const c10::DeviceGuard on_that(stream_now(device.value_or(kType)).device());
  const at::Context& context = at::globalContext();
  if (context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory()) {
    count("filling an empty tensor");
  }
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(kType),
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> layout, std::optional<at::Device> device,
                 std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  const at::TensorBase form = at::detail::empty_meta(sizes, at::kByte, format);
  return empty_strided(sizes, form.strides(), dtype, layout, device, pinned);
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (from.is_same(to) || to.numel() == 0) {
    return to;
  }
  const Hidden hidden;
  const std::scoped_lock lock(machine().mutex);
  const c10::Device device = from.is_cpu() ? to.device() : from.device();
  const Queue queue = queue_of(stream_now(device));
  // A copy between two devices joins their current streams, before it and after it.
  Clock& here = machine().streams[queue];
  Clock& there = machine().streams[to.is_cpu() ? queue : queue_of(stream_now(to.device()))];
  advance_to(here, there);
  count("copy");
  launch(queue, "a copy", {from}, {to});
  advance_to(there, here);
  if (to.is_cpu() && non_blocking && is_pinned(to.storage().data())) {
    machine().late.push_back(
        {.queue = queue, .tick = here[queue], .to = to, .values = on_host(from).clone()});
    return to.fill_(to.is_floating_point() ? NAN : 1);
  }
  on_host(to).copy_(on_host(from));
  if (to.is_cpu() || (from.is_cpu() && !non_blocking)) {
    wait_for(here, to.is_cpu() ? "a copy to the host" : "a copy from the host");
  }
  return to;
}

/// The CPU's kernel takes no generator, and would draw from the CPU's.
std::tuple<at::Tensor, at::Tensor> dropout(const at::Tensor& input, double p,
                                           std::optional<bool> train) {
  const at::RecordFunctionGuard no_callbacks(false);
  const double kept = train.value_or(true) ? 1 - p : 1;
  const at::Tensor mask = at::empty_like(input, at::kBool).bernoulli_(kept);
  return {input.mul(mask).mul_(kept > 0 ? 1 / kept : 0), mask};
}

void record_stream(at::Tensor& tensor, c10::Stream stream) {
  const std::scoped_lock lock(machine().mutex);
  block_of(tensor).announced.insert(queue_of(stream));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("native_dropout", dropout);
  library.impl("record_stream", record_stream);
  // With this, Module::to() may give a parameter of the CPU the device's memory, as on a GPU.
  library.impl("_has_compatible_shallow_copy_type",
               [](const at::Tensor& self, const at::Tensor& from) {
                 return self.layout() == from.layout();
               });
  // A composite kernel would win over a fallback, so each op that is one kernel on a GPU is named.
  const std::set<std::string> own{"aten::empty", "aten::empty_strided", "aten::native_dropout"};
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") || own.contains(name.name) ||
        !(op->hasKernelForDispatchKey(c10::DispatchKey::CPU) ||
          name.name.starts_with("aten::_foreach") || name.name == "aten::convolution" ||
          name.name == "aten::convolution_backward")) {
      continue;
    }
    const auto& results = op->schema().returns();
    const bool view = name.name == "aten::set_" || name.name == "aten::is_set_to" ||
                      (!results.empty() && results[0].alias_info() != nullptr &&
                       !results[0].alias_info()->isWrite());
    library.impl(c10::toString(name).c_str(),
                 view ? torch::CppFunction::makeFromBoxedFunction<make_view>()
                      : torch::CppFunction::makeFromBoxedFunction<run_on_host>());
  }
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace simulated
