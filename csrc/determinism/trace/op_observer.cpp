#include "determinism/trace/op_observer.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/SequenceNumber.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <bit>
#include <mutex>
#include <thread>

#include "base/generators.h"
#include "base/hash.h"
#include "base/launch.h"
#include "base/lists.h"
#include "base/op_watch.h"
#include "base/tensor_digest.h"
#include "determinism/trace/digest_cache.h"
#include "determinism/trace/recorder.h"
#include "determinism/trace/update_detector.h"

namespace samestep {
namespace {

/// What the trace does with a call that torch reports.
enum class Role : uint8_t {
  /// A profiler range or the like. The ops inside it still count as outermost.
  NotAnOp,
  /// An op with no result worth comparing, such as a view or uninitialized memory.
  Ignored,
  /// A reduction or all-to-all between ranks. Only its name is recorded.
  Collective,
  /// Any other op. The digests of its inputs and outputs are recorded.
  Recorded,
};

/// What an op's schema tells about it.
struct OpInfo {
  Role role = Role::NotAnOp;
  /// Whether the op draws from a generator.
  bool random = false;
  /// The arguments that it writes. They stand in for the outputs of an op that returns nothing.
  std::vector<size_t> written;
  /// The arguments whose contents it never reads. They may be uninitialized, so they are left out
  /// of the digest of its inputs.
  std::vector<size_t> unread;
  /// The results that may be uninitialized, and are left out likewise.
  std::vector<size_t> unset;
  /// Whether it may write to memory that its schema does not name, or after it has returned.
  bool writes_unseen = false;
  /// Whether it only fills or copies. That is how memory is prepared for a kernel that torch does
  /// not see, so its results are not remembered.
  bool prepares = false;
};

struct Source {
  uint64_t node = 0;
  const char* line = nullptr;
};

/// The watch of this process. `mutex` protects `ops`, `key` and `sources`.
struct Observer {
  at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;
  bool record = false;
  std::atomic<bool> detect_steps = false;
  /// The thread whose ops are watched outside backward passes. Those of others, such as a loader's
  /// workers, come in no fixed sequence.
  std::atomic<std::thread::id> owner;
  std::atomic<Locator> locator = nullptr;
  std::mutex mutex;
  std::unordered_map<std::string, OpInfo> ops;
  /// The last name that was looked up there. Its memory serves the next.
  std::string key;
  /// The Python line of each recent forward op, by the number of its first autograd node. A
  /// backward op is given the line of the forward op that made its node.
  /// The numbers rise. It is a vector because a map's nodes would make the heap grow; see
  /// DigestCache.
  std::vector<Source> sources;
  DigestCache digests;
  /// `samestep check` records the ops of a single step in order to place blame, so it hashes all.
  std::atomic<bool> remembers = false;
};

constexpr auto& observer = immortal<Observer>;

// Whether this thread is inside an op, how deep it is in autograd nodes, and the number of the node
// that it entered last.
thread_local int op_depth = 0;
thread_local int backward_depth = 0;
thread_local int64_t backward_node = -1;
/// The line of the compiled region that this thread is in, still without its outputs, or an empty
/// one.
thread_local Record region;

bool contains(std::string_view name, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts,
                             [&](auto part) { return name.find(part) != std::string_view::npos; });
}

/// Works out an op's role and the use of its arguments from its schema and name.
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
    // A collective returns before its result has arrived, so there is no output to digest.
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
  // A schema does not say that an op ignores the contents of its first argument, so such ops are
  // known by name. In-place random ops fill theirs too, except for dropout and rrelu.
  const bool overwrites = contains(op, {"::copy_", "::fill_", "::zero_", "_foreach_copy_",
                                        "_foreach_zero_", "_like", "::new_"}) ||
                          (info.random && op.ends_with('_') && !contains(op, {"dropout", "rrelu"}));
  info.writes_unseen =
      !op.starts_with("aten::") && !op.starts_with("profiler::") &&
      !(op.starts_with("samestep::") && contains(op, {"digest", "_trace", "_update"}));
  info.prepares = overwrites || contains(op, {"::zeros", "::ones", "::full", "::clone"});
  // Attention hands its generator's state to its backward pass, and without dropout leaves those
  // tensors uninitialized. With dropout, the line has the generator's digest anyway.
  const auto is_seed = [&](const c10::Argument& one) {
    return contains(op, {"attention"}) && contains(one.name(), {"philox_", "rng_state", "unused"});
  };
  for (size_t i = 0; i < schema.returns().size(); ++i) {
    if (is_seed(schema.returns()[i])) {
      info.unset.push_back(i);
    }
  }
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    if (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) {
      info.written.push_back(i);
    }
    if (argument.is_out() || (overwrites && i == 0) || is_seed(argument)) {
      info.unread.push_back(i);
    }
  }
  return info;
}

