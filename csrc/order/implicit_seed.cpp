#include "order/implicit_seed.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <tuple>

#include "base/lifetime.h"
#include "order/key.h"

namespace samestep {

struct ImplicitSeed::Family {
  std::atomic<int64_t> count = 0;
  /// The latest epoch that a loader has taken with the family's own seed, or -1.
  std::atomic<int64_t> taken = -1;
  std::atomic<bool> used = false;
};

namespace {

struct Families {
  std::mutex mutex;
  std::map<std::tuple<std::string, int64_t, uint64_t>, std::shared_ptr<ImplicitSeed::Family>> all;
};

std::shared_ptr<ImplicitSeed::Family> family_of(const std::string& shuffler, int64_t size,
                                                uint64_t seed) {
  auto& families = immortal<Families>();
  const std::scoped_lock lock(families.mutex);
  auto& family = families.all[{shuffler, size, seed}];
  family = family ? family : std::make_shared<ImplicitSeed::Family>();
  return family;
}

}  // namespace

ImplicitSeed::ImplicitSeed(const std::string& shuffler, int64_t size, uint64_t seed)
    : family_(family_of(shuffler, size, seed)), seed_(seed), may_replace_(family_->used) {
  ++family_->count;
}

int64_t ImplicitSeed::count() const {
  return family_->count;
}

void ImplicitSeed::set_count(int64_t count) {
  family_->count = count;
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
  auto& families = immortal<Families>();
  const std::scoped_lock lock(families.mutex);
  families.all.clear();
}

}  // namespace samestep
