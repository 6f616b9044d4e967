#include "distributed/agreement.h"

#include "base/error_text.h"

namespace samestep {
namespace {

/// Tells which ranks have which value in the field `name`, such as "7 on ranks 0, 2; 8 on rank 1".
/// The result is empty if all ranks have the same.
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
    out += text("{}{} on rank{} {}", i == 0 ? "" : "; ", value.empty() ? "none" : value,
                ranks.size() == 1 ? "" : "s", joined(ranks | std::views::take(kShown), ", "));
    out += ranks.size() > kShown ? text(" and {} more", ranks.size() - kShown) : "";
  }
  return out + (values.size() > kShown ? "; and others" : "");
}

/// Whether a rank has failed and with which type of error, so that the others can throw the same.
struct Status {
  // It is as wide as the next field, because padding would be sent as uninitialized bytes.
  // NOLINTNEXTLINE(performance-enum-size)
  enum class Kind : int32_t { Fine, File, Type, Value, Other };
  Kind kind = Kind::Fine;
  int32_t error_number = 0;
};

Status status_of(const std::exception& error) {
  if (const auto* file = dynamic_cast<const FileError*>(&error)) {
    return {.kind = Status::Kind::File, .error_number = file->code};
  }
  if (dynamic_cast<const WrongType*>(&error) != nullptr) {
    return {.kind = Status::Kind::Type};
  }
  const bool invalid = dynamic_cast<const std::invalid_argument*>(&error) != nullptr;
  return {.kind = invalid ? Status::Kind::Value : Status::Kind::Other};
}

/// Throws the error that `rank` has reported, if it has reported one.
void throw_if_failed(const Status& status, const std::string& message, size_t rank) {
  if (status.kind == Status::Kind::File) {
    throw FileError(text("{} (on rank {})", message, rank), status.error_number);
  }
  require<WrongType>(status.kind != Status::Kind::Type, "{} (on rank {})", message, rank);
  require(status.kind != Status::Kind::Value, "{} (on rank {})", message, rank);
  require<std::runtime_error>(status.kind == Status::Kind::Fine, "{} (on rank {})", message, rank);
}

/// The one exchange behind agree() and fail_together(). A rank that failed sends its error's text
/// as the payload.
std::vector<std::string> confer(const Group& group, std::string_view who, Record fields,
                                std::string_view remedy, const std::string& payload,
                                Status status) {
  std::tuple own(fields.add("call", std::string(who)).json(), status, payload);
  std::vector<Record> all;
  std::vector<Status> statuses;
  std::vector<std::string> payloads;
  for (const std::string& bytes : gather_messages(group, Message::encode(own))) {
    auto [json, its_status, its_payload] = Message::decode<decltype(own)>(bytes);
    all.push_back(Record::parse(json));
    statuses.push_back(its_status);
    payloads.push_back(std::move(its_payload));
  }
  // Ranks in different calls, and ranks that failed, do not have the same fields as the others. So
  // both are ruled out before the fields are compared, which would name the wrong cause.
  const std::string calls = values_by_rank(all, "call");
  require(calls.empty(),
          "samestep: ranks must make the same collective call; got {}. Make the call on every "
          "rank, not under `if rank == 0`.",
          calls);
  for (size_t rank = 0; rank < all.size(); ++rank) {
    throw_if_failed(statuses[rank], payloads[rank], rank);
  }
  for (const Record::Field& field : all[0].fields()) {
    const std::string values = values_by_rank(all, field.name);
    require(values.empty(), "{}: ranks must agree on {}; got {}. {}", who, field.name, values,
            remedy);
  }
  return payloads;
}

}  // namespace

std::vector<std::string> agree(const Group& group, std::string_view who, const Record& fields,
                               std::string_view remedy, const std::string& payload) {
  return group.size() == 1 ? std::vector{payload} : confer(group, who, fields, remedy, payload, {});
}

void fail_together(const Group& group, std::string_view who, const std::exception& error) {
  confer(group, who, {}, "", error_text(error), status_of(error));
}

void together(const Group& group, std::string_view who, const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    if (group.size() > 1) {
      fail_together(group, who, error);
    }
    throw;
  }
  agree(group, who);
}

}  // namespace samestep
