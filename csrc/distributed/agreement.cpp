#include "distributed/agreement.h"

#include <algorithm>

#include "order/error.h"

namespace samestep {
namespace {

/// "7 on ranks 0, 2; 8 on rank 1", or nothing if there is one value.
std::string values_by_rank(const std::vector<Record>& all, const std::string& name) {
  constexpr size_t kShown = 8;
  if (std::ranges::all_of(all, [&](const Record& r) { return r.get(name) == all[0].get(name); })) {
    return "";
  }
  std::vector<std::pair<std::string, std::vector<size_t>>> values;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    const std::string& value = all[rank].get(name);
    auto known =
        std::ranges::find_if(values, [&](const auto& seen) { return seen.first == value; });
    if (known == values.end()) {
      known = values.insert(known, {value, {}});
    }
    known->second.push_back(rank);
  }
  std::string out;
  for (size_t i = 0; i < std::min(values.size(), kShown); ++i) {
    const auto& [value, ranks] = values[i];
    out += text("{}{} on rank{}", i == 0 ? "" : "; ", value.empty() ? "none" : value,
                ranks.size() == 1 ? "" : "s");
    for (size_t j = 0; j < std::min(ranks.size(), kShown); ++j) {
      out += text("{} {}", j == 0 ? "" : ",", ranks[j]);
    }
    out += ranks.size() > kShown ? text(" and {} more", ranks.size() - kShown) : "";
  }
  return out + (values.size() > kShown ? "; and others" : "");
}

}  // namespace

std::vector<Record> agree(const Peers& peers, std::string_view who, Record fields,
                          std::string_view remedy) {
  fields.add("call", std::string(who));
  if (peers.size == 1) {
    return {std::move(fields)};
  }
  std::vector<Record> all;
  for (const std::string& message : peers.exchange(fields.json())) {
    all.push_back(message.starts_with('{') ? Record::parse(message) : Record());
  }
  const std::string calls = values_by_rank(all, "call");
  require(
      calls.empty(),
      "samestep: ranks must make the same collective call; got {}. Make the call on every rank, "
      "not under `if rank == 0`.",
      calls);
  for (const Record::Field& field : all[0].fields()) {
    const std::string values = field.name.starts_with('_') ? "" : values_by_rank(all, field.name);
    require(values.empty(), "{}: ranks must agree on {}; got {}. {}", who, field.name, values,
            remedy);
  }
  return all;
}

}  // namespace samestep
