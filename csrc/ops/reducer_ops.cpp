// The reducer and clipping, for the Python package.
#include "ops/binding.h"
#include "order/key.h"
#include "reduce/clip.h"
#include "reduce/reduction.h"
#include "reduce/shard_watch.h"
#include "runtime/unobserved.h"

namespace samestep::ops {
namespace {

/// The fields of a Model.
using ModelFields = std::tuple<int64_t, Tensors, Tensors, bool, std::vector<std::string>, Integers>;
/// A micro-batch's slot, position and samples, and whether it has gaps.
using PartFields = std::tuple<int64_t, int64_t, int64_t, bool>;
/// A unit's ways, and the fields of each of its ShardedParameters.
using UnitFields =
    std::tuple<int64_t, std::vector<std::tuple<at::Tensor, int64_t, int64_t, at::Device>>>;

Model model_of(const ModelFields& fields) {
  const auto& [id, parameters, buffers, trained, names, rules] = fields;
  Model model{
      .id = id, .parameters = parameters, .buffers = buffers, .trained = trained, .names = names};
  for (const int64_t rule : rules) {
    model.rules.push_back(static_cast<Combine>(rule));
  }
  return model;
}

Integers rules_for(const Texts& combine, const std::vector<std::string>& names, bool strict) {
  std::vector<std::pair<std::string, std::string>> patterns;
  for (const auto& entry : combine) {
    patterns.emplace_back(entry.key(), entry.value());
  }
  Integers rules;
  for (const Combine rule : combine_rules(patterns, names, strict)) {
    rules.push_back(to_python(rule));
  }
  return rules;
}

/// Undoes what an evaluation writes to a model, as a step does for its micro-batches.
struct KeptModel {
  explicit KeptModel(const Model& model) {
    const Unobserved unobserved;
    state.begin({model}, at::kCPU);
    watch.emplace([this](const at::Tensor& tensor) { state.before_write(tensor); });
  }

  bool changed(const Tensors& tensors) const {
    const Unobserved unobserved;
    return state.changed(tensors);
  }

  void restore() {
    const Unobserved unobserved;
    watch.reset();
    state.reset();
    state.release();
  }

