// Token files and packing, for the Python package.
#include "data/tensor_orders.h"
#include "data/text/packed_rows.h"
#include "ops/binding.h"

namespace samestep::ops {
namespace {

/// A plan, and the token files that it is of, if any.
struct Packing {
  PackingPlan plan;
  std::optional<TokenFiles> files = std::nullopt;
  std::string fingerprint = {};
};

auto pack_lengths(const at::Tensor& lengths, int64_t length, Text strategy, Text too_long) {
  return handle<Packing>(PackingPlan(span_of<int64_t>(lengths), length, strategy, too_long));
}

auto pack_files(const TokenFiles& files, int64_t length, Text strategy, Text too_long) {
  return handle<Packing>(plan_of(files, length, strategy, too_long), files,
                         packed_fingerprint(files, length, strategy, too_long));
}

auto packing_info(const Packing& packing) {
  return std::tuple(packing.plan.rows(), packing.plan.tokens(), packing.fingerprint);
}

auto files_info(const TokenFiles& files) {
  return std::tuple(files.size().value_or(0), files.tokens(), files.fingerprint());
}

/// A table with the document, offset and length of each segment of these rows.
at::Tensor segments_of(const Packing& packing, const Integers& rows) {
  Integers out;
  for (const int64_t row : rows) {
    for (const Segment& segment : packing.plan.row(row)) {
      out.insert(out.end(), {segment.document, segment.offset, segment.length});
    }
  }
  return tensor_of(out).view({-1, 3});
}

/// A column's values that Python has fetched, as `(tensors, which, starts)`. With the segments
/// numbered as in segments_of(), segment i starts at `tensors[which[i]][starts[i]]`.
using Fetched = std::tuple<Tensors, at::Tensor, at::Tensor>;

template <typename Value>
CopySegment<Value> copying(const Fetched& fetched) {
  return [&fetched, i = size_t{0}](const Segment& segment, Value* out) mutable {
    const auto& [tensors, which, starts] = fetched;
    const auto tensor = static_cast<size_t>(span_of<int64_t>(which)[i]);
    return copy_values(tensors.at(tensor), span_of<int64_t>(starts)[i++], segment.length, out);
  };
}

/// The four columns of these rows, and then the kept ones. Token files need no `tokens`.
Tensors fill_rows(const Packing& packing, const Integers& rows, int64_t pad_id,
                  const std::optional<Fetched>& tokens, const std::optional<Fetched>& labels,
                  const std::vector<Fetched>& kept) {
  const RowBatch batch(packing.plan, rows);
  const auto from_files = [&](const Segment& segment, int64_t* out) {
    return packing.files &&
           packing.files->copy(segment.document, segment.offset, segment.length, out);
  };
  const PackedRows packed = batch.pack(tokens ? copying<int64_t>(*tokens) : from_files,
                                       labels ? copying<int64_t>(*labels) : nullptr, pad_id);
  Tensors columns{packed.input_ids, packed.labels, packed.position_ids, packed.segment_ids};
  for (const Fetched& column : kept) {
    columns.push_back(std::ranges::any_of(std::get<0>(column), &at::Tensor::is_floating_point)
                          ? batch.column<float>(copying<float>(column), 0)
                          : batch.column<int64_t>(copying<int64_t>(column), 0));
  }
  return columns;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(samestep, lib) {
  Class<Packing>("_Packing")
      .method("info", packing_info)
      .method("segments", segments_of, "rows")
      .method("fill", fill_rows, "rows", "pad_id", "tokens", "labels", "kept");
  Class<TokenFiles>("_TokenFiles")
      .method("info", files_info)
      .method("read", &TokenFiles::read, "document", "offset", "count")
      .method("locate", &TokenFiles::locate, "document")
      .method("pack", pack_files, "length", "strategy", "too_long");
  define(lib, "_packing", pack_lengths, "lengths", "length", "strategy", "too_long");
  define(lib, "_check_kept", check_kept, "name");
  define(lib, "_token_files",
         handle_of<TokenFiles, std::vector<std::filesystem::path>, std::string,
                   std::optional<int64_t>>,
         "paths", "dtype", "separator");
}

}  // namespace samestep::ops
