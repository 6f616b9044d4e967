#include "train/model_state/model_state.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/autocast_mode.h>

#include <random>
#include <unordered_set>

#include "base/hash.h"
#include "base/tensor_digest.h"
#include "base/tensor_lists.h"
#include "base/unobserved.h"
#include "distributed/agreement.h"

namespace samestep {
namespace {

/// Whether the tensor can be copied into. Expanded and sparse ones cannot, and are taken to be
/// constants such as position numbers and adjacency matrices. Nor can one made in inference mode,
/// or one on the meta device.
bool is_writable(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_inference() &&
         !tensor.is_meta() && at::has_internal_overlap(tensor) != at::MemOverlap::Yes;
}

bool same_form(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && a.scalar_type() == b.scalar_type();
}

}  // namespace

std::vector<at::Tensor> distinct(const std::vector<at::Tensor>& tensors) {
  std::unordered_set<const c10::TensorImpl*> seen;
  std::vector<at::Tensor> out;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined() && seen.insert(tensor.unsafeGetTensorImpl()).second) {
      out.push_back(tensor);
    }
  }
  return out;
}

uint64_t shapes_digest(const std::vector<at::Tensor>& tensors) {
  uint64_t hash = 0;
  for (const at::Tensor& tensor : tensors) {
    hash = absorb(hash, static_cast<uint64_t>(tensor.scalar_type()));
    hash = absorb(hash, hash_bytes(tensor.sizes().data(), tensor.sizes().size() * 8));
  }
  return hash;
}

int64_t adopt_rank_0(const Group& group, std::vector<at::Tensor> parameters,
                     const std::vector<at::Tensor>& buffers) {
  append(parameters, buffers);
  std::vector<at::Tensor> all = distinct(parameters);
  std::erase_if(all, std::not_fn(is_writable));
  // The id is random because reducers of different groups take theirs from different processes. No
  // result depends on it.
  std::random_device chance;
  const auto id = static_cast<int64_t>((uint64_t{chance()} << 31) ^ chance());
  const Record fields = Record().add("the model's shapes", hex(shapes_digest(all)));
  const auto ids =
      gather_values(group, "GradientReducer", id, fields, "Build the same model on every rank.");
  broadcast_all(group, all, 0);
  return ids[0];
}

bool StepState::Cell::moved() const {
  return !same_form(tensor, home) || !tensor.is_alias_of(home) ||
         tensor.storage_offset() != home.storage_offset() || tensor.strides() != home.strides();
}

bool StepState::Cell::touched() const {
  return written || moved() || tensor._version() != version;
}

bool StepState::Cell::differs() const {
  if (!touched() || !initial.defined()) {
    return touched();
  }
  return !same_form(tensor, initial) || !bytes_of(tensor).equal(bytes_of(initial));
}

void StepState::begin(const std::vector<ModelTensors>& models, at::Device device) {
  device_ = device;
  // A tensor that several models share belongs to the own one, or else to that with the lowest id,
  // which is the same on every rank.
  auto sorted = transformed(models, [](const ModelTensors& model) { return &model; });
  std::ranges::sort(sorted.begin() + 1, sorted.end(), {}, &ModelTensors::id);
  // A write by compiled code is not announced. So in a first step, all parameters that fit into so
  // many bytes are copied in any case.
  size_t room = models[0].trained ? 0 : size_t{16} << 20;
  std::unordered_set<const c10::TensorImpl*> seen;
  Copies copies;
  for (const ModelTensors* model : sorted) {
    std::vector<at::Tensor> listed;
    for (const auto* tensors : {&model->buffers, &model->parameters}) {
      const bool parameter = tensors == &model->parameters;
      if (parameter && models_.empty()) {
        own_shapes_ = shapes_digest(listed);
      }
      for (size_t i = 0; i < tensors->size(); ++i) {
        const at::Tensor& tensor = (*tensors)[i];
        if (!is_writable(tensor) || !seen.insert(tensor.unsafeGetTensorImpl()).second) {
          continue;
        }
        const Address address(model->id, std::ssize(listed));
        const size_t number = parameter ? i : model->parameters.size() + i;
        listed.push_back(tensor);
        Cell& cell = cells_[address] = {.tensor = tensor,
                                        .parameter = parameter,
                                        .name = model->names.at(number),
                                        .rule = model->rules.at(number),
                                        .home = tensor.variable_data(),
                                        .version = tensor._version()};
        // Batch norm writes its statistics without any sign, so a buffer always counts as written.
        if (!parameter || cell.rule != Combine::Unnamed || written_unseen_.contains(address)) {
          cell.initial = copies.clone(tensor);
          cell.written = cell.always_written = true;
        } else if (tensor.nbytes() < room) {
          room -= tensor.nbytes();
          cell.initial = copies.clone(tensor);
        }
        if (tensor.has_storage()) {
          by_memory_.emplace(tensor.storage().unsafeGetStorageImpl(), &cell);
        }
      }
    }
    models_.emplace_back(model->id, shapes_digest(listed));
  }
  copies.run();
}

