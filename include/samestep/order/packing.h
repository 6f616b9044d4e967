// Plans how documents fill rows of one length. It sees lengths only, never tokens.
#pragma once

#include <samestep/export.h>

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace samestep {

/// `length` tokens of a document, from its token `offset`.
struct Segment {
  int64_t document = 0;
  int64_t offset = 0;
  int64_t length = 0;

  bool operator==(const Segment&) const = default;
};

/// Every token lands in exactly one row; empty documents are skipped. Memory is proportional to the
/// number of documents. Immutable, so threads may share it.
class SAMESTEP_API PackingPlan {
 public:
  /// "best_fit" splits only documents longer than a row; "concat" joins all and cuts.
  /// `length` is from 1 to 2^24.
  PackingPlan(std::span<const int64_t> lengths, int64_t length,
              std::string_view strategy = "best_fit");

  int64_t rows() const;
  int64_t length() const { return length_; }
  int64_t tokens() const { return starts_.back(); }

  /// The segments of a row, left to right. Throws std::out_of_range past the last row.
  std::vector<Segment> row(int64_t index) const;

 private:
  void fit_remainders(std::span<const int64_t> lengths);

  int64_t length_;
  bool concat_;
  /// Tokens before each document.
  std::vector<int64_t> starts_{0};
  /// best_fit: the full rows cut from the documents before each; these rows come first.
  std::vector<int64_t> full_rows_{0};
  /// best_fit: the documents whose remainders share the later rows, and where each row starts.
  std::vector<int64_t> members_;
  std::vector<int64_t> row_starts_{0};
};

}  // namespace samestep
