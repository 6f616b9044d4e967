// Presents files of tokens as one dataset of documents.
#pragma once

#include <samestep/base/export.h>
#include <torch/data/datasets/base.h>

#include <filesystem>

namespace samestep {

/// Memory-mapped token files, whose documents are numbered through all of them in the given
/// sequence. Opening takes no time or memory in proportion to their size. It is immutable, so
/// threads may share it, and copies share the mappings. A file must not change while it is open.
///
/// | a path | its documents |
/// |---|---|
/// | the prefix of a Megatron pair, its .bin, its .idx, or both | those of the index |
/// | a file of integers with NumPy's header | one, or with two dimensions one for each row |
/// | a shard of llm.c or modded-nanogpt | one |
/// | a file without a header, given a `dtype` | one |
///
/// ```cpp
/// std::ofstream("tokens.raw") << std::string("\7\0\10\0\11\0", 6);
/// samestep::TokenFiles files({"tokens.raw"}, "uint16");
/// assert(files.tokens() == 3 && files.get(0).equal(torch::tensor({7, 8, 9})));
/// assert(samestep::Packed(files, /*length=*/2, {.strategy = "concat"}).size() == 2);
/// ```
class SAMESTEP_API TokenFiles : public torch::data::datasets::Dataset<TokenFiles, at::Tensor> {
 public:
  /// Opens the files. `dtype`, such as "uint16", is that of raw files, and any other file must then
  /// have it too. `separator` is a token that ends a document, and stays its last. It is for files
  /// that would be one document, and all their tokens are then read once, here.
  ///
  /// Throws std::runtime_error if a file cannot be read. Throws std::invalid_argument, which names
  /// the file and the field, if there is no path, a raw file lacks its dtype, a header is wrong, or
  /// a file is plainly something else, such as an archive or a Git LFS pointer.
  explicit TokenFiles(const std::vector<std::filesystem::path>& paths, std::string_view dtype = "",
                      std::optional<int64_t> separator = std::nullopt);

  /// Returns a document's tokens as int64. Throws std::out_of_range unless `index` is below size(),
  /// and std::invalid_argument if its entries in a Megatron index are wrong.
  at::Tensor get(size_t index) override { return read(static_cast<int64_t>(index)); }

  /// Does the same for the tokens from `offset` on, of which it gives at most `count`. Throws
  /// std::out_of_range if either is negative.
  at::Tensor read(int64_t document, int64_t offset = 0,
                  std::optional<int64_t> count = std::nullopt) const;

  /// Returns the number of documents, which is always known.
  std::optional<size_t> size() const override;

  /// Returns the number of tokens in all files.
  int64_t tokens() const;

  /// Returns the number of tokens in a document. Throws as get() does.
  int64_t length(int64_t document) const;

  /// Returns the number in `paths` of the file that holds a document, and the document's number in
  /// that file. Throws std::out_of_range unless `document` is below size().
  std::pair<int64_t, int64_t> locate(int64_t document) const;

  /// Returns a text by which a loader's state notices other files. It covers each file's size and
  /// 16 samples of its bytes, but not its name or date.
  const std::string& fingerprint() const;

  /// For the library's own use; it is not API. The first returns the number of tokens before a
  /// document. The second writes a part of one, and returns false if it is too short for that.
  int64_t start(int64_t document) const;
  bool copy(int64_t document, int64_t offset, int64_t count, int64_t* out) const;

 private:
  struct Files;
  std::shared_ptr<const Files> files_;
};

}  // namespace samestep
