#include "distributed/digest_comparison.h"

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "base/error.h"
#include "distributed/agreement.h"

namespace samestep {

std::string fresh_token(const Group& group, std::string_view who) {
  const int64_t number = group.rank() == 0 ? group.backends().store->add("tokens", 1) : 0;
  return agree(group, who, {}, "", std::to_string(number))[0];
}

bool DigestComparison::differs(const std::string& point, const std::string& digest) try {
  if (!store_) {
    return false;
  }
  const std::string key = text("samestep/comparison/{}/{}/{}", token_, point, ++visits_[point]);
  const std::vector<uint8_t> own(digest.begin(), digest.end());
  // The rank that was here first has seen no difference, and learns of it at its next point.
  const std::string failed = text("samestep/comparison/{}/failed", token_);
  if (store_->compareSet(key, std::vector<uint8_t>(), own) != own) {
    store_->set(failed, own);
  }
  return store_->check({failed});
} catch (const c10::DistError&) {
  // The store ends with rank 0, which may have finished its work and gone.
  return false;
}

}  // namespace samestep
