// Reads the headers of token files. It is given their bytes and knows nothing of files or torch, so
// that it can be fuzzed. Only split_after() takes time or memory in proportion to a file.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace samestep {

/// How a token is stored. It is always a little-endian integer.
struct TokenType {
  std::string_view name;
  int64_t bytes = 1;
  bool is_signed = false;
  /// Writes `count` tokens of this type, from number `first` of those in `data`.
  void (*widen)(std::string_view data, int64_t first, int64_t count, int64_t* out) = nullptr;
};

/// The type of that name, such as "uint16". Throws std::invalid_argument if there is none.
TokenType token_type(std::string_view name);

/// Where the tokens and the documents of one file are. It refers to the bytes that it was made
/// from. Each function throws std::invalid_argument, with only a reason that names the field.
class TokenLayout {
 public:
  /// All of `data` is one document.
  static TokenLayout raw(std::string_view data, TokenType type);
  /// A .npy file with one dimension is one document, and one with two has a document in each row.
  static TokenLayout npy(std::string_view file);
  /// A shard of llm.c or modded-nanogpt is one document. It starts with 256 int32: a magic number,
  /// a version and the number of tokens.
  static TokenLayout llm_c(std::string_view file);
  /// Megatron's .idx and .bin. Only the ends of the index are checked here, and the rest as it is
  /// read.
  static TokenLayout megatron(std::string_view index, std::string_view data);

  /// Makes each `separator` end a document of a file that is one. This reads all tokens.
  void split_after(int64_t separator);

  TokenType type() const { return type_; }
  /// Whether the file has its own way to tell documents apart.
  bool has_documents() const { return indexed_ || documents_ > 1; }
  int64_t documents() const { return documents_; }
  int64_t tokens() const { return std::ssize(data_) / type_.bytes; }

  /// The number of tokens before `document`, which is from 0 to documents().
  int64_t start(int64_t document) const;
  /// The number of tokens in `document`, which is below documents().
  int64_t length(int64_t document) const;
  /// Writes `count` tokens from the file's token number `first`. They must exist.
  void copy(int64_t first, int64_t count, int64_t* out) const {
    type_.widen(data_, first, count, out);
  }

 private:
  int64_t first_sequence(int64_t document) const;
  int64_t sequence_start(int64_t sequence) const;

  TokenType type_;
  std::string_view data_;
  int64_t documents_ = 1;
  /// The three arrays of Megatron's index. Without the last, each sequence is a document.
  bool indexed_ = false;
  std::string_view lengths_;
  std::string_view pointers_;
  std::string_view document_index_;
  /// After split_after(), where each document starts, and then the number of tokens.
  std::vector<int64_t> starts_;
};

}  // namespace samestep
