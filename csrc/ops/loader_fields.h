// The structs of a loader that cross to Python in more than one file of ops.
#pragma once

#include "ops/binding.h"
#include "order/plan.h"
#include "order/progress.h"

namespace samestep::ops {

template <>
inline constexpr auto kFields<Cursor> = std::tuple(&Cursor::epoch, &Cursor::position);
template <>
inline constexpr auto kFields<ShardRules> =
    std::tuple(&ShardRules::batch_size, &ShardRules::ranks, &ShardRules::rank,
               &ShardRules::drop_last, &ShardRules::even_batches, &ShardRules::split_batches,
               &ShardRules::batched, &ShardRules::lanes);
template <>
inline constexpr auto kFields<Layout> =
    std::tuple(&Layout::batch_size, &Layout::slots, &Layout::ranks, &Layout::rank, &Layout::tail,
               &Layout::interleaved);
template <>
inline constexpr auto kFields<JournalName> =
    std::tuple(&JournalName::checkpoint, &JournalName::id, &JournalName::loader);
template <>
inline constexpr auto kFields<TrainedStep> = std::tuple(
    &TrainedStep::epoch, &TrainedStep::position, &TrainedStep::loss, &TrainedStep::gradients);

}  // namespace samestep::ops
