// How ranks check that they agree, and how they fail together. A rank that throws alone leaves the
// others waiting in their next collective, so C++ and Python send every such error through here.
#pragma once

#include "base/lists.h"
#include "base/message.h"
#include "base/record.h"
#include "distributed/collectives.h"

namespace samestep {

/// Collective. Checks that all ranks are in the call `who` with equal `fields`, and returns every
/// rank's `payload`, which may differ. Otherwise all ranks throw one std::invalid_argument, which
/// names the first field that differs, its values, their ranks, and `remedy`. If another rank has
/// called fail_together() instead, this throws that rank's error.
std::vector<std::string> agree(const Group& group, std::string_view who, const Record& fields = {},
                               std::string_view remedy = "", const std::string& payload = "");

/// Collective. Does what agree() does, for a payload of any type that a Message can carry.
template <typename Value>
std::vector<Value> gather_values(const Group& group, std::string_view who, const Value& own,
                                 const Record& fields = {}, std::string_view remedy = "") {
  return transformed(agree(group, who, fields, remedy, Message::encode(own)),
                     Message::decode<Value>);
}

/// Collective. A rank that has failed calls this where the others call agree(). All ranks then
/// throw the error of the lowest rank that failed, with that rank's number added. A FileError, a
/// WrongType and a std::invalid_argument keep their type; all others become std::runtime_error.
void fail_together(const Group& group, std::string_view who, const std::exception& error);

/// Collective. Runs `work`. If that throws on any rank, all ranks throw, as in fail_together().
void together(const Group& group, std::string_view who, const std::function<void()>& work);

/// Collective. All ranks' rows, joined in the sequence of the ranks. They may differ in number, but
/// the ranks must agree on their dtype and shape.
at::Tensor gather_rows(const Group& group, std::string_view who, const at::Tensor& rows);

}  // namespace samestep