/// classify(), done once for each overload.
const OpInfo& info_of(const at::RecordFunction& call) {
  const std::scoped_lock lock(observer().mutex);
  std::string& key = observer().key;
  key.assign(call.name()).append(1, '.').append(call.overload_name());
  const auto known = observer().ops.find(key);
  return known != observer().ops.end() ? known->second
                                       : observer().ops.emplace(key, classify(call)).first->second;
}

/// Absorbs an argument or a result into `hash`. Types other than tensors, real numbers, booleans,
/// strings and lists of those are skipped. `digest_of` digests a tensor.
template <typename Digest>
uint64_t fold(uint64_t hash, const c10::IValue& value, const Digest& digest_of) {
  if (value.isTensor()) {
    return absorb(hash, digest_of(value.toTensor()));
  }
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      hash = fold(hash, item, digest_of);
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

/// The digest of the generator that a random op is about to draw from: the one that it was given,
/// or else the default one of its device.
uint64_t generator_of(c10::ArrayRef<const c10::IValue> arguments) {
  at::Device device = at::kCPU;
  for (const c10::IValue& argument : arguments) {
    if (argument.isGenerator()) {
      return generator_digest(argument.toGenerator());
    }
    if (argument.isDevice() && at::isAccelerator(argument.toDevice().type())) {
      device = argument.toDevice();
    } else if (argument.isTensor() && argument.toTensor().defined() &&
               at::isAccelerator(argument.toTensor().device().type())) {
      device = argument.toTensor().device();
    }
  }
  return generator_digest(default_generator(device));
}

/// The Python line of the op that is starting, or null. For a forward op, it also remembers the
/// line for the backward pass.
const char* source_now() {
  Observer& all = observer();
  if (backward_depth > 0) {
    const std::scoped_lock lock(all.mutex);
    const auto after = std::ranges::upper_bound(all.sources, static_cast<uint64_t>(backward_node),
                                                {}, &Source::node);
    return backward_node < 0 || after == all.sources.begin() ? nullptr : std::prev(after)->line;
  }
  const Locator locate = all.locator;
  const char* source = locate == nullptr ? nullptr : locate();
  const std::scoped_lock lock(all.mutex);
  const uint64_t node = at::sequence_number::peek();
  // An op that made no node gives way to the next. Another thread's numbers start anew.
  while (!all.sources.empty() && all.sources.back().node >= node) {
    all.sources.pop_back();
  }
  constexpr size_t kKept = size_t{1} << 18;
  if (all.sources.size() == 2 * kKept) {
    all.sources.erase(all.sources.begin(), all.sources.begin() + kKept);
  }
  all.sources.push_back({.node = node, .line = source});
  return source;
}

/// What enter() hands to leave() for an outermost op.
struct Call final : at::ObserverContext {
  /// The op's line in the trace, still without its outputs. It is empty if the op is not recorded.
  Record line;
  std::vector<c10::IValue> written;
  std::vector<size_t> unset;
  /// Whether the digests of its results are worth remembering.
  bool keeps = false;
};

/// Starts the op's line. This must happen before the op runs, since it may overwrite its inputs.
void describe_inputs(const at::RecordFunction& call, const OpInfo& info, Call& context) {
  const auto arguments = call.inputs();
  uint64_t hash = 0;
  std::string shapes;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (std::ranges::find(info.unread, i) == info.unread.end()) {
      hash = fold(hash, arguments[i],
                  [](const at::Tensor& one) { return observer().digests.of_input(one); });
    }
    if (arguments[i].isTensor() && arguments[i].toTensor().defined()) {
      shapes += (shapes.empty() ? "" : " ") + describe(arguments[i].toTensor());
    }
  }
  context.written = transformed(info.written, [&](size_t i) { return arguments.at(i); });
  context.unset = info.unset;
  Record& line = context.line;
  line.add("kind", "op").add("name", call.name());
  line.add("phase", backward_depth > 0 ? "backward" : "forward");
  line.add("shapes", std::move(shapes)).add("in", hex(hash));
  if (info.random) {
    line.add("generator", hex(generator_of(arguments)));
  }
  if (const char* source = source_now()) {
    line.add("source", source);
  }
  if (region.has("name")) {
    line.add("region", region.get("name"));
  }
  context.keeps = observer().remembers && !info.prepares && !info.writes_unseen;
}

