// Keeps loaders that have no seed of their own from shuffling alike. They would all take the
// program's seed, so two of them would stay aligned, and one that is made anew in each epoch would
// repeat one order for ever.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "base/lifetime.h"
#include "order/key.h"

namespace samestep {

/// One loader's place in its family: the shuffled loaders of one size that have got one default
/// seed since forget_all(). The first keeps that seed, and each further one gets a key.
class ImplicitSeed {
 public:
  /// Joins the family. `shuffler` tells apart loaders that are meant to be alike or independent,
  /// such as simulated ranks, or loaders that each have a generator of their own.
  ImplicitSeed(const std::string& shuffler, int64_t size, uint64_t seed)
      : family_(Families()
                    ->emplace(std::tuple(shuffler, size, seed), std::make_shared<Family>())
                    .first->second),
        seed_(seed),
        may_replace_(family_->used) {
    ++family_->count;
  }

  /// How many loaders the family has had. A state holds that, and a load sets it, so that a resumed
  /// run gives its next loader the seed that the saved run did.
  int64_t count() const { return family_->count; }
  void set_count(int64_t count) { family_->count = count; }
  /// The seed of the loader that has brought the family to `count`.
  uint64_t seed_of(int64_t count) const {
    return count == 1 ? seed_ : make_key(Purpose::Further, seed_, 0, 0, count);
  }

  /// Tells that the loader has handed out a batch of this seed and epoch, or was loaded to there.
  void use(uint64_t seed, int64_t epoch) {
    may_replace_ = false;
    if (seed == seed_) {
      family_->used = true;
      family_->taken = std::max<int64_t>(family_->taken, epoch);
    }
  }

  /// Returns the loader's seed after set_epoch(), given its present one. A loader that was made to
  /// replace a used one, and is set to a later epoch, goes on with the family's own seed.
  uint64_t set_epoch(uint64_t seed, int64_t epoch) {
    seed = may_replace_ && epoch > family_->taken ? seed_ : seed;
    if (seed == seed_) {
      family_->taken = std::max<int64_t>(family_->taken, epoch);
    }
    return seed;
  }

  /// The program has seeded itself anew, so it means to repeat its earlier shuffles.
  static void forget_all() { Families()->clear(); }

 private:
  struct Family {
    std::atomic<int64_t> count = 0;
    /// The latest epoch that a loader has taken with the family's own seed, or -1.
    std::atomic<int64_t> taken = -1;
    std::atomic<bool> used = false;
  };
  /// By their shuffler, size and seed.
  using Families =
      Locked<std::map<std::tuple<std::string, int64_t, uint64_t>, std::shared_ptr<Family>>>;

  std::shared_ptr<Family> family_;
  uint64_t seed_;
  /// Whether the family's seed was in use before this loader was made, and it has not been used.
  bool may_replace_;
};

}  // namespace samestep
