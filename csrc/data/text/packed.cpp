// Implements the C++ dataset of packed rows on top of RowBatch.
#include <ATen/ops/stack.h>

#include "base/error.h"
#include "base/lists.h"
#include "data/text/packed_rows.h"

namespace samestep {
namespace {

PackOptions checked(PackOptions options) {
  for (const auto& [name, read] : options.keep) {
    check_kept(name);
    require(static_cast<bool>(read),
            "Packed: keep must have a function for {}; got none. Pass one.", printable(name));
  }
  return options;
}

}  // namespace

PackedRows PackedRows::collate(const std::vector<PackedRows>& rows) {
  const auto stack = [&](const auto& column) { return at::stack(transformed(rows, column)); };
  PackedRows batch{.input_ids = stack(&PackedRows::input_ids),
                   .labels = stack(&PackedRows::labels),
                   .position_ids = stack(&PackedRows::position_ids),
                   .segment_ids = stack(&PackedRows::segment_ids)};
  for (const auto& [name, first] : rows[0].kept) {
    batch.kept[name] = stack([&](const PackedRows& row) { return row.kept.at(name); });
  }
  return batch;
}

Packed::Packed(std::span<const int64_t> lengths, Read read, int64_t length,
               std::string_view strategy)
    : Packed(lengths, std::move(read), length, PackOptions{.strategy = std::string(strategy)}) {}

Packed::Packed(std::span<const int64_t> lengths, Read read, int64_t length, PackOptions options)
    : plan_(std::make_shared<PackingPlan>(lengths, length, options.strategy, options.too_long)),
      read_(std::move(read)),
      options_(checked(std::move(options))) {
  require(static_cast<bool>(read_), "Packed: read must be a function; got none. Pass one.");
}

Packed::Packed(const TokenFiles& files, int64_t length, PackOptions options)
    : plan_(std::make_shared<PackingPlan>(
          plan_of(files, length, options.strategy, options.too_long))),
      files_(files),
      options_(checked(std::move(options))) {}

std::string Packed::fingerprint() const {
  return files_ ? packed_fingerprint(*files_, plan_->length(), options_.strategy, options_.too_long)
                : "";
}

PackedRows Packed::get(size_t index) {
  const auto number = static_cast<int64_t>(index);
  const RowBatch batch(*plan_, {&number, 1});
  const auto from = [](const Read& read) {
    return [&read](const Segment& segment, auto* out) {
      return copy_values(read(segment.document), segment.offset, segment.length, out);
    };
  };
  PackedRows row = batch.pack(
      [&](const Segment& segment, int64_t* out) {
        return files_ ? files_->copy(segment.document, segment.offset, segment.length, out)
                      : from(read_)(segment, out);
      },
      options_.labels ? CopySegment<int64_t>(from(options_.labels)) : nullptr, options_.pad_id);
  for (const auto& [name, read] : options_.keep) {
    row.kept[name] = read(batch.rows()[0][0].document).is_floating_point()
                         ? batch.column<float>(from(read), 0)
                         : batch.column<int64_t>(from(read), 0);
  }
  row.for_each_tensor([](at::Tensor& column) { column = column[0]; });
  return row;
}

}  // namespace samestep
