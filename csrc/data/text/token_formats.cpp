#include "data/text/token_formats.h"

#include <array>

#include "base/error.h"

namespace samestep {
namespace {

using namespace std::string_view_literals;

/// A kind of file that has `mark` at the byte `offset`.
struct OtherFile {
  std::string_view mark;
  std::string_view kind;
  std::string_view remedy;
  size_t offset = 0;
};

constexpr std::string_view kUnpack = "Unpack it, and pass the files of tokens";
constexpr std::string_view kConvert = "Load it with its own library, and give that to Packed";

constexpr std::array<OtherFile, 16> kOtherFiles{{
    {.mark = "PK\3\4", .kind = "a zip archive, such as a .npz or .pt file", .remedy = kUnpack},
    {.mark = "ustar\0"sv, .kind = "a tar archive", .remedy = kUnpack, .offset = 257},
    {.mark = "ustar  \0"sv, .kind = "a tar archive", .remedy = kUnpack, .offset = 257},
    {.mark = "\x1F\x8B\x08\x00"sv, .kind = "a gzip archive", .remedy = kUnpack},
    {.mark = "\x1F\x8B\x08\x08", .kind = "a gzip archive", .remedy = kUnpack},
    {.mark = "\x28\xB5\x2F\xFD", .kind = "a zstd archive", .remedy = kUnpack},
    {.mark = "\3757zXZ", .kind = "an xz archive", .remedy = kUnpack},
    {.mark = "1AY&SY", .kind = "a bzip2 archive", .remedy = kUnpack, .offset = 4},
    {.mark = "version https://git-lfs",
     .kind = "a Git LFS pointer",
     .remedy = "Fetch the file itself with git lfs pull"},
    {.mark = "TNTIDX\0\0"sv,
     .kind = "an index in fairseq's old format",
     .remedy = "Convert it to Megatron's format"},
    {.mark = "PAR1\x15", .kind = "a Parquet file", .remedy = kConvert},
    {.mark = "ARROW1\0\0"sv, .kind = "an Arrow file", .remedy = kConvert},
    {.mark = "\x10\0\0\0\0\0\x0A\0"sv, .kind = "an Arrow file", .remedy = kConvert, .offset = 8},
    {.mark = "\x89HDF\r\n", .kind = "an HDF5 file", .remedy = kConvert},
    {.mark = R"({"__metadata__")", .kind = "a safetensors file", .remedy = kConvert, .offset = 8},
    {.mark = "\x8A\xD8\x34\x01\1\0\0\0"sv,
     .kind = "an evaluation file of llm.c",
     .remedy = "Leave it out"},
}};

}  // namespace

TokenFormat format_of(std::string_view file) {
  if (file.starts_with("\x93NUMPY")) {
    return TokenFormat::Npy;
  }
  if (file.starts_with("MMIDIDX\0\0"sv)) {
    return TokenFormat::MegatronIndex;
  }
  // The magic numbers 20240520 and 20240801, for GPT-2's tokens and for Llama 3's.
  if (file.starts_with("\x88\xD8\x34\x01") || file.starts_with("\xA1\xD9\x34\x01")) {
    return TokenFormat::LlmC;
  }
  for (const auto& [mark, kind, remedy, offset] : kOtherFiles) {
    require(file.size() < offset || !file.substr(offset).starts_with(mark),
            "it is {}, and no array of tokens. {}", kind, remedy);
  }
  return TokenFormat::Raw;
}

}  // namespace samestep
