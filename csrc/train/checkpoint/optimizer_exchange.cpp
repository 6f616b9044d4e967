#include "train/checkpoint/optimizer_exchange.h"

#include "base/lists.h"
#include "train/checkpoint/fields.h"

namespace samestep {
namespace {

/// The fields that an optimizer has under one name in both languages.
struct CommonFields {
  std::vector<std::string> reals;
  /// Its one boolean option, which no other kind of Python's optimizers has.
  std::string flag;
  std::vector<std::string> tensors;
};

CommonFields common_fields(bool adam) {
  if (adam) {
    return {.reals = {"lr", "eps", "weight_decay"},
            .flag = "amsgrad",
            .tensors = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}};
  }
  return {.reals = {"lr", "momentum", "dampening", "weight_decay"},
          .flag = "nesterov",
          .tensors = {"momentum_buffer"}};
}

/// Returns the nodes in the node of a list, a tuple or a dict, which for a dict are its pairs.
std::vector<std::string> inner_nodes(std::string_view node) {
  const Record outer = Record::parse(node, /*nested=*/true);
  require(!outer.fields().empty(), "a value is missing");
  const auto items = parse_items(outer.fields()[0].value);
  return {items.begin(), items.end()};
}

/// A dict's nodes by the text of their keys, which are strings or integers.
class DictNode {
 public:
  explicit DictNode(std::string_view node) {
    for (const std::string& pair : inner_nodes(node)) {
      const auto both = parse_items(pair);
      require(both.size() == 2, "a dict is damaged");
      const Record key = Record::parse(both[0], /*nested=*/true);
      items_[key.get(key.has("int") ? "int" : "str")] = both[1];
    }
  }

  /// Whether the key is there, with another value than None.
  bool has(const std::string& key) const {
    return items_.contains(key) && !Record::parse(items_.at(key), /*nested=*/true).has("none");
  }

  const std::string& at(const std::string& key) const {
    require(has(key), "it has no {}", key);
    return items_.at(key);
  }

  bool is_set(const std::string& key) const {
    return has(key) && Record::parse(at(key)).get("bool") == "1";
  }

 private:
  std::map<std::string, std::string> items_;
};

/// Python lets a rate be an integer or a tensor, and keeps a count of steps as a tensor.
double number_in(const Entries& entries, const std::string& node) {
  const Value value = decode_value(node, entries).value_or(std::string());
  if (const auto* tensor = std::get_if<at::Tensor>(&value);
      tensor != nullptr && tensor->numel() == 1) {
    return tensor->item<double>();
  }
  if (const auto* integer = std::get_if<int64_t>(&value)) {
    return static_cast<double>(*integer);
  }
  require(std::holds_alternative<double>(value), "{} is no plain number", printable(node));
  return std::get<double>(value);
}

/// Adds the fields for one parameter below `prefix`, as Fields would have saved them.
void add_parameter_fields(Entries& entries, const std::string& prefix, const DictNode& state,
                          bool adam) {
  const std::vector<std::string> names = common_fields(adam).tensors;
  put_value(entries, prefix + "present", state.has(names[0]));
  if (adam && state.has(names[0])) {
    const double steps = number_in(entries, state.at("step"));
    require(steps >= 0 && steps <= 0x1p62, "it has made {} steps", steps);
    put_value(entries, prefix + "step", static_cast<int64_t>(steps));
  }
  for (const std::string& name : names) {
    put_value(entries, prefix + name + "/present", state.has(name));
    put_value(entries, prefix + name + "/sparse", false);
    if (state.has(name)) {
      const std::string stored = Record::parse(state.at(name), /*nested=*/true).get("tensor");
      require(entries.tensors.contains(stored) && !entries.aliases.contains(stored) &&
                  !entries.tensors.contains(prefix + name),
              "its {} is no dense tensor", name);
      entries.tensors[prefix + name] = entries.tensors.at(stored);
      entries.aliases[prefix + name] = stored;
    }
  }
}

/// Adds the fields of one group of parameters below `prefix`, and returns the optimizer's kind.
const char* add_group_fields(Entries& entries, const std::string& prefix, const DictNode& group,
                             const DictNode& states) {
  const bool adam = group.has(common_fields(true).flag);
  const CommonFields common = common_fields(adam);
  require(group.has(common.flag), "it is of another kind");
  require(!group.is_set("maximize"), "it has maximize=True, which LibTorch lacks");
  for (const std::string& name : common.reals) {
    put_value(entries, prefix + name, number_in(entries, group.at(name)));
  }
  put_value(entries, prefix + common.flag, group.is_set(common.flag));
  if (adam) {
    for (int i = 0; const std::string& beta : inner_nodes(group.at("betas"))) {
      put_value(entries, text("{}betas/{}", prefix, i++), number_in(entries, beta));
    }
  }
  int64_t count = 0;
  for (const std::string& parameter : inner_nodes(group.at("params"))) {
    const std::string number = Record::parse(parameter).get("int");
    add_parameter_fields(entries, text("{}{}/", prefix, count++),
                         DictNode(states.has(number) ? states.at(number) : R"({"dict":[]})"), adam);
  }
  put_value(entries, prefix + "parameters", count);
  if (!adam) {
    return "SGD";
  }
  return group.is_set("decoupled_weight_decay") ? "AdamW" : "Adam";
}

using NodeTexts = std::vector<std::string>;

std::string node_of(std::string_view tag, const NodeTexts& items) {
  return text(R"({{"{}":[{}]}})", tag, joined(items, ","));
}

std::string pair_node(const std::string& key, const std::string& value) {
  return text("[{},{}]", Record().add("str", key).json(), value);
}

/// Returns the value of one of LibTorch's fields, after checking its type.
template <typename Plain>
Plain field_of(Entries& entries, const std::string& name) {
  Plain value{};
  Fields(entries, "", /*saving=*/false)(name, value);
  return value;
}

/// Returns the node of such a field, which both languages write alike.
template <typename Plain>
std::string field_node(Entries& entries, const std::string& name) {
  field_of<Plain>(entries, name);
  return entries.texts.at(name);
}

/// The pairs of Python's state for the parameter whose fields are below `prefix`.
NodeTexts parameter_pairs(Entries& entries, const std::string& prefix, bool adam) {
  NodeTexts pairs;
  if (adam) {
    // Python's optimizers turn a number into the tensor that they keep, as they load it.
    pairs.push_back(pair_node("step", field_node<int64_t>(entries, prefix + "step")));
  }
  for (const std::string& name : common_fields(adam).tensors) {
    if (field_of<bool>(entries, prefix + name + "/present")) {
      pairs.push_back(pair_node(name, Record().add("tensor", prefix + name).json()));
    }
  }
  return pairs;
}

}  // namespace

