// Finds out which format each path has, and numbers the documents through all files.
#include <ATen/ops/empty.h>
#include <samestep/data/text/token_files.h>

#include <map>

#include "base/error.h"
#include "base/hash.h"
#include "base/mapped_file.h"
#include "data/text/token_formats.h"
#include "data/text/token_layout.h"

namespace samestep {

// NOLINTNEXTLINE(misc-use-internal-linkage): a type of the header has a member of this one.
struct TokenFile {
  /// The file that has the header, which for a Megatron pair is the index.
  std::filesystem::path path;
  MappedFile data = {};
  MappedFile index = {};
  TokenLayout layout = {};
};

namespace {

namespace fs = std::filesystem;

/// Calls `read`, which throws only a reason, and makes that an error about the file at `path`.
template <typename Read>
auto about(const fs::path& path, const Read& read) {
  try {
    return read();
  } catch (const std::invalid_argument& reason) {
    fail("TokenFiles: {} cannot be used: {}. Copy or write it again.", printable(path.string()),
         reason.what());
  }
}

/// Returns the index that `given` names, is, or lies beside, if it is a part of a Megatron pair.
std::optional<fs::path> index_of(const fs::path& given) {
  std::error_code unknown;
  const fs::path index = given.extension() == ".bin" || given.extension() == ".idx"
                             ? fs::path(given).replace_extension(".idx")
                             : fs::path(given) += ".idx";
  const bool may_have_one = given.extension() == ".bin" || !fs::is_regular_file(given, unknown);
  return given == index || (may_have_one && fs::exists(index, unknown)) ? std::optional(index)
                                                                        : std::nullopt;
}

/// format_of() for a file, whose name the error then has.
TokenFormat format_at(const fs::path& path, const MappedFile& file) try {
  return format_of(file.bytes());
} catch (const std::invalid_argument& reason) {
  fail("TokenFiles: {} cannot be used: {}.", printable(path.string()), reason.what());
}

TokenLayout layout_of(const fs::path& path, const MappedFile& file, std::optional<TokenType> type) {
  const TokenFormat format = format_at(path, file);
  require(
      format != TokenFormat::MegatronIndex,
      "TokenFiles: {} is an index of Megatron's, and holds no tokens. Name it NAME.idx, and put "
      "it beside NAME.bin.",
      printable(path.string()));
  if (format == TokenFormat::Raw && !type) {
    fail(R"(TokenFiles: {} has no header and no .idx beside it, so it needs a dtype. Pass one, )"
         R"(such as "uint16", or copy the index too.)",
         printable(path.string()));
  }
  return about(path, [&] {
    if (format == TokenFormat::Raw && type) {
      return TokenLayout::raw(file.bytes(), *type);
    }
    return (format == TokenFormat::Npy ? TokenLayout::npy : TokenLayout::llm_c)(file.bytes());
  });
}

TokenFile open_tokens(const fs::path& given, std::optional<TokenType> type) {
  TokenFile file{.path = given};
  if (const auto index = index_of(given)) {
    const fs::path data = fs::path(*index).replace_extension(".bin");
    file.path = *index;
    file.index = MappedFile("TokenFiles", *index);
    file.data = MappedFile("TokenFiles", data);
    // Either may be a pointer to the file that was meant.
    format_at(*index, file.index);
    format_at(data, file.data);
    file.layout = about(
        file.path, [&] { return TokenLayout::megatron(file.index.bytes(), file.data.bytes()); });
  } else {
    file.data = MappedFile("TokenFiles", given);
    file.layout = layout_of(given, file.data, type);
  }
  if (type && type->name != file.layout.type().name) {
    fail("TokenFiles: the dtype of {} is {}; got {}. Leave dtype out, or open such files apart.",
         printable(file.path.string()), file.layout.type().name, type->name);
  }
  return file;
}

void split(TokenFile& file, int64_t separator) {
  const TokenType type = file.layout.type();
  require(!file.layout.has_documents(),
          "TokenFiles: separator is for flat files, and {} has documents already. Leave it out, or "
          "open such files apart.",
          printable(file.path.string()));
  const int64_t bits = std::min<int64_t>((8 * type.bytes) - (type.is_signed ? 1 : 0), 62);
  in_range("TokenFiles", text("a separator of {}", type.name), separator, 0,
           (int64_t{1} << bits) - 1);
  file.layout.split_after(separator);
}

/// Absorbs the size of `bytes`, and evenly spaced samples of them that include both ends.
uint64_t absorb_samples(uint64_t hash, std::string_view bytes) {
  constexpr size_t kSamples = 16;
  constexpr size_t kSampleBytes = 4096;
  const size_t last = bytes.size() - std::min(bytes.size(), kSampleBytes);
  for (size_t i = 0; i < kSamples; ++i) {
    hash = absorb(hash, hash_text(bytes.substr(last * i / (kSamples - 1), kSampleBytes)));
  }
  return absorb(hash, bytes.size());
}

}  // namespace

struct TokenFiles::Files {
  std::vector<TokenFile> all;
  /// For each file, the documents and the tokens before it. The totals come last.
  std::vector<int64_t> documents{0};
  std::vector<int64_t> tokens{0};
  std::string fingerprint;
};

TokenFiles::TokenFiles(const std::vector<fs::path>& paths, std::string_view dtype,
                       std::optional<int64_t> separator) {
  require(!paths.empty(), "TokenFiles: there must be a path; got none. Check your pattern.");
  const auto type = dtype.empty() ? std::nullopt : std::optional(token_type(dtype));
  const auto files = std::make_shared<Files>();
  // A pattern such as "data/*" lists both files of a pair, which are read under the first name.
  std::map<fs::path, fs::path> first_names;
  for (const fs::path& path : paths) {
    TokenFile& file = files->all.emplace_back(open_tokens(path, type));
    if (first_names.try_emplace(file.path, path).first->second != path) {
      files->documents.push_back(files->documents.back());
      files->tokens.push_back(files->tokens.back());
      continue;
    }
    if (separator) {
      split(file, *separator);
    }
    files->documents.push_back(files->documents.back() + file.layout.documents());
    files->tokens.push_back(files->tokens.back() + file.layout.tokens());
    // The same bytes give other rows if they are read in another way.
    const bool llm_c = format_of(file.data.bytes()) == TokenFormat::LlmC;
    const std::string reading = text("{}{}{}", file.layout.type().name, llm_c ? " llm.c" : "",
                                     separator ? text(" {}", *separator) : "");
    const uint64_t hash = absorb_samples(hash_text(reading), file.data.bytes());
    files->fingerprint += "f" + hex(absorb_samples(hash, file.index.bytes())).substr(0, 8);
  }
  files_ = files;
}

std::optional<size_t> TokenFiles::size() const {
  return files_->documents.back();
}

int64_t TokenFiles::tokens() const {
  return files_->tokens.back();
}

const std::string& TokenFiles::fingerprint() const {
  return files_->fingerprint;
}

std::pair<int64_t, int64_t> TokenFiles::locate(int64_t document) const {
  const std::vector<int64_t>& before = files_->documents;
  require<std::out_of_range>(
      document >= 0 && document < before.back(),
      "TokenFiles: a document must be from 0 to {}; got {}. Pass one in that range.",
      before.back() - 1, document);
  const auto file = std::ranges::upper_bound(before, document) - 1;
  return {file - before.begin(), document - *file};
}

int64_t TokenFiles::start(int64_t document) const {
  if (document == files_->documents.back()) {
    return tokens();
  }
  const auto [number, own] = locate(document);
  const TokenFile& file = files_->all[static_cast<size_t>(number)];
  return files_->tokens[static_cast<size_t>(number)] +
         about(file.path, [&] { return file.layout.start(own); });
}

int64_t TokenFiles::length(int64_t document) const {
  const auto [number, own] = locate(document);
  const TokenFile& file = files_->all[static_cast<size_t>(number)];
  return about(file.path, [&] { return file.layout.length(own); });
}

bool TokenFiles::copy(int64_t document, int64_t offset, int64_t count, int64_t* out) const {
  if (offset < 0 || count > length(document) - offset) {
    return false;
  }
  const auto [number, own] = locate(document);
  const TokenLayout& layout = files_->all[static_cast<size_t>(number)].layout;
  layout.copy(layout.start(own) + offset, count, out);
  return true;
}

at::Tensor TokenFiles::read(int64_t document, int64_t offset, std::optional<int64_t> count) const {
  require<std::out_of_range>(
      offset >= 0 && count.value_or(0) >= 0,
      "TokenFiles: offset and count must not be negative; got {} and {}. Count from 0.", offset,
      count.value_or(0));
  const int64_t left = std::max<int64_t>(length(document) - offset, 0);
  const at::Tensor tokens = at::empty({std::min(count.value_or(left), left)}, at::kLong);
  copy(document, offset, tokens.numel(), tokens.data_ptr<int64_t>());
  return tokens;
}

}  // namespace samestep
