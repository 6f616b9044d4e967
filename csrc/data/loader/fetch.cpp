// Implements fetch_keyed(), and the functions through which a dataset reaches the key of the sample
// that it is making.
#include "data/loader/fetch.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <samestep/data/loader/sample_generator.h>

#include "base/error.h"
#include "base/error_text.h"
#include "base/generators.h"
#include "base/threads.h"
#include "determinism/kernels/portable/choice.h"
#include "order/implicit_seed.h"
#include "order/skips.h"

namespace samestep {
namespace {

/// The key that this thread is under while the object lives. It restores the previous one at its
/// end, so a dataset may itself use a prepared loader.
class Keyed : NotCopyable {
 public:
  explicit Keyed(uint64_t key) : outer_(std::exchange(current, this)), key_(key) {}
  ~Keyed() { current = outer_; }

  uint64_t key() const { return key_; }

  /// Makes the generator start again, from this key.
  void set_key(uint64_t key) {
    key_ = key;
    seeded_ = false;
  }

  /// Returns the generator for the current key. It is seeded only when first asked for, so a
  /// dataset that draws nothing does not pay for seeding at every sample.
  at::Generator generator() {
    if (!generator_.defined()) {
      generator_ = at::detail::createCPUGenerator();
    }
    if (!std::exchange(seeded_, true)) {
      key_generator(generator_, key_);
    }
    return generator_;
  }

  /// The innermost one of this thread, or null.
  static inline thread_local Keyed* current = nullptr;

 private:
  Keyed* outer_;
  uint64_t key_;
  bool seeded_ = false;
  at::Generator generator_;
};

/// Tracks which sample of a job is being fetched.
class KeyedRequest final : public detail::Request {
 public:
  explicit KeyedRequest(const Job& job) : job_(job), keyed_(job.keys.of_batch()) {}

  std::span<const int64_t> indices() const override { return job_.indices; }

  const void* row(int64_t number) const override {
    return job_.rows.at(static_cast<size_t>(number - job_.indices[0])).get();
  }

  void key_sample(size_t i) override {
    sample_ = static_cast<int64_t>(i);
    keyed_.set_key(job_.keys.of_sample(sample_));
    tries_ = 0;
  }

  std::optional<int64_t> instead(const std::exception& error) override {
    if (job_.spares.empty() || dynamic_cast<const std::bad_alloc*>(&error) != nullptr) {
      return std::nullopt;
    }
    const auto i = static_cast<size_t>(sample_);
    if (tries_ == 1) {
      skipped.emplace_back(sample_, error_text(error));
    }
    keyed_.set_key(keyed_.key());
    const std::vector<int64_t> all = retries(job_.indices[i], keyed_.key(), *job_.spares[i]);
    return tries_ < all.size() ? std::optional(all[tries_++]) : std::nullopt;
  }

  void key_batch() override {
    sample_ = -1;
    keyed_.set_key(job_.keys.of_batch());
  }

  /// Returns an error that names the sample or the batch that was being fetched.
  DatasetError error(std::string_view what) const {
    const auto [epoch, position] = job_.keys.place(std::max<int64_t>(sample_, 0));
    const std::string subject =
        sample_ < 0 ? "the batch"
                    : text("dataset index {}", job_.indices[static_cast<size_t>(sample_)]);
    return {text("samestep: fetching {} at epoch {}, position {} failed: {}{}", subject, epoch,
                 position,
                 tries_ > 1 && sample_ >= 0 ? "so did all its spares, the last with: " : "", what),
            epoch, position};
  }

  decltype(Remarks::skipped) skipped;

 private:
  const Job& job_;
  Keyed keyed_;
  /// The current sample's number in the batch, or -1 during work on the whole batch.
  int64_t sample_ = -1;
  /// How often the fetch of the current sample has failed.
  size_t tries_ = 0;
};

}  // namespace

detail::AnyBatch fetch_keyed(detail::Source& source, const Job& job, Remarks* remarks) {
  const OneThread one_thread;
  const OwnKernels kernels(fetch_kernels(job.portable));
  KeyedRequest request(job);
  try {
    detail::AnyBatch batch = source.fetch(request);
    if (remarks != nullptr) {
      *remarks = {.has_gaps = request.has_gaps, .skipped = std::move(request.skipped)};
    }
    return batch;
  } catch (const std::exception& error) {
    std::throw_with_nested(request.error(error_text(error)));
  } catch (...) {
    std::throw_with_nested(request.error("an exception of unknown type"));
  }
}

void under_key(uint64_t key, bool portable, const std::function<void()>& work) {
  const OneThread one_thread;
  const OwnKernels kernels(fetch_kernels(portable));
  Keyed keyed(key);
  work();
}

bool detail::fetches_portably() {
  return is_portable(kernels_in_force());
}

void detail::under_chunk_key(uint64_t key, int64_t chunk, bool portable,
                             const std::function<void()>& work) {
  under_key(make_key(Purpose::Chunk, key, 0, chunk), portable, work);
}

at::Generator sample_generator() {
  return Keyed::current != nullptr ? Keyed::current->generator()
                                   : at::detail::getDefaultCPUGenerator();
}

uint64_t sample_seed() {
  if (Keyed::current == nullptr) {
    fail<std::logic_error>(
        "sample_seed: no prepared loader is fetching on this thread. Call it in a dataset's get(), "
        "and load through samestep::prepare().");
  }
  return Keyed::current->key();
}

void set_seed(uint64_t seed) {
  ImplicitSeed::forget_all();
  at::manual_seed(seed);
}

}  // namespace samestep
