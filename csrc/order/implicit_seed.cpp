#include "order/implicit_seed.h"

#include <algorithm>
#include <map>

#include "base/lifetime.h"
#include "order/key.h"

namespace samestep {

/// By their shuffler, size and seed.
using Families = Locked<
    std::map<std::tuple<std::string, int64_t, uint64_t>, std::shared_ptr<ImplicitSeed::Family>>>;

ImplicitSeed::ImplicitSeed(const std::string& shuffler, int64_t size, uint64_t seed)
    : family_(Families()
                  ->emplace(std::tuple(shuffler, size, seed), std::make_shared<Family>())
                  .first->second),
      seed_(seed),
      may_replace_(family_->used) {
  ++family_->count;
}

uint64_t ImplicitSeed::seed_of(int64_t count) const {
  return count == 1 ? seed_ : make_key(Purpose::Further, seed_, 0, 0, count);
}

void ImplicitSeed::use(uint64_t seed, int64_t epoch) {
  may_replace_ = false;
  if (seed == seed_) {
    family_->used = true;
    family_->taken = std::max<int64_t>(family_->taken, epoch);
  }
}

uint64_t ImplicitSeed::set_epoch(uint64_t seed, int64_t epoch) {
  seed = may_replace_ && epoch > family_->taken ? seed_ : seed;
  if (seed == seed_) {
    family_->taken = std::max<int64_t>(family_->taken, epoch);
  }
  return seed;
}

void forget_implicit_seeds() {
  Families()->clear();
}

}  // namespace samestep
