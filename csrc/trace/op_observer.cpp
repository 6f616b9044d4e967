// Only outermost ops are digested: inner ones see scratch memory, which gives false alarms.
#include "trace/op_observer.h"

#include <ATen/SequenceNumber.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <bit>
#include <map>
#include <mutex>
#include <thread>

#include "base/hash.h"
#include "runtime/generators.h"
#include "runtime/tensor_digest.h"
#include "trace/recorder.h"
#include "trace/update_detector.h"

namespace samestep {
namespace {

enum class Role : uint8_t {
  /// A profiler range or the like: the ops inside it are outermost.
  NotAnOp,
  /// Makes a view or uninitialized memory.
  Ignored,
  Collective,
  Recorded,
};

struct OpInfo {
  Role role = Role::NotAnOp;
  bool random = false;
  std::vector<size_t> written;
  /// Arguments that are only written, and may hold anything before.
  std::vector<size_t> unread;
};

struct Observer {
  at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;
  bool record = false;
  std::atomic<bool> detect_steps = false;
  std::atomic<std::thread::id> owner;
  std::atomic<Locator> locator = nullptr;
  std::mutex mutex;
  std::unordered_map<std::string, OpInfo> ops;
  /// The Python line of each recent forward op, by the number of its first autograd node.
  std::map<uint64_t, const char*> sources;
};

Observer& observer() {
  static auto* const instance = new Observer();
  return *instance;
}

thread_local int op_depth = 0;
thread_local int backward_depth = 0;
thread_local int64_t backward_node = -1;

bool contains(std::string_view name, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts,
                             [&](auto part) { return name.find(part) != std::string_view::npos; });
}

OpInfo classify(const at::RecordFunction& call) {
  const auto name = call.operator_name();
  const auto handle = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!handle) {
    return {};
  }
  const c10::FunctionSchema& schema = handle->schema();
  const std::string& op = schema.name();
  OpInfo info;
  const bool view = std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  });
  if (contains(op, {"c10d"})) {
    // Their results arrive later, so they are only marked.
    info.role =
        contains(op, {"reduce", "alltoall", "all_to_all"}) ? Role::Collective : Role::Ignored;
  } else if (view ||
             contains(op, {"::empty", "::new_empty", "aten::resize_", "aten::set_",
                           "::_unsafe_view", "profiler::", "samestep::", "::record_stream"})) {
    info.role = Role::Ignored;
  } else {
    info.role = Role::Recorded;
  }
  info.random = handle->hasTag(at::Tag::nondeterministic_seeded);
  const bool overwrites = contains(op, {"::copy_", "::fill_", "::zero_", "_foreach_copy_",
                                        "_foreach_zero_", "_like", "::new_"}) ||
                          (info.random && op.ends_with('_') && !contains(op, {"dropout", "rrelu"}));
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    if (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) {
      info.written.push_back(i);
    }
    if (argument.is_out() || (overwrites && i == 0)) {
      info.unread.push_back(i);
    }
  }
  return info;
}

const OpInfo& info_of(const at::RecordFunction& call) {
  const std::string key = std::string(call.name()) + '.' + call.overload_name();
  const std::scoped_lock lock(observer().mutex);
  const auto known = observer().ops.find(key);
  return known != observer().ops.end() ? known->second
                                       : observer().ops.emplace(key, classify(call)).first->second;
}

uint64_t fold(uint64_t hash, const c10::IValue& value) {
  if (value.isTensor()) {
    return absorb(hash, digest_as_stored(value.toTensor()));
  }
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      hash = fold(hash, item);
    }
    return hash;
  }
  if (value.isDouble()) {
    return absorb(hash, std::bit_cast<uint64_t>(value.toDouble()));
  }
  if (value.isInt() || value.isBool()) {
    return absorb(hash, static_cast<uint64_t>(value.toScalar().toLong()));
  }
  return value.isString() ? absorb(hash, hash_text(value.toStringRef())) : hash;
}

/// The state of the generator that a random op is about to draw from.
uint64_t generator_of(c10::ArrayRef<const c10::IValue> arguments) {
  at::Device device = at::kCPU;
  for (const c10::IValue& argument : arguments) {
    if (argument.isGenerator()) {
      return generator_digest(argument.toGenerator());
    }
    if (argument.isDevice() && argument.toDevice().is_cuda()) {
      device = argument.toDevice();
    } else if (argument.isTensor() && argument.toTensor().is_cuda()) {
      device = argument.toTensor().device();
    }
  }
  return generator_digest(default_generators(device).back());
}

