#include "distributed/peers.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <cstring>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "determinism/digests.h"
#include "determinism/unobserved.h"
#include "distributed/backends.h"
#include "order/error.h"

namespace samestep {
namespace {

/// Keeps our messages apart from the caller's own on a shared group.
constexpr int kTag = 0x5A3E;

struct Route {
  c10d::Backend& backend;
  at::Device device;
};

Route route(const Peers& peers, at::Device device) {
  if (peers.gpu && device.is_cuda()) {
    return {.backend = *peers.gpu, .device = device};
  }
  if (peers.host) {
    return {.backend = *peers.host, .device = at::kCPU};
  }
  return {.backend = *peers.gpu, .device = at::kCUDA};
}

template <typename Collective>
void communicate(const Peers& peers, const Collective& collective) {
  const Unobserved unobserved;
  try {
    collective();
  } catch (const std::exception& error) {
    const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
    fail<std::runtime_error>(
        "samestep: rank {} of {} lost its peers: one has died, or did not make the same call "
        "within "
        "the timeout. See the other ranks' output, then restart from the last checkpoint. c10d "
        "says: {}",
        peers.rank, peers.size,
        torch_error != nullptr ? torch_error->what_without_backtrace() : error.what());
  }
}

/// One row for each rank. `bytes` is flat and equally long everywhere.
at::Tensor gather_bytes(const Peers& peers, const at::Tensor& bytes) {
  at::Tensor all;
  communicate(peers, [&] {
    const Route way = route(peers, bytes.device());
    std::vector<at::Tensor> input{bytes.to(way.device)};
    all = at::empty({peers.size, bytes.numel()}, input[0].options());
    std::vector<std::vector<at::Tensor>> outputs{all.unbind()};
    way.backend.allgather(outputs, input)->wait();
    all = all.to(bytes.device());
  });
  return all;
}

void broadcast_bucket(const Peers& peers, const std::vector<at::Tensor>& tensors, int64_t root) {
  const Route way = route(peers, tensors[0].device());
  std::vector<at::Tensor> pieces;
  pieces.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    pieces.push_back(bytes_of(tensor).to(way.device));
  }
  std::vector<at::Tensor> flat{at::cat(pieces)};
  way.backend.broadcast(flat, {.rootRank = root})->wait();
  int64_t offset = 0;
  for (size_t i = 0; peers.rank != root && i < tensors.size(); ++i) {
    // A copy, since a view as a wider dtype must be aligned.
    const at::Tensor piece = flat[0].narrow(0, offset, pieces[i].numel()).clone();
    tensors[i].copy_(piece.view(tensors[i].scalar_type()).view(tensors[i].sizes()));
    offset += piece.numel();
  }
}

}  // namespace

Peers Peers::named(const std::string& name) {
  if (name.empty()) {
    return {};
  }
  const auto group = c10d::resolve_process_group(name);
  Peers peers{.rank = group->getRank(), .size = group->getSize()};
  for (const at::Device& device : group->getDeviceTypes()) {
    const auto backend = group->getBackend(device.type());
    if (device.is_cpu()) {
      peers.host = share(backend);
    } else if (device.is_cuda() && backend->getBackendName() != "gloo") {
      peers.gpu = share(backend);
    }
  }
  require(peers.host || peers.gpu,
          "samestep: the process group must serve CPU or CUDA tensors; got backend {}. Use gloo or "
          "nccl.",
          group->getBackendName());
  return peers;
}

void Peers::broadcast(const std::vector<at::Tensor>& tensors, int64_t root) const {
  constexpr size_t kBucketBytes = size_t{64} << 20;
  if (size == 1) {
    return;
  }
  communicate(*this, [&] {
    std::vector<at::Tensor> bucket;
    size_t bytes = 0;
    for (const at::Tensor& tensor : tensors) {
      if (tensor.numel() > 0) {
        bucket.push_back(tensor);
        bytes += tensor.nbytes();
      }
      if (bytes >= kBucketBytes || (bytes > 0 && &tensor == &tensors.back())) {
        broadcast_bucket(*this, std::exchange(bucket, {}), root);
        bytes = 0;
      }
    }
  });
}

void Peers::all_reduce(const at::Tensor& tensor) const {
  if (size == 1) {
    return;
  }
  communicate(*this, [&] {
    const Route way = route(*this, tensor.device());
    std::vector<at::Tensor> sum{tensor.to(way.device).contiguous()};
    way.backend.allreduce(sum)->wait();
    tensor.copy_(sum[0]);
  });
}

