// The "token-budget" order, whose positions are batches of samples of similar length.
//
// The samples are lined up in buckets of nearly equal length, longest first, and that line is cut
// into batches once. An epoch shuffles the samples within each bucket, and then the batches. The
// cuts never move, so every epoch has equally many batches and any of them can be computed alone.

#include <bit>
#include <map>

#include "base/error.h"
#include "order/from_functions.h"
#include "order/key.h"
#include "order/permutation.h"

namespace samestep {
namespace {

/// The shortest length in the bucket of `length`. Lengths that share their six leading bits share a
/// bucket, so they differ by less than 1/32.
int64_t bucket_of(int64_t length) {
  const int spare =
      std::max(0, static_cast<int>(std::bit_width(static_cast<uint64_t>(length))) - 6);
  return (length >> spare) << spare;
}

/// The samples lined up by bucket, before any shuffle.
struct Line {
  std::vector<int64_t> samples;
  /// The index in `samples` at which each bucket starts, and then the number of samples.
  std::vector<int64_t> buckets;
  /// The same for the batches.
  std::vector<int64_t> cuts{0};
};

/// Sorts the samples into buckets, and cuts the line into batches within `max_tokens`.
Line line_up(std::span<const int64_t> lengths, int64_t max_tokens) {
  struct Bucket {
    int64_t longest = 1;
    std::vector<int64_t> samples;
  };
  std::map<int64_t, Bucket, std::greater<>> buckets;
  for (size_t i = 0; i < lengths.size(); ++i) {
    require(lengths[i] >= 0 && lengths[i] <= max_tokens,
            "TokenBudgetBatchSampler: lengths must be from 0 to max_tokens ({}); sample {} has "
            "length {}. Truncate or drop it, or raise max_tokens.",
            max_tokens, i, lengths[i]);
    Bucket& bucket = buckets[bucket_of(lengths[i])];
    bucket.longest = std::max(bucket.longest, lengths[i]);
    bucket.samples.push_back(static_cast<int64_t>(i));
  }
  Line line;
  line.samples.reserve(lengths.size());
  for (const auto& [floor, bucket] : buckets) {
    line.buckets.push_back(std::ssize(line.samples));
    line.samples.insert(line.samples.end(), bucket.samples.begin(), bucket.samples.end());
    // A batch is sized for the longest sample of the bucket in which it starts. It may reach into
    // later buckets, whose samples are shorter, so no shuffle can take it over the budget.
    while (line.cuts.back() < std::ssize(line.samples)) {
      line.cuts.push_back(
          std::min(std::ssize(lengths), line.cuts.back() + (max_tokens / bucket.longest)));
    }
  }
  line.buckets.push_back(std::ssize(lengths));
  return line;
}

/// One epoch. `batches_` maps a position to a batch of the line, and each bucket's own permutation
/// decides which samples stand there.
class Batches final : public EpochOrder {
 public:
  Batches(const Line& line, uint64_t seed, int64_t epoch)
      : line_(line),
        seed_(seed),
        epoch_(epoch),
        batches_(std::ssize(line.cuts) - 1, make_key(Purpose::Shuffle, seed, epoch, 0)) {}

  int64_t width(int64_t start, int64_t count) override {
    int64_t total = 0;
    for (int64_t position = start; position < start + count; ++position) {
      const auto cut = line_.cuts.begin() + batches_(position);
      total += cut[1] - cut[0];
    }
    return total;
  }

  void fill(int64_t start, int64_t count, int64_t* out) override {
    for (int64_t position = start; position < start + count; ++position) {
      const auto cut = line_.cuts.begin() + batches_(position);
      for (int64_t at = cut[0]; at < cut[1]; ++at) {
        const auto bucket = std::ranges::upper_bound(line_.buckets, at) - 1;
        const Permutation shuffle(bucket[1] - bucket[0], make_key(Purpose::Bucket, seed_, epoch_,
                                                                  bucket - line_.buckets.begin()));
        *out++ = line_.samples[static_cast<size_t>(bucket[0] + shuffle(at - bucket[0]))];
      }
    }
  }

 private:
  const Line& line_;
  uint64_t seed_;
  int64_t epoch_;
  Permutation batches_;
};

}  // namespace

std::shared_ptr<const Order> token_budget_order(std::span<const int64_t> lengths,
                                                int64_t max_tokens) {
  in_range("TokenBudgetBatchSampler", "max_tokens", max_tokens, 1, kMaxSize);
  require(!lengths.empty(),
          "TokenBudgetBatchSampler: lengths must not be empty. Pass one for each sample.");
  Line line = line_up(lengths, max_tokens);
  OrderInfo info{.name = "token-budget",
                 .size = std::ssize(line.cuts) - 1,
                 .dataset_size = std::ssize(lengths),
                 .digest = absorb(hash_bytes(lengths.data(), lengths.size_bytes()),
                                  static_cast<uint64_t>(max_tokens)),
                 .batched = true};
  return make_order(std::move(info), [line = std::move(line)](uint64_t seed, int64_t epoch) {
    return std::make_unique<Batches>(line, seed, epoch);
  });
}

}  // namespace samestep
