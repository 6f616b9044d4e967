// torchrun's store outlives the ranks, and keeps the addresses of those that have died. So each
// attempt needs a prefix of its own. The restart count will not do, since each agent has its own.
//
// Rank 0 therefore numbers the attempts. The others cannot just read that number, which may be the
// last attempt's. Each draws a ticket that nobody has had before, and waits for the answer to it.
#include "distributed/rendezvous.h"

#include <atomic>
#include <map>
#include <thread>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/error.h"
#include "base/error_text.h"

namespace samestep {
namespace {

/// The entry through which a rank says that it has heard of the attempt, and which GPU it has.
std::string present(const std::string& attempt, int64_t rank) {
  return text("{}present/{}", attempt, rank);
}

/// Rank 0's part: answers tickets until all ranks are present. Returns the attempt's prefix.
std::string call_the_roll(c10d::Store& store, const std::string& group, int64_t ranks) {
  const std::string attempt = text("{}{}/", group, store.add(group + "attempts", 1));
  const auto deadline = std::chrono::steady_clock::now() + store.getTimeout();
  int64_t answered = 0;
  for (int64_t rank = 1; rank < ranks;) {
    if (store.check({present(attempt, rank)})) {
      ++rank;
      continue;
    }
    require<std::runtime_error>(std::chrono::steady_clock::now() < deadline,
                                "rank {} has not come.", rank);
    for (const int64_t drawn = store.add(group + "tickets", 0); answered < drawn;) {
      store.set(text("{}answer/{}", group, ++answered), attempt);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return attempt;
}

/// The words for two ranks that have one GPU, or empty if there are none.
std::string ranks_on_one_gpu(c10d::Store& store, const std::string& attempt, int64_t ranks) {
  std::map<std::string, int64_t> owners;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const std::string gpu = store.get_to_str(present(attempt, rank));
    if (const auto [owner, fresh] = owners.emplace(gpu, rank); !fresh && !gpu.empty()) {
      return text("ranks {} and {} on {}", owner->second, rank, gpu);
    }
  }
  return "";
}

c10::intrusive_ptr<c10d::Store> open_store(const Address& address,
                                           std::chrono::milliseconds timeout) {
  c10d::TCPStoreOptions options;
  options.port = address.port;
  options.isServer = address.serves;
  options.waitWorkers = false;
  options.timeout = timeout;
  options.multiTenant = true;
  return c10::make_intrusive<c10d::TCPStore>(address.host, options);
}

}  // namespace

Rendezvous meet(std::string_view who, const std::string& gpu, std::chrono::milliseconds timeout) {
  const Launch launch = find_launch().value_or(Launch{});
  Rendezvous place{.address = address_of(launch), .store = {}, .prefix = {}};
  // With the job's name in the prefix, two jobs that were given one port do not mix their ranks.
  static std::atomic<int> groups_made = 0;
  const std::string group = text("samestep/{}/{}/", launch.job, groups_made++);
  std::string sharing;
  try {
    place.store = open_store(place.address, timeout);
    c10d::Store& store = *place.store;
    place.prefix =
        launch.rank == 0
            ? call_the_roll(store, group, launch.ranks)
            : store.get_to_str(text("{}answer/{}", group, store.add(group + "tickets", 1)));
    store.set(present(place.prefix, launch.rank), gpu);
    if (launch.rank == 0) {
      store.set(place.prefix + "sharing", ranks_on_one_gpu(store, place.prefix, launch.ranks));
    }
    sharing = store.get_to_str(place.prefix + "sharing");
    // Rank 0 takes the server with it when it throws, here or in its next step. The others would
    // then blame the address, so it lets them finish first.
    if (store.add(place.prefix + "told", 1) == launch.ranks) {
      store.set(place.prefix + "all told", "");
    } else if (launch.rank == 0) {
      store.wait({place.prefix + "all told"});
    }
  } catch (const std::exception& error) {
    const std::string_view cause = error_text(error);
    require<std::runtime_error>(
        cause.find("EADDRINUSE") == std::string_view::npos,
        "{}: port {} is in use on this machine, so rank 0 cannot serve the other ranks there. "
        "Set MASTER_PORT to a free port on all ranks.",
        who, place.address.port);
    require<std::runtime_error>(
        !sharing.empty(),
        "{}: rank {} of {} did not meet its peers at {}:{} within the timeout of {} ms. "
        "Check that all ranks started, and MASTER_ADDR and MASTER_PORT. The cause: {}",
        who, launch.rank, launch.ranks, place.address.host, place.address.port, timeout.count(),
        cause);
  }
  require(sharing.empty(),
          "{}: each rank needs a GPU of its own; got {}. Start fewer ranks on that machine, ask "
          "for more GPUs (Slurm: --gpus-per-task=1), or pass the CPU as the device.",
          who, sharing);
  return place;
}

std::string not_connected(std::string_view who, std::string_view cause) {
  return text(
      "{}: the ranks have met, but could not connect to each other. They need Gloo, even on GPUs, "
      "and Gloo uses the address of the host's name. If the others cannot reach that, set "
      "GLOO_SOCKET_IFNAME (and NCCL_SOCKET_IFNAME) to an interface that they can. c10d says: {}",
      who, cause);
}

}  // namespace samestep