void StepState::before_op(const at::RecordFunction& call) {
  const c10::IValue* written = written_argument(call);
  if (written == nullptr) {
    return;
  }
  const Unobserved unobserved;
  for (const at::Tensor& tensor : tensors_in(*written)) {
    const auto [first, last] = by_memory_.equal_range(tensor.storage().unsafeGetStorageImpl());
    for (const auto& [memory, cell] : std::ranges::subrange(first, last)) {
      cell->initial = cell->initial.defined() ? cell->initial : cell->home.clone();
      cell->written = cell->announced = true;
      saw_write_ = saw_write_ || !cell->always_written;
    }
  }
}

bool StepState::changed(const std::vector<at::Tensor>& tensors) const {
  const Unobserved unobserved;
  std::unordered_set<const c10::TensorImpl*> asked;
  for (const at::Tensor& tensor : tensors) {
    asked.insert(tensor.unsafeGetTensorImpl());
  }
  return std::ranges::any_of(cells_, [&](const auto& entry) {
    return asked.contains(entry.second.tensor.unsafeGetTensorImpl()) && entry.second.differs();
  });
}

std::optional<std::string> StepState::written_once() const {
  for (const auto& [address, cell] : cells_) {
    if (resets_ > 1 && cell.writes == 1 && cell.written_first) {
      return text(
          "backward: the parameter {} was written by a rank's first micro-batch, and by none of "
          "the others. The write is undone for those, so they ran without that initialization. "
          "Initialize before the first step, keep the flag for it in the module, or name it in "
          R"(combine with "first".)",
          printable(cell.name));
    }
  }
  return std::nullopt;
}

void StepState::keep(const Bindings& bindings, bool only_changes) {
  Copies copies;
  for (auto& [address, cell] : cells_) {
    if (!cell.kept.defined() && (only_changes ? cell.differs() : cell.touched())) {
      cell.kept = copies.clone(cell.tensor);
    }
  }
  copies.run();
  for (const auto& [name, tensor] : bindings.tensors) {
    require(is_dense(tensor),
            "backward: a buffer that a forward pass makes must be dense; got {} with layout {}. "
            "Make it before the first step.",
            describe(tensor), c10::str(tensor.layout()));
    if (!kept_.notes.contains(name)) {
      kept_.tensors.emplace(name, tensor.detach().clone(at::MemoryFormat::Contiguous));
    }
  }
  kept_.notes.insert(bindings.notes.begin(), bindings.notes.end());
}

