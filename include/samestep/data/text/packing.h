// Plans how documents fill rows of one length. The plan needs only the documents' lengths; Packed
// in packed.h fills the rows with tokens.
#pragma once

#include <samestep/base/export.h>

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

namespace samestep {

/// The piece of one document that lies in one row.
struct Segment {
  /// The document's index in the lengths that were planned.
  int64_t document = 0;
  /// The number of the document's tokens that come before this piece.
  int64_t offset = 0;
  /// The number of tokens in the piece, which is at least 1.
  int64_t length = 0;

  /// Two segments are equal if all their fields are.
  bool operator==(const Segment&) const = default;
};

/// Assigns every token of some documents to one row, unless it is told to leave some out, and skips
/// empty documents. Its memory is proportional to the number of documents. It is immutable, so
/// threads may share it.
///
/// ```cpp
/// const std::vector<int64_t> lengths{5, 8, 3};
/// const samestep::PackingPlan plan(lengths, /*length=*/8);
/// assert(plan.rows() == 2 && plan.tokens() == 16);
/// const std::vector<samestep::Segment> row = plan.row(1);
/// assert(row[0].document == 0 && row[1].document == 2);
/// ```
class SAMESTEP_API PackingPlan {
 public:
  /// Plans rows of `length` tokens, from 1 to 2^24, for documents that have `lengths` tokens. The
  /// strategy "best_fit" splits only the documents that are longer than a row, at the cost of
  /// some padding. "concat" joins all documents and cuts wherever a row ends, so only the last
  /// row has padding. "whole" fits as "best_fit" does, but splits nothing. For a document that is
  /// longer than a row it does what `too_long` says: "error", "truncate" or "drop".
  ///
  /// Throws std::invalid_argument if `length` is out of range, the strategy or `too_long` is
  /// unknown or they conflict, a length is negative, or the lengths do not sum to between 1 and
  /// 2^62.
  PackingPlan(std::span<const int64_t> lengths, int64_t length,
              std::string_view strategy = "best_fit", std::string_view too_long = "error");

  /// Plans "concat" for `documents` whose `start` gives the number of tokens before each, and for
  /// `documents` itself the total. The plan calls it as rows are asked for, from any thread, and so
  /// takes no time or memory for each document. It throws as the other constructor does.
  PackingPlan(int64_t documents, std::function<int64_t(int64_t document)> start, int64_t length);

  /// Returns the number of rows, which is at least 1.
  int64_t rows() const;

  /// Returns the number of tokens that a row has room for.
  int64_t length() const { return length_; }

  /// Returns the number of tokens in all rows, which does not count padding.
  int64_t tokens() const { return start(documents_); }

  /// Returns the segments of row `index`, from left to right. Throws std::out_of_range unless
  /// `index` is from 0 to `rows() - 1`.
  std::vector<Segment> row(int64_t index) const;

 private:
  /// Plans "best_fit": cuts full rows from each document, and packs what remains of them.
  void fit_remainders(std::span<const int64_t> lengths);

  int64_t start(int64_t document) const {
    return start_ ? start_(document) : starts_[static_cast<size_t>(document)];
  }

  int64_t documents_;
  /// If it is set, it stands in for `starts_`.
  std::function<int64_t(int64_t)> start_;
  int64_t length_;
  bool concat_;
  /// For each document, the number of tokens before it. The total comes last.
  std::vector<int64_t> starts_{0};
  /// For "best_fit": for each document, the number of full rows cut from the documents before it.
  /// The total comes last. Full rows come before all other rows.
  std::vector<int64_t> full_rows_{0};
  /// For "best_fit": the documents whose remainders share the other rows, listed row by row.
  std::vector<int64_t> members_;
  /// For "best_fit": where each of those rows starts in `members_`. The end comes last.
  std::vector<int64_t> row_starts_{0};
};

}  // namespace samestep
