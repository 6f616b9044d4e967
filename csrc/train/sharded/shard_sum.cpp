#include "train/sharded/shard_sum.h"

#include <ATen/ops/empty_strided.h>

#include "train/reduce/flat.h"
#include "train/reduce/peers.h"

namespace samestep {

std::vector<ShardSum::Member> ShardSum::members_of(std::span<const ShardedParameter> parameters,
                                                   int64_t ways) {
  std::vector<Member> members;
  int64_t offset = 0;
  for (const ShardedParameter& parameter : parameters) {
    const at::Tensor& own = parameter.own;
    Member member{
        .form = at::empty_strided(own.sizes(), own.strides(), own.options().device(at::kMeta)),
        .dim = parameter.dim,
        .columns = flat_length(own),
        .offset = offset};
    if (ways > 1) {
      std::vector<int64_t> row = own.sizes().vec();
      row.at(static_cast<size_t>(parameter.dim)) = 1;
      member.rows = parameter.size;
      member.chunk = (parameter.size + ways - 1) / ways;
      member.columns = c10::multiply_integers(row);
    }
    offset += member.chunk * member.columns;
    members.push_back(std::move(member));
  }
  return members;
}

ShardSum::ShardSum(std::span<const ShardedParameter> parameters, int64_t ways)
    : ways_(ways),
      members_(members_of(parameters, ways)),
      within_({members_.back().offset + (members_.back().chunk * members_.back().columns)},
              sum_options(parameters[0].own).device(parameters[0].device)) {}

void ShardSum::begin(int64_t slots) {
  slots_ = slots;
  within_.begin(slots, {.end = slots});
  across_ = NodeSum(slots);
  added_ = false;
}

at::Tensor ShardSum::pack(std::span<const at::Tensor> gradients, at::ScalarType dtype) const {
  at::Tensor packed;
  for (size_t i = 0; i < members_.size(); ++i) {
    const Member& member = members_[i];
    const int64_t length = member.chunk * member.columns;
    at::Tensor matrix = gradients[i];
    if (matrix.defined()) {
      matrix =
          ways_ == 1
              ? flatten(matrix, member.form, dtype).as_strided({1, length}, {length, 1})
              : matrix.to_dense().movedim(member.dim, 0).reshape({member.rows, member.columns});
    }
    const bool even = member.rows == member.chunk * ways_;
    if (members_.size() == 1 && even && matrix.defined()) {
      return matrix.to(dtype).contiguous().view({ways_, length});
    }
    if (!packed.defined()) {
      packed = at::empty({ways_, within_.length()}, within_.options().dtype(dtype));
    }
    const at::Tensor place = packed.narrow(1, member.offset, length);
    const int64_t full = matrix.defined() && length > 0 ? member.rows / member.chunk : 0;
    // -0 is the one number that changes no bit of what it is added to.
    place.slice(0, full).fill_(-0.0);
    if (full > 0) {
      place.slice(0, 0, full)
          .copy_(matrix.slice(0, 0, full * member.chunk).reshape({full, length}));
    }
    if (full > 0 && !even) {
      const at::Tensor rest = matrix.slice(0, full * member.chunk).flatten();
      place[full].narrow(0, 0, rest.numel()).copy_(rest);
    }
  }
  return packed;
}

SlotRange ShardSum::slots_in(const Group& group, int64_t round, int64_t replica) const {
  const int64_t first = (round * group.size()) + (replica * ways_);
  return {.begin = std::min(first, slots_), .end = std::min(first + ways_, slots_)};
}

int64_t ShardSum::add(const Group& group, const Round& round, std::span<const at::Tensor> gradients,
                      std::optional<at::ScalarType> narrow) {
  const at::ScalarType wide = within_.options().dtype().toScalarType();
  const at::ScalarType dtype = ways_ == 1 ? wide : narrow.value_or(wide);
  const auto has_leaf = [&](int64_t rank) { return round.leaves[static_cast<size_t>(rank)] != 0; };
  const int64_t first = group.rank() / ways_ * ways_;
  const at::Tensor packed = has_leaf(group.rank()) ? pack(gradients, dtype) : at::Tensor();
  Parcels parcels(group, within_.options().dtype(dtype));
  for (int64_t rank = first; rank < first + ways_; ++rank) {
    if (packed.defined()) {
      parcels.to(rank) = packed[rank - first];
    }
    if (has_leaf(rank) && rank != group.rank()) {
      parcels.from(rank) = at::empty({within_.length()}, within_.options().dtype(dtype));
    }
  }
  int64_t sent = parcels.deliver(group);
  added_ = true;
  if (ways_ < group.size()) {
    within_.begin(slots_, slots_in(group, round.number, first / ways_));
  }
  for (int64_t rank = first; rank < first + ways_; ++rank) {
    if (const Weight& weight = round.weights[static_cast<size_t>(rank)];
        has_leaf(rank) && weight.counts()) {
      within_.open((round.number * group.size()) + rank, weight);
      within_.add(0, std::exchange(parcels.from(rank), {}).to(wide));
    }
  }
  if (const Peers column{.group = group, .stride = ways_}; column.count() > 1) {
    const auto ranges = transformed(std::views::iota(int64_t{0}, column.count()), [&](int64_t row) {
      return node_ranges(slots_, slots_in(group, round.number, row));
    });
    sent += column.add_slices(across_, ranges, within_.take_nodes(), within_.length(),
                              within_.options());
  }
  return sent;
}

int64_t ShardSum::finish(const Group& group, const at::Tensor& divisor,
                         std::vector<at::Tensor>& means) {
  if (!added_) {
    means.resize(means.size() + members_.size());
    return 0;
  }
  // The divisor is a tensor on the sum's device, for the reason that exchange.cpp gives.
  const at::Tensor by = divisor.to(within_.options());
  at::Tensor mean;
  int64_t sent = 0;
  if (ways_ == group.size()) {
    mean = within_.take_nodes().at(0).div_(by);
  } else {
    mean = within_.take_buffer();
    sent = Peers{.group = group, .stride = ways_}.share_mean(across_, by, mean);
  }
  for (const Member& member : members_) {
    const at::Tensor flat = mean.narrow(0, member.offset, flat_length(member.form));
    means.push_back(ways_ == 1 ? unflatten(flat, member.form)
                               : flat.view(member.form.movedim(member.dim, 0).sizes())
                                     .movedim(0, member.dim)
                                     .to(member.form.scalar_type())
                                     .contiguous());
  }
  return sent;
}

}  // namespace samestep
