#include "train/sharded/rounds.h"

#include <ATen/ops/full.h>
#include <c10/core/StreamGuard.h>

#include "base/error.h"
#include "base/hash.h"
#include "base/streams.h"
#include "base/unobserved.h"
#include "distributed/agreement.h"
#include "train/reduce/exchange.h"

namespace samestep {
namespace {

// The flags of a meeting. A rank is busy with a unit while it may yet get gradients for it, and
// with the round until it is done. The last three tell the dtypes of the gradients that it has.
constexpr uint8_t kWanted = 1;
constexpr uint8_t kBusy = 2;
constexpr uint8_t kFailed = 4;
constexpr uint8_t kHasHalf = 8;
constexpr uint8_t kHasBFloat16 = 16;
constexpr uint8_t kHasOther = 32;
constexpr uint8_t kHasAny = kHasHalf | kHasBFloat16 | kHasOther;

uint8_t flag_of(const at::Tensor& gradient) {
  if (!gradient.defined()) {
    return 0;
  }
  if (gradient.scalar_type() == at::kHalf) {
    return kHasHalf;
  }
  return gradient.scalar_type() == at::kBFloat16 ? kHasBFloat16 : kHasOther;
}

/// The 16-bit dtype that holds all ranks' gradients exactly, if there is one.
std::optional<at::ScalarType> narrow_dtype(uint8_t flags) {
  if ((flags & kHasAny) == kHasHalf) {
    return at::kHalf;
  }
  return (flags & kHasAny) == kHasBFloat16 ? std::optional(at::kBFloat16) : std::nullopt;
}

std::vector<int64_t> whole_shape(const ShardedParameter& parameter, int64_t ways) {
  std::vector<int64_t> shape = parameter.own.sizes().vec();
  if (ways > 1) {
    shape.at(static_cast<size_t>(parameter.dim)) = parameter.size;
  }
  return shape;
}

}  // namespace

void RoundSums::begin(const Group& group, const Group& host, int64_t slots,
                      const std::vector<Unit>& units, at::Device device) {
  group_ = group;
  host_ = host;
  slots_ = slots;
  // No round runs until start(), so that a failure before then is told in the usual way.
  round_ = {.number = slots};
  bytes_sent_ = 0;
  shapes_ = units.size();
  uint64_t own = std::hash<at::Device>()(device);
  for (const Unit& unit : units) {
    shapes_ = absorb(absorb(shapes_, static_cast<uint64_t>(unit.ways)), unit.parameters.size());
    for (const ShardedParameter& parameter : unit.parameters) {
      std::vector<int64_t> form = whole_shape(parameter, unit.ways);
      if (unit.ways == 1) {
        std::ranges::copy(strides_of(parameter.own), std::back_inserter(form));
      }
      form.insert(form.end(), {parameter.dim, static_cast<int64_t>(parameter.own.scalar_type()),
                               static_cast<int64_t>(parameter.device.type())});
      shapes_ = absorb(shapes_, hash_bytes(form.data(), form.size() * 8));
      own = absorb(own, std::hash<at::Device>()(parameter.device));
    }
  }
  if (members_.empty() || made_for_ != absorb(shapes_, own)) {
    device_ = device;
    stream_ = group.size() > 1 ? side_stream(device) : std::nullopt;
    make_members(units);
    made_for_ = absorb(shapes_, own);
  }
  const auto sums = members_ | std::views::transform(&Member::sums) | std::views::join;
  int64_t copy_bytes = 0;
  for (const ShardSum& sum : sums) {
    copy_bytes += sum.bytes();
  }
  for (ShardSum& sum : sums) {
    sum.begin(slots, copy_bytes);
  }
  join_streams();
}

void RoundSums::make_members(const std::vector<Unit>& units) {
  members_.clear();
  parameters_ = 0;
  any_wide_ = false;
  for (const Unit& unit : units) {
    const std::span<const ShardedParameter> all = unit.parameters;
    Member member{
        .first = parameters_, .ways = unit.ways, .held = std::vector<at::Tensor>(all.size())};
    size_t first = 0;
    int64_t bytes = 0;
    for (size_t i = 0; i < all.size(); ++i) {
      const auto dtype = sum_options(all[i].own).dtype();
      const int64_t own = c10::multiply_integers(whole_shape(all[i], unit.ways)) *
                          static_cast<int64_t>(dtype.itemsize()) / unit.ways;
      if (i > first &&
          (bytes + own > bucket_bytes(all[i].device) || all[i].device != all[first].device ||
           dtype != sum_options(all[first].own).dtype())) {
        member.sums.emplace_back(all.subspan(first, i - first), unit.ways);
        first = i;
        bytes = 0;
      }
      bytes += own;
      any_wide_ = any_wide_ || dtype == at::kDouble;
    }
    if (!all.empty()) {
      member.sums.emplace_back(all.subspan(first), unit.ways);
    }
    parameters_ += all.size();
    members_.push_back(std::move(member));
  }
}

void RoundSums::join_streams() {
  if (stream_) {
    order_streams(*stream_, current_stream(device_));
    order_streams(current_stream(device_), *stream_);
  }
  in_flight_.clear();
}

void RoundSums::open(const Weight& weight) {
  leaf_ = weight;
  reached_.open((round_.number * group_.size()) + group_.rank(), parameters_);
  join_streams();
}

bool RoundSums::offer(size_t unit, const std::vector<at::Tensor>& gradients, bool last) {
  const Unobserved unobserved;
  Member& member = members_.at(unit);
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (const at::Tensor& gradient = gradients[i]; gradient.defined()) {
      require<std::runtime_error>(
          !member.complete,
          "backward: trainable parameter {} got a gradient after its own had been added to the "
          "sum. Do one backward pass for each micro-batch, and checkpoint a sharded module that "
          "runs twice with use_reentrant=False, or make the reducer with overlap off.",
          member.first + i);
      at::Tensor& held = member.held.at(i);
      held = held.defined() ? held.add(gradient) : gradient;
    }
  }
  join_streams();
  member.complete = member.complete || (last && leaf_);
  return member.complete && !member.sent;
}