const char* source_now() {
  Observer& all = observer();
  if (backward_depth > 0) {
    const std::scoped_lock lock(all.mutex);
    const auto after = all.sources.upper_bound(static_cast<uint64_t>(backward_node));
    return backward_node < 0 || after == all.sources.begin() ? nullptr : std::prev(after)->second;
  }
  const Locator locate = all.locator;
  const char* source = locate == nullptr ? nullptr : locate();
  const std::scoped_lock lock(all.mutex);
  all.sources[at::sequence_number::peek()] = source;
  if (all.sources.size() > (1 << 18)) {
    all.sources.erase(all.sources.begin());
  }
  return source;
}

struct Call final : at::ObserverContext {
  /// Empty if the op is not recorded.
  Record line;
  std::vector<c10::IValue> written;
};

void describe_inputs(const at::RecordFunction& call, const OpInfo& info, Call& context) {
  const auto arguments = call.inputs();
  uint64_t hash = 0;
  std::string shapes;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (std::ranges::find(info.unread, i) == info.unread.end()) {
      hash = fold(hash, arguments[i]);
    }
    if (arguments[i].isTensor() && arguments[i].toTensor().defined()) {
      shapes += (shapes.empty() ? "" : " ") + describe(arguments[i].toTensor());
    }
  }
  for (const size_t i : info.written) {
    context.written.push_back(arguments.at(i));
  }
  Record line;
  line.add("kind", "op").add("name", call.name());
  line.add("phase", backward_depth > 0 ? "backward" : "forward");
  line.add("shapes", std::move(shapes)).add("in", hex(hash));
  if (info.random) {
    line.add("generator", hex(generator_of(arguments)));
  }
  if (const char* source = source_now()) {
    line.add("source", source);
  }
  context.line = std::move(line);
}

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& call) {
  if (call.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    ++backward_depth;
    backward_node = call.seqNr();
    return nullptr;
  }
  if (op_depth > 0 || (backward_depth == 0 && std::this_thread::get_id() != observer().owner) ||
      !recorder::active()) {
    return nullptr;
  }
  const at::RecordFunctionGuard unobserved(false);
  const OpInfo& info = info_of(call);
  if (info.role == Role::NotAnOp) {
    return nullptr;
  }
  if (observer().detect_steps && backward_depth == 0) {
    detect_update(call.name(), call.inputs());
  }
  auto context = std::make_unique<Call>();
  if (recorder::wants_ops() && info.role == Role::Collective) {
    recorder::op(Record().add("kind", "collective").add("name", call.name()));
  } else if (recorder::wants_ops() && info.role == Role::Recorded && call.needsOutputs()) {
    describe_inputs(call, info, *context);
  }
  ++op_depth;
  return context;
}

void leave(const at::RecordFunction& call, at::ObserverContext* context) {
  if (call.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    --backward_depth;
  }
  if (context == nullptr) {
    return;
  }
  --op_depth;
  Call& finished = *static_cast<Call*>(context);
  if (!finished.line.fields().empty()) {
    const at::RecordFunctionGuard unobserved(false);
    uint64_t hash = 0;
    for (const c10::IValue& result : call.outputs().empty() ? finished.written : call.outputs()) {
      hash = fold(hash, result);
    }
    recorder::op(finished.line.add("out", hex(hash)));
  }
}

}  // namespace

void observe_ops(bool record, bool detect_steps) {
  Observer& all = observer();
  if (record == all.record && detect_steps == all.detect_steps) {
    return;
  }
  if (all.callback != at::INVALID_CALLBACK_HANDLE) {
    at::removeCallback(std::exchange(all.callback, at::INVALID_CALLBACK_HANDLE));
  }
  all.record = record;
  all.detect_steps = detect_steps;
  all.owner = std::this_thread::get_id();
  if (record || detect_steps) {
    all.callback = at::addGlobalCallback(
        at::RecordFunctionCallback(enter, leave)
            .needsInputs(true)
            .needsOutputs(record)
            .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
  }
}

void set_locator(Locator locator) {
  observer().locator = locator;
}

}  // namespace samestep