std::vector<std::string> Peers::exchange(const std::string& message) const {
  if (size == 1) {
    return {message};
  }
  const Unobserved unobserved;
  // Most messages fit the first round, which also tells whether a second is needed.
  constexpr size_t kPrefix = sizeof(size_t);
  for (size_t room = 1016;;) {
    const size_t own_length = message.size();
    const at::Tensor own = at::zeros({static_cast<int64_t>(kPrefix + room)}, at::kByte);
    std::memcpy(own.data_ptr(), &own_length, kPrefix);
    message.copy(static_cast<char*>(own.data_ptr()) + kPrefix, room);
    const at::Tensor all = gather_bytes(*this, own);
    std::vector<std::string> messages;
    size_t longest = 0;
    for (int64_t r = 0; r < size; ++r) {
      const char* row = static_cast<const char*>(all.data_ptr()) + (r * own.numel());
      size_t length = 0;
      std::memcpy(&length, row, kPrefix);
      longest = std::max(longest, length);
      messages.emplace_back(row + kPrefix, std::min(length, room));
    }
    if (longest <= room) {
      return messages;
    }
    room = longest;
  }
}

at::Tensor Peers::gather_rows(std::string_view who, const at::Tensor& rows) const {
  if (size == 1) {
    return rows.detach();
  }
  const Unobserved unobserved;
  std::vector<int64_t> shape = rows.sizes().vec();
  shape[0] = 0;
  const std::string form = describe(at::empty(shape, rows.scalar_type()));
  const std::vector<std::string> headers = exchange(text("{} {}", rows.size(0), form));
  std::vector<int64_t> counts;
  for (const std::string& header : headers) {
    require(header.substr(header.find(' ')) == headers[0].substr(headers[0].find(' ')),
            "{}: tensors may differ in their first dimension only; got (rows, form) {} on rank 0 "
            "and {} on rank {}. Pad them to one shape.",
            who, headers[0], header, counts.size());
    counts.push_back(std::stoll(header));
  }
  shape[0] = std::ranges::max(counts);
  const at::Tensor padded = at::zeros(shape, rows.options());
  padded.narrow(0, 0, rows.size(0)).copy_(rows.detach());
  shape.insert(shape.begin(), size);
  const at::Tensor all =
      padded.numel() == 0
          ? at::empty(shape, rows.options())
          : gather_bytes(*this, bytes_of(padded)).view(rows.scalar_type()).view(shape);
  std::vector<at::Tensor> pieces;
  pieces.reserve(counts.size());
  for (const int64_t count : counts) {
    pieces.push_back(all[std::ssize(pieces)].narrow(0, 0, count));
  }
  return at::cat(pieces);
}

void Peers::swap(std::vector<at::Tensor> outgoing, std::vector<at::Tensor> incoming) const {
  const auto own = static_cast<size_t>(rank);
  outgoing[own] = incoming[own] = at::empty({0}, outgoing[own].options());
  communicate(*this, [&] {
    const Route way = route(*this, outgoing[own].device());
    std::vector<at::Tensor> landing;
    for (size_t r = 0; r < outgoing.size(); ++r) {
      outgoing[r] = outgoing[r].to(way.device);
      landing.push_back(incoming[r].to(way.device));
    }
    std::vector<c10::intrusive_ptr<c10d::Work>> works;
    if (way.device.is_cuda()) {
      works.push_back(way.backend.alltoall(landing, outgoing));
    }
    // Gloo's own all-to-all and all-gather copy everything once more.
    for (int64_t hop = 1; way.device.is_cpu() && hop < size; ++hop) {
      const auto from = static_cast<int>((rank + size - hop) % size);
      const auto to = static_cast<int>((rank + hop) % size);
      if (std::vector in{landing[static_cast<size_t>(from)]}; in[0].numel() > 0) {
        works.push_back(way.backend.recv(in, from, kTag));
      }
      if (std::vector out{outgoing[static_cast<size_t>(to)]}; out[0].numel() > 0) {
        works.push_back(way.backend.send(out, to, kTag));
      }
    }
    for (const auto& work : works) {
      work->wait();
    }
    for (size_t r = 0; r < incoming.size(); ++r) {
      incoming[r].copy_(landing[r]);
    }
  });
}

void Peers::share_slices(const at::Tensor& flat) const {
  const std::vector<at::Tensor> slices = flat.view({size, -1}).unbind();
  const at::Tensor& own = slices[static_cast<size_t>(rank)];
  if (route(*this, flat.device()).device.is_cpu()) {
    swap(std::vector(slices.size(), own), slices);
  } else {
    flat.copy_(gather_bytes(*this, own).view({-1}));
  }
}

}  // namespace samestep