void RoundSums::clear() {
  for (Member& member : members_) {
    std::ranges::fill(member.held, at::Tensor());
  }
}

std::vector<uint8_t> RoundSums::own_flags(std::optional<int64_t> wanted, bool done) const {
  std::vector<uint8_t> flags(members_.size() + static_cast<size_t>(group_.size()) + 1);
  for (size_t i = 0; i < members_.size(); ++i) {
    flags[i] = done || members_[i].complete ? 0 : kBusy;
    // Without a leaf, what is held is meant for a later round.
    for (size_t j = 0; leaf_ && j < members_[i].held.size(); ++j) {
      flags[i] |= flag_of(members_[i].held[j]);
    }
  }
  if (wanted) {
    flags.at(static_cast<size_t>(*wanted)) |= kWanted;
  }
  flags[members_.size() + static_cast<size_t>(group_.rank())] = leaf_ ? 1 : 0;
  flags.back() = done ? 0 : kBusy;
  return flags;
}

std::vector<int64_t> RoundSums::meet(std::optional<int64_t> wanted, bool done) {
  require<std::runtime_error>(running(),
                              "backward: a sharded module ran after the step's last micro-batch. "
                              "Run it inside the loop over them, or after the step.");
  const Unobserved unobserved;
  std::vector<uint8_t> flags = own_flags(wanted, done);
  merge_flags(host_, flags);
  if ((flags.back() & kFailed) != 0) {
    round_.number = slots_;
    agree(group_, "backward");
  }
  round_.leaves.assign(flags.begin() + std::ssize(members_), flags.end() - 1);
  std::vector<int64_t> gathers;
  for (size_t i = 0; i < members_.size(); ++i) {
    if ((flags[i] & kBusy) == 0 && !std::exchange(members_[i].sent, true) &&
        (flags[i] & kHasAny) != 0) {
      send(members_[i], flags[i]);
    }
    if ((flags[i] & kWanted) != 0) {
      gathers.push_back(static_cast<int64_t>(i));
    }
  }
  if ((flags.back() & kBusy) == 0) {
    round_ = {.number = round_.number + 1};
    leaf_.reset();
    for (Member& member : members_) {
      member.complete = member.sent = false;
    }
  }
  return gathers;
}