std::optional<std::string> StepState::reset() {
  std::optional<std::string> refusal;
  Copies copies;
  for (auto& [address, cell] : cells_) {
    if (!cell.written && !cell.moved() && cell.touched()) {
      written_unseen_.insert(address);
      cell.written = cell.initial.defined();
      if (!cell.written) {
        refusal = text(
            "backward: the parameter {0} was written during a micro-batch by a compiled or custom "
            "op, in a rare branch, or in the backward pass. That cannot be undone for the next "
            "micro-batch. Write it between steps, or give the reducer "
            R"(combine={{"{0}": "first"}}, which makes it keep a copy.)",
            printable(cell.name));
      }
    }
    if (cell.parameter && (cell.written || cell.moved())) {
      ++cell.writes;
      cell.written_first = cell.written_first || resets_ == 0;
      // An autocast around the whole step would go on using its copy of the written value.
      at::autocast::clear_cache();
    }
    if (cell.written) {
      copies.add(cell.home, cell.initial);
    }
    if (cell.moved()) {
      cell.tensor.set_data(cell.home);
    }
    cell.written = cell.always_written;
    cell.announced = false;
  }
  copies.run();
  for (auto& [address, cell] : cells_) {
    cell.version = cell.tensor._version();
  }
  ++resets_;
  return refusal;
}

std::vector<std::pair<at::Tensor, at::Tensor>> StepState::initial_values() const {
  std::vector<std::pair<at::Tensor, at::Tensor>> values;
  for (const auto& [address, cell] : cells_) {
    // A parameter whose memory was never written has no copy, but it may have moved.
    if (cell.initial.defined() || cell.moved() || cell.kept.defined()) {
      values.emplace_back(cell.tensor, cell.initial.defined() ? cell.initial : cell.home);
    }
  }
  return values;
}

StepState::Report StepState::report() const {
  Report report{.models = models_, .notes = kept_.notes};
  for (const auto& [address, cell] : cells_) {
    if (cell.kept.defined() && (cell.parameter || !same_form(cell.kept, cell.home))) {
      report.forms[address] = form_of(cell.kept);
    }
  }
  for (const auto& [name, tensor] : kept_.tensors) {
    report.tensors[name] = form_of(tensor);
  }
  return report;
}

Bindings StepState::share(const Group& group, const std::vector<Report>& reports, size_t root) {
  // A reducer may live on some ranks only, for an evaluation, say. Its model is left as it was.
  std::map<std::pair<int64_t, uint64_t>, size_t> holders;
  for (const Report& report : reports) {
    for (const auto& model : report.models) {
      if (++holders[model] == reports.size()) {
        common_.insert(model.first);
      }
    }
  }

  const bool sends = std::cmp_equal(root, group.rank());
  const Report& kept = reports[root];
  std::map<Address, at::Tensor> values;
  Bindings bindings{.notes = kept.notes};
  const auto make_room = [&] {
    for (const auto& [address, form] : kept.forms) {
      if (common_.contains(address.first)) {
        const Cell& cell = cells_.at(address);
        values[address] = sends ? cell.kept : empty_of_form(form, cell.home.device());
      }
    }
    for (const auto& [name, form] : kept.tensors) {
      bindings.tensors[name] = sends ? kept_.tensors.at(name) : empty_of_form(form, device_);
    }
  };
  if (!kept.forms.empty() || !kept.tensors.empty()) {
    together(group, "backward", make_room);
  }
  for (auto& [address, cell] : cells_) {
    if (!cell.parameter && common_.contains(address.first)) {
      values.emplace(address, sends && cell.kept.defined() ? cell.kept : cell.home);
    }
  }
  auto all = transformed(values, [](const auto& entry) { return entry.second; });
  for (const auto& [name, tensor] : bindings.tensors) {
    all.push_back(tensor);
    buffers_have_varied = true;
  }
  broadcast_all(group, all, static_cast<int64_t>(root));
  Copies copies;
  for (const auto& [address, value] : values) {
    const Cell& cell = cells_.at(address);
    if (!same_form(value, cell.home)) {
      cell.tensor.set_data(value.contiguous());
      buffers_have_varied = true;
    } else if (!value.is_same(cell.home)) {
      copies.add(cell.home, value);
    }
  }
  copies.run();
  return bindings;
}

void StepState::release() {
  by_memory_.clear();
  common_.clear();
  cells_.clear();
  models_.clear();
  kept_ = {};
  resets_ = 0;
}

}  // namespace samestep