void add_libtorch_fields(Entries& entries, const std::string& entry) try {
  const std::string node = entries.texts.at(entry);
  if (Record::parse(node, /*nested=*/true).has(kLibTorchOptimizer)) {
    return;
  }
  const DictNode whole(node);
  const DictNode states(whole.at("state"));
  int64_t groups = 0;
  std::string kind;
  for (const std::string& group : inner_nodes(whole.at("param_groups"))) {
    const std::string own =
        add_group_fields(entries, text("{}/{}/", entry, groups++), DictNode(group), states);
    require(kind.empty() || kind == own, "its groups differ in decoupled_weight_decay");
    kind = own;
  }
  put_value(entries, entry + "/groups", groups);
  put_value(entries, entry + "/kind", kind);
} catch (const std::invalid_argument& reason) {
  fail(
      "load_checkpoint: C++ reads its own optimizers, and Python's SGD, Adam and AdamW; the "
      "checkpoint's {} does not fit: {}. Pass the objects under the names that they were saved "
      "with, or leave this one out.",
      entry, reason.what());
}

std::string python_optimizer_node(Entries& entries, const std::string& entry) {
  const auto kind = field_of<std::string>(entries, entry + "/kind");
  const bool adam = kind == "Adam" || kind == "AdamW";
  require(
      adam || kind == "SGD",
      "load_checkpoint: Python reads the SGD, Adam and AdamW of C++; the checkpoint's {} is {}. "
      "Load it in C++, or leave it out.",
      entry, printable(kind));
  const CommonFields common = common_fields(adam);
  NodeTexts groups;
  NodeTexts states;
  int64_t number = 0;
  while (std::ssize(groups) < field_of<int64_t>(entries, entry + "/groups")) {
    const std::string prefix = text("{}/{}/", entry, groups.size());
    NodeTexts options{pair_node(common.flag, field_node<bool>(entries, prefix + common.flag)),
                      pair_node("maximize", Record().add("bool", 0).json())};
    for (const std::string& name : common.reals) {
      options.push_back(pair_node(name, field_node<double>(entries, prefix + name)));
    }
    if (adam) {
      options.push_back(
          pair_node("betas", node_of("tuple", {field_node<double>(entries, prefix + "betas/0"),
                                               field_node<double>(entries, prefix + "betas/1")})));
      options.push_back(pair_node("decoupled_weight_decay",
                                  Record().add("bool", kind == "AdamW" ? 1 : 0).json()));
    }
    NodeTexts parameters;
    while (std::ssize(parameters) < field_of<int64_t>(entries, prefix + "parameters")) {
      const std::string own = text("{}{}/", prefix, parameters.size());
      parameters.push_back(Record().add("int", std::to_string(number++)).json());
      if (field_of<bool>(entries, own + "present")) {
        states.push_back(text("[{},{}]", parameters.back(),
                              node_of("dict", parameter_pairs(entries, own, adam))));
      }
    }
    options.push_back(pair_node("params", node_of("list", parameters)));
    groups.push_back(node_of("dict", options));
  }
  return node_of("dict", {pair_node("state", node_of("dict", states)),
                          pair_node("param_groups", node_of("list", groups))});
}

}  // namespace samestep
