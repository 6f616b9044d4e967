// Launchers, agreement and gathering, for the Python package.
#include "data/metrics.h"
#include "distributed/agreement.h"
#include "ops/binding.h"

namespace samestep::ops {
namespace {

/// fail_together() for a Python exception, whose class is named `kind`.
void fail_on_all(const Group& group, Text who, Text kind, Text message) {
  together(group, who, [&] {
    require<WrongType>(kind != "TypeError", "{}", message);
    require(kind != "ValueError", "{}", message);
    throw std::runtime_error(message);
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(samestep, lib) {
  define(lib, "_launch() -> ((int, int)?)", find_launch);
  define(lib, "_choose_store() -> (str host, int port, bool serves, str prefix)", choose_store);
  define(lib, "_choose_device(str who, Device? wanted) -> Device", choose_device);
  define(lib, "_agree(str group, str who, Dict(str, str) fields, str remedy, str own) -> str[]",
         agree);
  define(lib, "_fail_together(str group, str who, str kind, str message) -> ()", fail_on_all);

  Class<Handed>("_Handed").method("rows_to_keep", rows_to_keep, "group", "rows", "form");
  define(lib, "_handed(int epoch, int position, int samples, int real, bool even)",
         handle_of<Handed, int64_t, int64_t, int64_t, int64_t, bool>, "_Handed");
  define(lib, "_gather_rows(str group, str who, Tensor rows) -> Tensor", gather_rows);
  define(lib, "_swap_bytes(str group, Tensor[] outgoing) -> Tensor[]", swap_bytes);
}

}  // namespace samestep::ops