/// Drops the remembered digests of whatever the op may write to.
void forget_written(const at::RecordFunction& call, const OpInfo& info) {
  if (info.writes_unseen) {
    observer().digests.clear();
  }
  for (const size_t i : info.written) {
    for (const at::Tensor& tensor : tensors_in(call.inputs()[i])) {
      observer().digests.forget(tensor);
    }
  }
}

/// Called before every op and autograd node. Returns a Call only for a watched, outermost op. The
/// digests hide any ops that they run, which is too slow to do for all of this function.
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
  const OpInfo& info = info_of(call);
  if (info.role == Role::NotAnOp) {
    return nullptr;
  }
  if (observer().detect_steps && backward_depth == 0) {
    const at::RecordFunctionGuard unobserved(false);
    detect_update(call.name(), call.inputs());
  }
  auto context = std::make_unique<Call>();
  if (recorder::wants_ops() && info.role == Role::Collective) {
    recorder::op(Record().add("kind", "collective").add("name", call.name()));
  } else if (recorder::wants_ops() && info.role == Role::Recorded && call.needsOutputs()) {
    describe_inputs(call, info, *context);
  }
  if (observer().remembers && call.needsOutputs()) {
    forget_written(call, info);
  }
  ++op_depth;
  return context;
}

/// Called after every op and autograd node. It completes a recorded op's line with its outputs.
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
    uint64_t hash = 0;
    for (size_t i = 0;
         const c10::IValue& result : call.outputs().empty() ? finished.written : call.outputs()) {
      if (std::ranges::count(finished.unset, i++) > 0) {
        continue;
      }
      hash = fold(hash, result, [&](const at::Tensor& one) {
        return observer().digests.of_result(one, finished.keeps);
      });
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
  all.digests.clear();
  all.remembers = record && !env("SAMESTEP_TRACE");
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

uint64_t enter_region(const std::string& name, const std::string& source,
                      const std::vector<at::Tensor>& inputs, uint64_t before) {
  region = {};
  observer().digests.clear();
  if (!recorder::wants_ops() || (before == 0 && std::this_thread::get_id() != observer().owner)) {
    return 0;
  }
  const at::RecordFunctionGuard unobserved(false);
  const uint64_t hash = fold(before, inputs, digest_as_stored) | 1;
  const std::string shapes = joined(transformed(inputs | std::views::take(8), describe));
  region.add("kind", "op").add("name", name).add("phase", before == 0 ? "forward" : "backward");
  region.add("shapes", shapes + (inputs.size() > 8 ? " ..." : "")).add("in", hex(hash));
  region.add("source", source).add("compiled", 1);
  return hash;
}

void leave_region(const std::vector<at::Tensor>& outputs) {
  observer().digests.clear();
  if (Record line = std::exchange(region, {}); line.has("name")) {
    const at::RecordFunctionGuard unobserved(false);
    recorder::op(line.add("out", hex(fold(0, outputs, digest_as_stored))));
  }
}

void set_locator(Locator locator) {
  observer().locator = locator;
}

}  // namespace samestep