void RoundSums::fail() {
  if (running()) {
    std::vector<uint8_t> flags = own_flags(std::nullopt, /*done=*/false);
    flags.back() = kFailed;
    merge_flags(host_, flags);
  }
}

void RoundSums::share_weights() {
  const Weight own = leaf_.value_or(Weight{.value = 0});
  if (group_.size() == 1) {
    round_.weights = {own};
    return;
  }
  const at::Tensor value = own.on_device.defined()
                               ? own.on_device.to(device_)
                               : at::full({}, own.value, at::dtype(at::kDouble).device(device_));
  const at::Tensor all = gather_bytes(group_, value.view({1}).view(at::kByte)).view(at::kDouble);
  for (const at::Tensor& weight : all.view({-1}).unbind()) {
    round_.weights.push_back(weight.is_cpu() ? Weight{.value = weight.item<double>()}
                                             : Weight{.on_device = weight});
  }
  in_flight_.push_back(value);
}

void RoundSums::send(Member& member, uint8_t flags) {
  const c10::OptionalStreamGuard beside(stream_);
  // No rank is busy with this unit, so each has opened its leaf or has none.
  if (round_.weights.empty()) {
    share_weights();
  }
  size_t next = 0;
  for (ShardSum& sum : member.sums) {
    std::vector<at::Tensor> gradients(sum.parameters());
    for (size_t i = 0; leaf_ && i < gradients.size(); ++i, ++next) {
      if (gradients[i] = std::exchange(member.held[next], {}); gradients[i].defined()) {
        reached_.note((round_.number * group_.size()) + group_.rank(), member.first + next,
                      gradients[i]);
      }
    }
    bytes_sent_ += sum.add(group_, round_, gradients, narrow_dtype(flags));
    if (stream_) {
      in_flight_.insert(in_flight_.end(), gradients.begin(), gradients.end());
    }
  }
}

void RoundSums::finish(const at::Tensor& divisor) {
  join_streams();
  {
    const c10::OptionalStreamGuard beside(stream_);
    for (Member& member : members_) {
      for (ShardSum& sum : member.sums) {
        bytes_sent_ += sum.finish(group_, divisor, means_);
      }
    }
  }
  join_streams();
}

std::vector<at::Tensor> RoundSums::distinct_means() const {
  std::vector<at::Tensor> means;
  for (size_t m = 0; m < members_.size(); ++m) {
    const size_t end = m + 1 < members_.size() ? members_[m + 1].first : parameters_;
    // The first row of the ranks' grid has each shard once; see shard_sum.h.
    for (size_t i = members_[m].first; i < end && group_.rank() < members_[m].ways; ++i) {
      means.push_back(means_.at(i));
    }
  }
  return means;
}

std::vector<std::optional<at::Tensor>> RoundSums::take_means(const std::vector<Reach>& reached) {
  std::vector<std::optional<at::Tensor>> means(reached.size());
  for (size_t i = 0; i < reached.size(); ++i) {
    if (reached[i] != Reach::None) {
      means[i] = gradient_of(means_.at(i), reached[i]);
    }
  }
  return means;
}

void RoundSums::release(bool succeeded) {
  join_streams();
  if (!succeeded) {
    members_.clear();
  }
  group_ = host_ = Group();
  slots_ = 0;
  round_ = {};
  leaf_.reset();
  reached_ = {};
  means_.clear();
}

}  // namespace samestep
