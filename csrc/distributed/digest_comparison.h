// Lets ranks compare what they have read, without making any of them wait for another.
#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <map>

#include "base/error.h"
#include "distributed/agreement.h"
#include "distributed/collectives.h"

namespace samestep {

/// Collective. Returns a word that is the same on all ranks, and that no earlier call on this
/// group's store has returned. The group must have a store.
inline std::string fresh_token(const Group& group, std::string_view who) {
  const int64_t number = group.rank() == 0 ? group.backends().store->add("tokens", 1) : 0;
  return agree(group, who, {}, "", std::to_string(number))[0];
}

/// Compares digests through the group's store. A collective would hang if one rank left its loop
/// early. Here the first rank to reach a point leaves its digest, and each later one compares its
/// own with that.
class DigestComparison {
 public:
  /// `token` must be the same on all ranks, and must not be used by another comparison. A null
  /// `store` gives a comparison that never sees a difference.
  DigestComparison(std::shared_ptr<c10d::Store> store, std::string token)
      : store_(std::move(store)), token_(std::move(token)) {}

  /// Whether ranks compare after the step with this number. They do at the epoch's end. As a loop
  /// may never get there, they also do at steps 1, 2, 4, 8 and so on, and at every 1,024th.
  static bool is_due(int64_t step, bool ended) {
    return ended || (step & (step - 1)) == 0 || step % 1024 == 0;
  }

  /// Whether another rank had another digest at `point`, or any rank has seen a difference before.
  /// The ranks may read an epoch again after a change that all of them made. So a rank's second
  /// visit to a point is compared with the others' second visits, and so on.
  bool differs(const std::string& point, const std::string& digest) try {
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

 private:
  std::shared_ptr<c10d::Store> store_;
  std::string token_;
  std::map<std::string, int64_t> visits_;
};

}  // namespace samestep
