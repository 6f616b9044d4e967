#include "determinism/kernels/portable/choice.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <set>
#include <span>

#include "base/error.h"

namespace samestep {
namespace {

thread_local std::optional<Kernels> own_kernels;

/// A list of ops that threads and processes add to without a lock, which a fork could leave held.
/// Zeros are its empty state. Two threads may both add an op, and ops beyond its size are dropped.
struct NativeNotes {
  struct Note {
    /// When the op last ran. It is 0 until `name` has been written.
    std::atomic<int64_t> moment;
    std::array<char, 120> name;
  };
  std::atomic<int64_t> clock;
  std::atomic<size_t> count;
  std::array<Note, 511> notes;

  std::span<Note> used() { return {notes.data(), std::min(count.load(), notes.size())}; }
};

NativeNotes& map_notes(int sharing) {
  void* const memory =
      mmap(nullptr, sizeof(NativeNotes), PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    throw std::bad_alloc();
  }
  return *static_cast<NativeNotes*>(memory);
}

NativeNotes& notes_of(bool fetches) {
  static NativeNotes& own = map_notes(MAP_PRIVATE);
  static NativeNotes& shared = map_notes(MAP_SHARED);
  return fetches ? shared : own;
}

void note_native_op(std::string_view op, bool in_fetch) {
  NativeNotes& list = notes_of(in_fetch);
  const int64_t now = notes_of(true).clock + 1;
  op = op.substr(0, list.notes[0].name.size() - 1);
  for (NativeNotes::Note& note : list.used()) {
    if (note.moment > 0 && note.name.data() == op) {
      note.moment = now;
      return;
    }
  }
  if (const size_t place = list.count++; place < list.notes.size()) {
    std::ranges::copy(op, list.notes[place].name.begin());
    list.notes[place].moment = now;
  }
}

}  // namespace

std::optional<Kernels> set_own_kernels(std::optional<Kernels> kernels) {
  return std::exchange(own_kernels, kernels);
}

Kernels kernels_in_force() {
  return own_kernels.value_or(guarded_kernels.load(std::memory_order_relaxed));
}

void report_native_op(std::string_view op, Kernels kernels) {
  note_native_op(op, kernels == Kernels::TorchInFetch || kernels == Kernels::PortableInFetch);
  if (kernels == Kernels::OnlyPortable) {
    throw c10::Error(text(
        "samestep: {} has no portable kernel for this call, so its bits may depend on the CPU, and "
        "the guard has portable=True. Use other ops or float32; or leave `portable` unset, and the "
        "op runs on one thread and is listed in the guard's native_ops.",
        op));
  }
}

int64_t native_ops_clock() {
  return ++notes_of(true).clock;
}

std::vector<std::string> native_ops(int64_t since) {
  std::set<std::string> names;
  for (const bool fetches : {false, true}) {
    for (const NativeNotes::Note& note : notes_of(fetches).used()) {
      if (note.moment > since) {
        names.emplace(note.name.data());
      }
    }
  }
  return {names.begin(), names.end()};
}

}  // namespace samestep