  StepState state;
  std::optional<WriteWatch> watch;
};

auto keep_model(const Tensors& parameters, const Tensors& buffers) {
  const size_t count = parameters.size() + buffers.size();
  return handle<KeptModel>(Model{.parameters = parameters,
                                 .buffers = buffers,
                                 .trained = true,
                                 .names = std::vector<std::string>(count),
                                 .rules = std::vector<Combine>(count)});
}

/// Reduction::begin(), with the step and the models given as their fields.
void begin_step(Reduction& reduction, const Group& group, uint64_t seed, int64_t epoch,
                int64_t position, int64_t slots, int64_t ranks, int64_t rank,
                const std::vector<PartFields>& parts, const std::vector<ModelFields>& models,
                int64_t draw, bool joint, const std::vector<UnitFields>& units, const Group& host,
                bool digest) {
  StepInfo step{.epoch = epoch,
                .position = position,
                .slots = slots,
                .ranks = ranks,
                .rank = rank,
                .seed = seed};
  for (const auto& [slot, first, samples, has_gaps] : parts) {
    step.micro_batches.push_back({.slot = slot,
                                  .position = first,
                                  .samples = samples,
                                  .key = make_key(Purpose::Step, seed, epoch, first),
                                  .has_gaps = has_gaps});
  }
  std::vector<Model> all(models.size());
  std::ranges::transform(models, all.begin(), model_of);
  StepOptions options{.draw = draw, .joint = joint, .host = host, .digest = digest};
  for (const auto& [ways, parameters] : units) {
    options.units.push_back({.ways = ways});
    for (const auto& [own, dim, size, device] : parameters) {
      options.units.back().parameters.push_back(
          {.own = own, .dim = dim, .size = size, .device = device});
    }
  }
  reduction.begin(group, std::move(step), all, options);
}

bool submit(Reduction& reduction, Score::Form form, const NamedTensors& tensors,
            const c10::Dict<std::string, double>& numbers) {
  return reduction.submit(make_score(form, map_of(tensors), map_of(numbers)));
}

void leave(Reduction& reduction, const NamedTensors& tensors, const Texts& notes,
           const std::vector<std::tuple<at::Tensor, at::Tensor>>& rebound) {
  Bindings bindings{.tensors = map_of(tensors), .notes = map_of(notes)};
  for (const auto& [buffer, value] : rebound) {
    bindings.rebound.emplace_back(buffer, value);
  }
  reduction.leave(bindings);
}

std::optional<std::string> compare_tensors(const Group& group, const NamedTensors& tensors) {
  return compare_models(group, map_of(tensors));
}

auto finish(Reduction& reduction, bool keep_start) {
  const StepResult result = reduction.finish(keep_start);
  return std::tuple(dict_of(result.means), result.named, dict_of(result.bindings.tensors),
                    dict_of(result.bindings.notes), result.shards, result.warning, result.loss,
                    to_python(result.digest));
}

/// clip_shards(). Gradient i is divided among the groups that `divisions[which[i]]` names.
at::Tensor clip(const Tensors& gradients, const Integers& which,
                const std::vector<std::vector<std::string>>& divisions, double max_norm,
                double norm_type, bool error_if_nonfinite) {
  std::vector<GradientShards> all(divisions.size());
  for (size_t i = 0; i < all.size(); ++i) {
    std::ranges::transform(divisions[i], std::back_inserter(all[i].groups), group_named);
  }
  for (size_t i = 0; i < gradients.size(); ++i) {
    all.at(static_cast<size_t>(which.at(i))).gradients.push_back(gradients[i]);
  }
  return clip_shards(all, max_norm, norm_type, error_if_nonfinite);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(samestep, lib) {
  Class<Reduction>("_Reduction")
      .method("require_idle", &Reduction::require_idle)
      .method("begin", begin_step, "group", "seed", "epoch", "position", "slots", "ranks", "rank",
              "parts", "models", "draw", "joint", "units", "host", "digest")
      .method("enter", &Reduction::enter)
      .method("key", &Reduction::key)
      .method("submit", submit, "form", "tensors", "numbers")
      .method("collect", &Reduction::collect)
      .method("leave", leave, "tensors", "notes", "rebound")
      .method("refuse", &Reduction::refuse, "reason")
      .method("changed", &Reduction::changed, "tensors")
      .method("hold", &Reduction::hold, "encoding")
      .method("join", &Reduction::join)
      .method("resubmit", &Reduction::resubmit, "encoding")
      .method("offer", &Reduction::offer, "unit", "gradients", "last")
      .method("meet", &Reduction::meet, "wanted", "done")
      .method("owes_round", &Reduction::owes_round)
      .method("finish", finish, "keep_start")
      .method("can_pause", &Reduction::can_pause)
      .method("show_start", &Reduction::show_start, "shown")
      .method("forget_start", &Reduction::forget_start)
      .method("abandon", &Reduction::abandon, "reason")
      .method("trained", &Reduction::trained)
      .method("bytes_sent", &Reduction::bytes_sent);
  define(lib, "_reduction(bool overlap, bool checks, bool sees_optimizers)",
         handle_of<Reduction, bool, bool, bool>, "_Reduction");
  define(lib, "_combine_rules(Dict(str, str) combine, str[] names, bool strict) -> int[]",
         rules_for);
  define(lib, "_compare_models(str group, Dict(str, Tensor) tensors) -> str?", compare_tensors);
  Class<KeptModel>("_KeptModel")
      .method("changed", &KeptModel::changed, "tensors")
      .method("restore", &KeptModel::restore);
  define(lib, "_keep_model(Tensor[] parameters, Tensor[] buffers)", keep_model, "_KeptModel");
  define(lib, "_adopt_rank_0(str group, Tensor[] parameters, Tensor[] buffers) -> int",
         adopt_rank_0);
  define(lib, "_stepped_outsider(Tensor[] tensors) -> str?", stepped_outsider);
  define(lib,
         "_clip_grad_norm(Tensor[] gradients, int[] which, str[][] divisions, float max_norm, "
         "float norm_type, bool error_if_nonfinite) -> Tensor",
         clip);
  define(lib, "_watch_update(Tensor[] shards) -> ()", watch_update);
  define(lib, "_end_shard_watch() -> str?", end_shard_watch);
  define(lib, "_defer_cpu_weights(bool on) -> ()", defer_cpu_weights);
}

}  // namespace samestep::ops
