// The ops that need no portable kernel. An op that is neither here nor in the table is native.
#include <algorithm>
#include <unordered_set>

#include "base/lists.h"
#include "determinism/kernels/portable/table.h"

namespace samestep::portable {
namespace {

/// They make, move, pick or convert data.
constexpr const char* kMoving =
    "empty empty_strided empty_like _efficientzerotensor resize resize_as set zero fill eye clone "
    "copy _to_copy cat _stack flip roll tril triu tril_indices triu_indices narrow_copy "
    "repeat_interleave gather take index index_select index_copy index_fill masked_fill "
    "masked_scatter masked_select where channel_shuffle native_channel_shuffle pixel_shuffle "
    "pixel_unshuffle im2col reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d "
    "replication_pad2d replication_pad3d upsample_nearest1d upsample_nearest2d upsample_nearest3d "
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d max_unpool2d "
    "max_unpool3d complex conj_physical from_file _local_scalar_dense _make_dep_token "
    "_functional_assert_async nan_to_num _to_sparse _to_sparse_bsc _to_sparse_bsr _to_sparse_csc "
    "_to_sparse_csr _convert_indices_from_coo_to_csr _convert_indices_from_csr_to_coo "
    "_sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors _coalesced "
    "_jagged_to_padded_dense_forward _padded_dense_to_jagged_forward";

constexpr const char* kComparing =
    "eq ne lt le gt ge all any isnan isinf isneginf isposinf isin signbit sign heaviside argmax "
    "argmin sort topk kthvalue median nanmedian mode _cummax_helper _cummin_helper searchsorted "
    "bucketize nonzero nonzero_static count_nonzero _unique _unique2 unique_consecutive unique_dim "
    "unique_dim_consecutive threshold threshold_backward max_pool2d_with_indices "
    "max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d fractional_max_pool2d "
    "fractional_max_pool3d logical_and logical_not logical_or logical_xor";

/// They compute with integers. Random bits are integers too.
constexpr const char* kIntegers =
    "bitwise_and bitwise_not bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift "
    "__lshift__ __rshift__ __ilshift__ __irshift__ gcd lcm _int_mm hash_tensor random randperm "
    "_philox_key_fold_in _philox_key_split _philox_randint";

/// Their results are exact, or are products and quotients, which no compiler can fuse.
constexpr const char* kRoundingOnce =
    "neg ceil floor trunc round frac frexp copysign nextafter _prelu_kernel _prelu_kernel_backward "
    "nll_loss_backward nll_loss2d_backward _amp_update_scale "
    "_amp_foreach_non_finite_check_and_unscale";

/// They leave all arithmetic to other ops.
constexpr const char* kCallingOthers =
    "relu hardtanh rsub native_dropout native_dropout_backward multinomial embedding_renorm "
    "_embedding_bag_backward adaptive_avg_pool2d";

}  // namespace

bool is_listed_as_exact(std::string_view name) {
  static const auto* const names = [] {
    auto* all = new std::unordered_set<std::string>();
    for (const char* list : {kMoving, kComparing, kIntegers, kRoundingOnce, kCallingOthers}) {
      std::ranges::copy(words_of(list), std::inserter(*all, all->end()));
    }
    return all;
  }();
  // A collective may add, but in a sequence that the CPU has no say in.
  const auto is_from = [&](std::string_view library) { return name.starts_with(library); };
  return names->contains(std::string(name)) ||
         std::ranges::any_of(std::array{"samestep::", "c10d::", "_c10d_functional::", "fsdp::"},
                             is_from);
}

}  // namespace samestep::portable
