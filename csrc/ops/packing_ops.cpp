// Token files and packing, for the Python package.
#include "data/packed_rows.h"
#include "data/tensor_orders.h"
#include "ops/binding.h"

namespace samestep::ops {
namespace {

/// The files, or else the errno and the message for an OSError, which an op cannot raise.
struct OpenedFiles {
  const TokenFiles& operator*() const {
    if (!files) {
      throw FileError(message, static_cast<int>(code));
    }
    return *files;
  }

  std::optional<TokenFiles> files;
  int64_t code = 0;
  std::string message;
};

auto open_files(const std::vector<std::string>& paths, Text dtype,
                std::optional<int64_t> separator) {
  auto opened = handle<OpenedFiles>();
  try {
    opened->value.files.emplace(std::vector<std::filesystem::path>(paths.begin(), paths.end()),
                                dtype, separator);
  } catch (const FileError& error) {
    opened->value.code = error.code;
    opened->value.message = error.what();
  }
  return opened;
}

/// A plan, and the token files that it is of, if any.
struct Packing {
  PackingPlan plan;
  std::optional<TokenFiles> files = std::nullopt;
  std::string fingerprint = {};
};

auto pack_lengths(const at::Tensor& lengths, int64_t length, Text strategy, Text too_long) {
  return handle<Packing>(PackingPlan(span_of<int64_t>(lengths), length, strategy, too_long));
}

auto pack_files(const OpenedFiles& opened, int64_t length, Text strategy, Text too_long) {
  return handle<Packing>(plan_of(*opened, length, strategy, too_long), *opened,
                         packed_fingerprint(*opened, length, strategy, too_long));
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
      .method(
          "info",
          +[](const Packing& p) {
            return std::tuple(p.plan.rows(), p.plan.tokens(), p.fingerprint);
          })
      .method("segments", segments_of, "rows")
      .method("fill", fill_rows, "rows", "pad_id", "tokens", "labels", "kept");
  define(lib, "_packing(Tensor lengths, int length, str strategy, str too_long)", pack_lengths,
         "_Packing");
  define(lib, "_check_kept(str name) -> ()", check_kept);

  Class<OpenedFiles>("_TokenFiles")
      .method(
          "error", +[](const OpenedFiles& o) { return std::tuple(o.code, o.message); })
      .method(
          "info",
          +[](const OpenedFiles& o) {
            return std::tuple(static_cast<int64_t>((*o).size().value_or(0)), (*o).tokens(),
                              (*o).fingerprint());
          })
      .method(
          "read", +[](const OpenedFiles& o, int64_t document) { return (*o).read(document); },
          "document")
      .method(
          "locate",
          +[](const OpenedFiles& o, int64_t document) {
            return std::tuple<int64_t, int64_t>((*o).locate(document));
          },
          "document")
      .method("pack", pack_files, "length", "strategy", "too_long");
  define(lib, "_token_files(str[] paths, str dtype, int? separator)", open_files, "_TokenFiles");
}

}  // namespace samestep::ops
