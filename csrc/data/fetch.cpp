// Implements fetch_keyed(), and the functions through which a dataset reaches the key of the sample
// that it is making.
#include "data/fetch.h"

#include <ATen/CPUGeneratorImpl.h>
#include <samestep/data/sample_generator.h>

#include "base/error.h"
#include "order/skips.h"
#include "runtime/error_text.h"
#include "runtime/generators.h"
#include "runtime/threads.h"

namespace samestep {
namespace {

class KeyedRequest;

/// The request that this thread is fetching, or null.
thread_local KeyedRequest* current = nullptr;

/// Tracks which sample of a job is being fetched, and is this thread's `current` request while it
/// lives. It restores the previous one at its end, so a dataset may itself use a prepared loader.
class KeyedRequest final : public detail::Request {
 public:
  explicit KeyedRequest(const Job& job) : job_(job), outer_(std::exchange(current, this)) {}
  ~KeyedRequest() override { current = outer_; }
  KeyedRequest(const KeyedRequest&) = delete;
  KeyedRequest& operator=(const KeyedRequest&) = delete;

  std::span<const int64_t> indices() const override { return job_.indices; }

  void key_sample(size_t i) override {
    sample_ = static_cast<int64_t>(i);
    seeded_ = false;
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
    seeded_ = false;
    const std::vector<int64_t> all = retries(job_.indices[i], key(), *job_.spares[i]);
    return tries_ < all.size() ? std::optional(all[tries_++]) : std::nullopt;
  }

  void key_batch() override {
    sample_ = -1;
    seeded_ = false;
  }

  uint64_t key() const { return sample_ < 0 ? job_.keys.of_batch() : job_.keys.of_sample(sample_); }

  /// Returns the generator for the current key. It is seeded only when first asked for, so a
  /// dataset that draws nothing does not pay for seeding at every sample.
  at::Generator generator() {
    if (!generator_.defined()) {
      generator_ = at::detail::createCPUGenerator();
    }
    if (!std::exchange(seeded_, true)) {
      key_generator(generator_, key());
    }
    return generator_;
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
  KeyedRequest* outer_;
  /// The current sample's number in the batch, or -1 during work on the whole batch.
  int64_t sample_ = -1;
  bool seeded_ = false;
  /// How often the fetch of the current sample has failed.
  size_t tries_ = 0;
  at::Generator generator_;
};

}  // namespace

detail::AnyBatch fetch_keyed(detail::Source& source, const Job& job, Remarks* remarks) {
  const OneThread one_thread;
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

at::Generator sample_generator() {
  return current != nullptr ? current->generator() : at::detail::getDefaultCPUGenerator();
}

uint64_t sample_seed() {
  if (current == nullptr) {
    fail<std::logic_error>(
        "sample_seed: no prepared loader is fetching on this thread. Call it in a dataset's get(), "
        "and load through samestep::prepare().");
  }
  return current->key();
}

}  // namespace samestep
