// Writes the columns of packed rows. PackedRows in samestep/data/text/packed.h defines them.
#include "data/text/packed_rows.h"

#include <ATen/Dispatch_v2.h>
#include <ATen/ops/empty.h>

#include <numeric>

#include "base/error.h"
#include "base/hash.h"
#include "base/lists.h"
#include "base/tensor_digest.h"

namespace samestep {

RowBatch::RowBatch(const PackingPlan& plan, std::span<const int64_t> rows)
    : length_(plan.length()),
      rows_(transformed(rows, [&](int64_t row) { return plan.row(row); })) {}

template <typename Value>
at::Tensor RowBatch::column(const CopySegment<Value>& copy, Value padding) const {
  const at::Tensor all =
      at::empty({std::ssize(rows_), length_}, c10::CppTypeToScalarType<Value>::value);
  auto* out = all.data_ptr<Value>();
  for (const std::vector<Segment>& row : rows_) {
    Value* const end = out + length_;
    for (const Segment& segment : row) {
      require(copy(segment, out),
              "Packed: document {} had at least {} tokens when it was planned, and has fewer now, "
              "or fewer values in another column. Pack data that does not change, with one value "
              "for each token.",
              segment.document, segment.offset + segment.length);
      out += segment.length;
    }
    out = std::fill_n(out, end - out, padding);
  }
  return all;
}

template at::Tensor RowBatch::column(const CopySegment<int64_t>&, int64_t) const;
template at::Tensor RowBatch::column(const CopySegment<float>&, float) const;

PackedRows RowBatch::pack(const CopySegment<int64_t>& tokens, const CopySegment<int64_t>& labels,
                          int64_t pad_id) const {
  constexpr int64_t kIgnored = -100;
  PackedRows batch;
  batch.input_ids = column(tokens, pad_id);
  const auto empty = [&] { return at::empty(batch.input_ids.sizes(), at::kLong); };
  batch.labels = labels ? column(labels, kIgnored) : empty();
  batch.position_ids = empty();
  batch.segment_ids = empty();
  const auto* ids = batch.input_ids.const_data_ptr<int64_t>();
  auto* targets = batch.labels.data_ptr<int64_t>();
  auto* positions = batch.position_ids.data_ptr<int64_t>();
  auto* segments = batch.segment_ids.data_ptr<int64_t>();
  int64_t at = 0;
  for (const std::vector<Segment>& row : rows_) {
    const int64_t end = at + length_;
    int64_t number = 0;
    for (const Segment& segment : row) {
      if (!labels) {
        std::copy_n(ids + at, segment.length, targets + at);
      }
      // A segment's first token has no label, because it would be predicted from the last token
      // of another document.
      targets[at] = kIgnored;
      std::iota(positions + at, positions + at + segment.length, int64_t{0});
      std::fill_n(segments + at, segment.length, ++number);
      at += segment.length;
    }
    // The padding's position_ids count from 0 like those of a segment. Attention kernels that find
    // the segments from position_ids then keep the padding apart from the last document.
    std::fill(targets + at, targets + end, kIgnored);
    std::iota(positions + at, positions + end, int64_t{0});
    std::fill(segments + at, segments + end, 0);
    at = end;
  }
  return batch;
}

template <typename Value>
bool copy_values(const at::Tensor& values, int64_t first, int64_t count, Value* out) {
  if (values.dim() != 1 || (std::is_integral_v<Value> &&
                            !at::isIntegralType(values.scalar_type(), /*includeBool=*/true))) {
    fail("Packed: a document must be a flat sequence of integers; got {}. Tokenize it first.",
         describe(values));
  }
  if (first < 0 || first + count > values.numel()) {
    return false;
  }
  // A document may be a whole file, so only the segment is ever copied.
  const bool in_place = values.is_cpu() && values.is_contiguous();
  const at::Tensor plain = in_place ? values : values.narrow(0, first, count).cpu().contiguous();
  AT_DISPATCH_V2(
      plain.scalar_type(), "Packed", AT_WRAP([&] {
        std::copy_n(plain.const_data_ptr<scalar_t>() + (in_place ? first : 0), count, out);
      }),
      AT_EXPAND(AT_INTEGRAL_TYPES_V2), AT_EXPAND(AT_FLOATING_TYPES), at::kBool, at::kHalf,
      at::kBFloat16);
  return true;
}

template bool copy_values(const at::Tensor&, int64_t, int64_t, int64_t*);
template bool copy_values(const at::Tensor&, int64_t, int64_t, float*);

void check_kept(std::string_view name) {
  require(
      name != "attention_mask",
      "Packed: attention_mask cannot be kept. With it, transformers no longer separates documents "
      "by position_ids. Leave it out of keep; segment_ids is 0 on the padding.");
  require(
      name != "input_ids" && name != "labels" && name != "position_ids" && name != "segment_ids",
      "Packed: every row has {} already. Leave it out of keep.", name);
}

PackingPlan plan_of(const TokenFiles& files, int64_t length, std::string_view strategy,
                    std::string_view too_long) {
  const auto documents = static_cast<int64_t>(files.size().value_or(0));
  if (strategy == "concat" && too_long == "error") {
    return {documents, [files](int64_t document) { return files.start(document); }, length};
  }
  const auto lengths = transformed(std::views::iota(int64_t{0}, documents),
                                   [&](int64_t i) { return files.length(i); });
  return {lengths, length, strategy, too_long};
}

std::string packed_fingerprint(const TokenFiles& files, int64_t length, std::string_view strategy,
                               std::string_view too_long) {
  // Further files leave the earlier rows of "concat" as they are, and those of no other strategy.
  const std::string options = text("{} {} {} {}", length, strategy, too_long,
                                   strategy == "concat" ? 0 : files.fingerprint().size());
  return "p" + hex(hash_text(options)).substr(0, 8) + files.fingerprint();
}

}  // namespace samestep
